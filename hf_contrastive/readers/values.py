"""Parsing of cell values."""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import ContrastiveError
from ..limits import check_text_size
from .names import normalize_name
from .numbers import is_number

_HAN = re.compile(r"[\u3400-\u9fff]")
# A question with no question mark: one short clause with an interrogative word.
_INTERROGATIVES = r"(how|what|when|where|which|who|why|(can|do|is) (i|we|you|it))\b|.*(吗|怎么|如何|什么|哪)"
_QUESTION = re.compile(rf"(?=[^.。!！\n]{{1,200}}\Z)({_INTERROGATIVES})", re.IGNORECASE)
_BULLET = re.compile(r"^([-•*] +|\d{1,2}([.)] +|、))(?=\S)")
# Quoted strings or numbers, separated by commas (Python's list repr) or by spaces (NumPy's array repr).
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.e+-]*+"""
_LIST_LITERAL = re.compile(rf"\[\s*+(?:(?:{_ITEM})[\s,]*+)*+\]", re.DOTALL)


def is_sentence(text: Any) -> bool:
    """Return whether `text` looks like prose and so cannot be a column name, an ID or a class."""
    if not isinstance(text, str):
        return False
    return len(text.split(maxsplit=3)) > 3 or len(_HAN.findall(text[:200])) > 7 or text.endswith((*".?!。？！",))


def is_question(text: Any) -> bool:
    return isinstance(text, str) and (text.endswith(("?", "？", "؟")) or bool(_QUESTION.match(text)))


def split_phrasings(text: str) -> list[str]:
    """Return the lines of a cell that lists one phrasing on each, without bullets."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return [_BULLET.sub("", line) for line in lines] if len(lines) > 1 else lines


def is_identifier(text: str) -> bool:
    return is_number(text) or bool(re.fullmatch(r"[!-~]*\d[!-~]*|https?://\S+", text[:200]))


def to_text(value: Any) -> str:
    """Return the text to embed, or "" if `value` is missing or blank. A passage's title and text are joined."""
    if isinstance(value, str):
        check_text_size(len(value))
        return value if value and not value.isspace() else ""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Mapping):
        fields = {normalize_name(key): item for key, item in value.items()}
        if not isinstance(fields.get("text", []), list):
            return " ".join(filter(None, (to_text(fields.get("title")), to_text(fields["text"]))))
    elif not isinstance(value, list | tuple | bytes):
        return str(value)
    raise ContrastiveError(f"Expected a text, got {truncate_text(repr(value))}. Flatten it or select another column.")


def to_list(value: Any, parse_literal: bool = False) -> list[Any]:
    """Return the items of a cell. With `parse_literal`, parse a list that a CSV writer serialized as a string."""
    if parse_literal and isinstance(value, str) and _LIST_LITERAL.fullmatch(value):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item.replace("\n", "\\n")) for item in re.findall(_ITEM, value, re.DOTALL)]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def truncate_text(text: str, max_length: int = 80) -> str:
    text = " ".join(text[: 4 * max_length].split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
