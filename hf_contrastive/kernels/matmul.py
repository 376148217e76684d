"""Faster matrix multiplication, at unchanged precision, on CPUs where torch's default kernel is slow."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MATMUL_OPERATORS = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "addmm_", "bmm", "baddbmm")}
# The x86 instruction set extensions that provide native matmul for each half precision.
_HALF_ISA = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}
_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_ONEDNN_MATMUL: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_LOCK = threading.RLock()
# The flag is process-wide, so the open blocks of all threads share this ordered map from block key to `enabled`.
_requests: dict[object, bool] = {}
_original_precision = "none"


@cache
def is_emulated(dtype: torch.dtype) -> bool:
    """Return whether `dtype` is a half precision without native instructions on this CPU, which makes matmul slow."""
    features = torch.cpu.get_capabilities()
    return features["architecture"] == "x86_64" and dtype in _HALF_ISA and not any(map(features.get, _HALF_ISA[dtype]))


def emulate_half_matmul(dtypes: set[torch.dtype]) -> AbstractContextManager[Any]:
    """If any of `dtypes` is emulated, match the native instructions: accumulate in float32 and round once."""
    return _UpcastMatmulMode() if any(map(is_emulated, dtypes)) else nullcontext()


class _UpcastMatmulMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if operator in _MATMUL_OPERATORS and all(type(arg) in _TENSOR_TYPES for arg in args) else None
        if first is None or not (first.is_cpu and is_emulated(first.dtype) and first.dtype == args[-1].dtype):
            return operator(*args, **kwargs or {})
        result = operator(*(arg.float() for arg in args), **kwargs or {})
        return first.copy_(result) if operator is torch.ops.aten.addmm_.default else result.to(first.dtype)


def accelerate_float32_matmul(fast: bool) -> AbstractContextManager[None]:
    """If `fast`, use oneDNN on AMD CPUs with AVX-512, which torch's default backend, MKL, does not use there.

    Torch dispatches a float32 matmul to oneDNN only if `fp32_precision` is "bf16", and oneDNN rounds only with AMX.
    oneDNN compiles a kernel for each new shape, so pass `fast=False` for small matrices of varying shapes.
    """
    return _override_precision(fast and _is_faster_and_exact())


@contextmanager
def _override_precision(enabled: bool) -> Iterator[None]:
    global _original_precision
    with _LOCK:
        if not _requests:
            _original_precision = _ONEDNN_MATMUL.fp32_precision
        _requests[key := object()] = enabled
        _apply_latest_request()
    try:
        yield
    finally:
        with _LOCK:
            del _requests[key]
            _apply_latest_request()


def _apply_latest_request() -> None:
    precision = "bf16" if next(reversed(_requests.values()), False) else _original_precision
    for value in ("none", precision):  # "none" inherits torch's global precision, so try it first.
        if _ONEDNN_MATMUL.fp32_precision != precision:
            _ONEDNN_MATMUL.fp32_precision = value


@cache
def _is_faster_and_exact() -> bool:
    features = torch.cpu.get_capabilities()
    # Only AMD has SSE4a.
    if not (features.get("sse4a") and features.get("avx512_f")) or features.get("amx_tile"):
        return False
    # Rounding to bf16 or TF32 would lose the least significant bit of these values.
    values, identity = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu"), torch.eye(256)
    with _override_precision(True), torch.autocast("cpu", enabled=False):
        return torch.equal(values @ identity.to(values), values) and torch.equal(identity.to(values) @ values, values)
