"""Datasets on the Hugging Face Hub."""

from contextlib import suppress
from itertools import chain
from pathlib import Path

import datasets
from datasets import Dataset, DatasetDict
from pyarrow import parquet

from ..cache import compute_digest, get_cached_directory
from ..errors import ContrastiveError, format_option, get_first_line
from ..readers.splits import SplitSelector
from ..schema.canonical import iterate_content, iterate_tables
from .beir import find_qrels_columns


def load_from_hub(name: str, splits: SplitSelector, config: str | None) -> Path | DatasetDict:
    """Return one split of a dataset, or a BEIR directory for a retrieval dataset in MTEB's layout."""
    try:
        if directory := _download_retrieval_dataset(name, config):
            return directory
        split = splits.select_split(datasets.get_dataset_split_names(name, config), name)
        return DatasetDict({split: datasets.load_dataset(name, config, split=split)})
    except ContrastiveError:
        raise
    except Exception as error:  # The Hub client raises many exception types, and the fix is the same for all.
        cause = f"{name} is not a local file or directory, and loading it from the Hub failed: {get_first_line(error)}"
        fix = f"Check the path or name. A dataset with several configurations requires {format_option('config')}."
        raise ContrastiveError(f"{cause}\n{fix}") from error


def _find_retrieval_configs(name: str, config: str | None) -> dict[str, str] | None:
    """Return the configurations of the qrels, queries and corpus. In a multilingual dataset, `config` is a prefix."""
    available = []
    with suppress(Exception):  # If the dataset is unreachable, loading it reports the cause.
        available = datasets.get_dataset_config_names(name)
    subset = (config or "").removesuffix("qrels").removesuffix("default").rstrip("-")
    prefix = f"{subset}-" if subset else ""
    qrels = next((key for key in (f"{prefix}qrels", subset or "default") if key in available), "")
    configs = {"qrels": qrels, "queries": f"{prefix}queries", "corpus": f"{prefix}corpus"}
    return configs if set(configs.values()) <= set(available) else None


def _download_retrieval_dataset(name: str, config: str | None) -> Path | None:
    """Store the three configurations in the cache as Parquet, because evaluation and mining reread the corpus."""
    if (configs := _find_retrieval_configs(name, config)) is None:
        return None
    tables: dict[str, Dataset] = {}
    for part, part_config in configs.items():
        for split in datasets.get_dataset_split_names(name, part_config):
            tables[f"{part}/{split}.parquet"] = dataset = datasets.load_dataset(name, part_config, split=split)
            if part == "qrels" and find_qrels_columns(dataset.column_names) is None:
                return None

    def write_tables(directory: Path) -> None:
        for relative_path, dataset in tables.items():
            (path := directory / relative_path).parent.mkdir(exist_ok=True)
            with parquet.ParquetWriter(path, dataset.data.schema) as writer:
                for table in iterate_tables(dataset):
                    writer.write_table(table)

    key = compute_digest(name, list(tables), chunks=chain.from_iterable(map(iterate_content, tables.values())))
    return get_cached_directory(key, write_tables)
