"""Columnar fast path for blocks that `RowReader` would accept unchanged.

It never rejects, skips or modifies a row: any other block goes to `RowReader`, the only source of validation errors.
"""

from itertools import pairwise, starmap

import numpy as np
import pyarrow as pa
from pyarrow import compute

from ..limits import MAX_ROW_CHARACTERS, MAX_ROW_TEXTS, MAX_TEXT_CHARACTERS
from .roles import Roles

_STRING_TYPES = (pa.string(), pa.large_string())
_TEXT_ROLES = {"anchor", "positive", "negative"}
_MAX_BLANK_FRACTION = 0.01  # Above this, converting many short slices is no faster than `RowReader`.


def convert_table(table: pa.Table | pa.RecordBatch, keys: dict[str, str], roles: Roles) -> pa.Table | None:
    """Return canonical rows, or None if `table` has labels, a missing or blank text, or a size near a limit."""
    columns, role_keys = dict(zip(map(keys.get, table.column_names), table.columns, strict=True)), roles.to_dict()
    if role_keys.keys() - _TEXT_ROLES or not roles.assigned_columns <= columns.keys():
        return None
    if None in columns or len(columns) < table.num_columns or not len(table):
        return None
    lists = {role: _merge_columns([columns[key] for key in role_keys[role]]) for role in role_keys}
    arrays = [array for array in lists.values() if array is not None]
    if len(arrays) < len(lists) or columns[roles.anchor].type not in _STRING_TYPES:
        return None
    text_counts = [array.value_lengths().to_numpy() for array in arrays]
    texts = pa.chunked_array([array.flatten() for array in arrays])
    sizes = compute.binary_length(texts).to_numpy()
    if texts.null_count or compute.any(compute.utf8_is_space(texts)).as_py() or not sizes.min():
        return None
    max_text_count = min(MAX_ROW_TEXTS, MAX_ROW_CHARACTERS // sizes.max())
    has_empty_positive = roles.positive and not text_counts[1].all()
    if has_empty_positive or sizes.max() > MAX_TEXT_CHARACTERS or np.max(sum(text_counts)) > max_text_count:
        return None
    return pa.table(lists | {"anchor": texts.chunk(0)})


def split_at_blank_rows(table: pa.Table | pa.RecordBatch, keys: dict[str, str], roles: Roles) -> list[range]:
    """Return ranges of rows that isolate each row with a blank text, or none if there are no or many such rows."""
    columns = [table[name] for name in table.column_names if keys.get(name) in roles.assigned_columns]
    if roles.to_dict().keys() - _TEXT_ROLES or any(column.type not in _STRING_TYPES for column in columns):
        return []
    is_blank = np.zeros(len(table), bool)
    for column in columns:
        mask = compute.or_(compute.utf8_is_space(column), compute.equal(column, "")).fill_null(True)
        is_blank |= mask.to_numpy(zero_copy_only=False)
    indices = np.flatnonzero(is_blank).tolist()
    if not 0 < len(indices) <= len(table) * _MAX_BLANK_FRACTION:
        return []
    return list(starmap(range, pairwise(sorted({0, *indices, *(index + 1 for index in indices), len(table)}))))


def _merge_columns(columns: list[pa.Array | pa.ChunkedArray]) -> pa.ListArray | None:
    """Return each row's texts, from one list column or from any number of string columns. None for other input."""
    arrays = [column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column for column in columns]
    first = arrays[0]
    if len(arrays) == 1 and pa.types.is_list(first.type) and first.type.value_type in _STRING_TYPES:
        return None if first.null_count else first.cast(pa.list_(pa.string()))
    if any(array.type not in _STRING_TYPES for array in arrays):
        return None
    texts = pa.concat_arrays([array.cast(pa.string()) for array in arrays])
    if len(arrays) > 1:  # Transpose from column-major to row-major order.
        texts = texts.take(np.arange(len(texts)).reshape(len(arrays), -1).T.ravel())
    return pa.ListArray.from_arrays(np.arange(0, len(texts) + 1, len(arrays), dtype=np.int32), texts)
