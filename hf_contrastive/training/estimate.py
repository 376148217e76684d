"""Estimates of a batch size's time and memory, from a short trial on a sample of its texts."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from ..config import ContrastiveConfig
from ..data.batches import Batch
from ..embedder import Embedder
from ..encoding.free_memory import get_used_memory
from ..losses.embedding_batch import EmbeddingBatch
from .loaders import StepDataset
from .step_loss import compute_default_loss
from .training_data import TrainingData

_SAMPLED_STEPS = 8
_TIMED_TOKENS = 8000


@dataclass
class Estimate:
    batch_size: int
    steps_per_epoch: int
    token_count: int  # per step and process
    chunk_tokens: int
    chunk_count: int
    recomputed_count: int
    peak_bytes: int
    seconds: float


def estimate_costs(
    data: TrainingData, embedder: Embedder, args: ContrastiveConfig, sizes: list[int], optimizer: Optimizer
) -> list[Estimate]:
    """`sizes` are batch sizes for one process. The model's weights do not change."""
    encoder, builder, plans = embedder.encoder, data.builder, []
    if args.mine_negatives and args.negatives_per_anchor is None:  # Random negatives cost as much as mined ones.
        count = args.mine_negatives + round(data.tokenized.negatives.lengths.mean())
        builder = replace(builder, negatives_per_anchor=count)
    # Weights are memory-mapped, and count as resident only after they are read.
    for weight in encoder.model.train().parameters():
        weight.detach().sum()
    idle_bytes = get_used_memory(args.device)
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    # All sizes are planned before the first is timed, because timing changes the free memory.
    for size in sizes:
        sampler, encoder.planner.budget = data.create_sampler(args, size), None
        batches = [StepDataset(builder, embedder.tokenize)[step] for step in islice(sampler, _SAMPLED_STEPS)]
        texts = max((batch.texts for batch in batches), key=lambda texts: len(texts.values))
        chunks, retained_count = encoder.planner.plan_chunks(texts, encoder.backend)
        budget: Any = encoder.planner.budget
        chunk_sizes = [encoder.backend.count_tokens(texts.lengths[chunk]) for chunk in chunks]
        peak_bytes = budget.costs.estimate_overhead(len(texts))
        peak_bytes += budget.costs.estimate_activations(chunk_sizes[-retained_count:])
        counts = len(batches[0].texts.values), budget.chunk_tokens, len(chunks), len(chunks) - retained_count
        estimate = Estimate(size, sampler.steps_per_epoch or 0, *counts, idle_bytes + peak_bytes, 0.0)
        plans.append((estimate, budget, batches[0], sum(chunk_sizes[:-retained_count]) / sum(chunk_sizes)))
    for estimate, budget, batch, recomputed_fraction in plans:
        encoder.planner.budget = budget
        estimate.seconds = _time_step(embedder, args, batch, recomputed_fraction, optimizer)
    return [estimate for estimate, *_ in plans]


def _time_step(
    embedder: Embedder, args: ContrastiveConfig, batch: Batch, recomputed_fraction: float, optimizer: Optimizer
) -> float:
    encoder, model, texts = embedder.encoder, embedder.model, batch.texts
    budget: Any = encoder.planner.budget
    # The sample is small enough to retain all activations, so that the two forward passes are timed separately.
    limit = _TIMED_TOKENS if budget.count_retained_chunks([_TIMED_TOKENS // 2] * 2) == 2 else budget.chunk_tokens
    order = np.random.default_rng(0).permutation(len(texts))
    sample = texts.take(order[: max(1, np.searchsorted(texts.lengths[order].cumsum(), limit))])
    pooled = torch.randn(len(texts), embedder.embedding_dim, device=args.device, requires_grad=True)
    pair_indices = batch.pair_indices.to(args.device)

    def run_loss_and_optimizer() -> None:
        compute_default_loss(args, EmbeddingBatch(pooled, pair_indices)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    seconds = _time_call(lambda: encoder.embed(model, sample).sum().backward())
    if recomputed_fraction:
        with torch.no_grad():
            seconds += recomputed_fraction * _time_call(lambda: encoder.embed(model, sample))
    return seconds * len(texts.values) / len(sample.values) + _time_call(run_loss_and_optimizer)


def _time_call(function: Callable[[], object]) -> float:
    """Time the second of two calls; the first allocates memory and builds kernels."""
    for _ in range(2):
        start_time = time.perf_counter()
        function()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
    return time.perf_counter() - start_time
