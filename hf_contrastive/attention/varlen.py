"""Attention over all packed texts in one call of a variable-length CUDA kernel that ships with torch.

A kernel is used only after its output and gradients have matched the reference computation. Query, key and value are
`[tokens, heads, head_dim]`, where key and value may have fewer heads.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from ..errors import get_first_line
from ..kernels.dropout import fork_rng
from ..log import logger
from .config import AttentionConfig
from .layout import PackedLayout

Kernel = Callable[[Tensor, Tensor, Tensor, PackedLayout, AttentionConfig], Tensor]
# The numbers of query heads and key heads, and the dimensions of a query head and a value head.
HeadShape = tuple[int, int, int, int]


def repeat_key_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if (repeats := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


def _get_bounds(layout: PackedLayout) -> tuple[Tensor, Tensor, int, int]:
    max_length = layout.max_length if torch.compiler.is_compiling() else int(layout.max_length)
    return layout.cu_seqlens, layout.cu_seqlens, max_length, max_length


def _run_varlen_attn(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, config: AttentionConfig
) -> Tensor:
    """The public function, which selects cuDNN where that is faster. It has no dropout."""
    distance = -1 if config.window is None else config.window - 1
    options: dict[str, Any] = {"scale": config.scale, "window_size": (distance, 0 if config.causal else distance)}
    if query.shape[1] != key.shape[1]:
        options["enable_gqa"] = True
    output: Any = varlen_attn(query, key, value, *_get_bounds(layout), **options)
    return output


def _run_flash(query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, config: AttentionConfig) -> Tensor:
    options: dict[str, Any] = {"scale": config.scale}
    if config.window is not None:
        options |= {"window_size_left": config.window - 1, "window_size_right": config.window - 1}
    flash = torch.ops.aten._flash_attention_forward.default
    return flash(query, key, value, *_get_bounds(layout), config.dropout, config.causal, False, **options)[0]


def _run_efficient(query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, config: AttentionConfig) -> Tensor:
    """The memory-efficient kernel, for float32 and for GPUs without FlashAttention, such as the T4 and V100."""
    states = [part[None] for part in (query, *repeat_key_heads(query, key, value))]
    # Its backward operator rejects a maximum length above the token count.
    offsets, max_length = layout.cu_seqlens, torch.sym_min(_get_bounds(layout)[2], query.shape[0])
    arguments = *states, None, offsets, offsets, max_length, max_length, config.dropout, int(config.causal), True
    return torch.ops.aten._efficient_attention_forward.default(*arguments, scale=config.scale)[0].squeeze(0)


VARLEN_KERNELS: dict[str, Kernel] = {"varlen_attn": _run_varlen_attn, "flash": _run_flash, "efficient": _run_efficient}


@torch.compiler.assume_constant_result
def select_varlen_kernel(
    scale: float, dropout: float, causal: bool, window: int | None, *tensor_properties: Any
) -> str:
    """Return the name of the first correct kernel, or "". `tensor_properties` are a `HeadShape`, dtype and device."""
    name, reason = find_correct_kernel(AttentionConfig(scale, dropout, causal, window), *tensor_properties)
    # Only for training: backend selection runs in float32, whatever the precision of the run.
    if not name and torch.is_grad_enabled():
        _log_fallback_once(reason)
    return name


@cache
def _log_fallback_once(reason: str) -> None:
    logger.info(f"Not using a variable-length attention kernel ({reason}); texts are grouped by length.")


@cache
def find_correct_kernel(
    config: AttentionConfig, shape: HeadShape, dtype: torch.dtype, device: torch.device
) -> tuple[str, str]:
    """Return the name of a kernel, or "" and the reason."""
    is_half, problems = dtype.itemsize == 2, []
    is_applicable = {"varlen_attn": is_half and not config.dropout, "flash": is_half, "efficient": not config.window}
    # The probe texts are short, so a longer window would not be exercised.
    config = replace(config, window=config.window and min(config.window, 5))
    for name in filter(is_applicable.get, VARLEN_KERNELS):
        try:
            with (
                fork_rng(device),
                torch.inference_mode(False),
                torch.enable_grad(),
                # The caller may run under activation checkpointing, whose hooks must not record this graph.
                torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor),
                torch.autocast(device.type, enabled=False),
            ):
                error = _measure_error(VARLEN_KERNELS[name], config, shape, dtype, device)
            if error < (3e-2 if is_half else 3e-3):
                return name, ""
            problems.append(f"{name}: relative error {error:.1e}")
        except Exception as exception:  # Every kind of kernel failure leads to the next kernel.
            problems.append(f"{name}: {get_first_line(exception)}")
    return "", "; ".join(problems) or f"no {dtype} kernel has a sliding window"


def _measure_error(
    kernel: Kernel, config: AttentionConfig, shape: HeadShape, dtype: torch.dtype, device: torch.device
) -> float:
    head_count, key_head_count, head_dim, value_dim = shape
    lengths = np.minimum([3, 20, 48], value_dim)
    layout, generator = PackedLayout(lengths, device, use_cpu_kernels=False), torch.Generator().manual_seed(0)
    sizes = (head_count, head_dim), (key_head_count, head_dim), (key_head_count, value_dim), (head_count, value_dim)
    *states, direction = (
        torch.randn(layout.token_count, *size, generator=generator).to(device, dtype) for size in sizes
    )
    # With one-hot values the output is the attention matrix, which reveals the dropout mask.
    one_hot = torch.cat([torch.eye(length, value_dim) for length in lengths])[:, None].repeat(1, key_head_count, 1)
    query, key, value = states = [part.requires_grad_() for part in states]
    with fork_rng(device):
        matrices = kernel(query, key, one_hot.to(value), layout, config).detach()
    output, references = kernel(query, key, value, layout, config), []
    splits = (tensor.float().split(lengths.tolist()) for tensor in (query, *repeat_key_heads(*states), matrices))
    for query, key, value, matrix in zip(*splits, strict=True):
        scores = torch.einsum("qhd,khd->qhk", query, key) * config.scale
        if (mask := config.build_mask(len(query), device)) is not None:
            scores = scores.masked_fill(~mask[:, None], -torch.inf)
        dropout_mask = (matrix[..., : len(query)] > 0) / (1 - config.dropout) if config.dropout else 1
        references.append(torch.einsum("qhk,khd->qhd", scores.softmax(-1) * dropout_mask, value))
    actual, expected = (
        [result.detach(), *torch.autograd.grad(result, states, direction.to(result))]
        for result in (output, torch.cat(references))
    )
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())
