"""A fused forward pass for PEFT's standard LoRA layer, with less memory traffic."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from .dropout import DropoutMask, draw_seed
from .recompute import RecomputedInput, apply_linear


def is_plain_lora(layer: Any) -> bool:
    """Return whether `layer` computes `base(x) + B(A(dropout(x))) * scale` for one adapter, without submodule hooks."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names := layer.active_adapters) != 1:
        return False
    if (name := names[0]) not in layer.lora_A or layer.lora_bias[name]:
        return False
    modules = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if any("forward" in vars(m) or m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in modules):
        return False
    return all(type(module) in (nn.Linear, nn.Dropout, nn.Identity) for module in modules)


def apply_lora_linear(layer: Any, rows: Tensor, source: RecomputedInput | None = None, inplace: bool = True) -> Tensor:
    """Apply the LoRA `layer` to `rows` in their dtype. `source` recomputes them in the backward pass."""
    name, base = layer.active_adapters[0], layer.base_layer
    weight_a, weight_b = layer.lora_A[name].weight.to(rows.dtype), layer.lora_B[name].weight.to(rows.dtype)
    dropout, scale = layer.lora_dropout[name], layer.scaling[name]
    probability = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    if probability and rows.is_cpu:
        mask = DropoutMask.from_probability(probability, draw_seed())
        low_rank, scale = apply_linear(rows, weight_a, None, source, mask), scale * mask.scale
    else:
        low_rank = apply_linear(F.dropout(rows, probability), weight_a, None, source)
    result = apply_linear(rows, base.weight.to(rows.dtype), base.bias, source)
    return (result.addmm_ if inplace else result.addmm)(low_rank, weight_b.T, alpha=scale)
