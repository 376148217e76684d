"""Decoding of text files, which may be compressed, to lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import chardet

from ..errors import ContrastiveError, create_option_error, format_option
from ..limits import MAX_ROW_CHARACTERS

_CHUNK_CHARACTERS = 2**20
_CHUNK_BYTES = 2**22
_UTF8_NAMES = ("ascii", "utf-8", "utf-8-sig")


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError, TypeError, ValueError:
        raise create_option_error("encoding", encoding, "a text encoding, such as utf-8, cp1252 or gbk") from None


@contextmanager
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise ContrastiveError(f"Cannot read {path}: {error}") from error


def detect_encoding(path: Path) -> str:
    """Return Python's name for the encoding of `path`."""
    with open_binary(path):
        stat = path.stat()
    encoding = _detect_cached(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns))
    if encoding is None:
        raise ContrastiveError(f"{path} is not a text file. Use CSV, TSV, JSON, JSON Lines, Parquet, xlsx or text.")
    return codecs.lookup(encoding).name


@lru_cache(maxsize=256)
def _detect_cached(path: Path, file_version: tuple[int, ...]) -> str | None:
    """Return the encoding of `path`, or None for a binary file. `file_version` only serves as a cache key."""
    # chardet copies its input, even a memory map. To bound memory, pass it the first chunk and up to 15 later ones
    # from anywhere in the file, skipping ASCII chunks and lines, which do not distinguish between encodings.
    with open_binary(path) as file:
        chunks = iter(lambda: file.read(2**18) + file.readline(2**16), b"")
        data = next(chunks, b"") + b"".join(islice((chunk for chunk in chunks if not chunk.isascii()), 15))
    # UTF-16 and binary files have null bytes, and no lines at the byte level.
    lines = [] if b"\0" in data else [line for line in data.splitlines(keepends=True) if not line.isascii()]
    # A few corrupt bytes must be reported. chardet would select a code page that garbles all other lines.
    if sum(len(line.decode(errors="ignore").encode()) == len(line) for line in lines) > len(lines) / 4:
        return "utf-8-sig"
    data = b"".join(lines) or data
    # The escape sequences of HZ and UTF-7 also occur in plain ASCII text.
    return chardet.detect(data, max_bytes=len(data) or 1, exclude_encodings=("hz", "utf-7"))["encoding"]


def describe_encoding(path: Path, encoding: str | None) -> str | None:
    """Return a log line that names the encoding of `path`, or None for UTF-8."""
    name = codecs.lookup(encoding).name if encoding else detect_encoding(path)
    if name in _UTF8_NAMES:
        return None
    hint = "" if encoding else f" (detected; if texts are garbled, set {format_option('encoding')})"
    return f"{path}: decoded as {name}{hint}"


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    check_encoding(name := encoding or detect_encoding(path))
    with (
        _translate_unicode_errors(path, encoding),
        open_binary(path) as file,
        io.TextIOWrapper(file, name) as text_file,
    ):
        yield text_file


@contextmanager
def _translate_unicode_errors(path: Path, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        cause = f"does not match {format_option('encoding', encoding)}" if encoding else "mixes encodings or is corrupt"
        fix = f"Save it again as UTF-8, or pass its {format_option('encoding')}."
        raise ContrastiveError(f"{path} {cause} ({error}). {fix}") from error


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Iterate over the lines of `path`, with line endings normalized to a line feed."""
    return chain.from_iterable(split_lines(text) for _, text in read_chunks(path, encoding))


def read_chunks(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield chunks of complete lines, each with the number of its first line."""
    with open_text(path, encoding) as file:
        first_line_number = 1
        while text := file.read(_CHUNK_CHARACTERS) + file.readline(MAX_ROW_CHARACTERS + 1):
            if len(text) - (start := text.rfind("\n", 0, -1) + 1) > MAX_ROW_CHARACTERS:
                location = f"{path}, line {first_line_number + text.count('\n', 0, start)}"
                raise ContrastiveError(f"{location} exceeds the limit of {MAX_ROW_CHARACTERS:,} characters per row.")
            yield first_line_number, text
            first_line_number += text.count("\n")


def read_utf8_chunks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Yield chunks of complete lines as UTF-8. A UTF-8 file is not decoded, so `decode_chunk` validates it."""
    with open_binary(path) as file:
        # Only the text reader splits lines at a carriage return, and limits the length of a line exactly.
        if encoding is None and detect_encoding(path) in _UTF8_NAMES and b"\n" in file.read(_CHUNK_BYTES):
            file.seek(0)
            while chunk := file.read(_CHUNK_BYTES) + (last_line := file.readline(4 * MAX_ROW_CHARACTERS + 1)):
                if len(last_line) > 4 * MAX_ROW_CHARACTERS:
                    raise ContrastiveError(f"A line of {path} exceeds the limit of {MAX_ROW_CHARACTERS:,} characters.")
                yield chunk
            return
    yield from (text.encode() for _, text in read_chunks(path, encoding))


def decode_chunk(path: Path, chunk: bytes) -> str:
    with _translate_unicode_errors(path, None):
        return io.TextIOWrapper(io.BytesIO(chunk), "utf-8").read()


def split_lines(text: str) -> Iterator[str]:
    # Concatenated files contain several byte-order marks, and legacy Windows tools append Ctrl-Z.
    return (line.lstrip("\ufeff").rstrip("\x1a") for line in io.StringIO(text))
