"""Regional compilation: `torch.compile` of a model's repeated layer, shared by all its instances and all lengths."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def compile_layers(backbone: nn.Module, options: dict[str, Any]) -> dict[nn.Module, Callable[..., Any]]:
    """Return a replacement for the `forward` of each transformer layer. `options` go to `torch.compile`."""
    stacks = [module for module in backbone.modules() if isinstance(module, nn.ModuleList)]
    layers: Any = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[])
    compiled = {type(layer): torch.compile(type(layer).forward, **options) for layer in layers}
    return {layer: partial(_call_compiled, compiled[type(layer)]) for layer in layers}


def _call_compiled(forward: Callable[..., Any], layer: nn.Module, states: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(states, Tensor) and not states.requires_grad:
        # Otherwise the first layer under an adapter would need its own compiled graph.
        states = states.detach().requires_grad_()
    if (layout := kwargs.get("packed_layout")) is not None:
        torch._dynamo.maybe_mark_dynamic(layout.cu_seqlens, 0)
        for argument in (states, *args, *kwargs.values()):
            for tensor in argument if isinstance(argument, tuple) else [argument]:
                if isinstance(tensor, Tensor) and tensor.shape[:2] == (1, layout.token_count):
                    torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return forward(layer, states, *args, **kwargs)
