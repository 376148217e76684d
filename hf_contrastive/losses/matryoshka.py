"""Matryoshka representation learning (Kusupati et al., 2022)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from .embedding_batch import EmbeddingBatch, LossFunction, find_modules


class MatryoshkaLoss(nn.Module):
    """The sum of `loss` over the full embeddings and their renormalized prefixes. `matryoshka_dims` applies it.

    Args:
        loss: Any loss on an `EmbeddingBatch`.
        dimensions: The lengths of the prefixes.
    """

    def __init__(self, loss: LossFunction, dimensions: Sequence[int]) -> None:
        super().__init__()
        self.loss, self.dimensions = loss, dimensions
        # `loss` may be a bound method of a module, whose parameters must be found.
        self.inner_modules = nn.ModuleList([] if isinstance(loss, nn.Module) else find_modules([loss]))

    def forward(self, batch: EmbeddingBatch) -> Tensor:
        dimensions = sorted({batch.pooled.shape[1], *self.dimensions}, reverse=True)
        return torch.stack([self.loss(replace(batch, pooled=batch.pooled[:, :size])) for size in dimensions]).sum(0)
