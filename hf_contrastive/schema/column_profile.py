"""A first pass over a source that collects its columns, sample values and label values."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..errors import ContrastiveError
from ..readers import names, words
from ..readers.numbers import is_equal
from ..readers.sources import ReadOptions, Records, Source
from ..readers.values import is_identifier, is_sentence
from .labels import is_label_word

_SAMPLE_SIZE = 200
_SAMPLE_CHARACTERS = 2000


class ColumnProfile:
    """The columns of `source`. A key is a normalized column name.

    With `allow_partial`, a source without labels is only sampled, and its reader must reject any further column.
    """

    def __init__(self, source: Source, options: ReadOptions, allow_partial: bool = False) -> None:
        self.source, self.is_partial = source, False
        self.columns: dict[str, str] = {}  # Key to original name.
        self.keys: dict[str, str] = {}  # Original name to key.
        self.samples: dict[str, list[Any]] = defaultdict(list)
        self.labels: dict[str, set[Any]] = {}  # Distinct values of the columns that may hold labels or splits.
        label_keys = names.PAIR_LABEL[0] | names.SPLIT | {names.normalize_name(options.label_column or "")}
        for index, (_, record) in enumerate(self._read_relevant_records()):
            if not record.keys() <= self.keys.keys():
                self._add_columns(list(record), label_keys)
            if index == _SAMPLE_SIZE:
                # A position or a word, such as `positive`, suggests labels only in a column that has no texts.
                texts = [key for key in self.labels.keys() - label_keys if self.is_majority(key, _is_prose)]
                self.labels = {key: values for key, values in self.labels.items() if key not in texts}
                if allow_partial and not self.labels:
                    self.is_partial = True
                    break
            if index < _SAMPLE_SIZE or self.labels:
                for name, value in record.items():
                    self._add_value(self.keys[name], value, is_sample=index < _SAMPLE_SIZE)

    def _read_relevant_records(self) -> Records:
        """Once the sample is complete, skip the blocks that have neither labels nor new columns."""
        record_count = 0
        for records, table in self.source.read_blocks():
            column_names = set() if table is None else set(table.column_names)
            while record_count < _SAMPLE_SIZE or self.labels or table is None or not column_names <= self.keys.keys():
                if (record := next(records, None)) is None:
                    break
                yield record
                record_count += 1

    def _add_columns(self, column_names: list[str], label_keys: frozenset[str]) -> None:
        keys = [names.normalize_name(str(name)) for name in column_names]
        for name, key in zip(column_names, keys, strict=True):
            if keys.count(key) > 1 and names.is_known(key):
                raise ContrastiveError(f"{self.source.name} has several columns called {name}. Rename all but one.")
            self.keys[name] = key
            self.columns.setdefault(key, str(name))
            if key in label_keys or self.source.has_header is False or words.is_pair_label(str(name), True):
                self.labels.setdefault(key, set())

    def _add_value(self, key: str, value: Any, is_sample: bool) -> None:
        if is_sample and value is not None and not (isinstance(value, str) and not value):
            self.samples[key].append(_shorten_value(value))
        # This many distinct values can only be grades or classes, so further values are not needed.
        if key in self.labels and len(self.labels[key]) < _SAMPLE_SIZE:
            value = tuple(map(str, value)) if isinstance(value, list | dict) else value
            self.labels[key].add(value.item() if hasattr(value, "item") else _shorten_value(value))

    def is_majority(self, key: str, predicate: Callable[[Any], bool]) -> bool:
        """Return whether more than half of the column's sample values satisfy `predicate`."""
        return sum(map(predicate, self.samples[key])) > len(self.samples[key]) / 2

    def is_text(self, key: str) -> bool:
        return self.is_majority(key, _is_text_value)

    def is_repetitive(self, key: str) -> bool:
        return len(set(map(str, self.samples[key]))) < len(self.samples[key]) / 2

    def is_constant(self, key: str) -> bool:
        return self.is_repetitive(key) and len(set(map(str, self.samples[key]))) == 1

    def is_tag(self, key: str) -> bool:
        """Return whether the column repeats a few short values, as a department or a category does."""
        return self.is_repetitive(key) and not self.is_majority(key, is_sentence)

    def is_binary(self, key: str) -> bool:
        values = self.samples[key]
        return len(set(map(str, values))) > 1 and all(is_label_word(v) or is_equal(v, 0, 1) for v in values)


def _shorten_value(value: Any) -> Any:
    """Keep only the ends of a long text, so that the sample's memory is bounded."""
    if isinstance(value, list):
        return list(map(_shorten_value, value))
    if isinstance(value, str) and len(value) > 2 * _SAMPLE_CHARACTERS:
        return value[:_SAMPLE_CHARACTERS] + value[-_SAMPLE_CHARACTERS:]
    return value


def _is_prose(value: Any) -> bool:
    return _is_text_value(value) and not is_label_word(value)


def _is_text_value(value: Any) -> bool:
    if isinstance(value, list):
        return not value or any(map(_is_text_value, value))
    return isinstance(value, dict) or (isinstance(value, str) and not is_identifier(value))
