"""Data that only supports sequential reads, such as an `IterableDataset`."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from ..errors import ContrastiveError
from ..log import logger
from ..readers.files import SplitSelector, enumerate_records
from ..readers.sources import ReadOptions, Records, Source
from ..schema.canonical import to_tables
from ..schema.rows import build_schema, create_row_readers

_PROFILED_ROWS = 1000


def _selects_by_index(stage: Any) -> bool:
    """Return whether an `IterableDataset` pipeline contains `skip`, `take` or a filter with indices."""
    children = [*getattr(stage, "ex_iterables", ()), *filter(None, [getattr(stage, "ex_iterable", None)])]
    operation = type(stage).__name__.removesuffix("ExamplesIterable")
    uses_indices = operation in ("Skip", "Take") or (operation == "Filtered" and stage.with_indices)
    return uses_indices or any(map(_selects_by_index, children))


def _is_partition(rows: Any) -> bool:
    """Return whether `rows` is a part of a larger stream, chosen by position."""
    return bool(getattr(rows, "_distributed", None)) or _selects_by_index(getattr(rows, "_ex_iterable", None))


class Stream:
    """A restartable row stream. Column roles and the meaning of labels are inferred from its first 1,000 rows."""

    def __init__(self, rows: Any, options: ReadOptions, lenient: bool = False) -> None:
        if isinstance(rows, Iterator):
            raise ContrastiveError("A generator can be read only once. Wrap it with IterableDataset.from_generator.")
        self._rows = rows
        source = Source.from_records("The stream", list(islice(self._read_records(0), _PROFILED_ROWS)).__iter__)
        (self.reader,) = create_row_readers([source], options, SplitSelector(), lenient)
        logger.info(f"The stream: {self.reader.roles.format_summary(self.reader.profile)}")
        for warning in self.reader.roles.warnings:
            logger.warning(f"The stream: {warning}")
        self.schema = build_schema(self.reader.columns)
        self.sample = pa.Table.from_pylist(list(self.reader.read_rows()), self.schema)

    def _read_records(self, epoch: int) -> Records:
        # `set_epoch` reseeds every shuffle. A partition would then get rows from outside it, such as held-out ones.
        if hasattr(self._rows, "set_epoch") and not _is_partition(self._rows):
            self._rows.set_epoch(epoch)
        return enumerate_records(self._rows, getattr(self._rows, "features", None))

    def read_tables(self, epoch: int, batch_size: int) -> Iterator[pa.Table]:
        self.reader.skipped.clear()
        records = self.reader.source.adapt_records(self._read_records(epoch))
        yield from to_tables(self.reader.read_rows(records), self.schema, batch_size)

    def report_skipped(self) -> None:
        for reason, count in self.reader.skipped.items():
            logger.warning(f"The stream: skipped {count:,} rows {reason} in its last pass.")
