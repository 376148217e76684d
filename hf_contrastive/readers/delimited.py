"""Rows of delimited text files, and detection of their delimiter and quoting."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, product, tee
from pathlib import Path
from statistics import mode
from typing import Any

import clevercsv

from ..errors import ContrastiveError
from ..limits import MAX_ROW_CHARACTERS
from ..log import logger
from . import names
from .decoding import read_lines
from .sources import ReadOptions, Source
from .tables import HEADER_SEARCH_ROWS, NumberedRow, create_source, is_worded_header
from .text_files import get_suffix

_QUOTED_CELL = r' *+"(?:[^"]++|"")*+"'
# A TSV row as a CSV writer produces it, and one that may also have quotation marks inside unquoted cells.
_WRITER_ROW = re.compile(rf'(?:(?:{_QUOTED_CELL}|[^"\t\n]*+)(?:\t|\n?\Z))++')
_VALID_ROW = re.compile(rf'(?:(?:{_QUOTED_CELL}|(?! *+")[^\t\n]*+)(?:\t|\n?\Z))++')


def open_delimited(path: Path, options: ReadOptions) -> Source:
    # This limit is process-wide, and its default of 128 KB would reject a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    read = partial(read_lines, path, options.encoding)
    delimiter = _detect_delimiter(path, options)
    is_quoted = delimiter != "\t" or _is_quoted_tsv(path, read)
    return create_source(str(path), lambda: _read_rows(path, read(), delimiter, is_quoted), options, unit="line")


def _detect_delimiter(path: Path, options: ReadOptions) -> str:
    lines = islice(read_lines(path, options.encoding), 100)
    sample = "".join(line for line in lines if line.strip())[:20_000].replace("\0", "")
    # CleverCSV misjudges short files and texts with much punctuation, so a recognized header takes precedence.
    known_names = (names.KNOWN | options.named_columns) - {"a", "q", *"0123456789"}
    for line in sample.splitlines()[:HEADER_SEARCH_ROWS]:
        for delimiter in ",\t;|":
            if sum(len(cell) < 200 and names.normalize_name(cell) in known_names for cell in line.split(delimiter)) > 1:
                return delimiter
    for line, delimiter in product(sample.splitlines()[:HEADER_SEARCH_ROWS], ",\t;|"):
        cells = line.split(delimiter)
        if not re.search(r"[,\t;|]", "".join(cells)) and is_worded_header(cells):
            return delimiter
    if get_suffix(path) != ".csv" and "\t" in sample:
        return "\t"
    dialect = clevercsv.Detector().detect(sample, delimiters=list(",\t;|")) if sample else None
    return (dialect and dialect.delimiter) or ","


def _is_quoted_tsv(path: Path, read: Callable[[], Iterator[str]]) -> bool:
    """Spreadsheets quote the cells of a TSV, but in most NLP datasets a quotation mark is part of the text.

    Where the two readings split a row differently, the one that gives the table's column count is correct.
    """
    head = islice(_read_tsv_rows(read()), HEADER_SEARCH_ROWS)
    column_count = mode([len(cells) for _, cells, _ in head if len(cells) > 1] or [2])
    first_lines: dict[str, int] = {}  # The first line of each kind of evidence.
    for line_number, cells, lines in _read_tsv_rows(read()):
        if '"' not in (text := "".join(lines)):
            continue
        if not _VALID_ROW.fullmatch(text):
            first_lines.setdefault("literal", line_number)
            continue
        if not _WRITER_ROW.fullmatch(text):
            first_lines.setdefault("unescaped", line_number)
        if len(lines) > 1 or text.count("\t") >= len(cells):
            if all(line.count("\t") + 1 == column_count for line in lines):
                first_lines.setdefault("either" if len(cells) == column_count else "literal", line_number)
            elif len(cells) == column_count:
                first_lines.setdefault("quoted", line_number)
    for spanning, conflicting in (("quoted", "literal"), ("either", "unescaped")):
        if {spanning, conflicting} <= first_lines.keys() and (spanning == "quoted" or "literal" not in first_lines):
            cause = f"line {first_lines[spanning]} quotes a cell that contains a tab or a line break"
            conflict = f"the quotation marks on line {first_lines[conflicting]} are not escaped"
            fix = "Enclose each cell that contains a quotation mark in quotes, and double those inside it."
            raise ContrastiveError(f"{path} has ambiguous quoting: {cause}, but {conflict}. {fix}")
    if "either" in first_lines and not first_lines.keys() & {"literal", "quoted"}:
        logger.info(f"{path}, line {first_lines['either']}: read the lines between quotation marks as one cell.")
    return "literal" not in first_lines


def _read_tsv_rows(lines: Iterator[str]) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the line number, cells and source lines of each row, assuming that cells are quoted."""
    parsed_lines, source_lines = tee(lines)
    reader, line_count = csv.reader(parsed_lines, delimiter="\t", skipinitialspace=True), 0
    with suppress(csv.Error):  # An unclosed quote exceeded the cell size limit.
        for cells in reader:
            yield line_count + 1, cells, list(islice(source_lines, reader.line_num - line_count))
            line_count = reader.line_num
        return
    yield line_count + 1, [], ['"']


def _read_rows(path: Path, lines: Iterator[str], delimiter: str, is_quoted: bool) -> Iterator[NumberedRow]:
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        fix = "Close its quotes, and double those inside a cell."
        raise ContrastiveError(f"{path}, line {line_number} is malformed ({error}). {fix}") from error
