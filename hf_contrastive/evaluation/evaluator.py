"""Evaluation of one model on one dataset."""

from pathlib import Path

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from ..cache import compute_digest
from ..data.tokenized_dataset import PromptedDataset, TokenizedDataset
from ..distributed import SINGLE_PROCESS, DistributedContext
from ..embedder import Embedder
from ..loading.beir import BeirCorpus
from ..schema.canonical import get_metadata
from .embeddings import DatasetEncoder
from .tasks import EvaluationResult, compute_cosines, create_task

_UNIFORMITY_PAIR_COUNT = 20_000


class Evaluator:
    """Tokenizes `dataset` once, and evaluates the current weights of `embedder` on it at each call."""

    def __init__(
        self, dataset: PromptedDataset, embedder: Embedder, distributed: DistributedContext = SINGLE_PROCESS
    ) -> None:
        metadata = get_metadata(dataset.rows)
        self.embedder, self.distributed = embedder, distributed
        corpora = [BeirCorpus(Path(metadata.corpus))] if metadata and metadata.corpus else []
        self.tokenized = tokenized = TokenizedDataset([dataset], embedder.tokenize, corpora)
        self.task = create_task(tokenized)
        # An anchor is also encoded as a document if its row has a class or no positive.
        anchor_documents = tokenized.anchor_document_ids[(tokenized.positives.lengths == 0) | (tokenized.classes >= 0)]
        documents = (tokenized.positives.values, tokenized.negatives.values, *tokenized.corpora, anchor_documents)
        self._text_ids = np.union1d(tokenized.anchors, np.concatenate(documents))

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the tokenized data, under which checkpoints store the base model's result."""
        tokenized, positive_ids = self.tokenized, self.tokenized.positives.values
        arrays = (tokenized.token_hashes, tokenized.anchors, positive_ids, tokenized.scores, tokenized.classes)
        return compute_digest(chunks=(array.tobytes() for array in arrays))

    def encode_texts(self) -> Tensor:
        """Return embeddings indexed by text ID. Texts that neither the task nor the loss uses get zeros."""
        text_ids, canonical_ids = self._text_ids, self.tokenized.canonical_ids
        encoded = DatasetEncoder(self.tokenized, self.embedder, self.distributed)(text_ids)
        embeddings = encoded.new_zeros(len(canonical_ids), encoded.shape[1])
        embeddings[text_ids] = embeddings[canonical_ids[text_ids]] = encoded  # type: ignore[index]
        return embeddings

    def evaluate(self, embeddings: Tensor | None = None) -> EvaluationResult:
        """Compute all metrics from `embeddings`, which are indexed by text ID. By default, encode the texts first."""
        from .metrics import Alignment, Uniformity  # Deferred: the `evaluate` package imports slowly.

        embeddings = self.encode_texts() if embeddings is None else embeddings
        result = EvaluationResult({}, units=np.zeros(0), positive=np.zeros(0), negative=np.zeros(0))
        if self.task:
            result, main_metric = self.task.evaluate(embeddings), self.task.main_metric
            for embedding_dim in self.embedder.settings.matryoshka_dims:
                if embedding_dim < embeddings.shape[1]:
                    truncated = self.task.evaluate(F.normalize(embeddings[:, :embedding_dim], dim=-1))
                    result.metrics[f"{main_metric}_dim{embedding_dim}"] = truncated.metrics[main_metric]
        if len(result.positive):
            result.metrics |= Alignment().compute(predictions=result.positive.tolist())
        if (count := len(self._text_ids)) > 1:
            # An offset of at least 1 never pairs a text with itself.
            indices, offsets = np.random.default_rng(0).integers([[0], [1]], count, (2, _UNIFORMITY_PAIR_COUNT))
            cosines = compute_cosines(embeddings, self._text_ids[indices], self._text_ids[(indices + offsets) % count])
            result.metrics |= Uniformity().compute(predictions=cosines.tolist())
        return result
