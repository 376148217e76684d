"""Recompute a linear layer's input in the backward pass from tensors that autograd already saves.

The outputs of GELU, gating and normalization are a third of a layer's activations and are cheap to recompute.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .dropout import DropoutMask

# Recomputes a tensor. Its argument is applied to each operand and can select a slice.
RecomputeFn = Callable[[Callable[[Tensor], Tensor]], Tensor]


def return_unchanged(tensor: Tensor) -> Tensor:
    """Return `tensor`. This is the only saved-tensor hook that is known to allow unpacking twice."""
    return tensor


class RecomputedInput:
    """A lazily recomputed input. Layers with the same input share an instance, so it is recomputed once."""

    def __init__(self, recompute: RecomputeFn, dtype: torch.dtype) -> None:
        self._recompute, self._dtype = recompute, dtype

    @classmethod
    def from_tensor(cls, states: Tensor, dtype: torch.dtype) -> RecomputedInput | None:
        """Return an instance for `states`, or None if they cannot be recomputed."""
        if not states.grad_fn or states._version or states.ndim < 2 or not (recompute := _trace_node(states.grad_fn)):
            return None
        with torch.no_grad():  # Autograd does not track in-place changes through `.data`.
            actual, expected = recompute(_get_last_row), _get_last_row(states)
            matches = actual.shape == expected.shape and torch.dist(actual, expected) <= 1e-4 * expected.norm()
        return cls(recompute, dtype) if matches else None

    @cached_property
    def rows(self) -> Tensor:
        return self._recompute(return_unchanged).to(self._dtype).flatten(0, -2)


def _get_last_row(tensor: Tensor) -> Tensor:
    return tensor[..., -1:, :] if tensor.ndim > 1 else tensor


def _trace_node(node: Any) -> RecomputeFn | None:
    """Return a function that recomputes the output of the autograd `node`, or None if it is not supported."""
    op_name = type(node).__name__
    if op_name == "GeluBackward0" and _can_unpack(node._raw_saved_self):
        return lambda select: F.gelu(select(node._saved_self), approximate=node._saved_approximate)
    if op_name == "NativeLayerNormBackward0" and _can_unpack(node._raw_saved_input) and node._saved_input.itemsize > 2:
        return lambda select: _recompute_layer_norm(node, select)
    if op_name == "MulBackward0":
        # Autograd saves a factor only if the other factor requires a gradient.
        left, right = _trace_factor(node, "self", 0), _trace_factor(node, "other", 1)
        return (lambda select: left(select) * right(select)) if left and right else None
    return None


def _trace_factor(node: Any, name: str, index: int) -> RecomputeFn | None:
    if _can_unpack(getattr(node, f"_raw_saved_{name}")):
        return lambda select: select(getattr(node, f"_saved_{name}"))
    return _trace_node(node.next_functions[index][0])


def _can_unpack(saved: Any) -> bool:
    return saved.unpack_hook in (None, return_unchanged) and saved.data is not None


def _recompute_layer_norm(node: Any, select: Callable[[Tensor], Tensor]) -> Tensor:
    states, mean, rstd = map(select, (node._saved_input, node._saved_result1, node._saved_result2))
    output, weight, bias = torch.addcmul(-mean * rstd, states, rstd), node._saved_weight, node._saved_bias
    if weight is not None and bias is not None:
        return torch.addcmul(select(bias), output, select(weight), out=output)
    return output if weight is None else output.mul_(select(weight))


def apply_linear(
    rows: Tensor, weight: Tensor, bias: Tensor | None, source: RecomputedInput | None, mask: DropoutMask | None = None
) -> Tensor:
    """Apply `F.linear` to 2D `rows` without saving a masked copy, or `rows` at all if `source` recomputes them."""
    if mask is None and (source is None or not weight.requires_grad):
        return F.linear(rows, weight, bias)
    return _Linear.apply(rows, weight, bias, source, mask)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        source: RecomputedInput | None,
        mask: DropoutMask | None,
    ) -> Tensor:
        ctx.save_for_backward(None if source else rows, weight)
        ctx.source, ctx.mask = source, mask
        return F.linear(rows * mask.get_tensor(rows) if mask else rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), grad_output, mask = ctx.saved_tensors, grad_outputs[0], ctx.mask
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[1]:
            rows = ctx.source.rows if rows is None else rows
            grad_weight = grad_output.T @ (rows * mask.get_tensor(rows) if mask else rows)
        del rows, ctx.source
        if ctx.needs_input_grad[0]:
            grad_rows = grad_output @ weight
            if mask:
                grad_rows.mul_(mask.get_tensor(grad_rows))
        return grad_rows, grad_weight, grad_output.sum(0) if ctx.needs_input_grad[2] else None, None, None
