"""The memory cost of a training step, which determines the chunk size and how many chunks retain activations."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from ..errors import ContrastiveError
from ..kernels.recompute import return_unchanged
from ..models.backbone import get_backbone
from .chunking import get_preferred_chunk_tokens

# The fraction of free memory that activations may use. The rest absorbs fragmentation and estimation error.
# On a CPU the process also grows with each new chunk shape.
_USABLE_FRACTION, _USABLE_CPU_FRACTION = 0.7, 0.5


@dataclass(frozen=True)
class MemoryCosts:
    """The bytes that training needs in addition to the loaded model."""

    fixed_bytes: int  # gradients, Adam's two moments, and the largest gradient of a chunk before it is accumulated
    chunk_bytes: int  # activations that do not depend on a chunk's size, such as half-precision weights
    token_bytes: int  # activations
    temporary_token_bytes: int  # temporaries of the running layer
    hidden_size: int

    @classmethod
    def measure_model(cls, model: nn.Module, encode: Callable[[list[int]], Tensor], packed: bool, longest: int) -> Self:
        """Count the bytes that autograd saves when `encode` runs the model on probe texts of the given lengths."""
        # Only padded backends store attention matrices, whose cost per token grows with the length.
        # The packed lengths differ, because an accelerator may pad them inside attention.
        lengths = [min(longest, length) for length in ((5, 8) if packed else (256,))]
        single, double = _count_saved_bytes(model, encode, [lengths, sorted(lengths * 2)])
        token_bytes = (double - single) // sum(lengths) * (1 if packed else -(-longest // lengths[0]))
        config = get_backbone(model).config.get_text_config()
        if getattr(config, "sliding_window", None):
            token_bytes += 4 * longest  # the attention mask
        sizes = [parameter.nbytes for parameter in model.parameters() if parameter.requires_grad]
        widest = max((module.out_features for module in model.modules() if isinstance(module, nn.Linear)), default=0)
        temporary_bytes = 4 * (2 * max(widest, 4 * config.hidden_size) + 6 * config.hidden_size)
        fixed_bytes = 3 * sum(sizes) + max(sizes)
        return cls(fixed_bytes, max(0, 2 * single - double), token_bytes, temporary_bytes, config.hidden_size)

    def estimate_overhead(self, text_count: int) -> int:
        """Return `fixed_bytes` plus the embeddings and tiles of the loss."""
        return self.fixed_bytes + 4 * (6 * text_count * self.hidden_size + 4 * min(text_count**2 // 4, 2**24))

    def estimate_activations(self, chunk_sizes: list[int]) -> int:
        saved_bytes = len(chunk_sizes) * self.chunk_bytes + sum(chunk_sizes) * self.token_bytes
        return saved_bytes + max(chunk_sizes) * self.temporary_token_bytes


@dataclass(frozen=True)
class MemoryBudget:
    costs: MemoryCosts
    activation_bytes: int  # 0 retains one chunk at a time
    chunk_tokens: int

    @classmethod
    def from_free_memory(cls, costs: MemoryCosts, free_bytes: int, device: torch.device, text_count: int) -> Self:
        fraction = _USABLE_CPU_FRACTION if device.type == "cpu" else _USABLE_FRACTION
        activation_bytes = max(0, int((free_bytes - costs.estimate_overhead(text_count)) * fraction))
        max_tokens = (activation_bytes - costs.chunk_bytes) // (costs.token_bytes + costs.temporary_token_bytes)
        # A power of two, so that small changes in free memory do not change the chunks and their dropout masks.
        chunk_tokens = 1 << (max(max_tokens, 64).bit_length() - 1)
        return cls(costs, activation_bytes, min(get_preferred_chunk_tokens(device), chunk_tokens))

    def count_retained_chunks(self, chunk_sizes: list[int]) -> int:
        """Return how many of the last chunks retain their activations; at least 1."""
        remaining_bytes = self.activation_bytes - max(chunk_sizes) * self.costs.temporary_token_bytes
        for count, token_count in enumerate(reversed(chunk_sizes)):
            remaining_bytes -= self.costs.chunk_bytes + token_count * self.costs.token_bytes
            if remaining_bytes < 0:
                return max(1, count)
        return len(chunk_sizes)


def _count_saved_bytes(model: nn.Module, encode: Callable[[list[int]], Tensor], chunks: list[list[int]]) -> list[int]:
    """Return the bytes that each chunk adds, given the lengths of its texts."""
    storages, totals = {}, [0]

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    weight_addresses = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    with torch.autograd.graph.saved_tensors_hooks(record_storage, return_unchanged):
        for lengths in chunks:
            if not encode(lengths).requires_grad:
                fix = "Set requires_grad=True on some, or load the adapter with is_trainable=True."
                raise ContrastiveError(f"No parameter that the embeddings depend on is trainable. {fix}")
            totals.append(sum(storages[address].nbytes() for address in storages.keys() - weight_addresses))
    return [after - before for before, after in pairwise(totals)]
