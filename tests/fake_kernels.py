"""CPU implementations of torch's two variable-length CUDA attention operators, with the same signatures."""

import inspect
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn

from hf_contrastive.attention import varlen
from hf_contrastive.attention.varlen import find_correct_kernel


def _compute_attention(
    query, key, value, offsets, max_length, dropout, causal, scale, left_window=None, right_window=None
):
    lengths = offsets.diff()
    assert offsets.dtype == torch.int32 and max_length >= lengths.max() and offsets[-1] == len(query)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    text_ids, positions = torch.repeat_interleave(lengths), torch.arange(len(query))
    distance = positions[:, None] - positions
    allowed = text_ids[:, None] == text_ids
    if causal:
        allowed &= distance >= 0
    if left_window is not None:
        allowed &= (distance <= left_window) & (-distance <= right_window)
    scores = torch.einsum("qhw,khw->hqk", query.float(), key.float()) * scale
    weights = F.dropout(scores.masked_fill(~allowed, -torch.inf).softmax(-1), dropout)
    return torch.einsum("hqk,khw->qhw", weights, value.float()).to(value.dtype)


def _run_flash_attention(query, key, value, offsets, _, max_length, __, dropout, causal, debug, *, scale, **window):
    window_sizes = window.get("window_size_left"), window.get("window_size_right")
    return _compute_attention(
        query, key, value, offsets, max_length, dropout, causal, scale, *window_sizes
    ), *torch.empty(4)


def _run_efficient_attention(
    query, key, value, bias, offsets, _, max_length, __, dropout, mask_type, logsumexp, *, scale
):
    assert max_length <= query.shape[1], "the backward operator requires this"
    assert query.shape[2] == key.shape[2], "this kernel has no grouped key heads"
    result = _compute_attention(query[0], key[0], value[0], offsets, max_length, dropout, mask_type == 1, scale)
    return result[None], *torch.empty(3), max_length, max_length


def _run_varlen_attn(*arguments, **options):
    """Check the call against the public function's signature, then compute it as its documentation defines."""
    call = inspect.signature(varlen_attn).bind(*arguments, **options)
    query, key, value, offsets, _, max_length, _ = call.args
    assert options.get("enable_gqa") or query.shape[1] == key.shape[1]
    left, right = options["window_size"]
    window_sizes = (left, left) if left >= 0 else ()
    return _compute_attention(query, key, value, offsets, max_length, 0.0, right == 0, options["scale"], *window_sizes)


@contextmanager
def register_on_cpu():
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(varlen, "varlen_attn", _run_varlen_attn),
    ):
        library.impl("_flash_attention_forward", _run_flash_attention, "AutogradCPU")
        library.impl("_efficient_attention_forward", _run_efficient_attention, "AutogradCPU")
        find_correct_kernel.cache_clear()
        try:
            yield
        finally:
            find_correct_kernel.cache_clear()
