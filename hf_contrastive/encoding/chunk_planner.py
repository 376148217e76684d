"""Planning the chunks of a training step within the memory budget, identically on all ranks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from ..attention.layout import round_up_to_power_of_two
from ..distributed import SINGLE_PROCESS, DistributedContext
from ..models.backbone import get_device
from ..ragged import Ragged
from .backends import EncodingBackend
from .chunking import get_max_unpadded_tokens, get_preferred_chunk_tokens, split_into_chunks
from .free_memory import get_free_memory
from .memory_budget import MemoryBudget, MemoryCosts


@dataclass
class ChunkPlanner:
    model: nn.Module
    max_length: int
    encode_probe: Callable[[list[int]], Tensor]
    max_tokens: int | None = None  # the user's limit on the tokens whose activations are held at once
    resumed_chunk_tokens: int | None = None
    budget: MemoryBudget | None = None  # measured at the first step

    def get_inference_chunk_tokens(self) -> int:
        if self.budget:
            return self.budget.chunk_tokens
        return self.max_tokens or get_preferred_chunk_tokens(get_device(self.model)) // 2

    def plan_chunks(
        self,
        texts: Ragged,
        backend: EncodingBackend,
        distributed: DistributedContext = SINGLE_PROCESS,
        static: bool = False,
    ) -> tuple[list[np.ndarray], int]:
        """Return the text indices of this rank's chunks, and how many chunks retain their activations.

        Both counts are equal on all ranks, so that their collectives match. A rank with fewer chunks gets empty ones.
        """
        self.budget = budget = self.budget or self._fit_budget(texts, backend.is_packed, distributed)
        lengths = texts.lengths
        max_tokens = get_max_unpadded_tokens(budget.chunk_tokens) if static else budget.chunk_tokens
        plans = [
            [shard[chunk] for chunk in split_into_chunks(lengths[shard], max_tokens, backend.max_length_ratio)]
            for shard in distributed.shard_texts(texts)
        ]
        chunk_count = max(map(len, plans))
        plans = [[np.zeros(0, int)] * (chunk_count - len(plan)) + plan for plan in plans]
        sizes = [[backend.count_tokens(lengths[chunk]) if len(chunk) else 0 for chunk in plan] for plan in plans]
        return plans[distributed.rank], min(map(budget.count_retained_chunks, sizes))

    def reduce_budget(self, lengths: np.ndarray, retained_count: int) -> bool:
        """Lower the budget after texts of these `lengths` ran out of memory. Return False if that is impossible."""
        assert self.budget
        chunk_tokens = min(self.budget.chunk_tokens, round_up_to_power_of_two(int(lengths.sum())))
        if retained_count > 1:
            self.budget = replace(self.budget, activation_bytes=0)
        elif chunk_tokens > lengths.max():
            self.budget = replace(self.budget, activation_bytes=0, chunk_tokens=chunk_tokens // 2)
        return retained_count > 1 or bool(chunk_tokens > lengths.max())

    def has_graph_memory(self, token_count: int) -> bool:
        """A capture needs the activations once eagerly and once in the graphs' pool, which never shrinks."""
        assert self.budget
        costs = self.budget.costs
        return costs.fixed_bytes + 2 * costs.estimate_activations([token_count]) < get_free_memory(
            get_device(self.model)
        )

    def _fit_budget(self, texts: Ragged, is_packed: bool, distributed: DistributedContext) -> MemoryBudget:
        device, longest = get_device(self.model), int(texts.lengths.max())
        longest = longest if is_packed else min(self.max_length, 2 * longest)
        costs = MemoryCosts.measure_model(self.model, self.encode_probe, is_packed, longest)
        if self.max_tokens:
            return MemoryBudget(costs, 0, self.max_tokens)
        (free_bytes,) = distributed.all_reduce_min([get_free_memory(device)])
        budget = MemoryBudget.from_free_memory(costs, free_bytes, device, len(texts))
        return replace(budget, chunk_tokens=self.resumed_chunk_tokens or budget.chunk_tokens)
