"""Preparing the user's model for training."""

import os
import re
from typing import Any

import torch
from transformers import set_seed

from ..config import ContrastiveConfig
from ..embedder import Embedder
from ..encoding.encoder import Encoder
from ..errors import ContrastiveError, format_option
from ..models.backbone import check_text_encoder, get_backbone, load_model
from .adapters import add_lora_adapter

_IRREPRODUCIBLE_INITIALIZATIONS = ("pissa_niter", "corda", "astra", "lora_ga")


def create_trainable_model(model: Any, args: ContrastiveConfig, peft_config: Any, token: str | None) -> Any:
    """Load `model` if it is a name, add any adapter, and convert the trainable weights to float32."""
    adds_adapter = args.use_peft or peft_config is not None
    if isinstance(model, str | os.PathLike) or adds_adapter:
        set_seed(args.seed)
    if isinstance(model, str | os.PathLike):
        dtype = args.frozen_dtype or torch.float32
        model = load_model(model, dtype, token, args.trust_remote_code, args.revision, args.subfolder)
    check_text_encoder(model)
    undo_accelerate_prepare(model)
    if os.path.isdir((backbone := get_backbone(model)).name_or_path):  # A relative path looks like a Hub name.
        backbone.name_or_path = os.path.abspath(backbone.name_or_path)
    model = add_lora_adapter(model, args, peft_config) if adds_adapter else model
    for config in getattr(model, "peft_config", {}).values():
        if (method := str(getattr(config, "init_lora_weights", ""))).startswith(_IRREPRODUCIBLE_INITIALIZATIONS):
            problem = f"`init_lora_weights={method!r}` changes the base weights in a way that loading cannot reproduce"
            consequence = "the saved adapter would give different embeddings"
            raise ContrastiveError(f"{problem}, so {consequence}. Use 'pissa' or the default.")
    _set_weight_dtypes(model, args)
    return model


def _set_weight_dtypes(model: Any, args: ContrastiveConfig) -> None:
    has_adapter, option = hasattr(model, "peft_config"), format_option("frozen_dtype", args.frozen_dtype)
    if args.frozen_dtype and not has_adapter:
        raise ContrastiveError(f"{option} applies to the weights under an adapter. Set {format_option('use_peft')}.")
    for weight in model.parameters():
        if args.frozen_dtype and not weight.requires_grad and weight.is_floating_point():
            weight.data = weight.data.to(getattr(torch, args.frozen_dtype))
    # In half precision, most updates are smaller than a weight's least significant digit and are rounded away.
    half_weights = [weight for weight in model.parameters() if weight.requires_grad and weight.element_size() < 4]
    # An adapter casts its input and output. Other trainable layers do not, so adjacent layers must match their dtype.
    pattern = r"modules_to_save|^(?!.*lora_).*\.bias$"
    trains_layers = any(weight.requires_grad and re.search(pattern, name) for name, weight in model.named_parameters())
    if trains_layers and args.frozen_dtype not in (None, "float32"):
        raise ContrastiveError(f"`modules_to_save` and trainable biases need float32 layers. Remove them or {option}.")
    has_half_weights = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters())
    if (trains_layers and has_half_weights) or (half_weights and not has_adapter):
        model.float()
    for weight in half_weights:
        weight.data = weight.data.float()


def create_embedder(model: Any, tokenizer: Any, args: ContrastiveConfig, **options: Any) -> Embedder:
    """Create the trainer's embedder, and prepare the model's end token for training."""
    names = ("pooling", "max_length", "document_prompt", "trust_remote_code", "revision", "subfolder")
    options |= {name: getattr(args, name) for name in names}
    # Users often save their tokenizer object over ours, so it must be the one that training uses.
    embedder = Embedder(model, tokenizer, matryoshka_dims=args.matryoshka_dims or [], change_tokenizer=True, **options)
    if embedder.encoder.head:
        raise ContrastiveError(f"{embedder.source} has Dense modules, which cannot be trained. Use another model.")
    embedder.encoder.planner.max_tokens = args.max_tokens_per_chunk
    _ = embedder.encoder.backend  # Selected now, because autocast would need a looser tolerance.
    if get_backbone(model) is not model and len(model.active_adapters) > 1:
        raise ContrastiveError(f"Several adapters are active, {model.active_adapters}. Merge all but one to save it.")
    _unfreeze_padding_row(embedder)
    return embedder


def _unfreeze_padding_row(embedder: Embedder) -> None:
    """Let the pad token's embedding train if every text contains it, as when it is also a decoder's end token.

    `nn.Embedding` discards the gradient of `padding_idx`. Actual padding is masked, so its gradient is zero anyway.
    """
    settings = embedder.settings
    template_ids = embedder.tokenize([f"{settings.query_prompt}a", f"{settings.document_prompt}a"]).values
    for module in get_backbone(embedder.model).get_input_embeddings().modules():
        if isinstance(module, torch.nn.Embedding) and module.padding_idx in template_ids.tolist():
            module.padding_idx = None


def undo_accelerate_prepare(model: Any) -> None:
    """An earlier `Accelerator.prepare` would keep its precision, and make the next call skip the DDP wrapper."""
    vars(model).pop("_is_accelerate_prepared", None)
    if forward := vars(model).pop("_original_forward", None):
        model.forward = forward


def check_checkpoints_load(model: Any) -> None:
    if hasattr(model, "peft_config") and not hasattr(model, "active_peft_config"):
        problem = "Trainer cannot load a checkpoint into a model whose adapter comes from add_adapter"
        fix = "Pass `peft_config` to the trainer, or use get_peft_model."
        raise ContrastiveError(f"{problem}, as resuming and `load_best_model_at_end` require. {fix}")


def check_optimizer(optimizer: torch.optim.Optimizer, model: Any) -> None:
    trainable_ids = {id(weight) for weight in model.parameters() if weight.requires_grad}
    if trainable_ids and trainable_ids.isdisjoint(id(w) for group in optimizer.param_groups for w in group["params"]):
        fix = "Create it after adding the adapter, or pass `optimizer_cls_and_kwargs`."
        raise ContrastiveError(f"The optimizer holds none of the model's trainable weights. {fix}")


def find_unused_parameters(encoder: Encoder) -> list[torch.nn.Parameter]:
    """Return the trainable parameters that no embedding depends on, such as BERT's pooler."""
    pending, visited = [encoder.encode_probe([3]).grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [child for child, _ in node.next_functions]
    used_ids = {id(node.variable) for node in visited if hasattr(node, "variable")}
    return [weight for weight in encoder.model.parameters() if weight.requires_grad and id(weight) not in used_ids]
