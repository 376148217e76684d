"""The ways to run a model on a chunk of texts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..attention.layout import PackedLayout
from ..models.backbone import get_backbone, get_device, get_position_offset
from ..ragged import Ragged
from ..transfer import copy_to_device
from .patches import LastLayerPruning


@dataclass(frozen=True)
class Chunk:
    """The device tensors of one forward pass."""

    model_inputs: dict[str, Any]
    offsets: Tensor  # where each text starts among the unpadded tokens, then their count
    unpadding_indices: Tensor | None = None

    @property
    def is_static(self) -> bool:
        return getattr(self.model_inputs.get("packed_layout"), "is_static", False)

    def get_shape(self) -> tuple[int, ...]:
        """Return the token count, the text count and the maximum length of a packed chunk."""
        layout = self.model_inputs["packed_layout"]
        return layout.token_count, layout.text_count, int(layout.max_length)

    def list_tensors(self) -> list[Tensor]:
        """Return the tensors in which packed chunks of one shape differ."""
        return [self.model_inputs["input_ids"], self.model_inputs["position_ids"], self.offsets]

    def compute_hidden_states(self, model: Callable[..., Any]) -> Tensor:
        """Return `[tokens, D]` without padding. Under last-layer pruning, only the pooled tokens are valid."""
        states = model(**self.model_inputs)[0].flatten(0, 1)
        return states if self.unpadding_indices is None else states.index_select(0, self.unpadding_indices)


@dataclass(frozen=True)
class EncodingBackend:
    name: str
    max_length_ratio: float  # of a chunk's longest text to its shortest; infinite when texts are packed
    pruning: LastLayerPruning | None = None

    @property
    def is_packed(self) -> bool:
        return math.isinf(self.max_length_ratio)

    def count_tokens(self, lengths: np.ndarray) -> int:
        """Return the token count of a chunk, including padding."""
        return int(lengths.sum() if self.is_packed else lengths.max() * len(lengths))

    def create_chunk(self, model: nn.Module, texts: Ragged, static: bool = False) -> Chunk:
        backbone, device = get_backbone(model), get_device(model)
        options = {"use_cache": False} if getattr(backbone.config, "use_cache", False) else {}
        if self.is_packed:
            positions = _compute_positions(texts, get_position_offset(backbone))
            input_ids, position_ids = copy_to_device(np.stack([texts.values, positions])[:, None], device)
            layout = PackedLayout(texts.lengths, device, device.type == "cpu", static)
            inputs = {"input_ids": input_ids, "position_ids": position_ids, "packed_layout": layout}
            return Chunk(inputs | options, layout.offsets)
        padded_ids, mask = texts.to_padded(getattr(backbone.config, "pad_token_id", None) or 0)
        input_ids, attention_mask = copy_to_device(np.stack([padded_ids, mask]), device)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        unpadding_indices = None if mask.all() else copy_to_device(np.flatnonzero(mask), device)
        return Chunk(inputs | options, copy_to_device(texts.offsets, device), unpadding_indices)


PACKED = EncodingBackend("packed", math.inf)
PADDED = EncodingBackend("padded", 1.25)
EQUAL_LENGTHS = EncodingBackend("equal lengths", 1.0)


def _compute_positions(texts: Ragged, position_offset: int) -> np.ndarray:
    if not position_offset:
        return texts.positions
    # RoBERTa-style models count positions from the pad ID, and skip a pad token that occurs in the text.
    is_counted = texts.values != position_offset - 1
    counts = np.cumsum(is_counted)
    start_counts = np.append(0, counts)[texts.offsets[:-1]]
    return (counts - np.repeat(start_counts, texts.lengths)) * is_counted + position_offset - 1


def create_probe_texts(model: nn.Module, lengths: list[int]) -> Ragged:
    vocabulary_size = get_backbone(model).get_input_embeddings().weight.shape[0]
    tokens = np.random.default_rng(0).integers(vocabulary_size // 4, vocabulary_size * 3 // 4, sum(lengths))
    return Ragged.from_lengths(tokens, np.array(lengths))
