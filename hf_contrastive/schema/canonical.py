"""The canonical dataset: its Arrow tables, and the metadata stored in its description."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import batched, chain, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo

from ..cache import get_cached_directory
from .rows import COLUMNS, Row

_DESCRIPTION_PREFIX = "hf_contrastive: "
# Datasets up to this size are not cached on disk.
IN_MEMORY_ROWS = 20_000
_TABLE_ROWS = 1024
_TABLE_CHARACTERS = 2**22


@dataclass
class DatasetMetadata:
    """How a dataset was read. The field names are keys in saved datasets and in the cache."""

    source: str
    roles: list[str] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    has_splits: bool = True
    corpus: str | None = None  # The BEIR corpus file that evaluation searches.
    origin: list[Any] | None = None  # [path or Hub name, configuration], for loading other splits.
    warnings: list[str] = field(default_factory=list)

    def format_skipped(self) -> str:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        return f"Skipped rows: {counts}." if counts else ""


DatasetContent = tuple[pa.Schema, Iterable[pa.Table], DatasetMetadata]


def get_metadata(dataset: Any) -> DatasetMetadata | None:
    """Return the metadata of a dataset from `load_data`, or None if it has none or is no longer canonical."""
    if not isinstance(dataset, Dataset) or not dataset.info.description.startswith(_DESCRIPTION_PREFIX):
        return None
    schema = dataset.features.arrow_schema
    if "anchor" not in schema.names or any(COLUMNS.get(column.name) != column.type for column in schema):
        return None
    try:
        return DatasetMetadata(**json.loads(dataset.info.description.removeprefix(_DESCRIPTION_PREFIX)))
    except ValueError:  # `concatenate_datasets` concatenates the descriptions.
        return None


def serialize_metadata(metadata: DatasetMetadata) -> str:
    return _DESCRIPTION_PREFIX + json.dumps(asdict(metadata), ensure_ascii=False)


def iterate_tables(rows: Dataset | pa.Table) -> Iterable[pa.Table]:
    return [rows] if isinstance(rows, pa.Table) else rows.with_format("arrow").iter(4096)


def iterate_content(dataset: Dataset) -> Iterator[bytes]:
    """Yield bytes for a cache key. A dataset's fingerprint covers a mapped function, but not its results."""
    yield repr(dataset.features).encode()
    for table in iterate_tables(dataset):
        yield from (batch.serialize().to_pybytes() for batch in table.to_batches())


def to_tables(rows: Iterable[Row], schema: pa.Schema, batch_size: int | None = None) -> Iterator[pa.Table]:
    """Yield tables of `batch_size` rows, or by default of a size that bounds memory."""
    batches = batched(rows, batch_size, strict=False) if batch_size else _batch_by_size(rows)
    return (pa.Table.from_pylist(list(batch), schema) for batch in batches)


def _batch_by_size(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, character_count = [], 0
    for row in rows:
        batch.append(row)
        character_count += len(row["anchor"]) + sum(map(len, chain(row.get("positive", ()), row.get("negative", ()))))
        if len(batch) == _TABLE_ROWS or character_count >= _TABLE_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


def store_dataset(key: str | None, build: Callable[[], DatasetContent]) -> Dataset:
    """Return the dataset from `build`: memory-mapped from the cache entry `key`, or in memory if `key` is None.

    The metadata is serialized last, so iterating over the tables may still update it.
    """
    if key is None:
        schema, tables, metadata = build()
        table = pa.concat_tables([schema.empty_table(), *tables])
        return Dataset(table, info=DatasetInfo(description=serialize_metadata(metadata)))

    def write_entry(directory: Path) -> None:
        schema, tables, metadata = build()
        with pa.OSFile(str(directory / "rows.arrow"), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for table in tables:
                writer.write_table(table)
        (directory / "notes.json").write_text(json.dumps(asdict(metadata)))

    directory = get_cached_directory(key, write_entry)
    metadata = DatasetMetadata(**json.loads((directory / "notes.json").read_text()))
    return Dataset.from_file(str(directory / "rows.arrow"), info=DatasetInfo(description=serialize_metadata(metadata)))


def attach_negatives(read_rows: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """Move each non-matching pair into a row with the same anchor and a positive, if there is one.

    Pairs are distributed round-robin, so each is trained once per epoch. An anchor with no positive keeps one row.
    """
    negatives: defaultdict[str, list[tuple[str, float]]] = defaultdict(list)
    positive_row_counts: Counter[int] = Counter()
    for row in read_rows():
        if row["positive"]:
            positive_row_counts[hash(row["anchor"])] += 1
        else:
            negatives[row["anchor"]] += zip(row["negative"], chain(row["negative_scores"], repeat(0.0)), strict=False)
    emitted_counts: Counter[str] = Counter()
    for row in read_rows():
        anchor, shard_count = row["anchor"], positive_row_counts[hash(row["anchor"])]
        if anchor in negatives and (row["positive"] or not (shard_count or emitted_counts[anchor])):
            shard = negatives[anchor][emitted_counts[anchor] :: max(shard_count, 1)]
            emitted_counts[anchor] += 1
            texts, scores = (row["negative"], row["negative_scores"]) if row["positive"] else ([], [])
            row["negative"] = texts + [text for text, _ in shard]
            row["negative_scores"] = scores + [score for _, score in shard]
            yield row
        elif row["positive"]:
            yield row
