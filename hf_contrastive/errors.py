"""Errors that a user can act on, and the spelling of options in their messages."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any

_FLAG_NAMES: ContextVar[Mapping[str, str] | None] = ContextVar("flag_names", default=None)


class ContrastiveError(ValueError):
    """The data, the model or an option cannot be used. The message names the cause and the fix."""


class TrainingFailed(ContrastiveError, RuntimeError):
    """A run stopped because the model diverged or collapsed."""


class OutputError(ContrastiveError):
    """An output path is in use or incomplete, or writing it would destroy an input or a file of the user's."""


@contextmanager
def spell_options_as_flags(flag_names: Mapping[str, str]) -> Iterator[None]:
    """Make `format_option` return command-line flags. `flag_names` maps the keywords whose flag has another name."""
    token = _FLAG_NAMES.set(flag_names)
    try:
        yield
    finally:
        _FLAG_NAMES.reset(token)


def format_option(name: str, value: Any = ...) -> str:
    """Spell an option, with its value if given, as a Python keyword or as a shell-quoted flag."""
    if (flag_names := _FLAG_NAMES.get()) is None:
        return f"`{name}`" if value is ... else f"`{name}={value!r}`"
    values = value if isinstance(value, list | tuple) else [] if value is ... else [value]
    words = [str(item).lower() if isinstance(item, bool) else str(item) for item in values]
    return shlex.join([f"--{flag_names.get(name, name)}", *words])


def create_option_error(name: str, value: Any, requirement: str) -> ContrastiveError:
    """Return the error "`name` must be `requirement`, got `value`."."""
    return ContrastiveError(f"{format_option(name)} must be {requirement}, got {value!r}.")


def get_first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggest_nearest(word: str, known_words: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_words`, or an empty string."""
    nearest = get_close_matches(word, list(known_words), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
