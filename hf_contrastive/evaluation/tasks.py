"""The evaluation tasks, pair scoring and retrieval. The columns of a dataset determine its task."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from scipy import sparse
from scipy.stats import rankdata
from torch import Tensor

from ..data.positive_groups import build_membership_matrix
from ..data.tokenized_dataset import TokenizedDataset
from ..ragged import Ragged, find_indices
from .formulas import RETRIEVAL_DEPTH, compute_average_precision, compute_spearman
from .search import search_top_k


@dataclass
class EvaluationResult:
    """The result of one evaluation. Checkpoints store the field names."""

    metrics: dict[str, float]
    units: np.ndarray  # the bootstrap's sampling units: the nDCG of each query, or the cosine of each pair
    positive: np.ndarray  # cosines of matching pairs
    negative: np.ndarray  # cosines of non-matching pairs


def compute_cosines(embeddings: Tensor, left_ids: np.ndarray, right_ids: np.ndarray) -> np.ndarray:
    """Return the cosine of each pair of rows of the normalized `embeddings`, in blocks to bound memory use."""
    blocks = [slice(start, start + 16384) for start in range(0, len(left_ids), 16384)]
    cosines = [(embeddings[left_ids[block]] * embeddings[right_ids[block]]).sum(-1).cpu().numpy() for block in blocks]
    return np.concatenate([np.zeros(0), *cosines])


class PairTask:
    """Pairs of text IDs with gold scores or, if `binary`, with labels of 0 and 1."""

    unit = "pairs"

    def __init__(self, left_ids: np.ndarray, right_ids: np.ndarray, labels: np.ndarray, binary: bool) -> None:
        self.left_ids, self.right_ids, self.labels, self.binary = left_ids, right_ids, labels, binary
        self.main_metric = "average_precision" if binary else "spearman"
        self.group_names = ("label 1", "label 0") if binary else ("top fifth of the scale", "lower half of the scale")

    def evaluate(self, embeddings: Tensor) -> EvaluationResult:
        from .metrics import BinaryMatch, Correlation  # Deferred: the `evaluate` package imports slowly.

        cosines = compute_cosines(embeddings, self.left_ids, self.right_ids)
        metric = BinaryMatch() if self.binary else Correlation()
        metrics = metric.compute(predictions=cosines.tolist(), references=self.labels.tolist())
        scaled_labels = (self.labels - self.labels.min()) / (np.ptp(self.labels) or 1)
        return EvaluationResult(metrics, cosines, cosines[scaled_labels >= 0.8], cosines[scaled_labels < 0.5])

    def score_resample(self, units: np.ndarray, indices: np.ndarray) -> float:
        """Return the main metric of the pairs at `indices`."""
        return (compute_average_precision if self.binary else compute_spearman)(units[indices], self.labels[indices])

    def score_examples(self, units: np.ndarray) -> np.ndarray:
        """Return how well each pair's similarity rank agrees with its label. Higher is better."""
        ranks = rankdata(units)
        return (ranks * (2 * self.labels - 1) if self.binary else -abs(ranks - rankdata(self.labels))) / len(units)


class RetrievalTask:
    """Each distinct anchor is a query against the corpus and all positives and negatives.

    `left_ids` has the text ID of each query, and `right_ids` that of one of its relevant documents.
    """

    unit, main_metric = "queries", "ndcg@10"
    group_names = ("a relevant text", "top non-relevant text")

    def __init__(self, tokenized: TokenizedDataset) -> None:
        self.tokenized = tokenized
        corpus, positives, classes = tokenized.corpora[0], tokenized.positives, tokenized.classes
        class_rows, is_beir = np.flatnonzero(classes >= 0), len(corpus) > 0
        class_anchors = tokenized.anchor_document_ids[class_rows]
        self.documents = np.unique(np.hstack([corpus, positives.values, tokenized.negatives.values, class_anchors]))
        # Number the queries in row order, so that the queries of two models align even if their prompts differ.
        _, first_rows, inverse_indices = np.unique(tokenized.anchors, return_index=True, return_inverse=True)
        query_rows, query_of_row = np.unique(first_rows[inverse_indices], return_inverse=True)
        query_count, document_count = len(query_rows), len(self.documents)
        self._self_indices = find_indices(self.documents, tokenized.anchor_document_ids[query_rows])

        # Scores are relevance grades only in BEIR. In other datasets they are teacher scores.
        grades = tokenized.read_list_values("positive_scores") if is_beir else np.zeros(0)
        if len(grades) != len(positives.values):
            grades = np.ones(len(positives.values))
        coordinates = np.stack([query_of_row[positives.list_indices], find_indices(self.documents, positives.values)])
        coordinates, first_indices = np.unique(coordinates, axis=1, return_index=True)
        self._grades = sparse.csr_array((grades[first_indices], tuple(coordinates)), (query_count, document_count))

        # The anchors and positives of a class are relevant to every query of that class.
        class_count, class_positives = max(1, classes.max() + 1), positives.take(class_rows)
        row_classes = classes[class_rows]
        members = find_indices(self.documents, np.append(class_anchors, class_positives.values))
        member_classes = np.append(row_classes, row_classes[class_positives.list_indices])
        self._query_classes = build_membership_matrix(query_of_row[class_rows], row_classes, (query_count, class_count))
        self._class_documents = build_membership_matrix(member_classes, members, (class_count, document_count))

        relevant_indices = np.concatenate([self._sample_relevant(block) for block in _split_into_blocks(query_count)])
        # As in trec_eval, a judged BEIR query with no relevant document is included and scores 0.
        self._queries = np.flatnonzero((relevant_indices >= 0) | is_beir)
        self._has_relevant = relevant_indices[self._queries] >= 0
        self.left_ids = tokenized.anchors[query_rows[self._queries]]
        self.right_ids = np.where(self._has_relevant, self.documents[relevant_indices[self._queries]], self.left_ids)

    def _build_relevance(self, queries: np.ndarray) -> sparse.csr_array:
        """Return the `[queries, documents]` matrix of relevance grades."""
        same_class = (self._query_classes[queries] @ self._class_documents).tocoo()
        is_other = same_class.col != self._self_indices[queries][same_class.row]
        class_relevance = build_membership_matrix(same_class.row[is_other], same_class.col[is_other], same_class.shape)
        return self._grades[queries].maximum(class_relevance)

    def _sample_relevant(self, queries: np.ndarray) -> np.ndarray:
        """Return the index of a random relevant document for each query, or -1 if it has none."""
        relevance = self._build_relevance(queries)
        counts = np.diff(relevance.indptr)
        positions = relevance.indptr[:-1] + np.random.default_rng(0).integers(np.maximum(counts, 1))
        return np.where(counts > 0, np.append(relevance.indices, -1)[positions], -1)

    def evaluate(self, embeddings: Tensor) -> EvaluationResult:
        from .metrics import Retrieval  # Deferred: the `evaluate` package imports slowly.

        results = search_top_k(embeddings[self.left_ids], embeddings[self.documents], RETRIEVAL_DEPTH + 1)  # type: ignore[index]
        scores, indices = (tensor.cpu() for tensor in results)
        metric, is_negative = Retrieval(), np.zeros(indices.shape, bool)
        for block in _split_into_blocks(len(self._queries)):
            queries, columns = self._queries[block], indices.numpy()[block]
            relevance = self._build_relevance(queries)
            gains = relevance[np.indices(columns.shape)[0].ravel(), columns.ravel()].reshape(columns.shape)
            # Exclude the query's own text from its results, unless it is labeled relevant.
            is_result = (columns != self._self_indices[queries, None]) | (gains > 0)
            ranked = [row[mask].tolist() for row, mask in zip(gains, is_result, strict=True)]
            ideal = [np.sort(row)[-10:].tolist() for row in np.split(relevance.data, relevance.indptr[1:-1])]
            metric.add_batch(predictions=ranked, references=ideal, relevant=np.diff(relevance.indptr).tolist())
            is_negative[block] = is_result & (gains <= 0)
        per_query = metric.compute(per_query=True)
        metrics = {name: float(values.mean()) for name, values in per_query.items()}
        metrics |= self._compute_triplet_accuracy(embeddings)
        positive = compute_cosines(embeddings, self.left_ids, self.right_ids)[self._has_relevant]
        negative = scores.where(torch.from_numpy(is_negative), -torch.inf).amax(1).double().numpy()
        return EvaluationResult(metrics, per_query[self.main_metric], positive, negative[np.isfinite(negative)])

    def _compute_triplet_accuracy(self, embeddings: Tensor) -> dict[str, float]:
        """Return the fraction of rows whose best positive is more similar than all their negatives."""
        positive = self._compute_max_cosines(embeddings, self.tokenized.positives)
        negative = self._compute_max_cosines(embeddings, self.tokenized.negatives)
        has_both = np.isfinite(positive) & np.isfinite(negative)
        return {"accuracy": float((positive > negative)[has_both].mean())} if has_both.any() else {}

    def _compute_max_cosines(self, embeddings: Tensor, texts: Ragged) -> np.ndarray:
        """Return the highest cosine between each row's anchor and its `texts`, or `-inf` if it has none."""
        maxima, rows = np.full(len(texts), -np.inf), texts.list_indices
        np.maximum.at(maxima, rows, compute_cosines(embeddings, self.tokenized.anchors[rows], texts.values))
        return maxima

    def score_resample(self, units: np.ndarray, indices: np.ndarray) -> float:
        """Return the main metric of the queries at `indices`."""
        return float(units[indices].mean())

    def score_examples(self, units: np.ndarray) -> np.ndarray:
        """Return each query's nDCG."""
        return units


def _split_into_blocks(query_count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(query_count), ceil(query_count / 1024))


Task = PairTask | RetrievalTask


def create_task(tokenized: TokenizedDataset) -> Task | None:
    """Return the task of a dataset, or None if it has no similarity labels, as with single texts."""
    positives, negatives = tokenized.positives, tokenized.negatives
    if not np.isnan(tokenized.scores).all():
        return PairTask(tokenized.anchors, positives.values, tokenized.scores, binary=False)
    distinct_scores = [set(tokenized.read_list_values(name)) for name in ("positive_scores", "negative_scores")]
    if distinct_scores == [{1}, {0}] and not len(tokenized.corpora[0]):
        anchors = tokenized.anchors[np.append(positives.list_indices, negatives.list_indices)]
        labels = np.repeat([1.0, 0.0], [len(positives.values), len(negatives.values)])
        return PairTask(anchors, np.append(positives.values, negatives.values), labels, binary=True)
    if not len(positives.values) and (tokenized.classes < 0).all():
        return None
    task = RetrievalTask(tokenized)
    return task if len(task.left_ids) else None
