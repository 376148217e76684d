"""Validation of source records and their conversion to canonical rows."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..errors import ContrastiveError, format_option
from ..limits import check_row_size
from ..log import logger
from ..readers import names, words
from ..readers.adapters import adapt_source
from ..readers.numbers import infer_decimal_separator, is_equal, parse_number
from ..readers.sources import COLUMN_OPTIONS, ReadOptions, Records, Source
from ..readers.splits import SplitSelector
from ..readers.values import is_question, split_phrasings, to_list, to_text
from .column_profile import ColumnProfile
from .column_roles import find_roles
from .labels import Labels, Match, infer_pair_labels, normalize_label, parse_meaning

Row = dict[str, Any]
_PASSAGE_LABELS = names.PAIR_LABEL[0] - {"score"} | {"isselected", "ispositive"}
COLUMNS = {
    "anchor": pa.string(),
    "positive": pa.list_(pa.string()),
    "negative": pa.list_(pa.string()),
    "score": pa.float64(),
    "label": pa.string(),
    "positive_scores": pa.list_(pa.float64()),
    "negative_scores": pa.list_(pa.float64()),
    "prompt": pa.string(),
}
# The canonical columns that each kind of label produces.
_LABEL_COLUMNS = {
    "grades": {"score"},
    "classes": {"label"},
    "binary": {"negative", "positive_scores", "negative_scores"},
    "inference": {"negative"},
}


def build_schema(columns: set[str]) -> pa.Schema:
    return pa.schema([(name, data_type) for name, data_type in COLUMNS.items() if name in columns])


class RowReader:
    """Converts the records of one source to canonical rows."""

    def __init__(self, profile: ColumnProfile, options: ReadOptions) -> None:
        self.source, self.profile, self.options = profile.source, profile, options
        self.roles = find_roles(profile, options)
        self.labels: Labels | None = None
        self.split_values: Collection[str] = ()  # The values in the split column that denote the requested split.
        self.skipped: Counter[str] = Counter()
        roles = self.roles
        teacher_scores = [*profile.samples[roles.positive_scores], *profile.samples[roles.negative_scores]]
        self.decimal_separator = infer_decimal_separator([*profile.labels.get(roles.label, ()), *teacher_scores])
        self._phrasing_keys = set(roles.phrasings)
        self._list_keys = set(roles.negative)  # The columns whose cells may be serialized lists.
        for key in (roles.anchor, *roles.phrasings, *roles.positive):
            role = words.infer_role(name := profile.columns[key])
            if key in names.POSITIVE[0] or role is words.NameRole.POSITIVE or words.is_plural(name):
                self._list_keys.add(key)
            if role is words.NameRole.PHRASING:
                self._phrasing_keys.add(key)
        self.has_question_lists = bool(roles.positive) and not roles.is_sentence_pair and self._detect_question_lists()
        if self.has_question_lists:
            fix = f"To keep the cells whole, pass {format_option('anchor_column', profile.columns[roles.anchor])}."
            roles.warnings += (f"Cells with one question on each line are read as several anchors. {fix}",)

    def _detect_question_lists(self) -> bool:
        """Return whether nearly all multi-line anchor cells of a table consist of questions."""
        if not self.source.has_header or self.options.anchor_column:
            return False
        cells = [lines for cell in self.profile.samples[self.roles.anchor] if len(lines := split_phrasings(cell)) > 1]
        return sum(all(map(is_question, lines)) for lines in cells) > 0.8 * len(cells)

    def get_label_keys(self) -> set[float | str]:
        """Return the distinct normalized values of the label column."""
        values = self.profile.labels[self.roles.label]
        column = f"The column {self.profile.columns[self.roles.label]} of {self.source.name}"
        if any(isinstance(value, tuple) for value in values):
            fix = f"Pass {format_option('label_column', 'none')}."
            raise ContrastiveError(f"{column} contains lists, not labels. {fix}")
        try:
            keys = {normalize_label(value, self.decimal_separator) for value in sorted(values, key=str)}
        except ContrastiveError as error:
            raise ContrastiveError(f"{column}: {error}") from None
        return {key for key in keys if key is not None}

    @property
    def columns(self) -> set[str]:
        label_columns = _LABEL_COLUMNS[self.labels.kind] if self.labels else set()
        return (self.roles.to_dict().keys() - {"label", "split", "phrasings"}) | label_columns

    def read_rows(self, records: Records | None = None) -> Iterator[Row]:
        """Yield the rows for `records`, by default for the entire source, and count the skipped ones."""
        keys = self.profile.keys
        for record_number, record in records or self.source.read_records():
            try:
                if not record.keys() <= keys.keys():
                    self._add_columns(record)
                rows = self._convert_record({keys[name]: value for name, value in record.items()})
            except ContrastiveError as error:
                raise ContrastiveError(f"{self.source.name}, {self.source.unit} {record_number}: {error}") from None
            if isinstance(rows, str):
                self.skipped[rows] += 1
            else:
                yield from rows

    def _add_columns(self, record: Mapping[str, Any]) -> None:
        """Only the start of a stream is profiled, so a later record may have a new column."""
        if self.profile.is_partial:
            raise ContrastiveError("The row has a column that the first rows do not have.")
        for name in record.keys() - self.profile.keys.keys():
            if (names.is_known(name) or words.infer_role(name) is words.NameRole.NEGATIVE) and names.normalize_name(
                name
            ) not in self.profile.columns:
                raise ContrastiveError(f"The column {name} is missing from the first rows. Include it in every row.")
            self.profile.keys[name] = names.normalize_name(name)

    def _convert_record(self, record: Mapping[str, Any]) -> list[Row] | str:
        """Return one row for each anchor, or the reason for skipping the record. Other splits have no rows."""
        roles = self.roles
        if roles.split and (split := to_text(record.get(roles.split)).strip()) not in self.split_values:
            return [] if names.infer_split(split) else "in no known split"
        positives, positive_scores = self._read_texts(record, roles.positive, roles.positive_scores)
        negatives, negative_scores = self._read_texts(record, roles.negative, roles.negative_scores)
        anchors = self._read_anchors(record, len(positives))
        texts = [*anchors, *positives, *negatives]
        check_row_size(len(texts), len(_validate_unicode("".join(texts))))
        if not anchors:
            return "with no anchor"
        # In canonical rows, an empty `positive` list with negatives is an anchor that only has non-matching pairs.
        if roles.positive and not positives and not (negatives and record.get("positive") == []):
            return "with no positive"
        row: Row = {"anchor": anchors[0], "positive": positives, "negative": negatives}
        row |= {"positive_scores": positive_scores, "negative_scores": negative_scores}
        if roles.prompt:
            row["prompt"] = _validate_unicode(to_text(record.get(roles.prompt))) or None
        if self.labels:
            labeled_row = _apply_label(row, self.labels.parse_label(record.get(roles.label), self.decimal_separator))
            if isinstance(labeled_row, str):
                return labeled_row
            row = labeled_row
        return [row, *(row | {"anchor": anchor} for anchor in anchors[1:])] if len(anchors) > 1 else [row]

    def _read_anchors(self, record: Mapping[str, Any], positive_count: int) -> list[str]:
        """Return the record's anchor and its further phrasings."""
        value = record.get(self.roles.anchor)
        # Next to several answers, a list of questions may be a parallel list instead.
        if type(value) is list and self.roles.anchor in self._list_keys and positive_count == 1:
            anchors = list(filter(None, map(to_text, value)))
        elif self.has_question_lists and all(map(is_question, lines := split_phrasings(to_text(value)))):
            anchors = lines
        else:
            anchors = [text] if (text := to_text(value)) else []
        if self.roles.phrasings:
            anchors += self._read_texts(record, self.roles.phrasings, "")[0]
        return list(dict.fromkeys(anchors)) if len(anchors) > 1 else anchors

    def _read_texts(self, record: Mapping[str, Any], keys: list[str], score_key: str) -> tuple[list[str], list[float]]:
        """Return the non-blank texts in the columns `keys`, and their scores from the column `score_key`."""
        is_single = len(keys) == 1 and not score_key and not self._phrasing_keys
        if is_single and type(text := record.get(keys[0])) is str and text[:1] != "[":
            return [text] if to_text(text) else [], []  # Fast path for a single string.
        texts: list[str] = []
        for key in keys:
            # An answer may look like a list literal, so parse literals only in columns that are meant for lists.
            items = to_list(record.get(key), bool(self.source.has_header) and key in self._list_keys)
            if key in self._phrasing_keys and not score_key:
                items = [line for item in items for line in split_phrasings(to_text(item))]
            check_row_size(len(items))
            if key in self.roles.positive and any(map(_is_labeled_negative, items)):
                raise ContrastiveError("A positive passage is labeled as not matching. List it as a negative.")
            texts += map(to_text, items)
        values = to_list(record.get(score_key), parse_literal=True) if score_key else []
        # Null means that the teacher did not score the text.
        scores = [math.nan if value is None else parse_number(value, self.decimal_separator) for value in values]
        if scores and (len(scores) != len(texts) or None in scores):
            raise ContrastiveError(f"{self.profile.columns[score_key]} must contain one number for each text.")
        kept_scores = [score for score, text in zip(scores, texts, strict=False) if text and score is not None]
        return list(filter(None, texts)), kept_scores


def _apply_label(row: Row, label: float | str | Match | None) -> Row | str:
    """Return `row` with `label` applied, or the reason for skipping it."""
    if label is None:
        return "with no label"
    if isinstance(label, str):
        return row | {"label": _validate_unicode(label)}
    if isinstance(label, float):
        if len(row["positive"]) != 1:
            raise ContrastiveError("A score describes one pair, but the row has several positives. Split the row.")
        return row | {"score": label}
    if label is Match.SKIP:
        return "labeled neutral"
    if label is Match.NEGATIVE:
        row |= {"positive": [], "negative": row["positive"] + row["negative"]}
    return row | {"positive_scores": [1.0] * len(row["positive"]), "negative_scores": [0.0] * len(row["negative"])}


def _is_labeled_negative(passage: Any) -> bool:
    if not isinstance(passage, dict):
        return False
    return any(names.normalize_name(key) in _PASSAGE_LABELS and is_equal(passage[key], 0) for key in passage)


def _validate_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ContrastiveError("A text contains an unpaired surrogate, such as a truncated emoji. Remove it.") from None
    return text


def create_row_readers(
    sources: list[Source],
    options: ReadOptions,
    splits: SplitSelector,
    lenient: bool = False,
    allow_partial: bool = False,
) -> list[RowReader]:
    """Profile `sources`, assign their column roles and infer what their labels mean.

    With `lenient`, `options` are shared by several datasets, and each is ignored where it is not applicable.
    `allow_partial` is passed to `ColumnProfile`.
    """
    create_reader = _create_lenient_reader if lenient else RowReader
    readers, empty_names = [], []
    for source in sources:
        if (profile := ColumnProfile(adapt_source(source, options), options, allow_partial)).columns:
            readers.append(create_reader(profile, options))
        else:
            empty_names.append(source.name)
    if not readers:
        raise ContrastiveError(f"{sources[0].name if sources else 'The workbook'} has no rows.")
    if empty_names:
        logger.warning(f"No rows in {', '.join(empty_names)}.")

    labeled_readers = [reader for reader in readers if reader.roles.label]
    labels = _infer_labels(labeled_readers) if labeled_readers else None
    for reader in labeled_readers:
        reader.labels = labels
        if labels is None:
            reader.roles.label = ""
    for reader in readers:
        values = reader.profile.labels[reader.roles.split] if reader.roles.split else ()
        value_splits = {text: names.infer_split(text) or text for value in values if (text := to_text(value).strip())}
        selected = splits.select_split(value_splits.values(), reader.source.name)
        reader.split_values = {text for text, split in value_splits.items() if split == selected}
    layouts = {frozenset(reader.columns & {"positive", "score", "label"}): reader.source.name for reader in readers}
    if len(layouts) > 1:
        raise ContrastiveError(f"{' and '.join(layouts.values())} have different layouts. Pass a dict of datasets.")
    return readers


def _create_lenient_reader(profile: ColumnProfile, options: ReadOptions) -> RowReader:
    """Apply a column option if its columns exist, `none` if it is required, and `label_meaning` if it is complete."""
    columns = {option: options.get_columns(option) for option in COLUMN_OPTIONS}
    missing: dict[str, Any] = {option: None for option in columns if columns[option] - profile.columns.keys()}
    disabled: dict[str, Any] = {option: None for option in columns if not columns[option]}
    try:
        reader = RowReader(profile, replace(options, **missing, **disabled, label_meaning=None))
    except ContrastiveError:
        reader = RowReader(profile, replace(options, **missing, label_meaning=None))
    roles = reader.roles
    if options.label_meaning and roles.label and roles.positive and reader.options.label_column == options.label_column:
        matches = parse_meaning(options.label_meaning).matches
        values = {normalize_label(value) for value in profile.labels[roles.label] if not isinstance(value, tuple)}
        if not matches or values <= {*matches, None}:
            reader.options = replace(reader.options, label_meaning=options.label_meaning)
    return reader


def _infer_labels(readers: list[RowReader]) -> Labels | None:
    """Return the meaning of the label column across `readers`, or None if the column is ignored."""
    roles, profile, options = readers[0].roles, readers[0].profile, readers[0].options
    column = f"The column {profile.columns[roles.label]} of {profile.source.name}"
    disable_label = format_option("label_column", "none")
    if not roles.positive:
        if options.label_meaning not in (None, "classes"):
            meaning = format_option("label_meaning", options.label_meaning)
            raise ContrastiveError(f"{column} labels single texts. {meaning} needs {format_option('positive_column')}.")
        if any(not (parse_number(value, ".") or 0.0).is_integer() for value in profile.samples[roles.label]):
            raise ContrastiveError(f"{column} contains fractions, which cannot be classes. Pass {disable_label}.")
        return Labels("classes")

    if options.label_meaning:
        labels = parse_meaning(options.label_meaning)
    else:
        values = [value for reader in readers for value in reader.profile.labels[reader.roles.label]]
        if all(value is None or value == "" for value in values):
            return None
        # Next to a question and its answer, `label` may be a topic tag, but `is_relevant` cannot be.
        is_pair_label = roles.is_sentence_pair or roles.label in names.PAIR_LABEL[0] - names.CLASS[0]
        keys = set().union(*(reader.get_label_keys() for reader in readers))
        labels = infer_pair_labels(keys, column, allow_classes=roles.label in names.CLASS[1] or not is_pair_label)
    if labels.kind == "classes" and not (options.label_column or options.label_meaning):
        return None
    if labels.kind == "grades" and roles.negative:
        fix = f"Pass {disable_label} or {format_option('negative_column', 'none')}."
        raise ContrastiveError(f"{column} contains pair scores, but the rows also have negatives. {fix}")
    return labels
