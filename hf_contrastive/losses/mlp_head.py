"""SimCSE's MLP head, applied between pooling and the loss during training only."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class MLPHead(nn.Module):
    def __init__(self, embedding_dim: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(embedding_dim, embedding_dim, generator=generator) * 0.02)
        self.bias = nn.Parameter(torch.zeros(embedding_dim))

    def forward(self, embeddings: Tensor) -> Tensor:
        # Truncated embeddings use a submatrix, so that Matryoshka trains the prefixes that are served.
        size = embeddings.shape[1]
        return F.linear(embeddings, self.weight[:size, :size], self.bias[:size]).tanh()
