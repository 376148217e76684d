"""Assignment of roles by content and position, for a table without a header."""

from itertools import pairwise

from ..readers.numbers import is_number, parse_number
from ..readers.sources import ReadOptions
from ..readers.values import is_question, is_sentence
from .column_profile import ColumnProfile
from .labels import is_label_value
from .roles import RoleError, Roles

_MAX_GRADE = 10
_MAX_PERCENTAGE = 100


def assign_by_position(profile: ColumnProfile, options: ReadOptions) -> Roles:
    """Read the text columns as anchor, positive and negative, with at most one label. IDs and tags are ignored."""
    kinds = {key: _classify_column(profile, key) for key in profile.columns if profile.samples[key]}
    texts, labels, tags, unknown = (
        [key for key in kinds if kinds[key] == kind] for kind in ("text", "label", "tag", "unknown")
    )
    # Next to another numeric column, sorted integers number groups of rows.
    labels = [key for key in labels if not _is_sorted(profile, key)] or labels
    if len(texts) == 1 and not labels and len(tags) == 1:
        labels, tags = tags, []
    # A slug or a title may precede a question and its answer, which would otherwise become a negative.
    if len(texts) == 3 and [profile.is_majority(key, is_question) for key in texts] == [False, True, False]:
        unknown.append(texts.pop(0))
    is_ambiguous = unknown or len(labels) > 1 or (labels and len(texts) == 3) or (tags and len(texts) == 1)
    if is_ambiguous or not 1 <= len(texts) <= 3 or options.named_columns:
        if not (candidates := texts if len(texts) > 1 else [key for key in kinds if profile.is_text(key)]):
            raise RoleError("it contains only IDs and numbers", "Pass data with texts, or the whole BEIR directory.")
        labels += [key for key in unknown if profile.is_majority(key, is_number)]
        free_keys = [key for key in candidates if key not in options.named_columns]
        unset = [option for option in ("anchor_column", "positive_column") if getattr(options, option) is None]
        suggestion = dict(zip(unset, free_keys, strict=False))
        if labels and options.label_column is None:
            suggestion["label_column"] = max(
                labels, key=lambda key: (profile.is_binary(key), not _get_integers(profile, key))
            )
        raise RoleError("no header", "The columns are numbered from 1. Alternatively, add a header.", **suggestion)
    roles = Roles(texts[0], positive=texts[1:2], negative=texts[2:])
    if labels and options.label_column is None:
        roles.label, roles.is_sentence_pair = labels[0], True
    return roles


def _classify_column(profile: ColumnProfile, key: str) -> str:
    """Return `text`, `label`, `id`, `tag` (a few repeated values) or `unknown`."""
    if profile.is_majority(key, is_label_value):
        return _classify_numbers(profile, key)
    if not profile.is_text(key):
        return "id" if profile.is_majority(key, lambda value: len(value) < 50 or "://" in value) else "unknown"
    if not profile.is_repetitive(key) or profile.is_majority(key, is_sentence):
        return "text"
    # A repeated phrase may also be a search query with several passages.
    return "tag" if profile.is_majority(key, lambda value: " " not in value) else "unknown"


def _get_integers(profile: ColumnProfile, key: str) -> list[float] | None:
    """Return the column's numbers if they are all integers. A title row may add other values."""
    numbers = [number for value in profile.samples[key] if (number := parse_number(value, ".")) is not None]
    return numbers if numbers and all(number.is_integer() for number in numbers) else None


def _is_sorted(profile: ColumnProfile, key: str) -> bool:
    integers = _get_integers(profile, key)
    return (
        integers is not None and integers == sorted(integers) and not profile.labels.get(key, set()) <= {"", "0", "1"}
    )


def _classify_numbers(profile: ColumnProfile, key: str) -> str:
    if (integers := _get_integers(profile, key)) is None or set(integers) <= {-1, 0, 1}:
        return "label"
    steps = {second - first for first, second in pairwise(integers)}
    if key == [other for other in profile.columns if profile.samples[other]][-1]:
        return "id" if steps == {1} and len(integers) > _MAX_GRADE + 1 else "label"
    is_increasing = bool(steps) and min(steps) > 0
    if is_increasing or max(integers) > _MAX_PERCENTAGE or _identifies_texts(profile, key):
        return "id"
    return "label" if max(integers) <= _MAX_GRADE else "unknown"


def _identifies_texts(profile: ColumnProfile, key: str) -> bool:
    """Return whether the column repeats exactly where a text column does, as the ID of a query does."""
    values = profile.samples[key]
    texts = (profile.samples[other] for other in profile.columns if profile.is_text(other))
    counts = ({len(set(values)), len(set(column)), len(set(zip(values, column, strict=False)))} for column in texts)
    return len(set(values)) < len(values) and any(len(distinct) == 1 for distinct in counts)
