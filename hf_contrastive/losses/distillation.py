"""Knowledge distillation from teacher scores."""

import torch
from torch import Tensor, nn

from ..errors import ContrastiveError
from .embedding_batch import EmbeddingBatch
from .info_nce import check_temperature

# Finite, so that a row without teacher scores gives a zero divergence instead of NaN.
_MASKED_LOGIT = -1e30


class DistillationLoss(nn.Module):
    """The mean of KL(teacher || model) over each row's target and true negatives that have a teacher score.

    Args:
        temperature: The divisor of the cosine similarities.
        teacher_temperature: The divisor of the teacher scores.

    Raises:
        ContrastiveError: If a temperature is not positive, or a batch has no teacher scores.
    """

    def __init__(self, temperature: float = 0.05, teacher_temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = check_temperature(temperature)
        self.teacher_temperature = check_temperature(teacher_temperature, "teacher_temperature")

    def forward(self, batch: EmbeddingBatch) -> Tensor:
        if (teacher_scores := batch.teacher_scores) is None:
            raise ContrastiveError("DistillationLoss needs the columns pos_scores and neg_scores; the batch has none.")
        slots, scored_slots = batch.pair_indices.get_slot_indices(), batch.pair_indices.scored_slots
        anchors = batch.anchor.index_select(0, scored_slots // slots.shape[1])
        values = (anchors * batch.candidates.index_select(0, slots.take(scored_slots))).sum(-1)
        cosines = values.new_full((slots.numel(),), -torch.inf).index_copy(0, scored_slots, values).view_as(slots)
        is_skipped = cosines.isneginf() | teacher_scores.isnan() | teacher_scores[:, :1].isnan()
        teacher = (teacher_scores / self.teacher_temperature).masked_fill(is_skipped, _MASKED_LOGIT).log_softmax(1)
        student = (cosines / self.temperature).masked_fill(is_skipped, _MASKED_LOGIT).log_softmax(1)
        return (teacher.exp() * (teacher - student)).sum() / len(batch)
