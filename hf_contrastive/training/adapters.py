"""Add a LoRA adapter from options or a PEFT configuration. PEFT is slow to import, so it is imported lazily."""

import copy
from typing import Any

from ..config import ContrastiveConfig
from ..errors import ContrastiveError, format_option, get_first_line, suggest_nearest
from ..options import LORA_OPTIONS, get_option_defaults


def add_lora_adapter(model: Any, args: ContrastiveConfig, peft_config: Any) -> Any:
    """Return `model` with a new adapter, or unchanged if it already has an adapter that matches `args`."""
    from peft import LoraConfig, get_peft_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_DEFAULTS

    if args.use_peft and peft_config is not None:
        raise ContrastiveError("`use_peft=True` and `peft_config` both configure the adapter. Give one of them.")
    if hasattr(model, "peft_config"):
        _check_existing_adapter(model, args, peft_config)
        return model
    if hasattr(model, "contrastive_settings"):
        fix = "Save the model, and pass that directory as `model`."
        raise ContrastiveError(f"The model was trained since it was loaded: an adapter would use stale weights. {fix}")
    lora_options = {peft_name: getattr(args, name) for name, peft_name in LORA_OPTIONS.items()}
    config = copy.deepcopy(peft_config) or LoraConfig(**lora_options)
    if getattr(config, "target_modules", None) == {"all-linear"}:
        config.target_modules = "all-linear"
    lacks_targets = isinstance(config, LoraConfig) and not (config.target_modules or config.target_parameters)
    if lacks_targets and (args.use_peft or model.config.model_type not in PEFT_DEFAULTS):
        # Adapt all attention and feed-forward layers. Embeddings do not depend on BERT's pooler.
        pooler_pattern = r"pooler\..*" if getattr(model, "pooler", None) else None
        config.target_modules, config.exclude_modules = "all-linear", config.exclude_modules or pooler_pattern
    for name in ("lora_target_modules", "lora_modules_to_save"):
        if args.use_peft and isinstance(layer_names := getattr(config, LORA_OPTIONS[name]), list | set):
            _check_layer_names(model, name, list(layer_names))
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise ContrastiveError(f"Cannot add the adapter: {get_first_line(error)}") from error


def _check_layer_names(model: Any, option_name: str, layer_names: list[str]) -> None:
    """Require every name to match a module. PEFT accepts a list in which any one name matches."""
    modules = dict(model.named_modules())
    for name in layer_names:
        if not any(f".{path}".endswith(f".{name}") for path in modules):
            known = sorted({path.rpartition(".")[2] for path, module in modules.items() if hasattr(module, "weight")})
            problem = f"{format_option(option_name, name)} matches no layer"
            raise ContrastiveError(f"{problem}. The model has {', '.join(known)}.{suggest_nearest(name, known)}")


def _check_existing_adapter(model: Any, args: ContrastiveConfig, peft_config: Any) -> None:
    """Accept options that match the model's adapter, so that the recipe that created it can continue training it."""
    if peft_config is not None:
        raise ContrastiveError("The model already has an adapter. Omit `peft_config` to continue training it.")
    if not hasattr(model, "active_peft_config"):
        fix = "Pass `trainer.model` (a PeftModel), or reload it."
        raise ContrastiveError(f"The model already contains an adapter. {fix}")
    for name, peft_name in LORA_OPTIONS.items():
        requested, actual = getattr(args, name), getattr(model.active_peft_config, peft_name, None)
        matches = set(requested) == set(actual or ()) if isinstance(requested, list) else requested == actual
        if requested != get_option_defaults()[name] and not matches:
            problem = f"{format_option(name, requested)} is set, but the model's adapter has {actual}"
            fix = "Omit the option to continue training that adapter, or merge it first with `hf-contrastive export`."
            raise ContrastiveError(f"{problem}. {fix}")
