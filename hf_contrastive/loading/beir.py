"""BEIR and MTEB directories: a corpus, queries, and relevance judgments (qrels) for each split."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ..errors import ContrastiveError
from ..log import logger
from ..readers import files
from ..readers.decoding import read_lines
from ..readers.names import infer_split, normalize_name
from ..readers.numbers import parse_number
from ..readers.sources import ReadOptions, Records
from ..readers.splits import SplitSelector, normalize_split
from ..readers.text_files import get_suffix, read_json_lines
from ..readers.values import to_text
from ..schema.canonical import DatasetContent, DatasetMetadata, attach_negatives, to_tables
from ..schema.rows import Row, build_schema

_RECORD_SUFFIXES = (".jsonl", ".parquet")
_QRELS_COLUMNS = ("(query|q)id", "(corpus|doc|document|passage|p)id", "score|rel|relevance|label")
# `train_1` and `test-0001` are shards, but `test_2019` is a split of its own.
_SHARD_SUFFIX = re.compile(r"(-\d+-of-\d+.*|[-_]0\d+|(?<=train)[-_]?\d+)?(\..*)?$")


class BeirFiles(NamedTuple):
    directory: Path
    split: str | None  # None for a single qrels file.
    corpus: list[Path]
    queries: list[Path]
    qrels: list[Path]


def find_beir_files(directory: Path, splits: SplitSelector) -> BeirFiles | None:
    """Return the files of the selected split, or None if `directory` is not in BEIR format."""
    corpus, queries, qrels = _find_part(directory, "corpus"), _find_part(directory, "queries"), _find_qrels(directory)
    if corpus and queries and qrels:
        split = splits.select_split(filter(None, qrels), directory)
        if split and (unread := [name for name in qrels if name != split and infer_split(name) == "train"]):
            log = logger.warning if infer_split(split) == "train" else logger.debug
            log(f"{directory}: reading the judgments of {split}, and not those of {', '.join(unread)}.")
        return BeirFiles(
            directory, split, _select_files(corpus, split), _select_files(queries, split), qrels[split or ""]
        )
    if (qrels and (directory / "qrels").is_dir()) or (corpus and queries):
        fix = "needs corpus and queries, each a JSON Lines or Parquet file or a directory of them, and qrels/"
        raise ContrastiveError(f"The BEIR directory {directory} {fix}.")
    return None


def _group_by_split(directory: Path) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in sorted(filter(Path.is_file, directory.rglob("[!.]*"))):
        groups[_SHARD_SUFFIX.sub("", path.relative_to(directory).parts[0])].append(path)
    return dict(groups)


def _find_part(directory: Path, name: str) -> dict[str, list[Path]]:
    """Return the files of the corpus or the queries by split. A single file is under an empty string."""
    if paths := [path for path in sorted(directory.glob(f"{name}.*")) if get_suffix(path) in _RECORD_SUFFIXES]:
        return {"": paths[:1]}
    groups = _group_by_split(directory / name)
    return {split: paths for split, paths in groups.items() if get_suffix(paths[0]) in _RECORD_SUFFIXES}


def _find_qrels(directory: Path) -> dict[str, list[Path]]:
    if groups := _group_by_split(directory / "qrels"):
        is_unsplit = all(map(str.isdecimal, groups))  # Numbered shards.
        return {"": list(chain.from_iterable(groups.values()))} if is_unsplit else groups
    for path in sorted(filter(Path.is_file, directory.glob("qrels[._-]*"))):
        if (split := infer_split(path.name)) or path.name.startswith("qrels."):
            groups.setdefault(split or "", []).append(path)
    if "" in groups and len(groups) > 1:  # `qrels.tsv` beside `qrels_test.tsv`.
        groups.setdefault("train", groups.pop(""))
    if groups:
        return groups
    # The Hub stores a dataset's default configuration under one of these names.
    has_corpus = bool(_find_part(directory, "corpus"))
    return (_group_by_split(directory / "data") or _group_by_split(directory / "default")) if has_corpus else {}


def _select_files(groups: dict[str, list[Path]], split: str | None) -> list[Path]:
    """A corpus or the queries may be stored once for each split, or once for all."""
    matches = [paths for name, paths in groups.items() if split and normalize_split(name) == normalize_split(split)]
    return list(chain.from_iterable(matches or groups.values()))


def find_corpus_file(path: Path) -> Path | None:
    """Return the path for a `BeirCorpus`, if `path` is a BEIR directory or a corpus file."""
    if path.is_dir():
        groups = _find_part(path, "corpus")
        return groups[""][0] if "" in groups else path / "corpus" if groups else None
    if not path.is_file() or get_suffix(path) not in _RECORD_SUFFIXES:
        return None
    keys = set(map(normalize_name, next(_read_records(path), (0, {}))[1]))
    has_other_columns = get_suffix(path) == ".parquet" and keys - {"id", "title", "text", "metadata"}
    return path if {"id", "text"} <= keys and not has_other_columns else None


def _read_records(path: Path) -> Records:
    if get_suffix(path) == ".jsonl":
        return read_json_lines(path)
    sources, _ = files.open_file(path, ReadOptions(), SplitSelector())
    return chain.from_iterable(source.read_records() for source in sources)


def _format_location(path: Path, number: int) -> str:
    return f"{path}, {'row' if get_suffix(path) == '.parquet' else 'line'} {number}"


def _read_texts(paths: Iterable[Path]) -> Iterator[tuple[str, str]]:
    """Yield the ID and text of each record."""
    for path in paths:
        for number, record in _read_records(path):
            fields = {normalize_name(name): value for name, value in record.items()}
            try:
                if not {"id", "text"} <= fields.keys():
                    raise ContrastiveError("Each line needs _id and text.")
                yield to_text(fields["id"]).strip(), to_text(record)
            except ContrastiveError as error:
                raise ContrastiveError(f"{_format_location(path, number)}: {error}") from None


@dataclass(frozen=True)
class BeirCorpus:
    """The passages of a BEIR corpus, read from disk on each iteration."""

    file: Path  # A corpus file; or the directory `corpus`; or `corpus/SPLIT`, which stands for that split's files.

    @property
    def _path(self) -> Path:
        return self.file.parent if self.file.parent.name == "corpus" and not self.file.is_file() else self.file

    def _read_passages(self) -> Iterator[tuple[str, str]]:
        if not self._path.is_dir():
            return _read_texts([self.file])
        return _read_texts(_select_files(_find_part(self._path.parent, "corpus"), self.file.name))

    def __iter__(self) -> Iterator[str]:
        return (text for _, text in self._read_passages() if text)

    def read_judged_passages(self) -> Iterator[str]:
        """Yield the passages that have a relevance judgment in any split."""
        qrels = _read_qrels(chain.from_iterable(_find_qrels(self._path.parent).values()))
        if passage_ids := {passage_id for _, passage_id in qrels}:
            yield from (text for passage_id, text in self._read_passages() if passage_id in passage_ids)


def read_beir(beir_files: BeirFiles) -> DatasetContent:
    """Return one row per relevant judgment. A passage with relevance 0 becomes a negative of its query."""
    qrels = _read_qrels(beir_files.qrels)
    query_ids, passage_ids = {query_id for query_id, _ in qrels}, {passage_id for _, passage_id in qrels}
    queries = {key: text for key, text in _read_texts(beir_files.queries) if key in query_ids}
    passages = {key: text for key, text in _read_texts(beir_files.corpus) if key in passage_ids}
    usable = {pair: score for pair, score in qrels.items() if queries.get(pair[0]) and passages.get(pair[1])}

    def read_rows() -> Iterator[Row]:
        for (query_id, passage_id), score in usable.items():
            row: Row = {"positive": [], "negative": [], "positive_scores": [], "negative_scores": []}
            role = "positive" if score > 0 else "negative"
            yield row | {"anchor": queries[query_id], role: [passages[passage_id]], f"{role}_scores": [score]}

    columns = {"anchor", "positive"}
    if any(score <= 0 for score in usable.values()):
        columns.add("negative")
    if any(score > 0 and score != 1 for score in usable.values()):
        columns.add("positive_scores")
    directory, split, corpus = beir_files.directory, beir_files.split, beir_files.corpus[0]
    if corpus.parent != directory:
        corpus = directory / "corpus" / (split or "")
    summary = f"{directory}: BEIR, {split or 'all'} judgments; anchor = query; positive = title and text of a passage"
    # Resolving the file itself would follow the links of a Hub snapshot to blobs that have no extension.
    corpus_path = str(directory.resolve() / corpus.relative_to(directory))
    metadata = DatasetMetadata(str(directory), [summary], has_splits=split is not None, corpus=corpus_path)
    if skipped_count := len(qrels) - len(usable):
        metadata.skipped["whose query or passage is missing or empty"] = skipped_count
    schema = build_schema(columns)
    return schema, to_tables(attach_negatives(read_rows), schema), metadata


def find_qrels_columns(column_names: Iterable[str]) -> list[int] | None:
    """Return the indices of the query ID, the passage ID and the score, or None if one is missing."""
    keys = list(map(normalize_name, column_names))
    matches = [[index for index, key in enumerate(keys) if re.fullmatch(name, key)] for name in _QRELS_COLUMNS]
    return [indices[0] for indices in matches] if all(matches) else None


def _read_qrels(paths: Iterable[Path]) -> dict[tuple[str, str], float]:
    """Return the relevance score of each (query ID, passage ID) pair."""
    qrels: dict[tuple[str, str], float] = {}
    for path in paths:
        read_judgments = _read_keyed_judgments if get_suffix(path) in _RECORD_SUFFIXES else _read_delimited_judgments
        for number, cells in read_judgments(path):
            try:
                if not cells or (score := parse_number(cells[2])) is None:
                    raise ContrastiveError("It must contain query-id, corpus-id and score.")
            except ContrastiveError as error:
                raise ContrastiveError(f"{_format_location(path, number)}: {error}") from None
            qrels[cells[0], cells[1]] = score
    return qrels


def _read_keyed_judgments(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, record in _read_records(path):
        values = list(record.values())
        yield number, [to_text(values[index]).strip() for index in find_qrels_columns(record) or ()]


def _read_delimited_judgments(path: Path) -> Iterator[tuple[int, list[str]]]:
    # Without a header, these indices fit both BEIR's format and TREC's, which has an unused second column.
    indices = [0, -2, -1]
    for line_number, line in enumerate(read_lines(path), 1):
        cells = [cell.strip(' "') for cell in re.split("\t" if "\t" in line else r"[,;\s]+", line.strip())]
        if "id" in line.lower() and (header_indices := find_qrels_columns(cells)):
            indices = header_indices
        elif any(cells):
            yield line_number, [cells[index] for index in indices] if len(cells) > max(2, *indices) else []
