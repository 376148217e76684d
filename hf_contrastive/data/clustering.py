"""Clustered batching: order rows so that adjacent rows are similar, which makes in-batch negatives harder."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..ragged import Ragged

_KMEANS_ITERATIONS = 5


def order_by_similarity(embeddings: Tensor, leaf_size: int, seed: int) -> np.ndarray:
    """Return the row indices after recursive bisection by balanced 2-means, down to clusters of `leaf_size` rows."""
    rng, leaves, stack = np.random.default_rng(seed), [], [torch.arange(len(embeddings))]
    while stack:
        if len(rows := stack.pop()) <= leaf_size:
            leaves.append(rows)
            continue
        points, middle = embeddings[rows], len(rows) // 2
        direction = points[rng.integers(len(rows))] - points.mean(0)
        for _ in range(_KMEANS_ITERATIONS):
            order = (points @ direction).argsort(stable=True)
            direction = points[order[middle:]].mean(0) - points[order[:middle]].mean(0)
        stack += [rows[order[middle:]], rows[order[:middle]]]
    return torch.cat(leaves).numpy()


@dataclass(frozen=True)
class ClusteredOrder:
    order: np.ndarray  # the row indices of a dataset, with similar rows adjacent
    group_ids: tuple[np.ndarray, ...]  # arrays of one ID per row, such as the text ID of its anchor or of its target

    def shuffle_rows(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        """Return the row indices of one epoch, in which every `batch_size` consecutive rows form a batch."""
        # Rows that share a text are the most similar, but are false negatives of each other. To separate them, assign
        # the n-th row of each group to layer n, and form the batches layer by layer.
        permutation, layers = rng.permutation(len(self.order)), np.zeros(len(self.order), int)
        for group_ids in self.group_ids:
            group_indices = np.unique(group_ids[self.order[permutation]], return_inverse=True)[1]
            groups = Ragged.from_list_indices(group_indices, permutation, group_indices.max() + 1)
            np.maximum.at(layers, groups.values, groups.positions)
        rows = np.roll(self.order[np.argsort(layers, kind="stable")], rng.integers(batch_size))
        remainder_start = len(rows) // batch_size * batch_size
        return np.append(rng.permutation(rows[:remainder_start].reshape(-1, batch_size)), rows[remainder_start:])
