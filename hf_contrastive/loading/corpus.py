"""Candidate passages for random and mined negatives, in addition to the positives of the training rows."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash
from datasets import Dataset, DatasetDict
from pyarrow import compute

from ..errors import ContrastiveError, format_option
from ..readers.files import SplitSelector
from ..readers.sources import ReadOptions
from ..schema.canonical import get_metadata, iterate_tables
from .beir import BeirCorpus, find_corpus_file
from .loader import load_held_out_splits, load_source


@dataclass(frozen=True)
class _ColumnTexts:
    dataset: Dataset
    name: str

    def __iter__(self) -> Iterator[str]:
        if self.name in self.dataset.column_names:
            for table in iterate_tables(self.dataset):
                column = table[self.name]
                yield from (column if self.name == "anchor" else compute.list_flatten(column)).to_pylist()


def _get_documents(dataset: Dataset) -> _ColumnTexts:
    return _ColumnTexts(dataset, "positive" if "positive" in dataset.column_names else "anchor")


class Corpus:
    """The negatives of `dataset`, plus `source` or else its BEIR corpus, minus the passages of `held_out`.

    Every judged BEIR passage is excluded. Those of the training rows are already candidates as their positives.
    """

    def __init__(self, dataset: Dataset, source: Any = None, held_out: Iterable[Dataset] = ()) -> None:
        metadata, negatives = get_metadata(dataset), _ColumnTexts(dataset, "negative")
        default_passages = [BeirCorpus(Path(metadata.corpus))] if metadata and metadata.corpus else []
        passages = default_passages if source is None else _load_passages(source)
        self._sources: list[Iterable[str]] = [negatives, *passages]
        held_out = list(held_out)
        if source is not None:
            held_out += load_held_out_splits(dataset, ReadOptions())
        beir_corpora = {corpus for corpus in (*default_passages, *passages) if isinstance(corpus, BeirCorpus)}
        judged = [corpus.read_judged_passages() for corpus in beir_corpora]
        judged += [iter(_ColumnTexts(split, "negative")) for split in held_out]
        self._excluded_hashes = set(map(_hash_text, chain(*judged))) - set(map(_hash_text, negatives))
        self._excluded_hashes |= {_hash_text(text) for split in held_out for text in _get_documents(split)}

    def __iter__(self) -> Iterator[str]:
        return (text for text in chain(*self._sources) if _hash_text(text) not in self._excluded_hashes)


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(text.casefold().split()).encode())


def _load_passages(source: Any) -> list[Iterable[str]]:
    if isinstance(source, str | os.PathLike) and (file := find_corpus_file(Path(source).expanduser())):
        return [BeirCorpus(file)]
    if isinstance(source, str | os.PathLike | Dataset | DatasetDict) or hasattr(source, "columns"):
        dataset = load_source(source, ReadOptions(), SplitSelector())
        return [_get_documents(dataset), _ColumnTexts(dataset, "negative")]
    texts = list(source.values() if isinstance(source, Mapping) else source)
    if not all(isinstance(text, str) for text in texts):
        raise ContrastiveError(f"{format_option('corpus')} must be a path, a dataset or a list of strings.")
    return [[text for text in texts if text.strip()]]
