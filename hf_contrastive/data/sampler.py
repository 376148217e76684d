"""Sample the rows of each optimizer step, identically on every rank and independently of how a step is split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import ContrastiveError, create_option_error
from ..loading.streams import Stream
from .clustering import ClusteredOrder


class Step(NamedTuple):
    source: int
    epoch: int  # the number of completed passes over this source
    rows: np.ndarray | pa.Table  # row indices in the `TokenizedDataset`, or rows from a stream


@dataclass
class StepSampler:
    """Samples each step from a single source. If any source is a stream, iteration is infinite and has no epochs."""

    sources: list[range | Stream]
    batch_size: int  # the global batch size
    seed: int
    weights: list[float] | None = None
    shuffle: bool = True
    drop_last: bool = False
    clusters: dict[int, ClusteredOrder] = field(default_factory=dict)  # by source index; filled when training starts
    epoch: int = 0
    skipped_steps: int = 0  # the number of initial steps to skip, when resuming

    def __post_init__(self) -> None:
        self._spans = [source for source in self.sources if isinstance(source, range)]
        for span in self._spans:
            self._check_row_count(len(span))

    @property
    def steps_per_epoch(self) -> int | None:
        return sum(map(self._count_steps, self._spans)) if len(self._spans) == len(self.sources) else None

    def __iter__(self) -> Iterator[Step]:
        rng = np.random.default_rng([self.seed, self.epoch])
        weights = np.array(self.weights or [1.0] * len(self.sources))
        source_indices: Iterator[int]
        if (total_steps := self.steps_per_epoch) is None:
            starts = np.zeros(len(self.sources), int)
            source_indices = (rng.choice(len(weights), p=weights / weights.sum()) for _ in count())
        else:
            counts = np.array([self._count_steps(span) for span in self._spans])
            starts = self.epoch * counts
            if self.weights:
                starts, counts = self._allocate_steps(weights, total_steps)
            schedule = np.repeat(np.arange(len(counts)), counts)
            source_indices = iter(rng.permutation(schedule) if self.shuffle else schedule)
        iterators = [self._iterate_steps(index, int(start)) for index, start in enumerate(starts)]
        return islice((next(iterators[index]) for index in source_indices), self.skipped_steps, None)

    def _allocate_steps(self, weights: np.ndarray, total_steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each source's step count before this epoch and in it. Rounding errors carry over between epochs."""
        allocated, quota = np.zeros(len(weights), int), weights / weights.sum() * total_steps
        for epoch in range(self.epoch + 1):
            previous, deficit = allocated, np.maximum(quota * (epoch + 1) - allocated, 0)
            boundaries = np.round(np.cumsum(deficit) / deficit.sum() * total_steps)
            allocated = previous + np.diff(boundaries, prepend=0).astype(int)
        return previous, allocated - previous

    def _count_steps(self, span: range) -> int:
        return len(span) // self.batch_size if self.drop_last else math.ceil(len(span) / self.batch_size)

    def _iterate_steps(self, source_index: int, start: int) -> Iterator[Step]:
        """Yield the steps of one source indefinitely, beginning with its step `start`."""
        source = self.sources[source_index]
        if isinstance(source, Stream):
            for epoch in count():
                row_count = 0
                for table in source.read_tables(epoch, self.batch_size):
                    row_count += len(table)
                    if len(table) == self.batch_size or not self.drop_last:
                        yield Step(source_index, epoch, table)
                self._check_row_count(row_count)
        else:
            first_epoch, first_step = divmod(start, self._count_steps(source))
            for epoch in count(first_epoch):
                order = np.arange(source.start, source.stop)
                rng = np.random.default_rng([self.seed, epoch, source_index + 1])
                if source_index in self.clusters:
                    order = self.clusters[source_index].shuffle_rows(rng, self.batch_size)
                elif self.shuffle:
                    rng.shuffle(order)
                for step in range(first_step if epoch == first_epoch else 0, self._count_steps(source)):
                    yield Step(source_index, epoch, order[step * self.batch_size : (step + 1) * self.batch_size])

    def _check_row_count(self, row_count: int) -> None:
        if row_count == 0:
            raise ContrastiveError("A dataset yields 0 rows. Pass nonempty data that can be iterated more than once.")
        if self.drop_last and row_count < self.batch_size:
            requirement = f"False for a dataset of {row_count} rows, fewer than the batch size of {self.batch_size}"
            raise create_option_error("dataloader_drop_last", True, requirement)
