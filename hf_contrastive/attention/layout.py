"""The layout of texts that are packed into one sequence."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.sym_node import DynamicInt

from ..ragged import Ragged
from ..transfer import copy_to_device

# FlashAttention processes up to this many tokens per tile, so a lower bound would save nothing.
_MIN_MAX_LENGTH = 128


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class GroupPadding(NamedTuple):
    token_indices: Tensor  # [texts, length] into the group's tokens
    mask: Tensor  # [texts, length] False for padding
    unpadding_indices: Tensor  # the flat indices at which `mask` is True


class LengthGroup(NamedTuple):
    """Consecutive texts that attention processes as one batch."""

    text_count: int
    length: int
    token_count: int
    padding: GroupPadding | None


class PackedLayout:
    """Passed through the model's keyword arguments to `compute_packed_attention`.

    A CPU is bound by arithmetic, so its groups hold texts of equal length. An accelerator is bound by kernel launches,
    so it uses a variable-length kernel, or else a few groups that are padded inside attention.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device, use_cpu_kernels: bool, static: bool = False) -> None:
        """With `static`, attention depends only on `cu_seqlens` and the shapes, so a recorded pass can be replayed."""
        self.lengths, self.device, self.use_cpu_kernels, self.is_static = lengths, device, use_cpu_kernels, static
        self.token_count, self.longest = int(lengths.sum()), int(lengths.max())
        # cuDNN builds a plan per text count and maximum length, so both are rounded up, the count with empty texts.
        self.max_length = DynamicInt(max(_MIN_MAX_LENGTH, round_up_to_power_of_two(self.longest)))
        empty_count = 0 if use_cpu_kernels else round_up_to_power_of_two(len(lengths)) - len(lengths)
        self.cu_seqlens = copy_to_device(np.pad(lengths, (1, empty_count)).cumsum(dtype=np.int32), device)
        self.text_count = len(lengths)
        self.attention_calls: list[nn.Module] | None = None  # set to a list to record the calling modules
        self._cache: dict[Hashable, Any] = {}

    @property
    def offsets(self) -> Tensor:
        """Where each text starts, then the token count."""
        return self.cu_seqlens[: self.text_count + 1]

    def drop_host_lengths(self) -> None:
        """Remove the host's lengths from a layout whose `cu_seqlens` will be overwritten."""
        self.lengths, self._cache = self.lengths[:0], {}
        vars(self).pop("groups", None)

    @cached_property
    def groups(self) -> list[LengthGroup]:
        if not len(self.lengths):
            raise RuntimeError("the model has no variable-length attention kernel in this precision")
        lengths = self.lengths[self.lengths > 0]
        keys = lengths if self.use_cpu_kernels else np.ceil(np.log2(lengths))
        return [self._create_group(run) for run in np.split(lengths, np.flatnonzero(np.diff(keys)) + 1)]

    def get_cached(self, key: Hashable, create: Callable[[], Any]) -> Any:
        """Return a value that the first layer creates and all layers share."""
        if key not in self._cache:
            self._cache[key] = create()
        return self._cache[key]

    def _create_group(self, lengths: np.ndarray) -> LengthGroup:
        token_count, padding = int(lengths.sum()), None
        if lengths.min() < lengths.max():
            indices, mask = Ragged.from_lengths(np.arange(token_count), lengths).to_padded(0)
            padding = GroupPadding(*(copy_to_device(a, self.device) for a in (indices, mask, np.flatnonzero(mask))))
        return LengthGroup(len(lengths), int(lengths.max()), token_count, padding)
