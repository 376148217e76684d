"""Read options, and the common interface through which every format provides its records."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import chain
from typing import Any, NamedTuple, Self

import pyarrow as pa

from ..errors import format_option
from .decoding import check_encoding
from .names import normalize_name
from .values import to_list

Records = Iterator[tuple[int, Mapping[str, Any]]]  # (row or line number, record)
DISABLED = "none"
COLUMN_OPTIONS = ("anchor_column", "positive_column", "negative_column", "label_column")


def format_options(options: Mapping[str, Any]) -> str:
    """Spell several options so that they can be pasted into a command line or a call."""
    return " ".join(format_option(name, value) for name, value in options.items()).replace("` `", "`, `")


@dataclass(frozen=True)
class ReadOptions:
    """The options of `load_data` that decode files and select columns. Lists and mappings are stored as strings."""

    anchor_column: str | None = None
    positive_column: str | None = None
    negative_column: str | None = None
    label_column: str | None = None
    label_meaning: str | None = None
    header: bool | None = None
    encoding: str | None = None

    @classmethod
    def from_attributes(cls, options: Any) -> Self:
        """Copy the attributes of the same names from `options`."""
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def __post_init__(self) -> None:
        if self.encoding is not None:
            check_encoding(self.encoding)
        for name in (*COLUMN_OPTIONS, "label_meaning"):
            value = getattr(self, name)
            if isinstance(value, Mapping):
                value = [f"{label}={meaning}" for label, meaning in value.items()]
            if value is not None:
                object.__setattr__(self, name, ",".join(map(str, to_list(value))))

    def get_columns(self, option: str) -> set[str]:
        """Return the normalized column names that `option` lists."""
        return {normalize_name(name) for name in (getattr(self, option) or "").split(",")} - {DISABLED, ""}

    def format_values(self) -> str:
        """List the options that are set, for an error message."""
        return format_options({name: value for name, value in vars(self).items() if value is not None})

    @property
    def named_columns(self) -> set[str]:
        return set().union(*map(self.get_columns, COLUMN_OPTIONS))


class Block(NamedTuple):
    """Consecutive records of a source."""

    records: Records
    table: pa.Table | pa.RecordBatch | None = None  # The same records in columnar form, if the format provides it.


@dataclass(frozen=True)
class Source:
    """One table of records: a file, a sheet or a dataset."""

    name: str
    read_blocks: Callable[[], Iterator[Block]]  # Each call restarts at the first record.
    unit: str = "row"  # What error messages call a record.
    has_header: bool | None = None  # None if records have keys. If False, the columns are named 1, 2, 3.
    adapt_records: Callable[[Records], Records] = iter  # Already applied by `read_blocks`.
    layout: str = ""  # The nested format that `adapt_records` flattens.

    @classmethod
    def from_records(cls, name: str, read: Callable[[], Records], unit: str = "row", **kwargs: Any) -> Self:
        return cls(name, lambda: iter([Block(read())]), unit, **kwargs)

    def read_records(self) -> Records:
        return chain.from_iterable(block.records for block in self.read_blocks())
