"""Unpadded FlashAttention 2 for the baseline, from the kernel in torch, so that flash-attn need not be built."""

from functools import partial

import torch
from transformers import modeling_flash_attention_utils


def enable_unpadded_attention(model):
    """Make the `SentenceTransformer` concatenate its texts and use variable-length attention, in this process."""
    utilities = modeling_flash_attention_utils
    # In order: fixed-length, variable-length and KV cache attention, then the padding helpers.
    implementation = (None, compute_varlen_attention, None, utilities._pad_input, utilities._unpad_input)
    utilities._lazy_imports = lambda *_, **__: implementation
    model[0].config._attn_implementation = "flash_attention_2"
    model[0].unpad_inputs = True
    if not model[0].can_flatten_inputs:
        raise RuntimeError(f"The baseline ignores unpad_inputs=True for {model[0].config.model_type}.")


def compute_varlen_attention(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=None,
):
    """Transformers reads the supported features from these parameter names, which are those of flash-attn."""
    left_size, right_size = window_size or (None, None)
    # The public `varlen_attn` has no dropout.
    operator = torch.ops.aten._flash_attention_forward.default if query.is_cuda else compute_attention_on_cpu
    attend = partial(operator, scale=softmax_scale, window_size_left=left_size, window_size_right=right_size)
    offsets, max_lengths = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    output, *_ = attend(query, key, value, *offsets, *max_lengths, dropout_p, causal, False)
    return output


def compute_attention_on_cpu(query, key, value, *_, **__):
    """Stand in for the kernel in a dry run. Only the shape is correct: it ignores text boundaries and masks."""
    heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return [torch.nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(0, 1)]
