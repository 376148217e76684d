"""Collectives. Every rank holds all rows of a step, encodes one shard of its texts and gathers the other shards."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch import distributed as dist

from .errors import ContrastiveError
from .ragged import Ragged
from .transfer import copy_to_device


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    device: torch.device | None = None

    def get_shard(self, items: np.ndarray) -> np.ndarray:
        return items[self.rank :: self.world_size]

    def shard_texts(self, texts: Ragged) -> list[np.ndarray]:
        """Return the text indices of every rank. Round-robin in order of length balances the token counts."""
        if self.world_size > 1:
            self._check_same_texts(texts)
        order = np.argsort(texts.lengths, kind="stable")
        return [order[rank :: self.world_size].copy() for rank in range(self.world_size)]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum over ranks. The backward pass also sums, which cancels DDP's division by `world_size`."""
        return _AllReduceSum.apply(values) if self.world_size > 1 else values

    def all_reduce_min(self, values: list[int]) -> list[int]:
        """Reduce host integers without synchronizing the device."""
        if self.world_size == 1:
            return values
        dist.all_reduce(result := torch.tensor(values), dist.ReduceOp.MIN, _get_host_group(dist.group.WORLD))
        return result.tolist()

    def run_on_writers[T](self, function: Callable[[], T], is_writer: bool) -> T | None:
        """Call `function` where `is_writer` is set. Every rank returns rank 0's result, or raises any rank's error."""
        if self.world_size == 1:
            return function() if is_writer else None
        result, failure = None, None
        try:
            result = function() if is_writer else None
        except (ContrastiveError, OSError) as error:
            failure = error
        outcomes: list[Any] = [None] * self.world_size
        dist.all_gather_object(outcomes, (result, failure), _get_host_group(dist.group.WORLD))
        if failure := failure or next((error for _, error in outcomes if error), None):
            raise failure
        return outcomes[0][0]

    def gather_rows(self, rows: Tensor, indices: Tensor, row_count: int) -> Tensor:
        """Return all `row_count` rows, of which this rank computed those at `indices`."""
        return self.all_reduce_sum(rows.new_zeros(row_count, rows.shape[1]).index_copy(0, indices, rows))

    def embed(self, encode: Callable[[Ragged], Tensor], texts: Ragged) -> Tensor:
        """Apply `encode` to this rank's shard of `texts`, and return the embeddings of all texts."""
        indices = self.shard_texts(texts)[self.rank]
        # A rank with an empty shard still needs the embedding dimension.
        embeddings = encode(texts.take(indices if len(indices) else np.zeros(1, int)))[: len(indices)]
        return self.gather_rows(embeddings, copy_to_device(indices, embeddings.device), len(texts))

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def _check_same_texts(self, texts: Ragged) -> None:
        digest = xxhash.xxh32_intdigest(texts.values.tobytes())
        lowest, negated_highest = self.all_reduce_min([digest, -digest])
        if lowest != -negated_highest:
            problem = "The processes hold different rows for the same step"
            fix = "Give every process the full dataset in the same order: pass `seed` to shuffle()"
            raise ContrastiveError(f"{problem}. {fix}, and do not shard the dataset yourself.")


SINGLE_PROCESS = DistributedContext()


@cache
def _get_host_group(default_group: Any) -> Any:
    return default_group if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradients[0])
