"""The pipeline stages that use the initial model. Checkpoints store their results, since a resumed run lacks it."""

from dataclasses import replace

import numpy as np
import torch

from ..config import ContrastiveConfig
from ..data.clustering import ClusteredOrder, order_by_similarity
from ..data.tokenized_dataset import NegativeLists
from ..evaluation.embeddings import DatasetEncoder
from ..log import logger
from ..mining.cross_encoder import CrossEncoder
from ..mining.miner import Miner, MiningConfig
from ..ragged import Ragged
from .training_data import TrainingData, get_global_batch_size

# Clusters are smaller than a step, so that a step may start anywhere in the order.
_CLUSTERS_PER_STEP = 4


def create_mining_config(args: ContrastiveConfig, seed: int = 0) -> MiningConfig:
    return MiningConfig(args.mine_negatives, args.mining_max_share, args.mining_range_min, args.mining_range_max, seed)


def mine_negatives(data: TrainingData, encoder: DatasetEncoder, args: ContrastiveConfig) -> list[torch.Tensor]:
    """Return the negatives' text IDs and offsets, and the teacher scores of the negatives and the positives."""
    tokenized, config = data.tokenized, create_mining_config(args, data.builder.seed)
    source = args.cross_encoder_revision, args.cross_encoder_subfolder
    cross_encoder = CrossEncoder(args.cross_encoder, encoder.embedder, *source) if args.cross_encoder else None
    lists = tokenized.get_negative_lists(with_teacher=True)
    for index, name in enumerate(data.datasets):
        if "score" not in tokenized.datasets[index].rows.column_names:
            miner = Miner(tokenized, data.builder.known_positives, index, config, cross_encoder)
            lists = miner.add_negatives(lists, encoder)
            logger.info(f"{name}: {miner.summary}" if name else str(miner.summary))
    return [torch.tensor(array) for array in (lists.negatives.values, lists.negatives.offsets, *lists[1:])]


def cluster_rows(data: TrainingData, encoder: DatasetEncoder, args: ContrastiveConfig) -> list[torch.Tensor]:
    """Return each dataset's row indices in an order in which neighbors are similar."""
    tokenized, targets, orders = data.tokenized, data.tokenized.get_first_targets(), []
    cluster_size = max(2, get_global_batch_size(args) // _CLUSTERS_PER_STEP)
    for span in tokenized.spans:
        anchors, documents = encoder(np.append(tokenized.anchors[span], targets[span])).cpu().chunk(2)
        with torch.autocast("cpu", enabled=False):
            order = order_by_similarity(anchors + documents, cluster_size, data.builder.seed)
        orders.append(span.start + torch.tensor(order))
    return orders


def apply_mining_results(data: TrainingData, mined: list[torch.Tensor], orders: list[torch.Tensor]) -> TrainingData:
    tokenized = data.tokenized
    if mined:
        values, offsets, *scores = (tensor.numpy() for tensor in mined)
        negative_lists = NegativeLists(Ragged(values, offsets), *scores)
        data = replace(data, builder=replace(data.builder, negative_lists=negative_lists))
    if orders:
        # Rows with the same anchor, target or class are not negatives of each other, so they go to different steps.
        target_ids = tokenized.canonical_ids[tokenized.get_first_targets()]
        targets = np.where(tokenized.classes < 0, target_ids, ~tokenized.classes)
        keys = tokenized.canonical_ids[tokenized.anchors], targets
        clusters = {index: ClusteredOrder(order.numpy(), keys) for index, order in enumerate(orders)}
        data = replace(data, clusters=clusters)
    return data
