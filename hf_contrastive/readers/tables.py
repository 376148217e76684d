"""Records from rows of cells: header detection, and workbooks."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from ..errors import ContrastiveError
from ..log import logger
from . import names, words
from .numbers import is_number
from .sources import ReadOptions, Records, Source
from .text_files import get_suffix
from .values import is_sentence, truncate_text

NumberedRow = tuple[int, list[str]]
HEADER_SEARCH_ROWS = 30
_MAX_TITLE_ROWS = 10


def open_workbook(path: Path, options: ReadOptions) -> dict[str, Source]:
    """Return the visible sheets that have a recognized header, or else the only sheet, by name."""
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            visible = [sheet for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if hidden := [
                sheet.name for sheet in workbook.sheets_metadata if sheet.visible != SheetVisibleEnum.Visible
            ]:
                logger.info(f"{path}: skipped the hidden sheets {', '.join(hidden)}.")
            # Calamine does not support merged cells in ods.
            sheets = {sheet.name: _read_sheet(workbook, sheet.name, get_suffix(path) != ".ods") for sheet in visible}
    except (CalamineError, OSError) as error:
        raise ContrastiveError(f"Cannot read the workbook {path}: {error}. Save it again as xlsx.") from error
    sheets = {name: rows for name, rows in sheets.items() if any(any(cells) for _, cells in rows)}
    headers = {name: row[1] for name in sheets if (row := _find_known_header(_read_head(iter(sheets[name])), options))}
    # Next to a multi-column table, a single-column sheet is documentation even if its first cell is a known name.
    selected = [name for name, header in headers.items() if _count_nonempty(header) > 1] or list(headers)
    if not selected and len(sheets) > 1:
        raise ContrastiveError(f"{path} has the sheets {', '.join(sheets)}, none with known column names. Keep one.")
    if selected and (skipped := [name for name in sheets if name not in selected]):
        logger.warning(f"{path}: skipped the sheets {', '.join(skipped)}, whose column names are not recognized.")
    return {key: create_source(f"{path} [{key}]", sheets[key].__iter__, options, "row") for key in selected or sheets}


def _read_sheet(workbook: Any, name: str, load_merged_cells: bool) -> list[NumberedRow]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=load_merged_cells)
    rows = [[_format_cell(value) for value in row] for row in sheet.to_python(skip_empty_area=False)]
    if load_merged_cells:
        # A vertically merged cell, such as one answer for several questions, belongs to each of its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:
                if left < len(row):
                    row[left] = rows[top][left]
    return list(enumerate(rows, 1))


def _format_cell(value: Any) -> str:
    """Format `value` as a spreadsheet application displays it."""
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value).upper() if isinstance(value, bool) else str(value)


def create_source(name: str, read: Callable[[], Iterator[NumberedRow]], options: ReadOptions, unit: str) -> Source:
    head = _read_head(read())
    header_number, header = _find_header(head, options) or (0, [])
    title_rows = {row_number: cells for row_number, cells in head if row_number < header_number}
    # Sorting a file moves its header into the data, so more than two complete rows above it are data, not a title.
    complete_rows = {key for key, cells in title_rows.items() if _count_nonempty(cells) >= _count_nonempty(header)}
    skipped_rows = title_rows.keys() - complete_rows if len(complete_rows) > 2 else set(title_rows)
    if skipped_rows:
        logger.info(f"{name}: skipped {len(skipped_rows)} title rows above the header.")
    if head and not header and len(head[0][1]) > 1 and options.header is None and not options.named_columns:
        preview = " | ".join(truncate_text(cell, 40) for cell in head[0][1][:4])
        logger.warning(f"{name} seems to have no header, so it is read by position from its first row: {preview}")
    max_cell_count = max((len(cells) for _, cells in head), default=0)
    columns = _deduplicate_names(header) or [str(index + 1) for index in range(max_cell_count)]

    def read_records() -> Records:
        for row_number, cells in _strip_rows(read()):
            # Concatenated files repeat their header.
            if row_number == header_number or row_number in skipped_rows or (len(header) > 1 and cells == header):
                continue
            if any(cells[len(columns) :]) or (len(cells) > len(columns) > 1 and not header):
                cause = f"has {len(cells)} cells, but the table has {len(columns)} columns"
                fix = "Quote any text that contains the delimiter, or add the extra column to the header."
                raise ContrastiveError(f"{name}, {unit} {row_number} {cause}. {fix}")
            yield row_number, dict(zip(columns, cells, strict=False))

    return Source.from_records(name, read_records, unit, has_header=bool(header))


def _strip_rows(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Strip whitespace from each cell, and skip empty rows."""
    return ((row_number, stripped) for row_number, cells in rows if any(stripped := list(map(str.strip, cells))))


def _read_head(rows: Iterator[NumberedRow]) -> list[NumberedRow]:
    return list(islice(_strip_rows(rows), HEADER_SEARCH_ROWS))


def _count_nonempty(cells: list[str]) -> int:
    return sum(map(bool, cells))


def is_worded_header(cells: list[str]) -> bool:
    """Return whether the words of `cells` denote two different roles, and no other cell looks like data."""
    roles = {cell: words.infer_role(cell) for cell in cells if len(cell) > 1 and not is_sentence(cell)}
    is_data = any(is_number(cell) or cell.endswith((*".?!。？！",)) for cell in cells)
    return len(set(roles.values()) - {None}) > 1 and not is_data


def _find_known_header(head: list[NumberedRow], options: ReadOptions) -> NumberedRow | None:
    """Return the first row of `head` that has recognized column names or names from `options`."""
    requested = {name for name in options.named_columns if not name.isdigit()}
    known_counts = []
    for row in head:
        keys = [(names.normalize_name(cell), cell) for cell in row[1] if len(cell) < 200]
        known_counts.append(sum(key in requested or (len(cell) > 1 and names.is_known(cell)) for key, cell in keys))
        if known_counts[-1] > 1 or {key for key, _ in keys} >= {"q", "a"}:
            return row
    if worded_header := next((row for row in head[:_MAX_TITLE_ROWS] if is_worded_header(row[1])), None):
        return worded_header
    cell_counts = [_count_nonempty(cells) for _, cells in head]
    for index, (row, cell_count) in enumerate(zip(head, cell_counts, strict=True)):
        # A single known name may also be data, so the row must look like a header and the rows above it like a title.
        follows_title = max(cell_counts[:index], default=0) < cell_count or (mode(cell_counts) == 1 and index < 4)
        is_only_match = index == 0 and known_counts[0] == cell_count and not any(known_counts[1:])
        is_complete = cell_count >= mode(cell_counts) or is_only_match
        if known_counts[index] and follows_title and is_complete and (requested or not _is_data_row(row)):
            return row
    return None


def _find_header(head: list[NumberedRow], options: ReadOptions) -> NumberedRow | None:
    if options.header is False or not head:
        return None
    if known_header := _find_known_header(head, options):
        return known_header
    column_count = mode(_count_nonempty(cells) for _, cells in head)
    row = next(row for row in head if _count_nonempty(row[1]) >= column_count)
    is_positional = any(name.isdigit() for name in options.named_columns)
    # Treat unknown names as a header, so that they are rejected instead of being trained on by position.
    is_text_list = column_count == 1 and not any("_" in cell and words.infer_role(cell) for cell in row[1])
    return row if options.header or not (is_text_list or is_positional or _is_data_row(row)) else None


def _is_data_row(row: NumberedRow) -> bool:
    return any(is_number(cell) or is_sentence(cell) for cell in row[1])


def _deduplicate_names(header: list[str]) -> list[str]:
    while header and not header[-1]:
        header = header[:-1]
    counts: Counter[str] = Counter()
    columns = []
    for index, cell in enumerate(header):
        name = re.sub(r"\s+", " ", cell) or f"unnamed {index + 1}"
        counts[key := names.normalize_name(name)] += 1
        columns.append(name if counts[key] == 1 else f"{name} ({counts[key]})")
    return columns
