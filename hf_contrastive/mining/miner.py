"""Hard negative mining: each anchor's most similar texts, excluding likely false negatives."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from ..data.negative_sampling import hash_with_seed
from ..data.positive_groups import KnownPositives, PositiveGroups, build_membership_matrix
from ..data.tokenized_dataset import NegativeLists, TokenizedDataset
from ..errors import create_option_error, format_option
from ..evaluation.embeddings import DatasetEncoder
from ..evaluation.search import search_top_k
from ..evaluation.tasks import compute_cosines
from ..ragged import Ragged, find_indices
from .cross_encoder import CrossEncoder

# With a cross-encoder and no `range_max`, this many candidates are retrieved for each requested negative.
_CANDIDATES_PER_NEGATIVE = 5


@dataclass(frozen=True)
class MiningConfig:
    """The validated options of `mine_hard_negatives`."""

    num_negatives: int = 3
    max_share: float | None = 0.95
    range_min: int = 0
    range_max: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, minimum in (("num_negatives", 1), ("range_min", 0)):
            if type(value := getattr(self, name)) is not int or value < minimum:
                raise create_option_error(name, value, f"an integer of at least {minimum}")
        minimum = self.range_min + self.num_negatives
        if self.range_max is not None and (type(self.range_max) is not int or self.range_max < minimum):
            terms = f"{format_option('range_min')} + {format_option('num_negatives')}"
            raise create_option_error("range_max", self.range_max, f"an integer of at least {minimum} ({terms})")
        if self.max_share is not None and not self.max_share > 0:
            raise create_option_error("max_share", self.max_share, "greater than 0")

    def compute_max_scores(self, positive_scores: np.ndarray) -> np.ndarray:
        """Return the highest allowed negative scores. `abs` keeps the margin's direction for scores below 0."""
        if self.max_share is None or np.isinf(self.max_share):
            return np.full(len(positive_scores), np.inf)
        return positive_scores - abs(positive_scores) * (1 - self.max_share)


@dataclass
class MiningSummary:
    """The counts that are logged after mining."""

    row_count: int
    num_negatives: int
    pool_size: int
    mined_count: int = 0
    incomplete_row_count: int = 0
    excluded_count: int = 0
    too_similar_count: int = 0
    rejected_count: int = 0

    def __str__(self) -> str:
        message = f"Mined {self.mined_count:,} negatives for {self.row_count:,} rows, from {self.pool_size:,} texts."
        if self.incomplete_row_count:
            message += f" {self.incomplete_row_count:,} rows got fewer than {self.num_negatives}, and are kept."
        skipped_counts = {
            "that are known positives, the anchor's own text or existing negatives": self.excluded_count,
            "that score too close to the positive": self.too_similar_count,
            "that the cross-encoder scores too close to the positive": self.rejected_count,
        }
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items() if count)
        return f"{message} Skipped candidates: {reasons}." if reasons else message


class Miner:
    """Mines negatives for the dataset at `dataset_index` of `tokenized`. Rows with equal anchors share one query."""

    def __init__(
        self,
        tokenized: TokenizedDataset,
        known_positives: KnownPositives,
        dataset_index: int,
        config: MiningConfig,
        teacher: CrossEncoder | None,
    ) -> None:
        self.tokenized, self.known_positives, self.config, self.teacher = tokenized, known_positives, config, teacher
        self.rows, self.pool = np.array(tokenized.spans[dataset_index]), tokenized.get_negative_pool(dataset_index)
        anchors = known_positives.anchors[self.rows]
        self.query_ids, first_indices, self.query_of_row = np.unique(anchors, return_index=True, return_inverse=True)
        self.query_rows = self.rows[first_indices]
        self.summary = MiningSummary(len(self.rows), config.num_negatives, len(self.pool))

    def add_negatives(self, lists: NegativeLists, encoder: DatasetEncoder) -> NegativeLists:
        """Return `lists` with the mined negatives appended. A teacher also rescores all existing texts of the rows."""
        candidates = self._retrieve_candidates(encoder)
        negatives, negative_scores, positive_scores = lists
        if self.teacher:
            negative_scores = self._rescore_texts(negatives, negative_scores, encoder)
            positive_scores = self._rescore_texts(self.tokenized.positives, positive_scores, encoder)
            scores, is_selected = self._select_with_teacher(candidates, positive_scores, encoder)
        else:
            scores, is_valid = np.full(candidates.shape, np.nan), candidates >= 0
            is_selected = is_valid & (is_valid.cumsum(1) <= self.config.num_negatives)
        counts = is_selected.sum(1)
        self.summary.mined_count = int(counts[self.query_of_row].sum())
        self.summary.incomplete_row_count = int((counts[self.query_of_row] < self.config.num_negatives).sum())

        def append_selected(existing: np.ndarray, matrix: np.ndarray) -> Ragged:
            selected = Ragged.from_lengths(matrix[is_selected], counts).take(self.query_of_row)
            additions = Ragged.from_list_indices(self.rows[selected.list_indices], selected.values, len(negatives))
            return Ragged(existing, negatives.offsets).concatenate_lists(additions)

        negative_scores = append_selected(negative_scores, scores).values
        return NegativeLists(append_selected(negatives.values, candidates), negative_scores, positive_scores)

    def _retrieve_candidates(self, encoder: DatasetEncoder) -> np.ndarray:
        """Return each query's candidate text IDs in selection order, with -1 for missing candidates."""
        tokenized, config, query_ids = self.tokenized, self.config, self.query_ids
        document_ids, positives = tokenized.canonical_ids[self.pool], self.known_positives.known.take(query_ids)
        text_ids = np.append(document_ids, np.setdiff1d(np.append(positives.values, query_ids), document_ids))
        embeddings, index_of_id = encoder(text_ids), np.zeros(len(tokenized.canonical_ids), int)
        index_of_id[text_ids] = np.arange(len(text_ids))
        query_indices = index_of_id[query_ids]

        # With a teacher, `max_share` applies to the teacher's scores instead of the cosines.
        limits = np.full(len(query_ids), np.inf)
        if not self.teacher:
            cosines = compute_cosines(embeddings, query_indices[positives.list_indices], index_of_id[positives.values])
            np.minimum.at(limits, positives.list_indices, cosines)
            limits = config.compute_max_scores(limits)
        max_scores = torch.as_tensor(limits).to(embeddings)
        negatives = tokenized.negatives.take(self.rows)
        columns = find_indices(document_ids, tokenized.canonical_ids[negatives.values])
        rows, columns = self.query_of_row[negatives.list_indices][columns >= 0], columns[columns >= 0]
        is_listed = build_membership_matrix(rows, columns, (len(query_ids), len(document_ids)))

        def mask_scores(scores: Tensor, queries: slice, documents: slice) -> None:
            groups = PositiveGroups(self.known_positives, self.query_rows[queries])
            is_positive = groups.anchor_groups @ groups.get_document_groups(document_ids[documents]).T
            excluded = (is_positive + is_listed[queries, documents]).nonzero()
            scores[excluded] = -torch.inf
            is_too_similar = scores > max_scores[queries, None]
            scores.masked_fill_(is_too_similar, -torch.inf)
            self.summary.excluded_count += len(excluded[0])
            self.summary.too_similar_count += int(is_too_similar.count_nonzero())

        candidate_count = config.num_negatives * (_CANDIDATES_PER_NEGATIVE if self.teacher else 1)
        depth = config.range_max or config.range_min + candidate_count
        scores, indices = search_top_k(embeddings[query_indices], embeddings[: len(document_ids)], depth, mask_scores)
        candidates = np.where(scores.isfinite().cpu(), self.pool[indices.cpu().numpy()], -1)[:, config.range_min :]
        if config.range_max is None:
            return candidates
        pair_hashes = tokenized.token_hashes[query_ids, None] ^ tokenized.token_hashes[candidates]
        return np.take_along_axis(candidates, hash_with_seed(pair_hashes, config.seed).argsort(1, kind="stable"), 1)

    def _score_pairs(self, rows: np.ndarray, text_ids: np.ndarray, encoder: DatasetEncoder) -> np.ndarray:
        """Return the teacher's logit for the anchor of `rows[i]` with `text_ids[i]`."""
        assert self.teacher
        return self.teacher(self.tokenized, np.stack([self.tokenized.anchors[rows], text_ids], 1), encoder.distributed)

    def _rescore_texts(self, texts: Ragged, scores: np.ndarray, encoder: DatasetEncoder) -> np.ndarray:
        """Return a copy of `scores` with the teacher's logits for this dataset's rows of `texts`."""
        scores, span = scores.copy(), slice(texts.offsets[self.rows[0]], texts.offsets[self.rows[-1] + 1])
        scores[span] = self._score_pairs(texts.list_indices[span], texts.values[span], encoder)
        return scores

    def _select_with_teacher(
        self, candidates: np.ndarray, positive_scores: np.ndarray, encoder: DatasetEncoder
    ) -> tuple[np.ndarray, np.ndarray]:
        """Score candidates in order until each query has enough negatives. Return the logits and the selection mask."""
        positive_logits = Ragged(positive_scores, self.tokenized.positives.offsets).take(self.rows)
        min_positive = np.ones(len(candidates))
        np.minimum.at(min_positive, self.query_of_row[positive_logits.list_indices], expit(positive_logits.values))
        max_scores, logits = self.config.compute_max_scores(min_positive)[:, None], np.full(candidates.shape, np.nan)
        while True:
            is_selected, is_unscored = expit(logits) <= max_scores, np.isnan(logits) & (candidates >= 0)
            is_next = is_unscored & (is_unscored.cumsum(1) <= self.config.num_negatives - is_selected.sum(1)[:, None])
            if not is_next.any():
                self.summary.rejected_count = int((~np.isnan(logits) & ~is_selected).sum())
                return logits, is_selected
            logits[is_next] = self._score_pairs(self.query_rows[is_next.nonzero()[0]], candidates[is_next], encoder)
