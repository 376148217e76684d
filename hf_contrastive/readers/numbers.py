"""Parsing of numbers that are written with a decimal comma, group separators or a percent sign."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ..errors import ContrastiveError

_MAX_LENGTH = 40
_PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,18})?")
# The notations of a number, by decimal separator. `1,200` and `1.200` match both.
_NOTATIONS = {
    ".": re.compile(r"[-+]?([1-9]\d{0,2}([, '’]\d{3})+|\d*)(\.\d*)?(e[-+]?\d+)? ?%?", re.IGNORECASE),
    ",": re.compile(r"[-+]?([1-9]\d{0,2}([. '’]\d{3})+|\d*)(,\d*)?(e[-+]?\d+)? ?%?", re.IGNORECASE),
}


def _parse_notations(value: Any) -> dict[str, float]:
    """Return the finite value of `value` for each decimal separator under which it is valid."""
    if not isinstance(value, str):
        try:
            return dict.fromkeys(_NOTATIONS, float(value)) if math.isfinite(value) else {}
        except TypeError, ValueError, OverflowError:
            return {}
    if len(value) > _MAX_LENGTH:
        return {}
    text = unicodedata.normalize("NFKC", value).strip().replace("−", "-")
    numbers = {}
    for separator, notation in _NOTATIONS.items():
        if notation.fullmatch(text):
            digits = re.sub(rf"[^-+\deE{separator}]", "", text).replace(",", ".")
            try:
                number = float(digits) / 100 if text.endswith("%") else float(digits)
            except ValueError:
                continue
            if math.isfinite(number):
                numbers[separator] = number
    return numbers


def is_number(value: Any) -> bool:
    return bool(_parse_notations(value))


def is_equal(value: Any, *numbers: float) -> bool:
    """Return whether `value` is one of `numbers` in any notation."""
    return any(number in numbers for number in _parse_notations(value).values())


def infer_decimal_separator(values: Iterable[Any]) -> str:
    """Return the decimal separators that the unambiguous `values` of a column use: none, one or both."""
    notations = (numbers for numbers in map(_parse_notations, values) if len(numbers) == 1)
    return "".join(sorted(set().union(*notations)))


def parse_number(value: Any, decimal_separator: str = "") -> float | None:
    """Return `value` as a finite float, or None if it is not a number.

    Raises:
        ContrastiveError: If `value` is ambiguous, as `1,200` is, and `decimal_separator` does not resolve it.
    """
    if isinstance(value, str) and decimal_separator != "," and _PLAIN_NUMBER.fullmatch(value):
        return float(value)  # Fast path.
    numbers = _parse_notations(value)
    if len(set(numbers.values())) < 2:
        return next(iter(numbers.values()), None)
    # A point is the standard decimal separator, so `1.200` is ambiguous only next to a decimal comma.
    if "," not in value and decimal_separator != ",":
        return numbers["."]
    if "," in value and decimal_separator in numbers:
        return numbers[decimal_separator]
    interpretations = " or ".join(f"{number:g}" for number in sorted(numbers.values()))
    raise ContrastiveError(
        f"The number {value} is ambiguous. Write it as {interpretations}, with no thousands separator."
    )
