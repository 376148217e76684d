"""The immutable result of the data pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from datasets import Dataset

from ..config import ContrastiveConfig
from ..data.batches import BatchBuilder
from ..data.clustering import ClusteredOrder
from ..data.sampler import StepSampler
from ..data.tokenized_dataset import TokenizedDataset
from ..loading.streams import Stream

Datasets = Mapping[str, Dataset | Stream]


def get_global_batch_size(args: ContrastiveConfig) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


@dataclass(frozen=True)
class TrainingData:
    datasets: Datasets
    builder: BatchBuilder
    clusters: dict[int, ClusteredOrder] = field(default_factory=dict)  # by dataset index

    @property
    def tokenized(self) -> TokenizedDataset:
        return self.builder.tokenized

    @property
    def sources(self) -> list[range | Stream]:
        """Each dataset as a stream, or as the range of its rows in `tokenized`."""
        pairs = zip(self.datasets.values(), self.tokenized.spans, strict=True)
        return [dataset if isinstance(dataset, Stream) else span for dataset, span in pairs]

    def create_sampler(self, args: ContrastiveConfig, batch_size: int | None = None) -> StepSampler:
        by_name, batch_size = args.dataset_weights, batch_size or get_global_batch_size(args)
        weights = [by_name[name] for name in self.datasets] if isinstance(by_name, dict) else None
        shuffle, drop_last = args.train_sampling_strategy == "random", args.dataloader_drop_last
        return StepSampler(self.sources, batch_size, self.builder.seed, weights, shuffle, drop_last, self.clusters)
