"""Groups of rows that repeat each other, and so must be in the same split."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash
from datasets import Dataset
from pyarrow import compute
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ..ragged import find_indices
from ..schema.canonical import iterate_tables

_PUNCTUATION = re.compile(r"[\W_]+")
# A text this many times as long as the longest anchor repeats none of them, so it is not normalized.
_MAX_LENGTH_RATIO = 4
# The roles of a pair's second text, and the column that shows that the data has such pairs.
_PAIR_COLUMNS = {"positive": "positive", "negative": "negative_scores"}


class RowGroups(NamedTuple):
    """Groups are numbered in a seeded random order, which does not depend on the order of the rows."""

    row_groups: np.ndarray  # the group of each row
    anchor_counts: np.ndarray  # the number of distinct anchors in each group


def group_rows(dataset: Dataset, seed: int) -> RowGroups:
    """Group the rows that have equal anchors, or the same pair in opposite orders."""
    keys, row_anchors = np.unique(hash_anchors(dataset), return_inverse=True)
    row_hashes = _hash_texts(map(_normalize_text, _iterate_anchors(dataset)), seed)
    pairs = _find_anchor_pairs(dataset, keys, row_anchors)
    group_count, anchor_groups = connected_components(pairs.multiply(pairs.T), directed=False)
    # The hash of one member orders a group. Choosing the member by its low bytes keeps large groups from coming first.
    hashes = np.full(group_count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(hashes, anchor_groups[row_anchors], row_hashes.byteswap())
    anchor_groups = hashes.byteswap().argsort().argsort()[anchor_groups]
    return RowGroups(anchor_groups[row_anchors], np.bincount(anchor_groups))


def hash_anchors(dataset: Dataset) -> np.ndarray:
    """Return a hash for each row that ignores its anchor's case, punctuation, whitespace and character width."""
    return _hash_keys(_iterate_anchors(dataset))


def _iterate_anchors(dataset: Dataset) -> Iterable[str]:
    return (text for table in iterate_tables(dataset) for text in table["anchor"].to_pylist())


def _find_anchor_pairs(dataset: Dataset, keys: np.ndarray, row_anchors: np.ndarray) -> sparse.csr_array:
    """Return the matrix whose entry (i, j) is nonzero if anchor j is the second text of a labeled pair of anchor i."""
    lengths = (compute.max(compute.utf8_length(table["anchor"])).as_py() for table in iterate_tables(dataset))
    max_length, start, edges = _MAX_LENGTH_RATIO * max(lengths), 0, [np.zeros((2, 0), int)]
    roles = [role for role, name in _PAIR_COLUMNS.items() if name in dataset.column_names]
    for table in iterate_tables(dataset):
        for role in roles:
            column = table[role].combine_chunks()
            texts, rows = compute.list_flatten(column), compute.list_parent_indices(column)
            is_candidate = compute.less_equal(compute.utf8_length(texts), max_length)
            if role == "negative":  # Only pairs labeled 0. Mined negatives would link unrelated rows.
                scores = compute.list_flatten(table["negative_scores"].combine_chunks())
                if len(scores) != len(texts):
                    continue
                is_candidate = compute.and_(is_candidate, compute.equal(scores, 0))
            others = find_indices(keys, _hash_keys(texts.filter(is_candidate).to_pylist()))
            edges.append(np.stack([row_anchors[start + rows.filter(is_candidate).to_numpy()], others])[:, others >= 0])
        start += len(table)
    coordinates = np.hstack(edges)
    return sparse.csr_array((np.ones(coordinates.shape[1], bool), tuple(coordinates)), (len(keys), len(keys)))


def _normalize_text(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _strip_punctuation(text: str) -> str:
    return _PUNCTUATION.sub("", text) or text


def _hash_keys(texts: Iterable[str]) -> np.ndarray:
    return _hash_texts(_strip_punctuation(_normalize_text(text)) for text in texts)


def _hash_texts(texts: Iterable[str], seed: int = 0) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode(), seed) for text in texts), np.uint64)
