"""CoSENT (Su, 2022), the loss for scored pairs."""

import torch
from torch import Tensor, nn

from ..errors import ContrastiveError
from .embedding_batch import EmbeddingBatch
from .info_nce import check_temperature


class CoSENTLoss(nn.Module):
    """log(1 + the sum, over pairs i with a higher score than j, of exp((cosine_j - cosine_i) / `temperature`)).

    Args:
        temperature: The divisor of the cosine similarities.

    Raises:
        ContrastiveError: If `temperature` is not positive, or a batch has no scores.
    """

    def __init__(self, temperature: float = 0.05) -> None:
        super().__init__()
        self.temperature = check_temperature(temperature)

    def forward(self, batch: EmbeddingBatch) -> Tensor:
        if (scores := batch.pair_indices.scores) is None:
            raise ContrastiveError("CoSENTLoss needs scored pairs, but the batch has no scores. Use InfoNCELoss.")
        return compute_cosent_loss((batch.anchor * batch.positive).sum(-1) / self.temperature, scores)


def compute_cosent_loss(logits: Tensor, scores: Tensor) -> Tensor:
    scores, order = scores.sort(stable=True)
    logits = logits.index_select(0, order)
    # After sorting, the pairs with a lower score form a prefix, so a cumulative sum replaces the B x B matrix.
    lower_counts = torch.searchsorted(scores, scores)
    terms = logits.logcumsumexp(0).index_select(0, (lower_counts - 1).clamp(min=0)) - logits
    return torch.cat([terms.new_zeros(1), terms.masked_fill(lower_counts == 0, -torch.inf)]).logsumexp(0)
