"""Load a transformers model, and inspect the properties that encoding depends on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding, PreTrainedModel

from ..embedding_config import EmbeddingConfig
from ..errors import ContrastiveError, format_option, get_first_line
from ..output.manifest import check_write_complete
from .serving_layout import ADAPTER_KEY, BASE_SUBFOLDER_KEY, BUNDLED_BASE_DIRECTORY, ModelFiles


def get_backbone(model: Any) -> Any:
    """Return the transformers model inside any DDP, `torch.compile` and PEFT wrappers."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def get_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def get_compute_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Return the dtypes that a forward pass may compute in."""
    weight = next(model.parameters())
    # Accelerate enters autocast (bfloat16 on a CPU) inside the wrapped `forward`, so it is not yet enabled here.
    uses_autocast = torch.is_autocast_enabled(weight.device.type) or "_original_forward" in vars(model)
    return {weight.dtype, torch.get_autocast_dtype(weight.device.type) if uses_autocast else weight.dtype}


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in module._modules or module._compiled_call_impl is not None for module in model.modules())


def get_position_offset(base: PreTrainedModel) -> int:
    """Return the position ID of a text's first token: `padding_idx + 1` if the position embeddings have one."""
    position_embeddings = getattr(getattr(base, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    return 0 if padding_index is None else padding_index + 1


def restore_pad_token_id(model: nn.Module) -> None:
    """Undo Trainer's copy of the tokenizer's `pad_token_id`, which would shift the position IDs at the next load."""
    if offset := get_position_offset(base := get_backbone(model)):
        base.config.pad_token_id = offset - 1


def get_length_limit(base: PreTrainedModel) -> int | None:
    position_count = getattr(base.config, "max_position_embeddings", None)
    return position_count - get_position_offset(base) if position_count and position_count > 0 else None


def is_causal(base: PreTrainedModel) -> bool:
    flags = [module.is_causal for module in base.modules() if isinstance(getattr(module, "is_causal", None), bool)]
    if flags:
        return any(flags) and getattr(base.config, "is_causal", True) is not False
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in base.config.architectures or ())


def attach_embedding_config(model: Any, config: EmbeddingConfig) -> None:
    """Store `config` on a trained model, for which the settings in its source directory are outdated."""
    get_backbone(model).contrastive_settings = asdict(config)


def get_attached_embedding_config(model: Any) -> dict[str, Any] | None:
    """Return the settings that `model` was trained with in this process, or that its adapter was saved with."""
    mappings = [config.auto_mapping or {} for config in getattr(model, "peft_config", {}).values()]
    saved = next((mapping[ADAPTER_KEY] for mapping in mappings if ADAPTER_KEY in mapping), None)
    return getattr(get_backbone(model), "contrastive_settings", saved)


def get_active_adapter_name(model: Any) -> str:
    """Return the first active adapter of a `PeftModel`, or of a transformers model after `add_adapter`."""
    return (model.active_adapters() if callable(model.active_adapters) else model.active_adapters)[0]


def attach_source(base: Any, files: ModelFiles) -> None:
    """Record the revision and subfolder that `base` was loaded from, which transformers does not keep."""
    base.contrastive_source = (files.revision, files.subfolder)


def get_attached_source(base: Any, token: str | None = None) -> ModelFiles | None:
    source = getattr(base, "contrastive_source", None)
    return None if source is None else ModelFiles(base.name_or_path, token, *source)


def is_remote_code(instance: Any) -> bool:
    """Return whether the class of `instance` comes from a model repository, whose code the user has thus trusted."""
    return type(instance).__module__.startswith("transformers_modules.")


def get_auto_class(config: Any) -> Any:
    encoder_only = config.is_encoder_decoder or config.model_type in ("t5", "mt5", "umt5")
    return AutoModelForTextEncoding if encoder_only else AutoModel


def check_text_encoder(model: Any) -> None:
    """Raise `ContrastiveError` unless `model` is a transformers model without a head, or a PEFT wrapper of one."""
    name = type(model).__name__
    if not isinstance(model, nn.Module) or not any(isinstance(module, PreTrainedModel) for module in model.modules()):
        raise ContrastiveError(f"`model` must be a Hub ID, a directory or a transformers model, got a {name}.")
    base = get_backbone(model)
    if base is not model and not hasattr(model, "peft_config"):
        raise ContrastiveError(f"`model` is a {name}, which wraps a transformers model. Pass its Hub ID or directory.")
    name = type(base).__name__
    if base.config.is_encoder_decoder and hasattr(base, "decoder"):
        raise ContrastiveError(f"{name} is an encoder-decoder. Load its encoder with `AutoModelForTextEncoding`.")
    if base.base_model is not base:
        raise ContrastiveError(f"{name} has a task head. Load it with `AutoModel`, or pass `model.base_model`.")
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise ContrastiveError("Prompt-learning adapters add virtual tokens, which pooling does not support. Use LoRA.")


@contextmanager
def translate_loading_errors(component: str, name: str) -> Iterator[None]:
    """Convert an error from loading the `component` called `name` to a short `ContrastiveError` with a fix."""
    try:
        yield
    except ContrastiveError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            fix = f"It runs code from its repository. If you trust that code, set {format_option('trust_remote_code')}."
        else:
            fix = "Pass a model directory or a Hugging Face Hub ID (log in for a private model)."
        raise ContrastiveError(f"Cannot load the {component} {name}: {get_first_line(error)}\n{fix}") from error


def load_model(
    name: str | os.PathLike[str],
    dtype: torch.dtype | str = torch.float32,
    token: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Any:
    """Load a model, or an adapter with its base model, from a directory or the Hub."""
    files = ModelFiles.from_options(os.fspath(name), token, revision, subfolder)
    return _load_files(files, dtype, trust_remote_code)


def _load_files(files: ModelFiles, dtype: torch.dtype | str, trust_remote_code: bool) -> Any:
    name, options = files.name, files.loading_options | {"trust_remote_code": trust_remote_code}
    if not os.path.isdir(name) and (name.startswith((".", os.sep)) or name.count("/") > 1 or os.path.exists(name)):
        raise ContrastiveError(f"There is no model directory at {name}. Check the path, or pass a Hub ID.")
    check_write_complete(os.path.join(name, files.subfolder))
    with translate_loading_errors("model", str(files)):
        if adapter_config := replace(files, strict=False, revalidate=True).read_json("adapter_config.json"):
            from peft import PeftModel  # Slow to import, and only adapters need it.

            base = _load_files(_get_base_files(files, adapter_config), dtype, trust_remote_code)
            options = {key: value for key, value in files.loading_options.items() if value}
            return PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu", **options).eval()
        config = AutoConfig.from_pretrained(name, **options)
        model = get_auto_class(config).from_pretrained(name, config=config, dtype=dtype, **options)
    attach_source(model, files)
    return model


def _get_base_files(files: ModelFiles, adapter_config: dict[str, Any]) -> ModelFiles:
    if name := adapter_config.get("base_model_name_or_path"):
        subfolder = (adapter_config.get("auto_mapping") or {}).get(BASE_SUBFOLDER_KEY, "")
        return ModelFiles(os.path.expanduser(name), files.token, adapter_config.get("revision"), subfolder)
    if not files.get_path(f"{BUNDLED_BASE_DIRECTORY}/config.json"):
        raise ContrastiveError(f"Adapter {files} names no base model. Load it with `PeftModel.from_pretrained`.")
    subfolder = f"{files.subfolder}/{BUNDLED_BASE_DIRECTORY}"
    return ModelFiles.from_options(files.name, files.token, files.revision, subfolder)
