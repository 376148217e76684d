"""InfoNCE for a custom training loop."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import ContrastiveError
from .embedding_batch import EmbeddingBatch
from .info_nce import InfoNCELoss
from .pair_indices import FalseNegatives, PairIndices


def info_nce_loss(
    anchor: Tensor,
    positive: Tensor,
    negatives: Tensor | None = None,
    *,
    temperature: float = 0.05,
    in_batch: bool = True,
    symmetric: bool = False,
    pairing: PairIndices | None = None,
) -> Tensor:
    """Compute the mean cross-entropy of cosine / `temperature`, in at least float32.

    Args:
        anchor: `[B, D]`.
        positive: `[B, D]`, the target of each anchor.
        negatives: `[B, N, D]`.
        temperature: The divisor of the cosine similarities.
        in_batch: Score each anchor against all positives and negatives. If False, only against those of its row.
        symmetric: Average with the loss of each positive against all anchors.
        pairing: `batch["pairing"]` from `ContrastiveDataCollator`, which deduplicates texts and masks false negatives
            and empty negative slots. Without it, every embedding counts as a distinct text.

    Returns:
        The scalar loss.

    Raises:
        ContrastiveError: If the shapes do not match each other or `pairing`, or the options leave no negatives.
    """
    loss = InfoNCELoss(temperature, symmetric)
    if negatives is None:
        negatives = anchor.new_zeros(len(anchor), 0, anchor.shape[-1])
    if not (len(anchor) and negatives.ndim == 3 and anchor.shape == positive.shape == negatives.shape[::2]):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (anchor, positive, negatives))
        raise ContrastiveError(f"`anchor`, `positive`, `negatives` must be [B, D], [B, D], [B, N, D], got {shapes}.")
    pairs = (_pair_distinct_texts(*negatives.shape[:2]) if pairing is None else pairing).to(anchor.device)
    if pairs.scores is not None:
        raise ContrastiveError("`pairing` holds scored pairs, which are not all positives. Use ContrastiveTrainer.")
    if pairs.negative_mask.shape != negatives.shape[:2]:
        shapes = f"[B, N] = {list(pairs.negative_mask.shape)}, but `negatives` has {list(negatives.shape[:2])}"
        raise ContrastiveError(f"`pairing` has {shapes}. Pass the embeddings of the same batch.")
    dtype = torch.promote_types(anchor.dtype, torch.float32)
    anchor, slots = anchor.to(dtype), torch.cat([positive[:, None].to(dtype), negatives.to(dtype)], 1)
    if in_batch:
        slot_indices = pairs.get_slot_indices().flatten()
        positions = torch.arange(len(slot_indices), device=anchor.device)
        first_slots = slot_indices.new_zeros(len(pairs.candidate_ids))
        first_slots.scatter_reduce_(0, slot_indices, positions, "amin", include_self=False)
        return loss(EmbeddingBatch(torch.cat([anchor[pairs.anchor_rows], slots.flatten(0, 1)[first_slots]]), pairs))
    if symmetric:
        raise ContrastiveError("`symmetric=True` scores each positive against all anchors, so it needs in_batch=True.")
    if not negatives.shape[1]:
        raise ContrastiveError("`in_batch=False` with no negatives leaves nothing to score against. Pass `negatives`.")
    logits = (F.normalize(anchor, dim=-1)[:, None] * F.normalize(slots, dim=-1)).sum(-1) / temperature
    offsets = logits.new_full((logits.numel(),), -torch.inf).index_fill_(0, pairs.scored_slots, 0)
    return -(logits + offsets.view_as(logits)).log_softmax(1)[:, 0].mean()


def _pair_distinct_texts(row_count: int, negative_count: int) -> PairIndices:
    rows, slots = torch.arange(row_count), torch.arange(row_count * (1 + negative_count))
    targets, negatives = slots.view(row_count, -1).split([1, negative_count], 1)
    false_negatives = FalseNegatives(rows[:, None], slots, rows[:0], rows[:0], row_count)
    is_filled, text_ids = negatives >= 0, slots.numpy()
    return PairIndices(rows, rows, targets[:, 0], negatives, is_filled, slots, false_negatives, text_ids, rows.numpy())
