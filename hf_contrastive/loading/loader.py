"""`load_data`: conversion of any supported source to a canonical dataset."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, DatasetDict
from pyarrow import compute

from ..cache import compute_digest
from ..errors import ContrastiveError, format_option
from ..log import create_progress_bar, logger
from ..readers import files, names, text_files
from ..readers.decoding import describe_encoding, detect_encoding
from ..readers.files import MissingSplitError, SplitSelector
from ..readers.sources import ReadOptions, Source
from ..schema import canonical
from ..schema.canonical import IN_MEMORY_ROWS, DatasetContent, DatasetMetadata, get_metadata, store_dataset
from ..schema.columns import convert_table, split_at_blank_rows
from ..schema.rows import Row, RowReader, build_schema, create_row_readers
from .beir import find_beir_files, read_beir
from .hub import load_from_hub
from .streams import Stream

_IN_MEMORY_BYTES = 2**22


def load_data(
    source: Any,
    *,
    split: str | None = None,
    config: str | None = None,
    anchor_column: str | None = None,
    positive_column: str | None = None,
    negative_column: str | None = None,
    label_column: str | None = None,
    label_meaning: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Read training or evaluation data into a dataset with canonical column names.

    Args:
        source: A file, directory, glob or Hub dataset name; or a `Dataset`, `DatasetDict`, `DataFrame` or list of
            dicts.
        split: The split to read. Defaults to `train` if the source has splits, and otherwise to all rows.
        config: The configuration of a Hub dataset.
        anchor_column: The anchor column. By default, each role is inferred from the column names.
        positive_column: The positive columns, separated by commas, or `"none"`.
        negative_column: The negative columns, separated by commas, or `"none"`.
        label_column: The column of scores, pair labels or classes, or `"none"`.
        label_meaning: `"grades"`, `"classes"`, or a list such as `"0=entailment,1=neutral,2=contradiction"`.
        header: Whether the first row of a table contains column names. Inferred by default.
        encoding: The encoding of text files, such as `"cp1252"`. Detected by default.

    Returns:
        A dataset with `anchor` and, if the source has them, `positive`, `negative`, `score`, `label`,
        `positive_scores`, `negative_scores` and `prompt`.

    Raises:
        ContrastiveError: If the source or split does not exist, a row is malformed, a column role or the meaning of
            the labels is ambiguous, or no row is usable.
    """
    columns = (anchor_column, positive_column, negative_column, label_column)
    options = ReadOptions(*columns, label_meaning, header, encoding)
    return load_source(source, options, SplitSelector.from_name(split), config)


def load_source(
    source: Any,
    options: ReadOptions,
    splits: SplitSelector,
    config: str | None = None,
    lenient: bool = False,
    log_summary: bool = True,
) -> Dataset:
    """Load one source. `lenient` ignores inapplicable `options`, and `log_summary` logs the roles and skipped rows."""
    name, origin = "The dataset", None
    if isinstance(source, str | os.PathLike):
        name = os.path.expanduser(source)
        origin = [os.path.abspath(name) if _is_local(name) else name, config]
        source = _resolve_source(name, splits, config)
    if config is not None and (origin is None or _is_local(name)):
        raise ContrastiveError(f"{format_option('config', config)} only applies to a Hub dataset. {name} is local.")
    if has_splits := isinstance(source, DatasetDict):
        split = splits.select_split(source, name) or ""
        source, name, splits = source[split], f"{name} [{split}]", SplitSelector((split,))
    if is_stream(source):
        raise ContrastiveError("A stream cannot be loaded into a dataset. Pass it directly as `train_dataset`.")

    is_arrow_backed = isinstance(source, Dataset) and source.format["type"] != "custom"
    if is_arrow_backed and not source.format["output_all_columns"]:
        visible_columns = source.format["columns"]
        source = source if len(visible_columns) == source.num_columns else source.select_columns(visible_columns)

    if is_arrow_backed and (metadata := get_metadata(source)) and splits.allow_unsplit:
        if not lenient and options != ReadOptions() and options != ReadOptions(**metadata.options):
            raise ContrastiveError(f"This dataset is already loaded. Pass {options.format_values()} to load_data.")
        dataset = source
    else:
        if isinstance(source, Path):
            dataset = _load_path(source, options, splits, lenient)
        else:
            dataset = _load_rows(source, name, options, splits, lenient, has_splits)
        metadata = get_metadata(dataset) or DatasetMetadata(name)
        dataset.info.description = canonical.serialize_metadata(replace(metadata, origin=origin))
        if log_summary:
            for line in metadata.roles:
                logger.info(line)
            for warning in metadata.warnings:
                logger.warning(warning)
            if metadata.skipped:
                logger.warning(f"{metadata.source}: {metadata.format_skipped()}")
    if not len(dataset):
        raise ContrastiveError(f"{metadata.source} has no usable rows. {metadata.format_skipped()}")
    if "positive" in dataset.features and not compute.max(compute.list_value_length(dataset.data["positive"])).as_py():
        fix = f"Check the labels and {format_option('label_meaning')}."
        raise ContrastiveError(f"No pair in {metadata.source} is labeled as a match. {fix}")
    return dataset


def load_training_sources(
    sources: Mapping[str, Any], options: ReadOptions, splits: SplitSelector, config: str | None = None
) -> dict[str, Any]:
    """Return datasets and streams by name. Each option must apply to at least one of `sources`."""
    if "train" not in sources:  # A name such as `dev_tools` may be a topic.
        held_out = list(filter(names.is_held_out, sources))
    elif isinstance(sources, DatasetDict | datasets.IterableDatasetDict):
        held_out = [name for name in sources if name != "train"]
    else:  # Next to `train`, a name such as `test_matched` is a split.
        held_out = [name for name in sources if names.is_held_out(name) or names.infer_split(name) in ("dev", "test")]
    if 0 < len(held_out) < len(sources):
        logger.warning(f"Not training on {', '.join(held_out)}: the name denotes a split other than train.")
        sources = {name: source for name, source in sources.items() if name not in held_out}
    lenient, loaded, applied_options = len(sources) > 1, dict[str, Any](), []
    for name, source in sources.items():
        if is_stream(source):
            loaded[name] = Stream(source, options, lenient)
            applied_options.append(asdict(loaded[name].reader.options))
        else:
            loaded[name] = load_source(source, options, splits, config, lenient)
            applied_options.append((get_metadata(loaded[name]) or DatasetMetadata(name)).options)
    for option, value in asdict(options).items():
        if lenient and value is not None and all(applied.get(option) != value for applied in applied_options):
            raise ContrastiveError(f"{format_option(option, value)} applies to none of the datasets. Correct it.")
    return loaded


def load_held_out_splits(source: Any, options: ReadOptions, config: str | None = None) -> list[Dataset]:
    """Return the dev and test splits of `source` or, for a loaded dataset, of its origin."""
    if (metadata := get_metadata(source)) and metadata.origin and metadata.has_splits and not metadata.corpus:
        (source, config), options = metadata.origin, ReadOptions(**metadata.options)
    held_out = []
    if isinstance(source, str | os.PathLike | DatasetDict):
        for splits in map(SplitSelector.from_name, ("dev", "test")):
            with suppress(MissingSplitError):
                held_out.append(load_source(source, options, splits, config, lenient=True, log_summary=False))
    return held_out


def load_held_out(source: Any, options: ReadOptions) -> list[Dataset]:
    """Load a source that the user passed as held-out data: its dev and test splits, or else all its rows."""
    held_out = [] if isinstance(source, Dataset) else load_held_out_splits(source, options)
    return held_out or [load_source(source, options, SplitSelector(), lenient=True, log_summary=False)]


def is_stream(source: Any) -> bool:
    is_unsized = isinstance(source, Iterable) and not hasattr(source, "__len__")
    return is_unsized or any(base.__name__ == "IterableDataset" for base in type(source).__mro__)


def _resolve_source(name: str, splits: SplitSelector, config: str | None) -> Path | Dataset | DatasetDict:
    """Return the path of local files, or load a `save_to_disk` directory or a Hub dataset."""
    path = Path(name)
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return datasets.load_from_disk(name)
    if _is_local(name):
        return path
    if text_files.get_suffix(path) in files.SUFFIXES or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ContrastiveError(f"There is no file or directory at {name}. Check the path.")
    return load_from_hub(name, splits, config)


def _is_local(name: str) -> bool:
    return Path(name).exists() or glob.has_magic(name)


def _load_path(path: Path, options: ReadOptions, splits: SplitSelector, lenient: bool) -> Dataset:
    beir_files = find_beir_files(path, splits) if path.is_dir() else None
    if beir_files and options != ReadOptions() and not lenient:
        raise ContrastiveError(f"{path} is a BEIR directory, whose roles are fixed. Remove {options.format_values()}.")
    if beir_files:
        paths, has_splits = [*beir_files.corpus, *beir_files.queries, *beir_files.qrels], True
    else:
        paths, has_splits = files.find_files(str(path), splits)

    def select_encoding(file: Path) -> str | None:
        """An `encoding` that several files share is meant for those that are not Unicode."""
        is_shared = options.encoding and (lenient or len(paths) > 1) and files.is_text_file(file)
        return None if beir_files or (is_shared and detect_encoding(file).startswith("utf")) else options.encoding

    @cache
    def open_files() -> list[tuple[list[Source], bool]]:
        return [files.open_file(file, replace(options, encoding=select_encoding(file)), splits) for file in paths]

    def build_content(allow_partial: bool = False) -> DatasetContent:
        if beir_files:
            schema, tables, metadata = read_beir(beir_files)
        else:
            sources = [source for file_sources, _ in open_files() for source in file_sources]
            is_split = has_splits or any(is_selected for _, is_selected in open_files())
            content = _convert_sources(str(path), sources, options, splits, lenient, is_split, allow_partial)
            schema, tables, metadata = content
        text_paths = filter(files.is_text_file, paths)
        metadata.roles += filter(None, (describe_encoding(file, select_encoding(file)) for file in text_paths))
        return schema, tables, metadata

    key = None
    estimated_size = sum(file.stat().st_size * (10 if file.suffix in (".gz", ".parquet") else 1) for file in paths)
    if estimated_size >= _IN_MEMORY_BYTES:
        locations = [(str(file), str(file.resolve())) for file in paths]
        key = compute_digest(locations, options, splits, lenient, chunks=_read_bytes(paths))
        # One pass suffices unless a column first appears after the sample. Any error may be caused by such a column,
        # so the conversion is then repeated with a complete profile, which raises the definitive error.
        with suppress(ContrastiveError):
            return store_dataset(key, partial(build_content, allow_partial=True))
    return store_dataset(key, build_content)


def _read_bytes(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield from iter(partial(file.read, 2**22), b"")


def _load_rows(
    rows: Any, name: str, options: ReadOptions, splits: SplitSelector, lenient: bool, has_splits: bool
) -> Dataset:
    if isinstance(rows, Mapping) or not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise ContrastiveError(f"Cannot read data from a {type(rows).__name__}. Pass a path or a datasets.Dataset.")
    if hasattr(rows, "to_records"):
        rows = Dataset.from_pandas(rows, preserve_index=False)
    key, features = None, getattr(rows, "features", None)
    if isinstance(rows, Dataset) and rows.format["type"] != "custom":
        batch_size = files.get_batch_size(rows.data.num_rows, rows.data.nbytes)
        source = Source(name, lambda: files.to_blocks(rows.with_format("arrow").iter(batch_size), features))
        if len(rows) > IN_MEMORY_ROWS:
            key = compute_digest(name, options, splits, lenient, chunks=canonical.iterate_content(rows))
    else:
        indices = range(len(rows))
        source = Source.from_records(name, lambda: files.enumerate_records(map(rows.__getitem__, indices), features))
    return store_dataset(key, partial(_convert_sources, name, [source], options, splits, lenient, has_splits))


def _convert_sources(
    name: str,
    sources: list[Source],
    options: ReadOptions,
    splits: SplitSelector,
    lenient: bool,
    has_splits: bool,
    allow_partial: bool = False,
) -> DatasetContent:
    """With `has_splits`, a file or sheet name has selected the split, so the rows need no split column."""
    if has_splits:
        splits = replace(splits, allow_unsplit=True)
    readers = create_row_readers(sources, options, splits, lenient, allow_partial)
    schema = build_schema(set().union(*(reader.columns for reader in readers)))
    summary = [f"{reader.source.name}: {reader.roles.format_summary(reader.profile)}" for reader in readers]
    if len(summary) > 5:
        summary[4:] = [f"and {len(summary) - 4} more files"]
    if label_kind := next((reader.labels.kind for reader in readers if reader.labels), None):
        summary.append(f"The labels are read as {label_kind}.")
    has_splits = has_splits or any(reader.split_values for reader in readers)
    metadata = DatasetMetadata(name, summary, options=asdict(readers[0].options), has_splits=has_splits)
    metadata.warnings = [f"{reader.source.name}: {text}" for reader in readers for text in reader.roles.warnings]

    def read_rows() -> Iterator[Row]:
        for reader in readers:
            reader.skipped.clear()
            yield from reader.read_rows()

    def read_tables() -> Iterator[pa.Table]:
        if label_kind in ("binary", "inference"):
            tables = canonical.to_tables(canonical.attach_negatives(read_rows), schema)
        else:
            tables = chain.from_iterable(_convert_blocks(reader, schema) for reader in readers)
        with create_progress_bar("Reading", None, "rows") as progress_bar:
            for table in tables:
                progress_bar.update(len(table))
                yield table
        metadata.skipped = dict(sum((reader.skipped for reader in readers), Counter()))

    return schema, read_tables(), metadata


def _convert_blocks(reader: RowReader, schema: pa.Schema) -> Iterator[pa.Table]:
    keys, roles = reader.profile.keys, reader.roles
    for records, table in reader.source.read_blocks():
        if table is None or reader.columns != set(schema.names):
            yield from canonical.to_tables(reader.read_rows(records), schema)
        elif (converted := convert_table(table, keys, roles)) is not None:
            yield converted
        elif ranges := split_at_blank_rows(table, keys, roles):
            first_number, _ = next(records)
            slices = {first_number + rows.start: table.slice(rows.start, len(rows)) for rows in ranges}
            parts = [_convert_slice(reader, schema, rows, number) for number, rows in slices.items()]
            yield pa.concat_tables([schema.empty_table(), *chain.from_iterable(parts)]).combine_chunks()
        else:
            yield from canonical.to_tables(reader.read_rows(records), schema)


def _convert_slice(reader: RowReader, schema: pa.Schema, table: pa.Table, first_number: int) -> Iterable[pa.Table]:
    if (converted := convert_table(table, reader.profile.keys, reader.roles)) is not None:
        return [converted]
    return canonical.to_tables(reader.read_rows(enumerate(table.to_pylist(), first_number)), schema)
