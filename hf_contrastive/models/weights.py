"""Compare the weights of a model in memory with those of saved files."""

import re
from typing import Any

import torch
from torch import Tensor

# The path segments that PEFT and `torch.compile` insert into the name of a wrapped layer's weights.
_WRAPPER_SEGMENTS = re.compile(r"\b(base_layer|original_module|token_adapter|_orig_mod)\.")


def get_base_weights(base: Any) -> dict[str, Tensor]:
    """Return the state dict of the transformers model `base` without adapters, under the unwrapped names."""
    adapter_names = set(getattr(base, "peft_config", ()))
    weights = base.state_dict().items()
    return {
        _WRAPPER_SEGMENTS.sub("", name): weight for name, weight in weights if adapter_names.isdisjoint(name.split("."))
    }


def is_equal_after_rounding(saved: Tensor, current: Tensor) -> bool:
    """Return whether two tensors differ only by the dtype that they were loaded in or converted to."""
    if saved.shape != current.shape:
        return False
    saved, current = saved.detach().cpu(), current.detach().cpu()
    if not (saved.is_floating_point() and current.is_floating_point()):
        return torch.equal(saved, current)
    dtypes = dict.fromkeys([current.dtype, torch.bfloat16, torch.float16])
    is_rounded = any(torch.equal(saved.to(dtype).to(current.dtype), current) for dtype in dtypes)
    return is_rounded or torch.equal(saved, current.to(saved.dtype))
