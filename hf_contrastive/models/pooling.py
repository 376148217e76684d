"""Token states to one embedding per text."""

from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ContrastiveError
from .serving_layout import ModelFiles

# `max` is not an option value, but a model that was saved with it keeps it.
SUPPORTED = ("cls", "mean", "last", "max")
_EMBEDDING_KEY = "sentence_embedding"


def get_pooled_token_indices(offsets: Tensor, pooling: str) -> Tensor:
    """An empty text gets the last token, which is filler wherever there are empty texts."""
    last_indices = offsets[1:] - 1
    return last_indices if pooling == "last" else torch.minimum(offsets[:-1], last_indices)


def pool_tokens(hidden_states: Tensor, offsets: Tensor, pooling: str) -> Tensor:
    """Pool `[tokens, D]` in float32. Text i holds the tokens from `offsets[i]` up to `offsets[i + 1]`."""
    if pooling in ("cls", "last"):
        return hidden_states.index_select(0, get_pooled_token_indices(offsets, pooling)).float()
    token_indices = torch.arange(len(hidden_states), device=offsets.device, dtype=offsets.dtype)
    return F.embedding_bag(token_indices, hidden_states.float(), offsets[:-1], mode=pooling)


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings, dim=-1)


def _trace_modules(files: ModelFiles, modules: list[tuple[str, str]]) -> list[tuple[str, str, dict[str, Any]]]:
    """Return the modules that the final embedding depends on, with their configurations.

    Each module reads one key of a shared dict of features, and writes the same key or another one.
    """
    key, traced = _EMBEDDING_KEY, []
    for module_type, directory in reversed(modules):
        # Most Normalize modules have no configuration file, so the cache has no record of one.
        config = replace(files, strict=module_type == "Dense").read_json(f"{directory}/config.json")
        input_key = config.get("module_input_name") or _EMBEDDING_KEY
        if (config.get("module_output_name") or input_key) == key:
            key = input_key
            traced.append((module_type, directory, config))
    if key != _EMBEDDING_KEY:
        problem = f"The module {traced[-1][1]} of {files.name} has `module_input_name={key!r}`, which is unsupported"
        raise ContrastiveError(f"{problem}. Use another model.")
    # Embeddings are normalized in any case.
    return traced[::-1] if any(module_type == "Dense" for module_type, _, _ in traced) else []


def load_head(files: ModelFiles, modules: list[tuple[str, str]]) -> nn.Sequential:
    """Load the layers that some models, such as LaBSE, apply after pooling."""
    layers: list[nn.Module] = []
    for module_type, directory, config in _trace_modules(files, modules):
        if module_type == "Normalize":
            layers.append(_Normalize())
            continue
        path = files.get_path(f"{directory}/model.safetensors") or files.get_path(f"{directory}/pytorch_model.bin")
        package, _, activation = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
        if path is None or not package.startswith("torch.nn") or config.get("use_residual"):
            raise ContrastiveError(f"The module {directory} of {files.name} cannot be reproduced. Use another model.")
        weights = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        linear = nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
        linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
        layers += [linear, getattr(nn, activation)()]
    return nn.Sequential(*layers).requires_grad_(False)
