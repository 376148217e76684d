"""Saving a model in a layout that transformers, PEFT and sentence-transformers can load."""

import json
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load, save_file

from ..embedding_config import EmbeddingConfig
from ..errors import ContrastiveError
from ..models.backbone import get_attached_source, get_backbone
from ..models.serving_layout import ADAPTER_KEY, BASE_SUBFOLDER_KEY, BUNDLED_BASE_DIRECTORY, ModelFiles, write_layout
from ..models.weights import get_base_weights
from .card import CARD_FILE, HISTORY_FILE, History, read_user_readme, render_card
from .tokenizer_files import save_tokenizer
from .verification import verify_settings, verify_weights


@dataclass
class ModelArtifact:
    """A model with everything that is saved alongside it."""

    model: Any
    tokenizer: Any
    settings: EmbeddingConfig
    embedding_dim: int
    history: History = field(default_factory=History)
    token: str | None = field(default=None, repr=False)  # for loading an adapter's base model

    @property
    def is_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    def save(self, directory: Path, checkpoint: bool = False, name: str | None = None) -> None:
        """Write all files to `directory`. `name` is the Hub repository that the card's examples load.

        Raises:
            ContrastiveError: If this is not a checkpoint, and loading the files does not reproduce the model.
        """
        check_destination(directory, self.model)
        user_readme = read_user_readme(directory)
        try:
            self.save_weights(directory, checkpoint)
        finally:  # PEFT creates a README or modifies the existing one.
            if user_readme is None:
                (directory / CARD_FILE).unlink(missing_ok=True)
            else:
                (directory / CARD_FILE).write_bytes(user_readme)
        save_tokenizer(directory, self.tokenizer, self.settings)
        write_layout(directory, self.settings, self.embedding_dim)
        if not checkpoint:
            verify_settings(directory, self.settings)
            verify_weights(self.model, directory, self.settings.max_length, self.token)
        (directory / HISTORY_FILE).write_text(json.dumps(asdict(self.history), indent=2) + "\n", encoding="utf-8")
        if user_readme is None and not checkpoint:
            self.write_card(directory, name)

    def save_weights(self, directory: Path, checkpoint: bool = False) -> None:
        # Transformers saves weights under the names that they were loaded from, such as BERT's legacy
        # LayerNorm.gamma, but Trainer loads a checkpoint without converting names, and would skip those weights.
        self.model.save_pretrained(directory, **({"save_original_format": False} if checkpoint else {}))
        if self.is_adapter:
            self._patch_adapter_files(directory, checkpoint)
            if not (checkpoint or (base := get_backbone(self.model)).name_or_path):
                _save_base_model(directory / BUNDLED_BASE_DIRECTORY, base)

    def write_card(self, directory: Path, name: str | None = None) -> None:
        card = render_card(name, self.settings, self.embedding_dim, self.history, self.is_adapter)
        (directory / CARD_FILE).write_text(card, encoding="utf-8")

    def _patch_adapter_files(self, directory: Path, checkpoint: bool) -> None:
        # PEFT saves a named adapter in a subdirectory, which only Trainer searches.
        adapter_name = self.model.active_adapters[0] if hasattr(self.model, "active_peft_config") else "default"
        if adapter_name != "default" and not (checkpoint and "default" in self.model.peft_config):
            shutil.copytree(directory / adapter_name, directory, dirs_exist_ok=True)
        config_path, weights_path = directory / "adapter_config.json", directory / "adapter_model.safetensors"
        if config_path.exists():
            config = json.loads(config_path.read_bytes())
            # A loaded PeftModel does not record its source directory, but it preserves `auto_mapping`.
            config["auto_mapping"] = {**(config.get("auto_mapping") or {}), ADAPTER_KEY: asdict(self.settings)}
            _record_base_source(config, get_backbone(self.model))
            config_path.write_text(json.dumps(config, indent=2), encoding="utf-8")
            if config.get("use_dora"):
                # PEFT loads DoRA magnitudes with or without the ".weight" suffix, but transformers requires it.
                weights = load(weights_path.read_bytes())
                for key in [key for key in weights if key.endswith("lora_magnitude_vector")]:
                    weights[f"{key}.weight"] = weights.pop(key)
                save_file(weights, weights_path, {"format": "pt"})


def _record_base_source(adapter_config: dict[str, Any], base: Any) -> None:
    """Point `adapter_config` to the files that `base` was loaded from."""
    source = get_attached_source(base) or ModelFiles(base.name_or_path)
    adapter_config["auto_mapping"].pop(BASE_SUBFOLDER_KEY, None)
    if os.path.isdir(source.name):
        adapter_config["base_model_name_or_path"] = os.path.abspath(Path(source.name, source.subfolder))
        return
    if source.revision:  # A branch or tag can move, so record its commit.
        adapter_config["revision"] = source.get_cached_commit() or source.revision
    if source.subfolder:
        adapter_config["auto_mapping"][BASE_SUBFOLDER_KEY] = source.subfolder


def _save_base_model(directory: Path, base: Any) -> None:
    """Save the weights under an adapter. Tied weights are saved once, under their first name."""
    base.config.save_pretrained(directory)
    distinct = {weight.data_ptr(): (name, weight) for name, weight in reversed(get_base_weights(base).items())}
    weights = {name: weight.contiguous() for name, weight in distinct.values()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def check_destination(directory: Path, model: Any) -> None:
    """Reject a `directory` that would contain both an adapter and a full model, which loaders cannot tell apart."""
    if directory.is_file():
        raise ContrastiveError(f"{directory} is a file. Choose another output directory.")
    if hasattr(model, "peft_config") and (directory / "model.safetensors").exists():
        raise ContrastiveError(f"{directory} already contains a full model. Choose another output directory.")
    if not hasattr(model, "peft_config") and (directory / "adapter_config.json").exists():
        raise ContrastiveError(f"{directory} already contains an adapter. Choose another output directory.")
