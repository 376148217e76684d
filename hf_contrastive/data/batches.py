"""The rows of a step to its distinct texts and pair indices."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..losses.pair_indices import FalseNegatives, PairIndices
from ..ragged import Ragged
from .negative_sampling import find_true_negatives, hash_with_seed, sample_listed_negatives, sample_random_negatives
from .positive_groups import KnownPositives, PositiveGroups
from .tokenized_dataset import NegativeLists, TokenizedDataset


class Batch(NamedTuple):
    text_ids: np.ndarray  # the distinct anchors, then the distinct candidates
    texts: Ragged
    pair_indices: PairIndices


@dataclass(frozen=True)
class BatchBuilder:
    tokenized: TokenizedDataset
    known_positives: KnownPositives
    negative_lists: NegativeLists
    seed: int
    negatives_per_anchor: int | None

    @classmethod
    def from_dataset(cls, tokenized: TokenizedDataset, seed: int = 0, negatives_per_anchor: int | None = None) -> Self:
        has_teacher = any("positive_scores" in part.rows.column_names for part in tokenized.datasets)
        negative_lists = tokenized.get_negative_lists(has_teacher)
        return cls(tokenized, KnownPositives(tokenized), negative_lists, seed, negatives_per_anchor)

    def build_batch(self, rows: np.ndarray, epoch: int = 0) -> Batch:
        tokenized, groups = self.tokenized, PositiveGroups(self.known_positives, rows)
        targets, target_scores = self._select_targets(rows, epoch)
        negatives, negative_scores = self._select_negatives(rows, targets, groups, epoch)
        candidate_ids, indices = np.unique(np.append(targets, negatives.values), return_inverse=True)
        target_indices = indices[: len(rows)]
        negative_indices, is_filled = Ragged(indices[len(rows) :], negatives.offsets).to_padded(0)
        slot_count, true_negatives = 1 + is_filled.shape[1], find_true_negatives(negatives, groups)
        negative_slots = (negatives.list_indices * slot_count + 1 + negatives.positions)[true_negatives]
        classes = tokenized.classes[rows]
        pair_indices = PairIndices(
            anchor_indices=torch.from_numpy(groups.anchor_indices),
            anchor_rows=torch.from_numpy(groups.anchor_rows),
            target_indices=torch.from_numpy(target_indices),
            negative_indices=torch.from_numpy(np.where(is_filled, negative_indices, target_indices[:, None])),
            negative_mask=torch.from_numpy(is_filled),
            scored_slots=torch.from_numpy(np.append(np.arange(len(rows)) * slot_count, negative_slots)),
            false_negatives=groups.find_false_negatives(np.append(candidate_ids, groups.anchor_document_ids)),
            candidate_ids=candidate_ids,
            row_indices=rows,
            dataset_index=tokenized.get_dataset_index(rows[0]),
            scores=_convert_scores(tokenized.scores[rows]),
            class_ids=torch.from_numpy(classes) if classes.max() >= 0 else None,
            teacher_scores=_convert_scores(np.column_stack([target_scores, negative_scores.to_padded(np.nan)[0]])),
        )
        text_ids = np.append(groups.anchors, candidate_ids)
        return Batch(text_ids, tokenized.tokens.take(text_ids), pair_indices)

    def find_false_negatives(self, rows: np.ndarray, text_ids: np.ndarray) -> FalseNegatives:
        return PositiveGroups(self.known_positives, rows).find_false_negatives(text_ids)

    def _select_targets(self, rows: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's target and its teacher score: a positive, else a text of its class, else its anchor."""
        tokenized = self.tokenized
        targets, scores = self.known_positives.anchor_document_ids[rows], np.full(len(rows), np.nan)
        # Adding the epoch cycles through a row's positives.
        draws = hash_with_seed(tokenized.token_hashes[tokenized.anchors[rows]], self.seed) + epoch
        starts = tokenized.positives.offsets[rows]
        counts = tokenized.positives.offsets[rows + 1] - starts
        for index in np.flatnonzero((counts == 0) & (tokenized.classes[rows] >= 0)):
            members = self.known_positives.class_members[tokenized.classes[rows[index]]]
            if len(members) > 1:
                draw = draws[index] % (len(members) - 1)
                targets[index] = members[draw + (members[draw] >= targets[index])]
        has_positive = counts > 0
        indices = starts[has_positive] + draws[has_positive] % counts[has_positive]
        targets[has_positive] = tokenized.canonical_ids[tokenized.positives.values[indices]]
        scores[has_positive] = self.negative_lists.positive_scores[indices]
        return targets, scores

    def _select_negatives(
        self, rows: np.ndarray, targets: np.ndarray, groups: PositiveGroups, epoch: int
    ) -> tuple[Ragged, Ragged]:
        """Return each row's negatives for `epoch`, and their teacher scores."""
        tokenized, lists, count = self.tokenized, self.negative_lists, self.negatives_per_anchor
        listed = lists.negatives.take(rows)
        texts = Ragged(tokenized.canonical_ids[listed.values], listed.offsets)
        scores = Ragged(lists.negative_scores, lists.negatives.offsets).take(rows)
        if count is None or not np.isnan(tokenized.scores[rows]).all():
            return texts, scores
        # The key includes the target, so that rows with the same anchor sample different negatives.
        keys = tokenized.token_hashes[tokenized.anchors[rows]] + tokenized.token_hashes[targets] * np.uint64(3)
        seed = [self.seed, epoch]
        sort_keys = hash_with_seed(keys[texts.list_indices] ^ tokenized.token_hashes[texts.values], seed)
        indices = sample_listed_negatives(texts, sort_keys, groups, count)
        texts, scores = (Ragged(column.values[indices.values], indices.offsets) for column in (texts, scores))
        pool = self._shuffled_pools[tokenized.get_dataset_index(rows[0])]
        extra = sample_random_negatives(texts, hash_with_seed(keys, seed), pool, groups, count)
        extra_scores = Ragged(np.full(len(extra.values), np.nan), extra.offsets)
        return texts.concatenate_lists(extra), scores.concatenate_lists(extra_scores)

    @cached_property
    def _shuffled_pools(self) -> list[np.ndarray]:
        tokenized, hashes = self.tokenized, self.tokenized.token_hashes
        dataset_indices = range(len(tokenized.datasets))
        pools = [tokenized.canonical_ids[tokenized.get_negative_pool(index)] for index in dataset_indices]
        return [pool[np.argsort(hash_with_seed(hashes[pool], self.seed), kind="stable")] for pool in pools]


def _convert_scores(scores: np.ndarray) -> Tensor | None:
    return None if np.isnan(scores).all() else torch.from_numpy(scores).float()
