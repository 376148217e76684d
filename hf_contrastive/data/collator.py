"""Anchor, positive and negative batches for a custom training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..errors import ContrastiveError
from ..readers.files import SplitSelector, enumerate_records
from ..readers.sources import ReadOptions, Source
from ..schema.rows import build_schema, create_row_readers
from ..tokenization import TextTokenizer
from .batches import BatchBuilder
from .tokenized_dataset import PromptedDataset, TokenizedDataset


@dataclass
class ContrastiveDataCollator:
    """Collates rows of texts into padded batches. `ContrastiveTrainer` reads only its length, prompts and seed.

    Args:
        tokenizer: The model's tokenizer.
        max_length: The maximum number of tokens per text. Defaults to the tokenizer's limit.
        query_prompt: The instruction that is prepended to each anchor.
        document_prompt: The instruction that is prepended to each positive and negative.
        seed: The seed that selects one of a row's positives.
        epoch: The current epoch; see `set_epoch`.
    """

    tokenizer: Any
    max_length: int | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    seed: int = 0
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch, so that a row with several positives cycles through them."""
        self.epoch = epoch

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Tokenize and pad one batch.

        Args:
            rows: Dicts of texts, with any column names that `load_data` recognizes.

        Returns:
            `anchor`, `positive` and, if any row lists negatives, `negative`, each with `input_ids` and
            `attention_mask`; `negative` has N slots per row, in row-major order. Pass `pairing` to `info_nce_loss`,
            which then masks empty slots, duplicates and false negatives.

        Raises:
            ContrastiveError: If the column roles are ambiguous or a row is unusable.
        """
        source = Source.from_records("The batch", lambda: enumerate_records(rows, None))
        # One batch has too few labels to infer their meaning, so only the scores that `load_data` writes are read.
        meaning = "grades" if rows and "score" in rows[0] and isinstance(rows[0].get("positive"), list) else None
        (reader,) = create_row_readers([source], ReadOptions(label_meaning=meaning), SplitSelector())
        table = pa.Table.from_pylist(list(reader.read_rows()), build_schema(reader.columns))
        if reader.skipped:
            raise ContrastiveError(f"The batch has rows {' and '.join(reader.skipped)}. load_data skips such rows.")
        part = PromptedDataset(table, self.query_prompt or "", self.document_prompt or "", self.query_prompt is None)
        tokenize = TextTokenizer(self.tokenizer, self.max_length or min(self.tokenizer.model_max_length, 10**6))
        builder = BatchBuilder.from_dataset(TokenizedDataset([part], tokenize), self.seed)
        _, texts, pairs = builder.build_batch(np.arange(len(table)), self.epoch)
        batch: dict[str, Any] = {}
        anchor_count = len(pairs.anchor_rows)
        positives, negatives = anchor_count + pairs.target_indices, anchor_count + pairs.negative_indices.flatten()
        for role, indices in {"anchor": pairs.anchor_indices, "positive": positives, "negative": negatives}.items():
            if len(indices):
                padded = texts.take(indices.numpy()).to_padded(self.tokenizer.pad_token_id or 0)
                input_ids, mask = map(torch.from_numpy, padded)
                batch[role] = {"input_ids": input_ids, "attention_mask": mask.long()}
        return batch | {"pairing": pairs}
