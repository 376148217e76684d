"""`mine_hard_negatives`: adds mined hard negatives to the rows of a dataset."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

from ..data.diagnostics import diagnose_dataset
from ..data.positive_groups import KnownPositives
from ..data.tokenized_dataset import NegativeLists, TokenizedDataset, attach_prompts
from ..embedder import Embedder
from ..errors import ContrastiveError
from ..evaluation.embeddings import DatasetEncoder
from ..loading.corpus import Corpus
from ..loading.loader import load_data, load_held_out, load_held_out_splits
from ..log import logger
from ..readers.sources import ReadOptions
from ..schema.canonical import DatasetMetadata, get_metadata, iterate_tables, store_dataset
from ..schema.rows import build_schema
from .cross_encoder import CrossEncoder
from .miner import Miner, MiningConfig


def mine_hard_negatives(
    dataset: Any,
    model: Any,
    *,
    num_negatives: int = MiningConfig.num_negatives,
    max_share: float | None = MiningConfig.max_share,
    range_min: int = 0,
    range_max: int | None = None,
    corpus: Any = None,
    held_out: Any = None,
    cross_encoder: str | os.PathLike[str] | None = None,
    seed: int = 0,
    revision: str | None = None,
    subfolder: str | None = None,
    cross_encoder_revision: str | None = None,
    cross_encoder_subfolder: str | None = None,
) -> Dataset:
    """Mine hard negatives for each row of a dataset, and log a summary.

    Args:
        dataset: Any source that `load_data` accepts.
        model: An `Embedder`, or a Hub repository ID, directory or model from which to create one.
        num_negatives: The maximum number of negatives to add to each row.
        max_share: Skip candidates that score above this fraction of the anchor's lowest positive score, as likely
            false negatives. None disables this filter.
        range_min: Skip this many of the most similar remaining candidates.
        range_max: Sample at random from the ranks up to this one. By default, take the most similar candidates.
        corpus: Additional passages to search: a list of strings, a file, a dataset or a BEIR directory.
        held_out: Dev or test data, or a list of such sources. Passages that are labeled only there are not mined.
        cross_encoder: A reranker. Its scores replace the cosines for `max_share`, and are stored as teacher scores.
        seed: The seed for sampling with `range_max`.
        revision, subfolder: The Hub revision of `model`, and its directory within the repository. Not for an
            `Embedder`, which is already loaded.
        cross_encoder_revision, cross_encoder_subfolder: The same for `cross_encoder`.

    Returns:
        All rows of `dataset` in order, with the mined negatives appended to each row's existing negatives.

    Raises:
        ContrastiveError: An option is out of range, `dataset` consists of scored pairs, the data or a model cannot be
            loaded, or `cross_encoder` is not a reranker with one output.
    """
    config = MiningConfig(num_negatives, max_share, range_min, range_max, seed)
    rows = load_data(dataset)
    if "score" in rows.column_names:
        raise ContrastiveError(
            "`dataset` has a 'score' column, and scored pairs use no negatives. Pass only the matching pairs, "
            "without 'score'."
        )
    # A list of mappings is a single dataset of rows, not a list of sources.
    if not isinstance(held_out, list | tuple) or (held_out and isinstance(held_out[0], Mapping)):
        held_out = [] if held_out is None else [held_out]
    held_out_splits = [split for source in held_out for split in load_held_out(source, ReadOptions())]
    if isinstance(dataset, DatasetDict):
        held_out_splits += load_held_out_splits(dataset, ReadOptions())
    passages = Corpus(rows, corpus, held_out_splits)

    if not isinstance(model, Embedder):
        create_embedder: Any = Embedder.from_pretrained if isinstance(model, str | os.PathLike) else Embedder
        model = create_embedder(model, revision=revision, subfolder=subfolder)
    elif revision or subfolder:
        raise ContrastiveError(
            f"revision={revision!r} and subfolder={subfolder!r} have no effect when `model` is an `Embedder`. "
            "Pass them to `Embedder.from_pretrained`."
        )
    teacher = (
        CrossEncoder(cross_encoder, model, cross_encoder_revision, cross_encoder_subfolder) if cross_encoder else None
    )
    prompted = attach_prompts(rows, model.settings)
    tokenized = TokenizedDataset([prompted], model.tokenize, [passages])
    prompts = (prompted.query_prompt, prompted.document_prompt)
    diagnose_dataset(tokenized, tokenized.spans[0], model.tokenize, prompts).check_unknown_tokens()
    miner = Miner(tokenized, KnownPositives(tokenized), 0, config, teacher)
    lists = miner.add_negatives(tokenized.get_negative_lists(with_teacher=True), DatasetEncoder(tokenized, model))
    logger.info(str(miner.summary))
    return _replace_negatives(rows, tokenized, lists, rescored=teacher is not None)


def _replace_negatives(rows: Dataset, tokenized: TokenizedDataset, lists: NegativeLists, rescored: bool) -> Dataset:
    """Return `rows` with the negatives and teacher scores of `lists`. `rescored` means a cross-encoder was used."""
    text_ids, inverse_indices = np.unique(lists.negatives.values, return_inverse=True)
    texts = pa.array(tokenized.get_strings(text_ids), pa.large_string())
    list_columns = {"negative": (inverse_indices, lists.negatives.offsets)}
    column_names = set(rows.column_names)
    if not np.isnan(lists.negative_scores).all():
        list_columns["negative_scores"] = (lists.negative_scores, lists.negatives.offsets)
        if rescored and "positive" in column_names:
            list_columns["positive_scores"] = (lists.positive_scores, tokenized.positives.offsets)
    elif "negative_scores" in column_names:
        # These are binary labels, not teacher scores, and the text columns already encode them.
        column_names -= {"positive_scores", "negative_scores"}
    schema = build_schema(column_names.union(list_columns))

    def generate_tables() -> Iterator[pa.Table]:
        start = 0
        for table in iterate_tables(rows):
            columns = {name: table[name] for name in table.column_names}
            for name, (values, offsets) in list_columns.items():
                table_offsets = offsets[start : start + len(table) + 1]
                items = pa.array(values[table_offsets[0] : table_offsets[-1]], from_pandas=True)  # NaN becomes null.
                if name == "negative":
                    items = texts.take(items).cast(pa.string())
                columns[name] = pa.ListArray.from_arrays(table_offsets - table_offsets[0], items)
            yield pa.table({name: columns[name] for name in schema.names}).cast(schema)
            start += len(table)

    metadata = get_metadata(rows) or DatasetMetadata("The dataset")
    if rescored:  # Teacher scores are not BEIR relevance grades, so the result is no longer a BEIR dataset.
        metadata = replace(metadata, corpus=None)
    return store_dataset(None, lambda: (schema, generate_tables(), metadata))
