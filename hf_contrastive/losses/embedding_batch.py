"""The input of every loss."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from ..distributed import SINGLE_PROCESS, DistributedContext
from .pair_indices import PairIndices


class BankNegatives(NamedTuple):
    """Embeddings from earlier steps, of which each anchor is scored against its `top_k` most similar unmasked ones."""

    embeddings: Tensor
    get_mask: Callable[[slice], Tensor]
    top_k: int


@dataclass(frozen=True, eq=False)
class EmbeddingBatch:
    """The embeddings of one optimizer step, over all chunks, accumulation steps and processes.

    The step has B rows, at most N negatives per row and C distinct candidates. Its embeddings have D dimensions; they
    are float32, have unit length and carry gradient. The trainer creates the batch, and each property is computed on
    first use.

    Args:
        pooled: The unnormalized embeddings of the distinct anchors, then of the candidates.
        pair_indices: The structure of the step.
        dataset_name: The name of the dataset that the rows come from; empty if there is one unnamed dataset.
        step: The number of the optimizer step, counted from 1.
        distributed: The processes that share the step.
        projection: A training-only layer that is applied before normalization.
        bank_negatives: Extra negatives from the memory bank.
        statistics: The list to which `InfoNCELoss` appends its `LossStatistics` for the log.
    """

    pooled: Tensor
    pair_indices: PairIndices
    dataset_name: str = ""
    step: int = 0
    distributed: DistributedContext = SINGLE_PROCESS
    projection: Callable[[Tensor], Tensor] | None = None
    bank_negatives: BankNegatives | None = None
    statistics: list[Tensor] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.pair_indices)

    def normalize_embeddings(self, pooled: Tensor) -> Tensor:
        """Truncate `pooled` to this batch's dimension, apply `projection`, and scale to unit length."""
        pooled = pooled[:, : self.pooled.shape[1]]
        return F.normalize(pooled if self.projection is None else self.projection(pooled), dim=-1)

    @cached_property
    def embeddings(self) -> Tensor:
        """The distinct anchors, then the candidates."""
        return self.normalize_embeddings(self.pooled)

    @cached_property
    def anchor(self) -> Tensor:
        """`[B, D]`: the anchor of each row."""
        return self.embeddings.index_select(0, self.pair_indices.anchor_indices)

    @cached_property
    def candidates(self) -> Tensor:
        """`[C, D]`: the distinct texts among the targets and negatives."""
        return self.embeddings[len(self.pair_indices.anchor_rows) :]

    @cached_property
    def positive(self) -> Tensor:
        """`[B, D]`: the target of each row."""
        return self.candidates.index_select(0, self.target_indices)

    @cached_property
    def negative(self) -> Tensor:
        """`[B, N, D]`: the negatives of each row. An empty slot repeats the row's target."""
        return F.embedding(self.negative_indices, self.candidates)

    @property
    def negative_mask(self) -> Tensor:
        """`[B, N]`: True where a slot of `negative` is filled."""
        return self.pair_indices.negative_mask

    @property
    def target_indices(self) -> Tensor:
        """`[B]`: the index of each row's target in `candidates`."""
        return self.pair_indices.target_indices

    @property
    def negative_indices(self) -> Tensor:
        """`[B, N]`: the index of each slot of `negative` in `candidates`."""
        return self.pair_indices.negative_indices

    @cached_property
    def candidate_mask(self) -> Tensor:
        """`[B, C]`: True for a row's target and its true negatives, False for its false negatives."""
        return ~self.pair_indices.mask_candidates()

    @property
    def labels(self) -> Tensor | None:
        """`[B]`: the float scores of scored pairs or the integer IDs of classes; otherwise None."""
        return self.pair_indices.class_ids if self.pair_indices.scores is None else self.pair_indices.scores

    @property
    def teacher_scores(self) -> Tensor | None:
        """`[B, 1 + N]`: the teacher's scores of the target and the negatives, NaN where missing; or None."""
        return self.pair_indices.teacher_scores


LossFunction = Callable[[EmbeddingBatch], Tensor]


def find_modules(functions: Iterable[Any]) -> Iterable[nn.Module]:
    """Yield the modules among `functions`, including those behind a bound method or a `partial`."""
    for function in functions:
        if isinstance(function, partial):
            yield from find_modules([function.func, *function.args, *function.keywords.values()])
        elif isinstance(module := getattr(function, "__self__", function), nn.Module):
            yield module
