"""The index tensors that define which embeddings of a step are scored against each other."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..transfer import TensorContainer

ALL = slice(None)


@dataclass(frozen=True)
class FalseNegatives(TensorContainer):
    """The relation "this document is a known positive or the text of this row's anchor", stored in linear memory.

    It holds when the row and the document share a group. There is one group per distinct anchor and one per class.
    """

    row_groups: Tensor  # [B, K], padded by repeating a group
    document_indices: Tensor  # the index of each document among the distinct documents
    member_documents: Tensor  # with `member_groups`, the (distinct document, group) memberships
    member_groups: Tensor
    group_count: int

    def get_mask(self, rows: Tensor | slice, documents: Tensor | slice) -> Tensor:
        """Expand one tile of the relation to a boolean `[rows, documents]` matrix, with no device-to-host read."""
        groups, columns = self.row_groups[rows], self.document_indices[documents]
        group_slots = _assign_slots(groups.flatten(), self.group_count)
        column_slots = _assign_slots(columns, len(self.document_indices))
        table = torch.zeros(groups.numel() + 1, len(columns) + 1, dtype=torch.bool, device=groups.device)
        cells = group_slots[self.member_groups] * table.shape[1] + column_slots[self.member_documents]
        table.view(-1).index_fill_(0, cells, True)
        return table[group_slots[groups]].any(1).index_select(1, column_slots[columns])


def _assign_slots(ids: Tensor, id_count: int) -> Tensor:
    """Map each ID below `id_count` to one of its indices in `ids`, or to the unused slot `len(ids)`."""
    return ids.new_full((id_count,), len(ids)).scatter_(0, ids, torch.arange(len(ids), device=ids.device))


@dataclass(frozen=True)
class PairIndices(TensorContainer):
    """The structure of a step of B rows. Its embeddings are the A distinct anchors, then the C candidates."""

    anchor_indices: Tensor  # [B] into the embeddings
    anchor_rows: Tensor  # [A] the first row of each distinct anchor
    target_indices: Tensor  # [B] into the candidates
    negative_indices: Tensor  # [B, N] into the candidates; an empty slot repeats the target
    negative_mask: Tensor  # [B, N] True where a slot is filled
    scored_slots: Tensor  # flat indices into [B, 1 + N]: the targets, and the distinct true negatives of each row
    false_negatives: FalseNegatives  # its documents are the C candidates, then the text of each row's anchor
    candidate_ids: np.ndarray  # [C] text IDs in the tokenized dataset
    row_indices: np.ndarray  # [B] in the tokenized dataset
    dataset_index: int = 0
    scores: Tensor | None = None  # [B] for scored pairs
    class_ids: Tensor | None = None  # [B] for class-labelled texts
    teacher_scores: Tensor | None = None  # [B, 1 + N], NaN where missing

    def __len__(self) -> int:
        return len(self.anchor_indices)

    def get_slot_indices(self) -> Tensor:
        """Return the candidate index of each row's target and negatives, `[B, 1 + N]`."""
        return torch.cat([self.target_indices[:, None], self.negative_indices], 1)

    def mask_candidates(self, rows: slice = ALL) -> Tensor:
        """Return True where an anchor is not scored against a candidate."""
        mask = self.false_negatives.get_mask(rows, slice(len(self.candidate_ids)))
        return mask.scatter_(1, self.target_indices[rows, None], False)

    def mask_reverse(self, rows: slice) -> Tensor:
        """Return True where a row's target is a false negative for the anchor of another row."""
        mask = self.false_negatives.get_mask(ALL, self.target_indices[rows]).T
        mask.diagonal(rows.start).fill_(False)
        return mask

    def mask_anchor_pairs(self, rows: slice) -> Tensor:
        """Return True where two anchors are equal or positives of each other, or share the row's target."""
        get_mask, anchor_rows = self.false_negatives.get_mask, self.anchor_rows
        anchor_texts = torch.arange(len(self), device=anchor_rows.device) + len(self.candidate_ids)
        reverse = get_mask(anchor_rows, anchor_texts[rows]) | get_mask(anchor_rows, self.target_indices[rows])
        return get_mask(rows, anchor_texts[anchor_rows]) | reverse.T

    def mask_candidate_pairs(self, rows: slice) -> Tensor:
        """Return True where a candidate is masked for the row's anchor, or is one of the row's texts."""
        return self.mask_candidates(rows).scatter_(1, self.get_slot_indices()[rows], True)

    def has_negatives(self) -> bool:
        """Return whether any anchor has a negative. This reads the tensors, so call it before `to(device)`."""
        if self.scores is not None:
            return bool(self.scores.max() > self.scores.min())
        groups = self.false_negatives
        largest_group = np.bincount(groups.member_groups.numpy(), minlength=1).max()
        if groups.row_groups.shape[1] * largest_group + 1 < len(self.candidate_ids):  # No row can mask them all.
            return True
        masks = (self.mask_candidates(slice(start, start + 256)) for start in range(0, len(self), 256))
        return any(mask.count_nonzero() < mask.numel() - len(mask) for mask in masks)
