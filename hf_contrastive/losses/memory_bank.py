"""The memory bank: candidate embeddings from earlier steps, used as extra negatives until they are stale."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..transfer import copy_to_device
from .embedding_batch import BankNegatives, EmbeddingBatch
from .pair_indices import ALL, FalseNegatives

_EMPTY = -1
# The keys of the saved state, and the arrays that they hold.
_HOST_ARRAYS = {"texts": "text_ids", "sources": "dataset_indices", "steps": "steps"}


class MemoryBank(nn.Module):
    """A FIFO queue of distinct texts, identical on every rank. The host assigns slots; the device tracks validity.

    Each step also stores the embeddings of fixed probe texts. The drift of that step's entries is the cosine distance
    that the probes have moved since, relative to the distance between them.
    """

    def __init__(
        self,
        embeddings: Tensor,
        hard_ratio: float,
        max_drift: float,
        warmup_steps: int,
        encode_probe: Callable[[], Tensor],
        find_false_negatives: Callable[[np.ndarray, np.ndarray], FalseNegatives],
    ) -> None:
        """`embeddings` is the zeroed `[size, D]` storage. `find_false_negatives` takes row indices and text IDs."""
        super().__init__()
        self.embeddings, self.hard_ratio = embeddings, hard_ratio
        self.max_drift, self.warmup_steps = max_drift, warmup_steps
        self.encode_probe, self.find_false_negatives = encode_probe, find_false_negatives
        self.is_valid = embeddings.new_zeros(len(embeddings), dtype=torch.bool)
        self.text_ids, self.dataset_indices, self.steps = np.full((3, len(embeddings)), _EMPTY)
        self.probes: dict[int, Tensor] = {}
        self._last_call: tuple[object, BankNegatives | None] | None = None
        self.pushed_count, self.stale_count = 0, embeddings.new_zeros((), dtype=torch.long)

    def forward(self, batch: EmbeddingBatch) -> EmbeddingBatch:
        """Return `batch` with the bank's negatives, and enqueue its candidates."""
        if batch.pair_indices.scores is not None or batch.step < self.warmup_steps:
            return batch
        if self._last_call and self._last_call[0] is batch.pair_indices:  # The step is being redone.
            return replace(batch, bank_negatives=self._last_call[1])
        # Averaged, so that rounding cannot make the ranks disagree on which entries are stale.
        probe = batch.distributed.all_reduce_sum(self.encode_probe()) / batch.distributed.world_size
        self._invalidate_stale_entries(probe)
        negatives = self._select_negatives(batch)
        self._enqueue_candidates(batch, probe)
        self._last_call = batch.pair_indices, negatives
        return replace(batch, bank_negatives=negatives)

    def _invalidate_stale_entries(self, probe: Tensor) -> None:
        if self.probes:
            drifts = 1 - (torch.stack(list(self.probes.values())) * probe).sum(-1).mean(-1)
            probe_indices = copy_to_device(np.searchsorted(list(self.probes), self.steps), probe.device)
            is_stale = self.is_valid & (drifts > self.max_drift * probe.var(0).sum())[probe_indices]
            self.is_valid &= ~is_stale
            self.stale_count += is_stale.sum()

    def _select_negatives(self, batch: EmbeddingBatch) -> BankNegatives | None:
        pairs, device = batch.pair_indices, self.embeddings.device
        is_eligible = (self.dataset_indices == pairs.dataset_index) & ~np.isin(self.text_ids, pairs.candidate_ids)
        if not len(slots := np.flatnonzero(is_eligible)):
            return None
        false_negatives = self.find_false_negatives(pairs.row_indices, self.text_ids[slots]).to(device)
        indices = copy_to_device(slots, device)
        top_k = max(1, round(len(pairs.candidate_ids) * self.hard_ratio / (1 - self.hard_ratio)))
        embeddings, is_invalid = self.embeddings[indices], ~self.is_valid[indices]
        return BankNegatives(embeddings, lambda rows: false_negatives.get_mask(rows, ALL) | is_invalid, top_k)

    def _enqueue_candidates(self, batch: EmbeddingBatch, probe: Tensor) -> None:
        pairs, device = batch.pair_indices, self.embeddings.device
        text_ids = pairs.candidate_ids[: len(self.text_ids)]
        embeddings = batch.pooled.detach()[len(pairs.anchor_rows) :][: len(text_ids)]
        duplicates = np.flatnonzero(np.isin(self.text_ids, text_ids))
        self.text_ids[duplicates] = self.dataset_indices[duplicates] = self.steps[duplicates] = _EMPTY
        slots = np.argsort(self.steps, kind="stable")[: len(text_ids)]
        self.text_ids[slots], self.dataset_indices[slots], self.steps[slots] = text_ids, pairs.dataset_index, batch.step
        indices = copy_to_device(slots, device)
        self.is_valid.index_fill_(0, copy_to_device(duplicates, device), False)
        # A step that overflows under fp16 is skipped, and must not leave non-finite entries.
        self.is_valid.index_copy_(0, indices, embeddings.isfinite().all(1))
        self.embeddings.index_copy_(0, indices, embeddings.nan_to_num(0, 0, 0))
        self.pushed_count += len(text_ids)
        probes = self.probes | {batch.step: probe}
        self.probes = {step: probes[step] for step in np.unique(self.steps).tolist() if step != _EMPTY}

    def get_extra_state(self) -> dict[str, Any]:
        slots = torch.from_numpy(np.flatnonzero(self.text_ids != _EMPTY))
        return {key: torch.tensor(getattr(self, name))[slots] for key, name in _HOST_ARRAYS.items()} | {
            "places": slots,
            "vectors": self.embeddings[slots].cpu(),
            "is_valid": self.is_valid[slots].cpu(),
            "probes": {step: probe.cpu() for step, probe in self.probes.items()},
            "counts": (self.pushed_count, int(self.stale_count)),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        slots = state["places"]
        for key, name in _HOST_ARRAYS.items():
            getattr(self, name)[slots.numpy()] = state[key].numpy()
        self.embeddings[slots] = state["vectors"].to(self.embeddings)
        self.is_valid[slots] = state["is_valid"].to(self.is_valid)
        self.probes = {step: probe.to(self.embeddings) for step, probe in sorted(state["probes"].items())}
        self.pushed_count = state["counts"][0]
        self.stale_count.fill_(state["counts"][1])
