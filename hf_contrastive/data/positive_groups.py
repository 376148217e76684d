"""Which texts are known positives of which anchors. All text IDs here are canonical: equal tokens, equal ID."""

from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from ..losses.pair_indices import FalseNegatives
from ..ragged import Ragged, find_indices
from .tokenized_dataset import TokenizedDataset


def build_membership_matrix(members: np.ndarray, groups: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(members), bool), (members, groups)), shape=shape)


class KnownPositives:
    """The positives and classes of every anchor in a dataset."""

    def __init__(self, tokenized: TokenizedDataset) -> None:
        canonical_ids, text_count = tokenized.canonical_ids, len(tokenized.canonical_ids)
        self.anchors = anchors = canonical_ids[tokenized.anchors]
        self.anchor_document_ids = anchor_texts = canonical_ids[tokenized.anchor_document_ids]
        counts, classes = tokenized.positives.lengths, tokenized.classes
        # A row without a positive uses its anchor's text. A scored pair is not known to match.
        rows = np.concatenate([tokenized.positives.list_indices, np.flatnonzero(counts == 0)])
        positives = np.concatenate([canonical_ids[tokenized.positives.values], anchor_texts[counts == 0]])
        is_match = np.isnan(tokenized.scores[rows])
        self.known = Ragged.from_unique_pairs(anchors[rows[is_match]], positives[is_match], text_count)

        has_class, row_classes = classes >= 0, classes[rows]
        self.class_members = Ragged.from_unique_pairs(classes[has_class], anchor_texts[has_class], classes.max() + 1)
        self.anchor_classes = Ragged.from_unique_pairs(anchors[has_class], classes[has_class], text_count)
        documents = np.append(anchor_texts[has_class], positives[row_classes >= 0])
        document_classes = np.append(classes[has_class], row_classes[row_classes >= 0])
        self.document_classes = Ragged.from_unique_pairs(documents, document_classes, text_count)


class PositiveGroups:
    """The known positives of some rows, as groups: one per distinct anchor, then one per class of those anchors.

    A document is a false negative for a row when they share a group. An anchor's text is in the anchor's group.
    """

    def __init__(self, known_positives: KnownPositives, rows: np.ndarray) -> None:
        anchors = known_positives.anchors[rows]
        self.anchors, self.anchor_rows, self.anchor_indices = np.unique(anchors, return_index=True, return_inverse=True)
        self.anchor_document_ids = known_positives.anchor_document_ids[rows]
        self._positives = known_positives.known.take(self.anchors)
        self._document_classes = known_positives.document_classes
        classes = known_positives.anchor_classes.take(anchors)
        self._classes, class_indices = np.unique(classes.values, return_inverse=True)
        self._group_count = len(self.anchors) + len(self._classes)
        self._row_groups = np.repeat(self.anchor_indices[:, None], 1 + classes.lengths.max(), 1)
        self._row_groups[classes.list_indices, 1 + classes.positions] = len(self.anchors) + class_indices

    def _find_memberships(self, document_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each document's index among the distinct documents, and the (distinct document, group) pairs."""
        distinct_ids, inverse_indices = np.unique(document_ids, return_inverse=True)
        classes = self._document_classes.take(distinct_ids)
        class_indices = find_indices(self._classes, classes.values)
        anchor_members = find_indices(distinct_ids, np.append(self._positives.values, self.anchor_document_ids))
        members = np.append(anchor_members, np.where(class_indices >= 0, classes.list_indices, -1))
        groups = np.concatenate([self._positives.list_indices, self.anchor_indices, len(self.anchors) + class_indices])
        return inverse_indices, members[members >= 0], groups[members >= 0]

    def find_false_negatives(self, document_ids: np.ndarray) -> FalseNegatives:
        row_groups, *memberships = map(torch.from_numpy, (self._row_groups, *self._find_memberships(document_ids)))
        return FalseNegatives(row_groups, memberships[0], memberships[1], memberships[2], self._group_count)

    def get_false_negative_mask(self, row_indices: np.ndarray, document_ids: np.ndarray) -> np.ndarray:
        """Return True where `document_ids[i]` is a known positive or the anchor of row `row_indices[i]`."""
        inverse_indices, members, groups = self._find_memberships(document_ids)
        keys = inverse_indices[:, None] * self._group_count + self._row_groups[row_indices]
        return np.isin(keys, members * self._group_count + groups).any(1)

    @cached_property
    def anchor_groups(self) -> sparse.csr_array:
        rows = np.indices(self._row_groups.shape)[0].ravel()
        return build_membership_matrix(rows, self._row_groups.ravel(), (len(self._row_groups), self._group_count))

    def get_document_groups(self, document_ids: np.ndarray) -> sparse.csr_array:
        inverse_indices, members, groups = self._find_memberships(document_ids)
        return build_membership_matrix(members, groups, (len(document_ids), self._group_count))[inverse_indices]
