"""The dataloaders that Trainer's loops iterate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from torch.utils.data import DataLoader

from ..config import ContrastiveConfig
from ..data.batches import Batch, BatchBuilder
from ..data.sampler import Step
from ..data.tokenized_dataset import PromptedDataset, TokenizedDataset
from ..distributed import DistributedContext
from ..embedder import Embedder
from ..evaluation.evaluator import Evaluator
from ..signals import leave_process_group
from ..tokenization import TextTokenizer
from ..transfer import copy_to_device
from .training_data import TrainingData

_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def _skip_collation(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class StepDataset:
    """A map-style dataset whose keys are steps, so that dataloader workers can build the batches."""

    builder: BatchBuilder
    tokenize: TextTokenizer

    def __len__(self) -> int:
        return len(self.builder.tokenized)

    def __getitem__(self, step: Step) -> Batch:
        if not isinstance(step.rows, pa.Table):
            return self.builder.build_batch(step.rows, step.epoch)
        part: PromptedDataset = replace(self.builder.tokenized.datasets[step.source], rows=step.rows)
        tokenized = TokenizedDataset([part], self.tokenize)
        builder = BatchBuilder.from_dataset(tokenized, self.builder.seed, self.builder.negatives_per_anchor)
        batch = builder.build_batch(np.arange(len(tokenized)), step.epoch)
        return batch._replace(pair_indices=replace(batch.pair_indices, dataset_index=step.source))


class StepLoader(DataLoader):
    """Yields `gradient_accumulation_steps` items per optimizer step, as Trainer expects.

    The last item holds the complete step as device tensors, because all its rows share their in-batch negatives. The
    other items are empty.
    """

    def __init__(
        self, data: TrainingData, embedder: Embedder, args: ContrastiveConfig, distributed: DistributedContext
    ) -> None:
        self.steps, self.items_per_step = data.create_sampler(args), args.gradient_accumulation_steps
        dataset: Any = StepDataset(data.builder, embedder.tokenize)
        options = {name: getattr(args, f"dataloader_{name}") for name in _WORKER_OPTIONS}
        # `iter` draws a seed. From the global generator, that would shift the dropout masks of a resumed run.
        options["generator"] = torch.Generator()
        options["worker_init_fn"] = leave_process_group
        super().__init__(dataset, batch_size=None, sampler=self.steps, collate_fn=_skip_collation, **options)
        self.encoder, self.distributed, self.device = embedder.encoder, distributed, args.device
        self._dataset_names, self._skipped_steps = list(data.datasets), 0

    def __len__(self) -> int:
        if self.steps.steps_per_epoch is None:
            raise TypeError("A stream has no length.")
        return self.steps.steps_per_epoch * self.items_per_step

    def set_epoch(self, epoch: int) -> None:
        self.steps.epoch, self.steps.skipped_steps, self._skipped_steps = epoch, self._skipped_steps, 0

    def skip_items(self, item_count: int) -> Self:
        """Make the next epoch start after `item_count` items."""
        self._skipped_steps = item_count // self.items_per_step
        return self

    def __iter__(self) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        for _, texts, pair_indices in super().__iter__():
            for _ in range(self.items_per_step - 1):
                yield self._wrap_tokens(np.zeros(0, int))
            yield self._wrap_tokens(self.distributed.get_shard(texts.values)) | {
                "step_inputs": self.encoder.prepare_step(texts, self.distributed),
                "pair_indices": pair_indices.to(self.device),
                "has_negatives": pair_indices.has_negatives(),
                "dataset_name": self._dataset_names[pair_indices.dataset_index],
            }

    def _wrap_tokens(self, tokens: np.ndarray) -> dict[str, Any]:
        """Trainer counts tokens and floating-point operations from these keys, and sums them over ranks."""
        input_ids = copy_to_device(tokens.astype(np.int64), self.device)
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


class EvaluationDataset:
    """Evaluation rows in batches. Each text is encoded once, for both the loss and the metrics."""

    def __init__(self, name: str, evaluator: Evaluator) -> None:
        self.name, self.evaluator, self._builder = name, evaluator, BatchBuilder.from_dataset(evaluator.tokenized)

    @cached_property
    def embeddings(self) -> Tensor:
        """Computed on first use, after Trainer has set up mixed precision."""
        return self.evaluator.encode_texts()

    def __len__(self) -> int:
        return len(self.evaluator.tokenized)

    def __getitems__(self, rows: list[int]) -> dict[str, Any]:
        text_ids, texts, pair_indices = self._builder.build_batch(np.array(rows))
        return {
            "input_ids": torch.from_numpy(texts.take(pair_indices.anchor_indices.numpy()).to_padded(-100)[0]),
            "embeddings": self.embeddings[torch.from_numpy(text_ids)],
            "pair_indices": pair_indices.to(self.embeddings.device),
            "dataset_name": self.name,
        }

    def create_loader(self, batch_size: int) -> DataLoader:
        """Every rank gets every batch, so the results do not depend on the number of processes."""
        return DataLoaderShard(self, batch_size=batch_size, collate_fn=_skip_collation, generator=torch.Generator())
