"""Lines and JSON records from text files."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from ..errors import ContrastiveError
from .adapters import is_llama_index
from .decoding import decode_chunk, open_text, read_chunks, read_utf8_chunks, split_lines
from .decoding import read_lines as read_lines
from .names import is_known
from .sources import Block, Records
from .words import is_recognized

_NON_SPACE = re.compile(r"\S")
_ARROW_OPTIONS = arrow_json.ReadOptions(block_size=2**18)  # Blocks are parsed in parallel.
_ARROW_TYPES = {str: pa.string(), list: pa.list_(pa.string()), int: pa.float64(), float: pa.float64(), bool: pa.bool_()}
# Keep numbers as strings, because a text may be numeric: 1.10 must not become 1.1.
_JSON = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None, strict=False)


def get_suffix(path: Path) -> str:
    """Return the lowercase file extension, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_single_json_value(path: Path, encoding: str | None) -> bool:
    """Return whether `path` holds a single JSON value, as opposed to JSON Lines."""
    with open_text(path, encoding) as file:
        start = file.read(2**20).lstrip("\ufeff \t\n")
    return start.startswith("[") or start.partition("\n")[0].rstrip().endswith(("{", "[")) or "\n" not in start.rstrip()


def read_json_lines(path: Path, encoding: str | None = None) -> Records:
    return chain.from_iterable(_parse_json_lines(path, *chunk) for chunk in read_chunks(path, encoding))


def read_json_blocks(path: Path, encoding: str | None) -> Iterator[Block]:
    def parse_chunk(first_line_number: int, chunk: bytes) -> Records:
        yield from _parse_json_lines(path, first_line_number, decode_chunk(path, chunk))

    line_number = 1
    for chunk in read_utf8_chunks(path, encoding):
        table = _parse_arrow_table(chunk)
        yield Block(parse_chunk(line_number, chunk), table)
        line_number += decode_chunk(path, chunk).count("\n") if table is None else len(table)


def _parse_arrow_table(chunk: bytes) -> pa.Table | None:
    """Parse `chunk` with Arrow. Return None unless each line is a flat object with the first line's schema."""
    content = np.frombuffer(chunk, np.uint8)
    line_offsets = np.append(0, np.flatnonzero(content[:-1] == ord("\n")) + 1)
    if (content[line_offsets] != ord("{")).any() or b"\0" in chunk:  # Arrow would stop at a null character.
        return None
    try:
        first_record = json.loads(chunk[: line_offsets[1]] if len(line_offsets) > 1 else chunk)
        schema = pa.schema([(name, _ARROW_TYPES[type(value)]) for name, value in first_record.items()])
        options = arrow_json.ParseOptions(schema, unexpected_field_behavior="error")
        table = arrow_json.read_json(pa.BufferReader(pa.py_buffer(chunk)), _ARROW_OPTIONS, options)
        table.validate(full=True)
    except ValueError, KeyError, RecursionError, pa.ArrowException:
        return None
    return table if len(table) == len(line_offsets) else None


def _parse_json_lines(path: Path, first_line_number: int, text: str) -> Records:
    for line_number, line in enumerate(split_lines(text), first_line_number):
        if line.strip():
            try:
                yield line_number, _to_record(_JSON.decode(line), f"{path}, line {line_number}")
            except (json.JSONDecodeError, RecursionError) as error:
                reason = getattr(error, "msg", "nested too deeply")
                raise ContrastiveError(f"{path}, line {line_number} is not valid JSON ({reason}).") from error


def read_json_tables(path: Path, encoding: str | None) -> dict[str, list[Any]]:
    """Return the record lists in a JSON file by top-level key. A list without a key is under ""."""
    with open_text(path, encoding) as file:
        text = file.read().lstrip("\ufeff")
    values, position = [], 0
    try:
        while value_start := _NON_SPACE.search(text, position):
            value, position = _JSON.raw_decode(text, value_start.start())
            values.append(value)
    except (json.JSONDecodeError, RecursionError) as error:
        line, reason = getattr(error, "lineno", 1), getattr(error, "msg", "nested too deeply")
        raise ContrastiveError(f"{path}, line {line} is not valid JSON ({reason}).") from error
    document = values[0] if len(values) == 1 else values
    if not isinstance(document, dict):
        return {"": document if isinstance(document, list) else [document]}
    if is_llama_index(document):
        return {"": [document]}
    members = list(document.values())
    if members and all(isinstance(member, dict) and member.keys() == members[0].keys() for member in members):
        if (
            any(map(is_known, document)) or sum(map(is_recognized, document)) > len(document) / 2
        ):  # pandas' default layout: {column: {row_index: value}}.
            return {"": [{name: column[row] for name, column in document.items()} for row in members[0]]}
        return {"": members}
    record_lists = {key: item for key, item in document.items() if isinstance(item, list) and dict in map(type, item)}
    if record_lists and not any(map(is_known, document)):
        return record_lists
    if members and not (record_lists and len(members) == 1) and all(isinstance(member, list) for member in members):
        if len(set(map(len, members))) > 1:
            raise ContrastiveError(f"{path} contains lists of different lengths. Save it as one list of objects.")
        return {"": [dict(zip(document, row, strict=True)) for row in zip(*members, strict=True)]}
    return {"": [document]}


def iterate_json_records(path: Path, values: list[Any]) -> Records:
    for record_number, value in enumerate(values, 1):
        yield record_number, _to_record(value, f"{path}, record {record_number}")


def _to_record(value: Any, location: str) -> dict[str, Any]:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise ContrastiveError(f'{location} is not an object. Expected keys, as in {{"anchor": ..., "positive": ...}}.')
    return value
