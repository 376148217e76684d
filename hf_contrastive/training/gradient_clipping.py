"""Gradient clipping without the per-tensor grouping and transfers of `torch.nn.utils.clip_grad_norm_`."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> Tensor:
    """Scale the gradients to a total norm of at most `max_norm`, and return the norm before scaling."""
    gradients = [gradient for weight in parameters if (gradient := weight.grad) is not None]
    if len({gradient.device for gradient in gradients}) != 1:
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    total_norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (max_norm / (total_norm + 1e-6)).clamp(max=1.0))
    return total_norm
