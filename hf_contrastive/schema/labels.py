"""Interpretation of the values in a label column."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..errors import ContrastiveError, create_option_error, format_option
from ..readers.names import normalize_name
from ..readers.numbers import is_number, parse_number
from ..readers.values import to_text, truncate_text


class Match(Enum):
    """The effect of a label on its pair."""

    POSITIVE = "positive"
    NEGATIVE = "negative"
    SKIP = "skip"


def _map_words(positive: str, negative: str, skip: str) -> dict[str, Match]:
    groups = {Match.POSITIVE: positive, Match.NEGATIVE: negative, Match.SKIP: skip}
    return {normalize_name(word): match for match, words in groups.items() for word in words.split()}


_INFERENCE = _map_words("entailment entails 蕴含 蕴涵", "contradiction contradicts 矛盾", "neutral 中立 中性")
_POSITIVE_WORDS = (
    "positive pos true t yes y related similar duplicate equivalent paraphrase match relevant correct "
    "same good 是 对 正 相似 相关 有关 匹配 正确 相同"
)
_NEGATIVE_WORDS = (
    "negative neg false f no n unrelated dissimilar not_similar not_duplicate not_equivalent not_paraphrase "
    "not_entailment no_match mismatch irrelevant not_relevant incorrect wrong different bad "
    "否 错 负 不相似 不相关 无关 不匹配 错误 不同"
)
_WORDS = _INFERENCE | _map_words(_POSITIVE_WORDS, _NEGATIVE_WORDS, "skip")
_MEANING_SYNTAX = "grades, classes, or a list such as 1=positive,2=negative or 0=entailment,1=neutral,2=contradiction"


def is_label_word(value: Any) -> bool:
    return isinstance(value, str | bool) and normalize_name(str(value)[:40]) in _WORDS


def is_label_value(value: Any) -> bool:
    return is_number(value) or is_label_word(value)


def normalize_label(value: Any, decimal_separator: str = ".") -> float | str | None:
    """Return a label as a float or a normalized word, or None if it is missing."""
    if (number := parse_number(value, decimal_separator)) is not None:
        return number
    # SNLI writes a dash where its annotators did not agree.
    word = normalize_name(to_text(value))
    return None if word in ("", "nan", "na", "null") else word


@dataclass(frozen=True)
class Labels:
    kind: str  # "grades", "classes", "binary" or "inference"
    matches: dict[float | str, Match] = field(default_factory=dict)

    def parse_label(self, value: Any, decimal_separator: str) -> float | str | Match | None:
        """Return a score, a class or a `Match`, or None if the row has no label."""
        if self.kind == "classes":
            return to_text(value).strip() or None
        key = normalize_label(value, decimal_separator)
        if key is None or (self.kind == "grades" and isinstance(key, float)):
            return key
        if key not in self.matches:
            expected = "a number" if self.kind == "grades" else "a recognized label"
            fix = f"Correct it or pass {format_option('label_meaning')}."
            raise ContrastiveError(f"The label {truncate_text(str(value))} is not {expected}. {fix}")
        return self.matches[key]


def parse_meaning(meaning: str) -> Labels:
    if meaning in ("grades", "classes"):
        return Labels(meaning)
    entries = (entry.partition("=") for entry in meaning.split(","))
    pairs = [(normalize_label(value), normalize_name(word)) for value, _, word in entries]
    if not all(key is not None and word in _WORDS for key, word in pairs):
        raise create_option_error("label_meaning", meaning, _MEANING_SYNTAX)
    is_inference = any(word in _INFERENCE and _WORDS[word] is not Match.POSITIVE for _, word in pairs)
    matches = {key: _WORDS[word] for key, word in pairs if key is not None}
    return Labels("inference" if is_inference else "binary", matches)


def format_inverted_meaning(values: list[Any]) -> str:
    """Return the `label_meaning` of a binary column that says that a pair does not match."""
    labels = {f"{key:g}" if isinstance(key, float) else str(key): key for key in map(normalize_label, values)}
    flagged = {text for text, key in labels.items() if key == 1 or _WORDS.get(str(key)) is Match.POSITIVE}
    return ",".join(f"{text}={'negative' if text in flagged else 'positive'}" for text in sorted(labels))


def infer_pair_labels(keys: set[float | str], column: str, allow_classes: bool) -> Labels:
    """Infer the meaning of pair labels. Unknown words are classes if `allow_classes`, and an error otherwise."""
    numbers = {key for key in keys if isinstance(key, float)}
    words = {key for key in keys if isinstance(key, str)}
    # SNLI on the Hub has three classes, and -1 for a missing label.
    if (len(numbers) > 3 and numbers != {-1, 0, 1, 2}) or not all(value.is_integer() for value in numbers):
        return Labels("grades")
    if words and not numbers and not words & _WORDS.keys() and allow_classes:
        return Labels("classes")
    if (numbers <= {0, 1} or numbers == {-1, 1}) and (numbers or words <= _WORDS.keys()):
        kind = "inference" if words & _INFERENCE.keys() - {"entailment"} else "binary"
        matches: dict[float | str, Match] = {1.0: Match.POSITIVE, min(numbers | {0.0}): Match.NEGATIVE}
        return Labels(kind, matches | dict(_WORDS.items()))
    preview = ", ".join(f"{key:g}" if isinstance(key, float) else key for key in sorted(keys, key=str)[:10])
    fix = f"Set {format_option('label_meaning')} to {_MEANING_SYNTAX}. With grades, higher means more similar."
    fix += f" If it does not say whether a pair matches, pass {format_option('label_column', 'none')}."
    raise ContrastiveError(f"{column} has the values {preview}, whose meaning is unknown.\n{fix}")
