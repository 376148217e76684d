"""Reproducible dropout. Random bits are slow to generate on CPU, so each mask is a slice of a precomputed table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

# Number of offsets at which a slice can start, and therefore of distinct masks for each dropout probability.
_OFFSET_COUNT = 2**22


@dataclass(frozen=True)
class DropoutMask:
    """A seeded dropout mask with 16 random bits per element, so the probability has a resolution of 1 / 65,536."""

    threshold: int
    seed: int

    @classmethod
    def from_probability(cls, probability: float, seed: int) -> Self:
        return cls(round(probability * 2**16), seed)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.threshold / 2**16) if self.threshold < 2**16 else 0.0

    def get_tensor(self, values: Tensor) -> Tensor:
        """Return a read-only view of the table, shaped like `values`: 1 for kept elements and 0 for dropped ones."""
        table_size = _OFFSET_COUNT + max(_OFFSET_COUNT, 1 << (values.numel() - 1).bit_length())
        table = _build_mask_table(self.threshold, values.dtype, table_size)
        return table.narrow(0, self.seed % _OFFSET_COUNT, values.numel()).view(values.shape)

    def apply_to(self, values: Tensor) -> Tensor:
        return torch.addcmul(values.new_zeros(()), values, self.get_tensor(values), value=self.scale)


@lru_cache(maxsize=6)
def _build_mask_table(threshold: int, dtype: torch.dtype, size: int) -> Tensor:
    """Build the mask table. A shorter table is a prefix of a longer one, so a mask does not depend on `size`."""
    random_bits = np.asarray(np.random.SFC64(0).random_raw(size // 4)).view(np.uint16)
    return torch.from_numpy((random_bits >= threshold).view(np.uint8)).to(dtype)


def draw_seed() -> int:
    """Draw a seed from torch's RNG, so masks follow `manual_seed` and repeat under activation checkpointing."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def fork_rng(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Restore torch's RNG state on exit. If `seed` is given, it determines all random numbers inside the block."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        if seed is not None:
            # The CPU generator reads only the low 32 bits of a seed.
            torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
        yield


def apply_dropout(module: torch.nn.Dropout, values: Tensor) -> Tensor:
    """Apply the dropout of `module` with a table-based mask. This replaces `Dropout.forward`."""
    if not module.training or not module.p:
        return values
    return _Dropout.apply(values, DropoutMask.from_probability(module.p, draw_seed()))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, mask: DropoutMask) -> Tensor:
        ctx.mask = mask
        return mask.apply_to(values)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return ctx.mask.apply_to(grad_outputs[0]), None
