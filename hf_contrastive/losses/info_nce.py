"""InfoNCE, computed in tiles of rows so that memory is linear in the batch size."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..errors import ContrastiveError, create_option_error
from .embedding_batch import EmbeddingBatch

MAX_TILE_ELEMENTS = 2**24


class LossStatistics(NamedTuple):
    """Sums over rows, from which the logged metrics are derived."""

    row_count: float
    correct_count: float
    positive_similarity: float
    negative_similarity: float
    negative_count: float
    masked_count: float
    bank_negative_count: float


class LogitBlock(NamedTuple):
    """Some columns of each row's softmax: its query against `keys`, or against the `top_k` most similar of them."""

    queries: Tensor
    keys: Tensor
    get_mask: Callable[[slice], Tensor]
    top_k: int | None = None


def check_temperature(temperature: float, name: str = "temperature") -> float:
    if not 0 < temperature < math.inf:
        raise create_option_error(name, temperature, "a finite number greater than 0")
    return temperature


class InfoNCELoss(nn.Module):
    """Cross-entropy of cosine / `temperature` over in-batch negatives, with false negatives masked.

    Args:
        temperature: The divisor of the cosine similarities.
        symmetric: Average with the reverse loss, which scores each target against the anchors.
        same_side_negatives: Also score anchors against anchors, and targets against candidates.

    Raises:
        ContrastiveError: If `temperature` is not positive, or a batch holds scored pairs.
    """

    def __init__(self, temperature: float = 0.05, symmetric: bool = False, same_side_negatives: bool = False) -> None:
        super().__init__()
        self.temperature = check_temperature(temperature)
        self.symmetric, self.same_side_negatives = symmetric, same_side_negatives

    def forward(self, batch: EmbeddingBatch) -> Tensor:
        pairs = batch.pair_indices
        if pairs.scores is not None:
            raise ContrastiveError("InfoNCE needs positive pairs, but the batch holds scored pairs. Use CoSENTLoss.")
        with torch.autocast(batch.pooled.device.type, enabled=False):
            blocks = [LogitBlock(batch.anchor, batch.candidates, pairs.mask_candidates)]
            if self.same_side_negatives:
                blocks.append(LogitBlock(batch.anchor, batch.anchor[pairs.anchor_rows], pairs.mask_anchor_pairs))
                blocks.append(LogitBlock(batch.positive, batch.candidates, pairs.mask_candidate_pairs))
            if bank := batch.bank_negatives:
                keys = batch.normalize_embeddings(bank.embeddings).detach()
                blocks.append(LogitBlock(batch.anchor, keys, bank.get_mask, bank.top_k))
            loss, statistics = self._sum_tiles(batch, blocks, batch.target_indices)
            batch.statistics.append(statistics)
            if self.symmetric:
                reverse = [LogitBlock(batch.positive, batch.anchor, pairs.mask_reverse)]
                loss = (loss + self._sum_tiles(batch, reverse, torch.arange(len(batch), device=loss.device))[0]) / 2
        return batch.distributed.all_reduce_sum(loss) / len(batch)

    def _sum_tiles(self, batch: EmbeddingBatch, blocks: list[LogitBlock], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and the statistics, summed over this rank's rows. `targets` index the first block."""
        rank, world_size = batch.distributed.rank, batch.distributed.world_size
        start, stop = len(batch) * rank // world_size, len(batch) * (rank + 1) // world_size
        tile_size = max(1, MAX_TILE_ELEMENTS // sum(len(block.keys) for block in blocks))
        results = []
        for queries in zip(*(block.queries[start:stop].split(tile_size) for block in blocks), strict=True):
            rows = slice(start, start := start + len(queries[0]))
            tile = [block._replace(queries=query) for block, query in zip(blocks, queries, strict=True)]
            arguments = (tile, targets[rows, None], rows, self.temperature)
            if len(batch) > tile_size * world_size and torch.is_grad_enabled():
                results.append(checkpoint(_score_tile, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                results.append(_score_tile(*arguments))
        losses, statistics = zip(*results, strict=True)
        return sum(losses[1:], losses[0]), sum(statistics[1:], statistics[0])


def _score_tile(blocks: list[LogitBlock], targets: Tensor, rows: slice, temperature: float) -> tuple[Tensor, Tensor]:
    logits, *extra_logits = ((block.queries / temperature) @ block.keys.T for block in blocks)
    # A masked logit has zero probability and therefore zero gradient, so autograd need not record the masking.
    with torch.no_grad():
        mask, positive = blocks[0].get_mask(rows), logits.gather(1, targets)
        negative_sum = logits.masked_fill_(mask, 0).sum() - positive.sum()
        # A tie with a negative is incorrect; otherwise a collapsed model would reach an accuracy of 1.
        is_correct = positive > logits.masked_fill_(mask, -torch.inf).scatter_(1, targets, -torch.inf).amax(1, True)
        logits.scatter_(1, targets, positive)
        for block, block_logits in zip(blocks[1:], extra_logits, strict=True):
            block_logits.masked_fill_(block.get_mask(rows), -torch.inf)
    masked_count = mask.count_nonzero()
    bank_count = torch.zeros_like(masked_count)
    if top_k := blocks[-1].top_k:
        extra_logits[-1] = extra_logits[-1].topk(min(top_k, len(blocks[-1].keys)), sorted=False).values
        bank_count = extra_logits[-1].isfinite().sum()
    row_counts = logits.new_full((), len(logits)), is_correct.sum()
    similarities = positive.sum() * temperature, negative_sum * temperature
    negative_count = logits.numel() - len(logits) - masked_count
    statistics = torch.stack([*row_counts, *similarities, negative_count, masked_count, bank_count])
    if extra_logits:
        logits = torch.cat([logits, *extra_logits], 1)
    return F.cross_entropy(logits, targets[:, 0], reduction="sum"), statistics
