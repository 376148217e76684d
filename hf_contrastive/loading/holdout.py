"""Splitting a dev set from training data."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
from datasets import Dataset
from pyarrow import compute

from ..cache import compute_digest
from ..errors import ContrastiveError, create_option_error, format_option
from ..log import logger
from ..schema import canonical
from .loader import load_data
from .row_groups import group_rows, hash_anchors

MIN_ANCHORS = 50
_MIN_DEV_ANCHORS = 10


class HoldOutError(ContrastiveError):
    """The data is too small, or has no positives or classes to evaluate."""


def hold_out(
    data: Dataset, share: float = 0.1, max_anchors: int | None = 1000, seed: int = 42
) -> tuple[Dataset, Dataset]:
    """Split data into a training set and a dev set, with all rows of an anchor in the same set.

    Anchors that differ only in case, punctuation, whitespace or character width count as the same anchor. Rows that
    have the same pair in opposite orders are in the same set too.

    Args:
        data: A dataset, or any other source that `load_data` accepts.
        share: The fraction of distinct anchors to hold out. At least 10 anchors are held out.
        max_anchors: The maximum number of anchors to hold out, or None for no limit.
        seed: The seed of the hash that assigns anchors to sets. The default is that of the `train` command.

    Returns:
        The training set and the dev set.

    Raises:
        ContrastiveError: If `share` is not between 0 and 1, or `data` cannot be loaded, has fewer than 50 distinct
            anchors, or has neither positives nor classes.
    """
    if not 0 < share < 1:
        raise create_option_error("share", share, "between 0 and 1")
    dataset = load_data(data)
    if not {"positive", "label"} & set(dataset.column_names):
        raise HoldOutError("single texts have no positives or classes, so there is nothing to score")
    row_groups, anchor_counts = group_rows(dataset, seed)
    if (total := int(anchor_counts.sum())) < MIN_ANCHORS:
        raise HoldOutError(f"there are only {total} distinct anchors, and holding out needs {MIN_ANCHORS}")
    dev_count = min(max(_MIN_DEV_ANCHORS, round(share * total)), max_anchors or total, total - 1)
    is_eligible = anchor_counts <= dev_count
    is_dev = is_eligible & (np.cumsum(anchor_counts * is_eligible) <= dev_count)
    if not is_dev.any():
        raise HoldOutError(f"reversed pairs link the anchors into groups of more than {dev_count}, the dev set's size")
    dev_mask = is_dev[row_groups]
    train, dev = _filter_rows(dataset, ~dev_mask), _filter_rows(dataset, dev_mask, clear_skipped=True)
    if {"positive", "negative"} <= set(train.column_names):
        _warn_if_mined_before_split(train, dev)
    return train, dev


def _warn_if_mined_before_split(train: Dataset, dev: Dataset) -> None:
    """Explicit negatives are user data, so a dev positive among them is reported but not removed."""
    dev_positives = compute.list_flatten(dev.data["positive"]).unique()
    negatives, positives = (_find_shared_texts(train, role, dev_positives) for role in ("negative", "positive"))
    if (count := len(negatives - positives)) > len(dev_positives) / 4:
        problem = f"{count:,} of {len(dev_positives):,} held-out positives are only negatives in the training rows"
        fix = f"If they were mined, mine after the split: see {format_option('mine_negatives')}."
        logger.warning(f"{problem}, which lowers the dev score. {fix}")


def _find_shared_texts(dataset: Dataset, role: str, candidates: pa.Array) -> set[str]:
    texts = compute.list_flatten(dataset.data[role])
    return set(texts.filter(compute.is_in(texts, candidates)).unique().to_pylist())


def exclude_anchors(dataset: Dataset, other: Dataset) -> Dataset:
    """Return `dataset` without the rows whose anchor occurs in `other`."""
    is_shared = np.isin(hash_anchors(dataset), hash_anchors(other))
    return _filter_rows(dataset, ~is_shared) if is_shared.any() else dataset


def _filter_rows(dataset: Dataset, mask: np.ndarray, clear_skipped: bool = False) -> Dataset:
    """Copy the rows in `mask`. After `Dataset.select`, every later pass would fetch the rows one by one."""
    schema, key = dataset.features.arrow_schema.remove_metadata(), None
    metadata = canonical.get_metadata(dataset) or canonical.DatasetMetadata("The dataset")
    if clear_skipped:
        metadata.skipped = {}

    def filter_tables() -> Iterator[pa.Table]:
        start = 0
        for table in canonical.iterate_tables(dataset):
            yield table.filter(mask[start : start + len(table)]).cast(schema)
            start += len(table)

    if mask.sum() > canonical.IN_MEMORY_ROWS:
        key = compute_digest(metadata, chunks=chain([mask.tobytes()], canonical.iterate_content(dataset)))
    return canonical.store_dataset(key, lambda: (schema, filter_tables(), metadata))
