"""Input size limits. They are far above real data, so input that exceeds them is corrupt or not training data."""

from .errors import ContrastiveError

MAX_TEXT_CHARACTERS = 1_000_000
MAX_ROW_TEXTS = 10_000
MAX_ROW_CHARACTERS = 50_000_000


def check_text_size(length: int) -> None:
    if length > MAX_TEXT_CHARACTERS:
        raise ContrastiveError(f"A text has {length:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}. Split it.")


def check_row_size(text_count: int, character_count: int = 0) -> None:
    if text_count > MAX_ROW_TEXTS:
        raise ContrastiveError(f"The row exceeds the limit of {MAX_ROW_TEXTS:,} texts. Split it into rows.")
    if character_count > MAX_ROW_CHARACTERS:
        raise ContrastiveError(f"The row exceeds the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into rows.")
