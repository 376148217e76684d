"""Blocked attention for CPU, where torch's fused kernel has no dropout and its fallback saves three matrices per head.

This implementation saves none: the backward pass recomputes the probabilities and the dropout masks.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.dropout import DropoutMask, draw_seed
from ..kernels.matmul import accelerate_float32_matmul
from .config import AttentionConfig
from .layout import PackedLayout

# Number of attention probabilities per block, chosen to fit in the CPU cache.
_BLOCK_ELEMENTS = 2**18
# From this sequence length on, blocks have few enough shapes to amortize oneDNN's kernel compilation.
_ONEDNN_MIN_LENGTH = 64
# Finite, because -inf would give NaN for a padded query whose sliding window contains only padding.
_PADDING_BIAS = -1e30


class _Block(NamedTuple):
    matrix_count: int
    length: int
    padding_bias: Tensor | None  # Added to the last columns of the scores. None if the block has no padding.


class _BlockLayout:
    """A permutation of (token, head) rows that makes each head of each text one matrix, with equal sizes adjacent.

    Lengths are rounded up by repeating the last token, which gives fewer blocks and fills the SIMD registers.
    """

    def __init__(self, lengths: np.ndarray, head_count: int) -> None:
        multiples = np.where(lengths > 48, 16, np.where(lengths > 4, 8, 4))
        rounded, starts = -(-lengths // multiples) * multiples, np.cumsum(lengths) - lengths
        self.blocks: list[_Block] = []
        block_orders, token_masks = [], []
        for text_indices in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(rounded)) + 1):
            length, last_positions = int(rounded[text_indices[0]]), lengths[text_indices, None, None] - 1
            token_indices = starts[text_indices, None, None] + np.minimum(np.arange(length), last_positions)
            block_orders.append((token_indices * head_count + np.arange(head_count)[:, None]).ravel())
            token_masks.append((is_token := np.repeat(np.arange(length) <= last_positions, head_count, axis=0)).ravel())
            bias = np.where(is_token[..., -multiples[text_indices[0]] :], 0, _PADDING_BIAS).astype(np.float32)
            for part in torch.from_numpy(bias).split(_compute_block_sizes(len(text_indices), head_count, length)):
                self.blocks.append(_Block(len(part), length, part if part.any() else None))
        order, is_token = np.concatenate(block_orders), np.concatenate(token_masks)
        inverse = np.empty(lengths.sum() * head_count, np.int64)
        inverse[order[is_token]] = np.flatnonzero(is_token)
        self.head_count, self.padding_indices = head_count, torch.from_numpy(np.flatnonzero(~is_token))
        self.order, self.inverse = torch.from_numpy(order), torch.from_numpy(inverse)

    def permute_rows(self, states: Tensor) -> Tensor:
        """Return `states` in block order, repeating key and value heads for grouped-query attention."""
        repeats = self.head_count // states.shape[1]
        return states.flatten(0, 1).index_select(0, self.order // repeats if repeats > 1 else self.order)

    def restore_rows(self, rows: Tensor, head_count: int) -> Tensor:
        states = rows.index_select(0, self.inverse).view(-1, head_count, self.head_count // head_count, rows.shape[-1])
        return states.sum(2) if head_count < self.head_count else states.squeeze(2)

    def split_blocks(self, *tensors: Tensor) -> Iterator[tuple[_Block, list[Tensor]]]:
        sizes = [block.matrix_count * block.length for block in self.blocks]
        for block, *parts in zip(self.blocks, *(tensor.split(sizes) for tensor in tensors), strict=True):
            yield block, [part.view(block.matrix_count, block.length, -1) for part in parts]


def _compute_block_sizes(text_count: int, head_count: int, length: int) -> list[int]:
    capacity, matrix_count = _BLOCK_ELEMENTS // length**2, text_count * head_count
    # A multiple of `head_count` limits the number of remainder shapes. Otherwise an even size balances the threads.
    multiple = head_count if _ONEDNN_MIN_LENGTH <= length <= 256 else 2
    size = max(1, capacity // multiple) * multiple
    return [min(size, matrix_count - start) for start in range(0, matrix_count, size)]


def compute_blocked_attention(q: Tensor, k: Tensor, v: Tensor, packed: PackedLayout, config: AttentionConfig) -> Tensor:
    """Compute attention within each packed text. Inputs and output have shape `[tokens, heads, head_dim]`."""
    layout = packed.get_cached(("layout", q.shape[1]), lambda: _BlockLayout(packed.lengths, q.shape[1]))
    return _Attention.apply(q, k, v, layout, config)


class _AttentionPass:
    """The state of one forward or backward pass over the blocks. Equal seeds give equal dropout masks."""

    def __init__(self, config: AttentionConfig, seed: int) -> None:
        self.config, self._random = config, random.Random(seed)
        self._biases: dict[int, Tensor | None] = {}
        self.dropout_scale = DropoutMask.from_probability(config.dropout, 0).scale

    @contextmanager
    def compute_weights(self, block: _Block, queries: Tensor, keys: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the attention probabilities of `block` and their dropout mask, or None without dropout."""
        config = self.config
        with accelerate_float32_matmul(fast=block.length >= _ONEDNN_MIN_LENGTH):
            scores = _compute_bmm(queries, keys.mT, config.scale)
            if block.padding_bias is not None and not config.causal:  # A causal mask already excludes trailing padding.
                scores[..., -block.padding_bias.shape[-1] :].add_(block.padding_bias)
            if block.length not in self._biases:
                allowed = config.build_mask(block.length, scores.device)
                self._biases[block.length] = None if allowed is None else torch.where(allowed, 0.0, -torch.inf)
            if (bias := self._biases[block.length]) is not None:
                scores += bias
            weights = scores.softmax(-1)
            del scores
            mask = DropoutMask.from_probability(config.dropout, self._random.getrandbits(32))
            yield weights, mask.get_tensor(weights) if config.dropout else None


def _upcast_states(states: Tensor) -> Tensor:
    return states.to(torch.promote_types(states.dtype, torch.float32))


def _apply_mask(weights: Tensor, mask: Tensor | None) -> Tensor:
    return weights if mask is None else weights.mul_(mask)


def _compute_bmm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=scale)


def _run_forward(states: Sequence[Tensor], layout: _BlockLayout, run: _AttentionPass) -> Tensor:
    """To save memory, each block's output overwrites a permuted input that is no longer needed."""
    permuted = [layout.permute_rows(part) for part in states]
    with torch.autocast("cpu", enabled=False):
        for block, parts in layout.split_blocks(*permuted):
            queries, keys, values = map(_upcast_states, parts)
            with run.compute_weights(block, queries, keys) as (weights, mask):
                parts[2].copy_(_compute_bmm(_apply_mask(weights, mask), values, run.dropout_scale))
    return layout.restore_rows(permuted[2], layout.head_count)


def _run_backward(
    states: Sequence[Tensor], gradient: Tensor, layout: _BlockLayout, run: _AttentionPass
) -> list[Tensor]:
    permuted, scale = [layout.permute_rows(part) for part in (*states, gradient)], run.config.scale * run.dropout_scale
    permuted[3].index_fill_(0, layout.padding_indices, 0)
    with torch.autocast("cpu", enabled=False):
        for block, parts in layout.split_blocks(*permuted):
            queries, keys, values, grad_output = map(_upcast_states, parts)
            with run.compute_weights(block, queries, keys) as (weights, mask):
                grad_scores = _apply_mask(_compute_bmm(grad_output, values.mT, 1), mask)
                grad_scores = torch._softmax_backward_data(grad_scores, weights, -1, weights.dtype)
                grad_q = _compute_bmm(grad_scores, keys, scale)
                grad_k = _compute_bmm(grad_scores.mT, queries, scale)
                grad_v = _compute_bmm(_apply_mask(weights, mask).mT, grad_output, run.dropout_scale)
            for part, part_gradient in zip(parts, (grad_q, grad_k, grad_v), strict=False):
                part.copy_(part_gradient)
    return [layout.restore_rows(permuted.pop(0), part.shape[1]) for part in states]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: _BlockLayout, config: AttentionConfig) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.layout, ctx.config, ctx.seed = layout, config, draw_seed() if config.dropout else 0
        return _run_forward((q, k, v), layout, _AttentionPass(config, ctx.seed))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        run = _AttentionPass(ctx.config, ctx.seed)
        return *_run_backward(ctx.saved_tensors, grad_outputs[0], ctx.layout, run), None, None


def compute_traceable_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, config: AttentionConfig) -> Tensor:
    """The same computation as one custom operator, whose lengths and seed are tensors, for compilers and tracers."""
    seed = torch.randint(2**62, ()) if config.dropout else cu_seqlens.new_zeros(())
    return _attention_operator([q, k, v], cu_seqlens, seed, config.scale, config.dropout, config.causal, config.window)[
        0
    ]


@lru_cache(maxsize=8)
def _get_block_layout(offsets: bytes, head_count: int) -> _BlockLayout:
    lengths = np.diff(np.frombuffer(offsets, np.int32)).astype(np.int64)
    return _BlockLayout(lengths[lengths > 0], head_count)


@torch.library.custom_op("hf_contrastive::blocked_attention", mutates_args=())
def _attention_operator(
    tensors: list[Tensor],
    cu_seqlens: Tensor,
    seed: Tensor,
    scale: float,
    dropout: float,
    causal: bool,
    window: int | None,
) -> list[Tensor]:
    """Map query, key and value to the output; with the output's gradient as a fourth tensor, to their gradients."""
    layout = _get_block_layout(cu_seqlens.numpy().tobytes(), tensors[0].shape[1])
    run = _AttentionPass(AttentionConfig(scale, dropout, causal, window), int(seed))
    return (
        [_run_forward(tensors, layout, run)]
        if len(tensors) == 3
        else _run_backward(tensors[:3], tensors[3], layout, run)
    )


@_attention_operator.register_fake
def _create_fake_outputs(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    shapes = [(*tensors[0].shape[:2], tensors[2].shape[2])] if len(tensors) == 3 else [t.shape for t in tensors[:3]]
    return [tensors[0].new_empty(shape) for shape in shapes]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1:3])
    ctx.options = inputs[3:]


def _compute_gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    *states, cu_seqlens, seed = ctx.saved_tensors
    return _attention_operator([*states, *gradients], cu_seqlens, seed, *ctx.options), *[None] * 6


_attention_operator.register_autograd(_compute_gradients, setup_context=_save_inputs)
