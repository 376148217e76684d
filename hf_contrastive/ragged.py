"""Ragged arrays: variable-length lists, such as the tokens of each text or the positives of each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Lists in compressed sparse row format: list `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: np.ndarray) -> Self:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> Self:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return cls.from_lengths(np.fromiter(chain.from_iterable(lists), np.int32, lengths.sum()), lengths)

    @classmethod
    def from_unique_pairs(cls, keys: np.ndarray, values: np.ndarray, list_count: int) -> Self:
        """Build `list_count` lists, where list `i` holds the distinct `values` with key `i` in ascending order."""
        pairs = np.unique(keys.astype(np.int64) << 32 | values)
        return cls.from_lengths(pairs & 0xFFFFFFFF, np.bincount(pairs >> 32, minlength=list_count))

    @classmethod
    def from_list_indices(cls, list_indices: np.ndarray, values: np.ndarray, list_count: int) -> Self:
        """Build `list_count` lists by appending each value to the list at its entry in `list_indices`."""
        order = np.argsort(list_indices, kind="stable")
        return cls.from_lengths(values[order], np.bincount(list_indices, minlength=list_count))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def list_indices(self) -> np.ndarray:
        """The index of the list that contains each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """The index of each value within its list."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def take(self, indices: np.ndarray) -> Self:
        """Return the lists at `indices`, like `numpy.take`."""
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return self.from_lengths(np.asarray(self.values[np.arange(len(shifts)) + shifts]), lengths)

    def truncate(self, max_length: int | np.ndarray) -> Self:
        """Truncate the lists to `max_length` values, given as one integer or one per list."""
        lengths = np.minimum(self.lengths, max_length)
        return self.from_lengths(self.values[self.positions < lengths[self.list_indices]], lengths)

    def concatenate_lists(self, other: Ragged) -> Self:
        """Append each list of `other` to the list with the same index."""
        list_indices = np.append(self.list_indices, other.list_indices)
        return self.from_list_indices(list_indices, np.append(self.values, other.values), len(self))

    def to_padded(self, fill_value: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a matrix that is right-padded with `fill_value`, and a mask that is False at the padding."""
        mask = np.arange(self.lengths.max(initial=0)) < self.lengths[:, None]
        matrix = np.full(mask.shape, fill_value)
        matrix[mask] = self.values
        return matrix, mask


def mark_first_occurrences(list_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return True at the first occurrence of each value within its list. Both arrays must be non-negative."""
    is_first = np.zeros(len(values), bool)
    is_first[np.unique(list_indices.astype(np.int64) << 32 | values, return_index=True)[1]] = True
    return is_first


def find_indices(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each of `values` in `sorted_values`, or -1 if it is absent."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    indices = np.searchsorted(sorted_values, values).clip(max=len(sorted_values) - 1)
    return np.where(sorted_values[indices] == values, indices, -1)
