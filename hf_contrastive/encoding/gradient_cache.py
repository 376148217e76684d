"""Gradient caching (GradCache): encode a step in chunks, and recompute their activations in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class GradientCache:
    """The forward and backward pass of one step. Only its last `retained_count` chunks keep their activations.

    The backward pass accumulates into `.grad`. Under DDP it all-reduces once, with the last chunk that it reaches.
    """

    model: nn.Module  # possibly a DDP wrapper
    encode_chunk: Callable[[int], Tensor]  # must be deterministic
    chunk_count: int
    retained_count: int
    activate_model: Callable[[], AbstractContextManager[Any]]

    def encode_chunks(self) -> Tensor:
        return _CachedEncoding.apply(torch.empty(0, requires_grad=True), self)

    def encode_without_sync(self, index: int) -> Tensor:
        with self.model.no_sync() if isinstance(self.model, DistributedDataParallel) else nullcontext():
            return self.encode_chunk(index)

    def enable_all_reduce(self, outputs: list[Tensor]) -> list[Tensor]:
        """Make DDP all-reduce in the backward pass of `outputs`, by a call whose inner `forward` only returns them.

        DDP prepares its reducer in `forward`. Doing so earlier would break a loss that uses a parameter directly, and
        a graph replay does not call `forward` at all.
        """
        if not isinstance(self.model, DistributedDataParallel):
            return outputs
        attributes = vars(self.model.module)
        original = {name: attributes[name] for name in attributes.keys() & {"forward"}}
        attributes["forward"] = lambda _: outputs
        try:
            return self.model(outputs[0])
        finally:
            del attributes["forward"]
            attributes.update(original)


class _CachedEncoding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, cache: GradientCache) -> Tensor:
        ctx.cache, ctx.outputs = cache, []
        with cache.activate_model():
            for index in range(cache.chunk_count):
                with torch.set_grad_enabled(index >= cache.chunk_count - cache.retained_count):
                    ctx.outputs.append(cache.encode_without_sync(index))
        return torch.cat([output.detach() for output in ctx.outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        cache, recomputed_count = ctx.cache, ctx.cache.chunk_count - ctx.cache.retained_count
        chunk_gradients = gradients[0].split([len(output) for output in ctx.outputs])
        # The retained chunks need the patches too, because activation checkpointing reruns their layers.
        with cache.activate_model(), torch.enable_grad():
            # Continuing in autograd's reverse order makes the rounding independent of `retained_count`.
            for start in range(recomputed_count, -1, -1):
                outputs = ctx.outputs[start:] if start == recomputed_count else [cache.encode_without_sync(start)]
                outputs = outputs if start else cache.enable_all_reduce(outputs)
                torch.autograd.backward(outputs, chunk_gradients[start : start + len(outputs)])
        return None, None
