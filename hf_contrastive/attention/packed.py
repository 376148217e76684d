"""Attention over packed texts, in which each text attends only to itself."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from ..kernels.matmul import is_emulated
from .config import AttentionConfig
from .cpu import compute_blocked_attention, compute_traceable_attention
from .layout import LengthGroup, PackedLayout
from .varlen import VARLEN_KERNELS, repeat_key_heads, select_varlen_kernel

IMPLEMENTATION_NAME = "hf_contrastive_packed"
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias", "head_mask", "alibi")
# In half precision on a CPU, the blocked kernel is faster than torch's fused kernel up to this length.
_MAX_BLOCKED_LENGTH = 512


def compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_layout: PackedLayout,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """An `AttentionInterface` function from `[1, heads, tokens, head_dim]` to `[1, tokens, heads, head_dim]`."""
    if attention_mask is not None or any(kwargs.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS):
        raise NotImplementedError("its attention has a custom mask or bias")
    layout = packed_layout
    if layout.attention_calls is not None:
        layout.attention_calls.append(module)
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    config = AttentionConfig(scale, dropout, causal, sliding_window or None)
    # Rotary embeddings leave `query` and `key` in float32, and autocast would cast them here.
    query, key, value = (states.to(value.dtype).squeeze(0).transpose(0, 1) for states in (query, key, value))
    if not layout.use_cpu_kernels:
        if config.window and config.window >= layout.max_length:
            config = AttentionConfig(scale, dropout, causal, None)
        shape = query.shape[1], key.shape[1], query.shape[2], value.shape[2]
        if kernel := select_varlen_kernel(scale, dropout, causal, config.window, shape, value.dtype, value.device):
            return VARLEN_KERNELS[kernel](query, key, value, layout, config)[None], None
    elif layout.is_static or torch.compiler.is_compiling():
        return compute_traceable_attention(query, key, value, layout.cu_seqlens, config)[None], None
    elif dropout or (value.element_size() == 2 and (layout.longest <= _MAX_BLOCKED_LENGTH or is_emulated(value.dtype))):
        return compute_blocked_attention(query, key, value, layout, config)[None], None
    return _compute_grouped_attention(query, key, value, layout, config)[None], None


@torch.compiler.disable
def _compute_grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: PackedLayout, config: AttentionConfig
) -> Tensor:
    key, value = repeat_key_heads(query, key, value)
    sizes, outputs = [group.token_count for group in layout.groups], []
    splits = [states.split_with_sizes(sizes) if len(sizes) > 1 else [states] for states in (query, key, value)]
    for index, (group, *parts) in enumerate(zip(layout.groups, *splits, strict=True)):
        bias = layout.get_cached((index, config, value.dtype), partial(_build_bias, config, group, value))
        padding, shape = group.padding, (group.text_count, group.length, query.shape[1], -1)
        parts = [part.view(shape) if padding is None else part[padding.token_indices] for part in parts]
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        causal = config.causal and bias is None
        output = F.scaled_dot_product_attention(queries, keys, values, bias, config.dropout, causal, scale=config.scale)
        output = output.transpose(1, 2).flatten(0, 1)
        outputs.append(output if padding is None else output[padding.unpadding_indices])
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _build_bias(config: AttentionConfig, group: LengthGroup, value: Tensor) -> Tensor | None:
    """Return the additive mask of a group, or None if the kernel's `is_causal` argument is sufficient."""
    # Padding is on the right, which causal attention never reads.
    if config.causal and (config.window is None or config.window >= group.length):
        return None
    mask = config.build_mask(group.length, value.device)
    if group.padding is not None and not config.causal:
        is_token = group.padding.mask[:, None, None, :]
        # A padded query is discarded, but must attend to at least one key to stay finite.
        mask = is_token if mask is None else (is_token & mask) | ~is_token.mT
    return None if mask is None else value.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)


AttentionInterface.register(IMPLEMENTATION_NAME, compute_packed_attention)
