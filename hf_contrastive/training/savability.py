"""Reject before training a model whose trained state could not be saved and loaded again."""

import tempfile
from pathlib import Path
from typing import Any

from ..embedder import Embedder
from ..errors import ContrastiveError, format_option
from ..export.saving import ModelArtifact
from ..export.tokenizer_files import save_tokenizer
from ..export.verification import verify_weights
from ..models.backbone import get_active_adapter_name
from .setup import find_unused_parameters


def check_savable(embedder: Embedder) -> None:
    """Run the verification of a final save. Only an adapter's weights are written, to a temporary directory."""
    model, settings, token = embedder.model, embedder.settings, embedder.files.token
    artifact = ModelArtifact(model, embedder.tokenizer, settings, embedder.embedding_dim)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if artifact.is_adapter:
            artifact.save_weights(directory)
        else:
            model.config.to_json_file(directory / "config.json")  # AutoTokenizer reads the model type.
        save_tokenizer(directory, embedder.tokenizer, settings)
        unsaved = verify_weights(model, directory if artifact.is_adapter else None, settings.max_length, token)
    if artifact.is_adapter:
        unsaved += _find_parameters_outside_adapter(model)
    if unsaved_ids := {id(weight) for weight in unsaved if weight.requires_grad}:
        unsaved_ids -= set(map(id, find_unused_parameters(embedder.encoder)))
    for name, weight in model.named_parameters():
        if id(weight) in unsaved_ids:
            option = format_option("lora_modules_to_save")
            fix = f"Freeze it, or add its layer to {option}." if artifact.is_adapter else "Remove it from the model."
            raise ContrastiveError(f"{name} is trainable, but a saved model would load without it. {fix}")


def _find_parameters_outside_adapter(model: Any) -> list[Any]:
    from peft import get_peft_model_state_dict

    adapter_name = get_active_adapter_name(model)
    saved = get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=False)
    pointers = {weight.data_ptr() for weight in saved.values()}
    base_weights = [weight for name, weight in model.named_parameters() if adapter_name not in name.split(".")]
    return [weight for weight in base_weights if weight.data_ptr() not in pointers]
