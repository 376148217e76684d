"""Resolution of paths, directories and globs to the sources of one split."""

import glob
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Features
from pyarrow import parquet

from ..errors import ContrastiveError, get_first_line
from ..log import logger
from . import names, tables, text_files
from .decoding import read_lines
from .delimited import open_delimited
from .sources import Block, ReadOptions, Records, Source
from .splits import MissingSplitError as MissingSplitError
from .splits import SplitSelector as SplitSelector
from .splits import normalize_split

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*_WORKBOOK_SUFFIXES, *_JSON_SUFFIXES, ".csv", ".tsv", ".tab", ".parquet", ".txt", ".data")
ARROW_BATCH_SIZE = 1024
_BLOCK_BYTES = 2**22
_IGNORED_NAME = re.compile(r"[._~]|(readme|licen[cs]e|notice|dataset_infos?)(\.|$)", re.IGNORECASE)
_OUTPUT_MARKERS = ("modules.json", "sweep.json")
_SCORED_PAIR = re.compile(r'("[^"]*"|[^,]+),("[^"]*"|[^,]+),\s*-?[\d.]+')


def find_files(pattern: str, splits: SplitSelector) -> tuple[list[Path], bool]:
    """Return the data files for a path or glob, and whether their names selected the split."""
    path = Path(pattern)
    if path.is_file():
        return [path], names.infer_split(path.stem) in {normalize_split(name) for name in splits.candidates}
    matches = path.rglob("*") if path.is_dir() else map(Path, glob.glob(pattern, recursive=True))
    root = path if path.is_dir() else Path(re.split(r"[*?\[]", pattern)[0] + "_").parent
    files, excluded, unsupported = {}, set(), []
    for file in filter(Path.is_file, sorted(matches)):
        relative_path = file.relative_to(root)
        if excluded_path := _find_excluded_path(relative_path, root):
            excluded.add(str(excluded_path))
        elif text_files.get_suffix(file) in SUFFIXES:
            files[relative_path.as_posix()] = file
        else:
            unsupported.append(str(relative_path))
    if excluded:
        logger.info(f"{pattern}: not reading {', '.join(sorted(excluded))} (hidden, documentation or a saved model).")
    if unsupported:
        logger.warning(f"{pattern}: not reading {', '.join(unsupported)}, whose extension is not supported.")
    if not files:
        raise ContrastiveError(f"Found no data file at {pattern}. The supported extensions are {', '.join(SUFFIXES)}.")
    if not path.is_dir() and len(set(map(names.infer_split, files))) == 1:
        return list(files.values()), False
    selected, has_splits = splits.select_names(files, pattern)
    return [files[name] for name in selected], has_splits


def _find_excluded_path(relative_path: Path, root: Path) -> Path | None:
    """Return `relative_path` or its outermost parent, if that is hidden, documentation, a saved model or a sweep."""
    for path in (*reversed(relative_path.parents[:-1]), relative_path):
        if _IGNORED_NAME.match(path.name) or any((root / path / name).exists() for name in _OUTPUT_MARKERS):
            return path
    return None


def detect_format(path: Path, encoding: str | None = None) -> str:
    """Return the extension of the format that `path` is read as. Only `.txt` is not a table."""
    suffix = text_files.get_suffix(path)
    return _infer_suffix(path, encoding) if suffix in (".txt", ".data") or suffix not in SUFFIXES else suffix


def is_text_file(path: Path) -> bool:
    return text_files.get_suffix(path) not in (*_WORKBOOK_SUFFIXES, ".parquet")


def open_file(path: Path, options: ReadOptions, splits: SplitSelector) -> tuple[list[Source], bool]:
    """Return the sources in a file, and whether sheet names or JSON keys selected the split."""
    suffix = detect_format(path, options.encoding)
    if suffix in _WORKBOOK_SUFFIXES:
        sheets = tables.open_workbook(path, options)
        sheet_names, has_splits = splits.select_names(sheets, path) if len(sheets) > 1 else (list(sheets), False)
        return [sheets[name] for name in sheet_names], has_splits
    if suffix in _JSON_SUFFIXES:
        return _open_json(path, options.encoding, splits)
    if suffix == ".parquet":
        return [Source(str(path), partial(_read_parquet_blocks, path))], False
    if suffix == ".txt":
        return [Source.from_records(str(path), partial(_read_text_records, path, options), "line")], False
    return [open_delimited(path, options)], False


def _infer_suffix(path: Path, encoding: str | None) -> str:
    """Classify a text file as `.jsonl`, `.csv` (any delimiter) or `.txt` from its first lines."""
    lines = list(islice(filter(None, map(str.strip, read_lines(path, encoding))), 50))
    if lines and all(re.fullmatch(r'\{\s*".*\}', line) for line in lines):
        return ".jsonl"
    cells = re.split(r"[,;|]", lines[0][:500]) if lines else []
    has_header = sum(map(names.is_known, cells)) > 1 or tables.is_worded_header(cells)
    has_scores = len(lines) > 1 and all(map(_SCORED_PAIR.fullmatch, lines))
    return ".csv" if has_header or has_scores or sum("\t" in line for line in lines) > 0.8 * len(lines) else ".txt"


def _open_json(path: Path, encoding: str | None, splits: SplitSelector) -> tuple[list[Source], bool]:
    if not text_files.is_single_json_value(path, encoding):
        return [Source(str(path), partial(text_files.read_json_blocks, path, encoding), "line")], False
    lists = text_files.read_json_tables(path, encoding)
    keys, has_splits = splits.select_names(lists, path)
    if len(lists) > 1 and not has_splits:
        raise ContrastiveError(f"{path} contains the lists {', '.join(lists)}. Save one of them as a separate file.")
    readers = [partial(text_files.iterate_json_records, path, lists[key]) for key in keys]
    return [Source.from_records(str(path), read, "record") for read in readers], has_splits


def _read_text_records(path: Path, options: ReadOptions) -> Records:
    lines = enumerate(map(str.strip, read_lines(path, options.encoding)), 1)
    records = ((line_number, {"text": text}) for line_number, text in lines if text)
    return islice(records, 1 if options.header else 0, None)


def _read_parquet_blocks(path: Path) -> Iterator[Block]:
    try:
        with parquet.ParquetFile(path, buffer_size=_BLOCK_BYTES, pre_buffer=False) as file:
            byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
            batches = file.iter_batches(get_batch_size(file.metadata.num_rows, byte_count))
            yield from to_blocks(batches, Features.from_arrow_schema(file.schema_arrow))
    except (pa.ArrowException, OSError) as error:
        raise ContrastiveError(f"Cannot read {path} as Parquet: {get_first_line(error)}") from error


def get_batch_size(row_count: int, byte_count: int) -> int:
    """Return the rows per block, which are fewer for long texts."""
    return max(1, min(ARROW_BATCH_SIZE, _BLOCK_BYTES * row_count // max(byte_count, 1)))


def to_blocks(batches: Iterable[pa.Table | pa.RecordBatch], features: Features | None) -> Iterator[Block]:
    first_row_number = 1
    for batch in batches:
        # The outer loop defers `to_pylist` until a record is requested, which the columnar path never does.
        records = (record for table in [batch] for record in table.to_pylist())
        yield Block(enumerate_records(records, features, first_row_number), batch)
        first_row_number += len(batch)


def enumerate_records(records: Iterable[Any], features: Features | None, start: int = 1) -> Records:
    """Number `records`, and replace `ClassLabel` indices with class names, which determine what a label means."""
    classes = {name: feature.names for name, feature in (features or {}).items() if isinstance(feature, ClassLabel)}
    for row_number, record in enumerate(records, start):
        if not hasattr(record, "keys"):
            raise ContrastiveError(f"Row {row_number} must be a dict of columns, got {type(record).__name__}.")
        for name in classes.keys() & record.keys():
            index = record[name]
            record[name] = classes[name][int(index)] if index is not None and index >= 0 else None
        yield row_number, record
