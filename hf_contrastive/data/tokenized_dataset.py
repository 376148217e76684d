"""Canonical rows as arrays of text IDs, with each distinct text tokenized once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset
from pyarrow import compute

from ..batch_encoding import split_into_batches
from ..cache import compute_digest, get_cached_directory
from ..embedding_config import EmbeddingConfig
from ..errors import ContrastiveError
from ..log import create_progress_bar
from ..ragged import Ragged
from ..schema.canonical import iterate_tables
from ..tokenization import TextTokenizer

# The minimum number of texts for the disk cache. Fewer take about a second to tokenize.
_MIN_CACHED_TEXTS = 20_000
# The approximate size of the texts that are converted to Python strings together.
_BLOCK_BYTES = 2**23

type _Rows = Dataset | pa.Table


@dataclass(frozen=True)
class PromptedDataset:
    """A dataset and the prompts of its texts."""

    rows: _Rows
    query_prompt: str = ""
    document_prompt: str = ""
    row_prompts: bool = True  # whether a value in the `prompt` column overrides `query_prompt`


def attach_prompts(
    rows: _Rows, config: EmbeddingConfig, query_prompt: str | None = None, document_prompt: str | None = None
) -> PromptedDataset:
    """Resolve the prompts of a dataset. A prompt that the user sets overrides both the rows' and the model's."""
    query = config.query_prompt if query_prompt is None else query_prompt
    document = config.document_prompt if document_prompt is None else document_prompt
    return PromptedDataset(rows, query, document, row_prompts=query_prompt is None)


class NegativeLists(NamedTuple):
    """The negatives of each row, and the teacher score (NaN if missing) of each negative and each positive."""

    negatives: Ragged
    negative_scores: np.ndarray
    positive_scores: np.ndarray


class TokenizedDataset:
    """The rows of one or more datasets, as arrays of text IDs. A text ID identifies a string, including its prompt.

    Args:
        parts: The datasets, whose rows are concatenated.
        tokenize: The tokenizer.
        corpora: Additional documents for each dataset. Each iterable is read more than once.

    Attributes:
        spans: The range of row indices of each dataset.
        anchor_document_ids: For each row, the text ID of its anchor with the document prompt.
        tokens: The token IDs of each text.
        token_hashes: A hash of the token IDs of each text.
        canonical_ids: For each text, the lowest text ID with the same tokens.
    """

    def __init__(self, parts: list[PromptedDataset], tokenize: TextTokenizer, corpora: Sequence[Iterable[str]] = ()):
        self.datasets, self._corpora = parts, corpora
        self.spans = [range(*bounds) for bounds in pairwise(accumulate((len(part.rows) for part in parts), initial=0))]

        block_roles, block_hashes = [], []
        for role, prompts, texts in self._iterate_blocks():
            strings = map(str.encode, map(str.__add__, prompts, texts, strict=True))
            block_roles.append(role)
            block_hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, strings), np.uint64, len(texts)))
        hashes = np.concatenate(block_hashes)
        self._first_occurrences, text_ids = _factorize_keys(hashes)

        def select_text_ids(role: str) -> np.ndarray:
            return text_ids[np.repeat(np.array(block_roles) == role, list(map(len, block_hashes)))]

        self.anchors = select_text_ids("anchor")
        self.corpora = [np.unique(select_text_ids(f"corpus {index}")) for index in range(len(parts))]
        self.anchor_document_ids = select_text_ids("anchor as document")
        self.positives = Ragged.from_lengths(select_text_ids("positive"), self._read_list_lengths("positive"))
        self.negatives = Ragged.from_lengths(select_text_ids("negative"), self._read_list_lengths("negative"))
        self.scores = self._read_column("score", np.nan, lambda column: column.to_numpy())
        self.classes = self._read_class_ids()
        self.tokens, self.token_hashes = self._tokenize_texts(tokenize, hashes[self._first_occurrences])
        first_text_ids, key_ids = _factorize_keys(self.token_hashes)
        self.canonical_ids = first_text_ids[key_ids]

    def __len__(self) -> int:
        return len(self.anchors)

    def get_strings(self, text_ids: np.ndarray, prompted: bool = False) -> list[str]:
        """Return the texts with `text_ids`. Each call scans the datasets, so request many texts at once."""
        unique_ids, inverse_indices = np.unique(text_ids, return_inverse=True)
        strings = list(self._iterate_strings(self._first_occurrences[unique_ids], prompted))
        return [strings[index] for index in inverse_indices]

    def read_list_values(self, name: str) -> np.ndarray:
        """Return the flattened list column `name`, such as `positive_scores`, of the datasets that have it."""
        tables = (table for part in self.datasets for table in iterate_tables(part.rows) if name in table.column_names)
        return np.concatenate([np.zeros(0), *(compute.list_flatten(table[name]).to_numpy() for table in tables)])

    def get_dataset_index(self, row_index: int) -> int:
        return next(index for index, span in enumerate(self.spans) if row_index < span.stop)

    def get_first_targets(self) -> np.ndarray:
        """Return the text ID of each row's first positive or, if it has none, of its anchor as a document."""
        targets, has_positive = self.anchor_document_ids.copy(), self.positives.lengths > 0
        targets[has_positive] = self.positives.values[self.positives.offsets[:-1][has_positive]]
        return targets

    def get_negative_pool(self, dataset_index: int) -> np.ndarray:
        """Return the candidates for random and mined negatives: a dataset's targets and corpus, by canonical ID."""
        rows = np.arange(self.spans[dataset_index].start, self.spans[dataset_index].stop)
        has_positives = "positive" in self.datasets[dataset_index].rows.column_names
        targets = self.positives.take(rows).values if has_positives else self.anchor_document_ids[rows]
        text_ids = np.concatenate([targets, self.corpora[dataset_index]])
        return text_ids[np.unique(self.canonical_ids[text_ids], return_index=True)[1]]

    def get_negative_lists(self, with_teacher: bool) -> NegativeLists:
        """Return the negatives of each row. The teacher scores are all NaN unless `with_teacher` is set."""
        if not with_teacher:
            missing = [np.broadcast_to(np.nan, len(texts.values)) for texts in (self.negatives, self.positives)]
            return NegativeLists(self.negatives, *missing)
        negative_scores = self._read_teacher_scores("negative_scores", self.negatives)
        positive_scores = self._read_teacher_scores("positive_scores", self.positives)
        for span in self.spans:
            negative = negative_scores[self.negatives.offsets[span.start] : self.negatives.offsets[span.stop]]
            positive = positive_scores[self.positives.offsets[span.start] : self.positives.offsets[span.stop]]
            # Binary labels are stored in the same columns, but are not teacher scores.
            if (negative == 0).all() and (positive == 1).all():
                negative[:] = positive[:] = np.nan
        return NegativeLists(self.negatives, negative_scores, positive_scores)

    def _read_teacher_scores(self, name: str, texts: Ragged) -> np.ndarray:
        """Return the score in column `name` for each of `texts`, or NaN in rows without exactly one score per text."""
        stored = Ragged.from_lengths(self.read_list_values(name), self._read_list_lengths(name))
        scores, is_complete = np.full(len(texts.values), np.nan), stored.lengths == texts.lengths
        scores[is_complete[texts.list_indices]] = stored.values[is_complete[stored.list_indices]]
        return scores

    def _iterate_blocks(self) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield every occurrence of a text in a fixed order, as blocks of (role, prompts, texts)."""
        for part in self.datasets:
            for table in iterate_tables(part.rows):
                prompts = [part.query_prompt] * len(table)
                if part.row_prompts and "prompt" in table.column_names:
                    prompts = [row_prompt or part.query_prompt for row_prompt in table["prompt"].to_pylist()]
                for start, texts in _read_text_blocks(table["anchor"]):
                    yield "anchor", prompts[start : start + len(texts)], texts
                columns = {"anchor as document": table["anchor"]}
                for role in ("positive", "negative"):
                    if role in table.column_names:
                        columns[role] = compute.list_flatten(table[role])
                for role, column in columns.items():
                    for _, texts in _read_text_blocks(column):
                        yield role, [part.document_prompt] * len(texts), texts
        for index, corpus in enumerate(self._corpora):
            for passages in split_into_batches(corpus):
                yield f"corpus {index}", [self.datasets[index].document_prompt] * len(passages), passages

    def _iterate_strings(self, occurrences: np.ndarray, prompted: bool) -> Iterator[str]:
        """Yield the texts at `occurrences`, which are ascending indices in the order of `_iterate_blocks`."""
        start = 0
        for _, prompts, texts in self._iterate_blocks():
            low, high = np.searchsorted(occurrences, [start, start + len(texts)])
            for index in (occurrences[low:high] - start).tolist():
                yield prompts[index] + texts[index] if prompted else texts[index]
            if high == len(occurrences):
                return
            start += len(texts)

    def _read_column(self, name: str, default: float, convert: Callable[[pa.ChunkedArray], np.ndarray]) -> np.ndarray:
        arrays = []
        for part in self.datasets:
            if name in part.rows.column_names:
                arrays += [convert(table[name]) for table in iterate_tables(part.rows)]
            else:
                arrays.append(np.full(len(part.rows), default))
        return np.concatenate(arrays)

    def _read_list_lengths(self, name: str) -> np.ndarray:
        return self._read_column(name, 0, lambda column: compute.list_value_length(column).fill_null(0).to_numpy())

    def _read_class_ids(self) -> np.ndarray:
        """Return the class ID of each row, or -1. Equal labels in different datasets are different classes."""
        class_ids = np.full(len(self), -1)
        for part, span in zip(self.datasets, self.spans, strict=True):
            if "label" in part.rows.column_names:
                chunks = [chunk for table in iterate_tables(part.rows) for chunk in table["label"].chunks]
                codes = pa.concat_arrays(chunks).dictionary_encode().indices.fill_null(-1).to_numpy()
                class_ids[span.start : span.stop] = np.where(codes < 0, -1, codes + class_ids.max() + 1)
        return class_ids

    def _tokenize_texts(self, tokenize: TextTokenizer, hashes: np.ndarray) -> tuple[Ragged, np.ndarray]:
        """Return the token IDs of each text and their hash. `hashes` identifies the texts in the disk cache."""

        def write_cache(directory: Path) -> None:
            with (directory / "tokens.bin").open("wb") as file:
                np.save(directory / "index.npy", self._write_tokens(tokenize, file))

        if len(hashes) < _MIN_CACHED_TEXTS:
            index = self._write_tokens(tokenize, buffer := BytesIO())
            values = np.frombuffer(buffer.getbuffer(), np.int32)
        else:
            cache = get_cached_directory(compute_digest(tokenize.fingerprint, chunks=[hashes.tobytes()]), write_cache)
            index, values = np.load(cache / "index.npy"), np.memmap(cache / "tokens.bin", np.int32, "r")
        return Ragged.from_lengths(values, index[:, 0].astype(np.int64)), index[:, 1].copy()

    def _write_tokens(self, tokenize: TextTokenizer, file: BinaryIO) -> np.ndarray:
        """Write the token IDs of all texts to `file`, and return a row of (token count, hash) for each text."""
        strings = self._iterate_strings(self._first_occurrences, prompted=True)
        index_blocks = [np.empty((0, 2), np.uint64)]
        # Only a prefix of a long text is tokenized, so it counts as a shorter one.
        batches = split_into_batches(strings, max_text_cost=16 * tokenize.max_length + 4096)
        bar = create_progress_bar("Tokenizing", len(self._first_occurrences), "texts")
        # The backend releases the GIL, so Python reads and converts other batches while it encodes one.
        with bar, ThreadPoolExecutor(2) as executor:
            for tokens in executor.map(tokenize, batches, buffersize=3):
                file.write(tokens.values.tobytes())
                values, offsets = tokens.values.data, tokens.offsets.tolist()
                keys = [xxhash.xxh3_64_intdigest(values[start:stop]) for start, stop in pairwise(offsets)]
                index_blocks.append(np.array([tokens.lengths.tolist(), keys], np.uint64).T)
                bar.update(len(tokens))
        return np.concatenate(index_blocks)


def _factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Assign IDs to distinct keys in order of appearance. Return the first index of each ID, and the ID of each key."""
    key_ids = pa.array(keys).dictionary_encode().indices.to_numpy().astype(np.int64)
    return np.flatnonzero(np.diff(np.maximum.accumulate(key_ids), prepend=-1)), key_ids


def _read_text_blocks(column: pa.ChunkedArray) -> Iterator[tuple[int, list[str]]]:
    """Yield the start index and the texts of each block of `column`. An empty column has one empty block."""
    block_length = max(1, len(column) * _BLOCK_BYTES // max(1, column.nbytes))
    for start in range(0, max(1, len(column)), block_length):
        texts = column.slice(start, min(block_length, len(column))).to_pylist()
        if not all(texts):
            fix = "Remove such rows."
            raise ContrastiveError(f"The dataset was modified after `load_data` and has an empty text. {fix}")
        yield start, texts
