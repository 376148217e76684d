"""Verify that the model which a loader builds computes what the model in memory computes.

The loader's model is built on the CPU from memory-mapped files. Each of its weights that equals the original is then
replaced by a reference to the original, so both models run on one copy of the weights. Any other weight is replaced
by NaN, which reaches the output unless the weight is unused, like BERT's pooler.
"""

import json
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.utils import logging

from ..embedding_config import EmbeddingConfig
from ..encoding.backends import create_probe_texts
from ..encoding.patches import set_training_mode
from ..errors import ContrastiveError, get_first_line
from ..models.backbone import (
    get_active_adapter_name,
    get_auto_class,
    get_backbone,
    get_device,
    is_compiled,
    is_remote_code,
    load_model,
)
from ..models.serving_layout import ModelFiles, read_layout
from ..models.weights import is_equal_after_rounding

_PROBE_LENGTHS = (5, 48)


def verify_settings(directory: Path, settings: EmbeddingConfig) -> None:
    """Raise `ContrastiveError` unless the serving layout in `directory` is read back as `settings`."""
    saved = read_layout(ModelFiles(str(directory)))[0]
    for name in ("pooling", "max_length", "query_prompt", "document_prompt", "lower_case", "end_token"):
        if (actual := getattr(saved, name)) != (expected := getattr(settings, name)):
            raise ContrastiveError(f"The saved model has `{name}={actual!r}`, but was trained with {expected!r}.")


def verify_weights(model: Any, directory: Path | None, max_length: int, token: str | None) -> list[nn.Parameter]:
    """Compare `model` with the model that is loaded from `directory`, on probe texts.

    Args:
        model: The model that was saved.
        directory: Its files. With None, a model without an adapter is compared with one built from its configuration,
            which shows whether it could be saved without writing its weights.
        max_length: The maximum length of a probe text.
        token: The Hub token for an adapter's base model.

    Returns:
        The parameters of `model` that have no counterpart in the loaded model.

    Raises:
        ContrastiveError: If the model cannot be loaded, or its hidden states differ.
    """
    base, unmatched_names, extra_parameters = get_backbone(model), list[str](), list[nn.Parameter]()
    dtype, shares_weights = base.get_input_embeddings().weight.dtype, not _has_derived_weights(model)
    probes = create_probe_texts(model, [min(length, max_length) for length in _PROBE_LENGTHS])
    input_ids = [torch.as_tensor(probes[index]).long()[None] for index in range(len(probes))]
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _suppress_loading_output():
        expected = _compute_hidden_states(model, input_ids)
        try:
            if directory is None:
                loaded = _build_from_config(base)
            else:
                loaded = load_model(directory, "auto" if shares_weights else dtype, token, is_remote_code(base))
            if shares_weights:
                unmatched_names, extra_parameters = _share_weights(model, loaded)
            actual = _compute_hidden_states(loaded, input_ids)
            error = float((actual - expected).norm() / expected.norm())
        except Exception as exception:  # Models raise many exception types on inconsistent configurations and weights.
            raise _create_error(model, f"it fails to load or run ({get_first_line(exception)})") from exception
    if not error <= _get_tolerance(base, shares_weights):
        cause = f"its hidden states differ by {error:.1e}"
        if unmatched_names and actual.isnan().any():
            cause = f"{len(unmatched_names)} of its weights are missing or differ, such as {unmatched_names[0]}"
        raise _create_error(model, cause)
    return extra_parameters


def _create_error(model: Any, cause: str) -> ContrastiveError:
    if hasattr(model, "peft_config"):
        fix = (
            f"An adapter is loaded onto the files of its base model ({get_backbone(model).name_or_path or 'unnamed'}). "
            "After a change such as added tokens or removed layers, save the base model and its tokenizer with "
            "`save_pretrained`, and pass that directory as `model`."
        )
    else:
        fix = (
            "Loaders build the model from its configuration. Record a change such as removed layers in `model.config` "
            "(`num_hidden_layers`), and remove custom modules, hooks and overrides of `forward`."
        )
    return ContrastiveError(f"The saved model would not reproduce the trained one: {cause}. {fix}")


def _has_derived_weights(model: Any) -> bool:
    """Return whether quantization, merging or an adapter's initialization computed the base weights from the files."""
    methods = [getattr(config, "init_lora_weights", True) for config in getattr(model, "peft_config", {}).values()]
    is_merged = any(getattr(module, "merged_adapters", None) for module in model.modules())
    is_quantized = getattr(get_backbone(model), "is_quantized", False)
    return is_quantized or is_merged or any(method in ("pissa", "olora", "loftq") for method in methods)


def _get_tolerance(base: Any, shares_weights: bool) -> float:
    """Return the limit of the relative error. Without shared weights, it covers another device's rounding."""
    if getattr(base, "is_quantized", False):
        return 0.5
    if any(weight.element_size() < 4 for weight in base.parameters()):
        return 1e-2 if shares_weights else 1e-1
    return 1e-4 if shares_weights else 1e-2


def _build_from_config(base: Any) -> Any:
    """Return the architecture that a loader builds from the saved configuration, with parameters on `meta`."""
    config = type(base.config).from_dict(json.loads(base.config.to_json_string()))
    with init_empty_weights(include_buffers=False):
        return type(base)(config) if is_remote_code(base) else get_auto_class(config).from_config(config)


def _share_weights(model: Any, loaded: Any) -> tuple[list[str], list[nn.Parameter]]:
    """Make `loaded` use the tensors of `model`. Return the names that became NaN, and the parameters left unused."""
    base, loaded_base, device = get_backbone(model), get_backbone(loaded), get_device(model)
    loaded_base.config._attn_implementation = base.config._attn_implementation
    adapter_name = get_active_adapter_name(model) if hasattr(model, "peft_config") else "default"
    originals, saved_names = _get_tensors(base), base.state_dict().keys()
    is_unloaded, unmatched_names, shared_ids = next(loaded.parameters()).is_meta, [], set()
    for name, tensor in _get_tensors(loaded_base).items():
        original_name = ".".join(adapter_name if part == "default" else part for part in name.split("."))
        if (original := originals.get(original_name, originals.get(name))) is None:
            is_equal = False
        elif is_unloaded and name in saved_names:
            is_equal = tensor.shape == original.shape
        else:
            is_equal = not tensor.is_meta and is_equal_after_rounding(tensor, original)
        if is_equal:
            replacement = original
            shared_ids.add(id(original))
        elif isinstance(tensor, nn.Parameter):
            dtype = (base.get_input_embeddings().weight if original is None else original).dtype
            replacement = nn.Parameter(torch.full((), torch.nan, dtype=dtype, device=device).expand(tensor.shape))
            unmatched_names.append(name)
        else:
            replacement = tensor.to(device)
        module_name, _, attribute = name.rpartition(".")
        setattr(loaded_base.get_submodule(module_name), attribute, replacement)
    unmatched_names.sort(key=lambda name: name.startswith("pooler."))
    return unmatched_names, [weight for weight in base.parameters() if id(weight) not in shared_ids]


def _get_tensors(model: nn.Module) -> dict[str, Tensor]:
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors}


def _compute_hidden_states(model: Any, input_ids: list[Tensor]) -> Tensor:
    """Return the states of all tokens, computed without dropout, compilation and Accelerate's autocast."""
    with set_training_mode(model, training=False), ExitStack() as stack:
        if is_compiled(model):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if forward := vars(model).get("_original_forward"):
            stack.callback(setattr, model, "forward", model.forward)
            model.forward = forward
        texts = [text.to(get_device(model)) for text in input_ids]
        outputs = [model(input_ids=text, attention_mask=torch.ones_like(text))[0] for text in texts]
    return torch.cat(outputs, dim=1).float().cpu()


@contextmanager
def _suppress_loading_output() -> Iterator[None]:
    """Hide the progress bar and the report of unexpected weights, which the user saw when loading the model."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
