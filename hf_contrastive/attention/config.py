"""The attention parameters of one layer."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionConfig:
    scale: float
    dropout: float
    causal: bool
    window: int | None  # the size of the layer's sliding window

    def build_mask(self, length: int, device: torch.device) -> Tensor | None:
        """Return True where a query attends to a key, or None if every query attends to every key."""
        if not self.causal and (self.window is None or self.window >= length):
            return None
        max_distance = min(self.window or length, length) - 1
        mask = torch.ones(length, length, dtype=torch.bool, device=device)
        return mask.tril_(0 if self.causal else max_distance).triu_(-max_distance)
