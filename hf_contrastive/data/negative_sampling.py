"""Negative sampling keyed by row content, not row index, so that every split, stream and collator samples alike."""

import numpy as np

from ..ragged import Ragged, mark_first_occurrences
from .positive_groups import PositiveGroups


def hash_with_seed(keys: np.ndarray, seed: int | list[int]) -> np.ndarray:
    """Return non-negative pseudo-random integers, by multiply-shift hashing with a multiplier derived from `seed`."""
    multiplier = np.random.SeedSequence(seed).generate_state(1, np.uint64) | np.uint64(1)
    return (keys * multiplier >> np.uint64(33)).astype(np.int64)


def find_true_negatives(negatives: Ragged, groups: PositiveGroups) -> np.ndarray:
    """Return the indices in `negatives.values` that are neither false negatives nor duplicates within their row."""
    rows, text_ids = negatives.list_indices, negatives.values
    return np.flatnonzero(mark_first_occurrences(rows, text_ids) & ~groups.get_false_negative_mask(rows, text_ids))


def sample_listed_negatives(negatives: Ragged, sort_keys: np.ndarray, groups: PositiveGroups, count: int) -> Ragged:
    """Return, per row, the indices in `negatives.values` of the `count` true negatives with the lowest `sort_keys`."""
    indices = find_true_negatives(negatives, groups)
    rows = negatives.list_indices[indices]
    order = np.lexsort((sort_keys[indices], rows))
    return Ragged.from_list_indices(rows, indices[order], len(negatives)).truncate(count)


def sample_random_negatives(
    negatives: Ragged, start_indices: np.ndarray, pool: np.ndarray, groups: PositiveGroups, count: int
) -> Ragged:
    """Return the texts that bring each row to `count` negatives, reading the shuffled `pool` from `start_indices`."""
    missing_counts, sampled = count - negatives.lengths, Ragged.from_lengths(pool[:0], np.zeros(len(negatives), int))
    offset = 0
    while offset < len(pool) and len(short_rows := np.flatnonzero(missing_counts > sampled.lengths)):
        window_size = min(max(offset, count + 2), len(pool) - offset)
        rows = np.repeat(short_rows, window_size)
        text_ids = pool[(start_indices[short_rows, None] + offset + np.arange(window_size)).ravel() % len(pool)]
        is_new = mark_first_occurrences(np.append(negatives.list_indices, rows), np.append(negatives.values, text_ids))
        is_usable = is_new[len(negatives.values) :] & ~groups.get_false_negative_mask(rows, text_ids)
        usable = Ragged.from_list_indices(rows[is_usable], text_ids[is_usable], len(negatives))
        sampled = sampled.concatenate_lists(usable).truncate(missing_counts)
        offset += window_size
    return sampled
