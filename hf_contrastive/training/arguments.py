"""Copy the training arguments, and reject those that are incompatible with an exact contrastive gradient."""

import copy
import os
from dataclasses import MISSING, fields
from typing import Any

from transformers import DataCollatorWithPadding, TrainingArguments, default_data_collator

from ..config import ContrastiveConfig
from ..data.collator import ContrastiveDataCollator
from ..errors import ContrastiveError, create_option_error, format_option
from ..log import logger
from ..options import check_options, get_option_defaults, is_lower_better

# Options of `TrainingArguments` that must not be set, with the reason.
_UNSUPPORTED_OPTIONS = {
    "auto_find_batch_size": "it would change the number of negatives, and any batch is chunked to fit in memory",
    "label_smoothing_factor": "the loss has no label smoothing",
    "neftune_noise_alpha": "it scales its noise by the padded length, and texts are packed",
    "fp16_full_eval": "it rounds the trained weights in place, and fp16 already applies to evaluation",
    "bf16_full_eval": "it rounds the trained weights in place, and bf16 already applies to evaluation",
    "ddp_static_graph": "the number of chunks varies between steps",
}
# The fields of these packages' subclasses configure their own trainers.
_TRAINER_PACKAGES = ("transformers", "sentence_transformers", "trl", "optimum", "FlagEmbedding", "tevatron", "swift")
# Fields of `SentenceTransformerTrainingArguments`, with their replacement.
_FOREIGN_FIELDS = {
    "prompts": "Use `query_prompt`, `document_prompt` or `dataset_prompts` of ContrastiveConfig",
    "batch_sampler": "Remove it: duplicates in a batch are masked, and `cluster_batches` groups similar rows",
    "multi_dataset_batch_sampler": "Use `dataset_weights` of ContrastiveConfig",
    "learning_rate_mapping": "Pass an optimizer with parameter groups in `optimizers`",
    "router_mapping": "Remove it",
}


def copy_arguments(args: TrainingArguments | None, collator: Any) -> tuple[ContrastiveConfig, str | None]:
    """Return a validated copy of `args` as a `ContrastiveConfig`, and the Hub token, which is removed from the copy."""
    args = ContrastiveConfig() if args is None else args
    if not isinstance(args, TrainingArguments):
        raise ContrastiveError(f"`args` must be a ContrastiveConfig or TrainingArguments, got a {type(args).__name__}.")
    _reject_foreign_fields(args)
    # Bypass the constructor, which would initialize the devices a second time.
    config: Any = object.__new__(type(args) if isinstance(args, ContrastiveConfig) else ContrastiveConfig)
    vars(config).update(get_option_defaults() | vars(args))
    config.accelerator_config = copy.deepcopy(args.accelerator_config)
    token, config.hub_token = config.hub_token, None
    config.logging_nan_inf_filter = False
    config.ddp_find_unused_parameters = bool(config.ddp_find_unused_parameters)
    config.ddp_broadcast_buffers = bool(config.ddp_broadcast_buffers)
    kwargs = config.activation_checkpointing_kwargs
    if config.world_size > 1 and kwargs and kwargs.get("use_reentrant", True):
        logger.info("Setting use_reentrant=False, which DDP requires with several chunks. The result is the same.")
        config.activation_checkpointing_kwargs = {**kwargs, "use_reentrant": False}
    _merge_collator_options(config, collator)
    check_options(config)
    _check_distributed_setup(config)
    _reject_unsupported_options(config)
    if config.log_level != "passive":
        logger.setLevel(config.log_level.upper().replace("DETAIL", "DEBUG"))
    return config, token


def _reject_foreign_fields(args: TrainingArguments) -> None:
    """Reject the fields that are set for another library's trainer. A script's own fields are the script's to read."""
    known_names = {field.name for field in fields(ContrastiveConfig)}
    library_classes = [cls for cls in type(args).__mro__ if cls.__module__.partition(".")[0] in _TRAINER_PACKAGES]
    foreign_names = {name for cls in library_classes for name in getattr(cls, "__dataclass_fields__", ())}
    if not isinstance(args, ContrastiveConfig):
        foreign_names |= _FOREIGN_FIELDS.keys()
    for field in fields(args):
        if field.name in foreign_names - known_names:
            value = getattr(args, field.name, None)
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if value not in (default, None, {}, []):
                problem = f"{format_option(field.name, value)} of {type(args).__name__} is not supported"
                raise ContrastiveError(f"{problem}. {_FOREIGN_FIELDS.get(field.name, 'Remove it')}.")


def _merge_collator_options(args: ContrastiveConfig, collator: Any) -> None:
    if type(collator) is ContrastiveDataCollator:
        for name in ("max_length", "query_prompt", "document_prompt"):
            collator_value, value = getattr(collator, name), getattr(args, name)
            if None not in (collator_value, value) and collator_value != value:
                raise create_option_error(name, value, f"unset or equal to the collator's {collator_value!r}")
            setattr(args, name, value if collator_value is None else collator_value)
        args.data_seed = collator.seed or args.data_seed
    # These two collators only stack and pad, which packing replaces, so they can be ignored.
    elif collator not in (None, default_data_collator) and type(collator) is not DataCollatorWithPadding:
        problem = f"The trainer tokenizes and batches texts itself, so it cannot call the custom collator {collator!r}"
        fix = "Omit `data_collator`, and transform the texts with `Dataset.map` or in a stream."
        raise ContrastiveError(f"{problem}. {fix}")


def _check_distributed_setup(args: ContrastiveConfig) -> None:
    for name in ("FSDP", "DeepSpeed", "parallelism_config"):
        if getattr(args, name.lower()) or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true"):
            raise ContrastiveError(f"{name} is not supported: gradient caching is exact only with DDP. Use plain DDP.")
    if args.n_gpu > 1:
        command = f"accelerate launch --num_processes {args.n_gpu} -m hf_contrastive train ..."
        fix = f"Run `{command}` (or your script), or select one GPU with CUDA_VISIBLE_DEVICES=0."
        raise ContrastiveError(f"{args.n_gpu} GPUs are visible to one process. {fix}")
    if int(os.environ.get("WORLD_SIZE", 1)) > args.world_size:
        raise ContrastiveError(f"The CPU processes would train independently. Set {format_option('use_cpu', True)}.")
    if args.accelerator_config.split_batches:
        raise ContrastiveError("`split_batches=True` is not supported. Divide the batch size by the process count.")


def _reject_unsupported_options(args: ContrastiveConfig) -> None:
    for name, reason in _UNSUPPORTED_OPTIONS.items():
        if value := getattr(args, name):
            raise ContrastiveError(f"{format_option(name, value)} is not supported: {reason}. Remove the option.")
    # Grouping by length would bias the in-batch negatives, and packed batches have no padding to save.
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise create_option_error("train_sampling_strategy", args.train_sampling_strategy, "random or sequential")
    if args.greater_is_better and is_lower_better(metric := args.metric_for_best_model):
        raise ContrastiveError(f"A lower {metric} is better. Set {format_option('greater_is_better', False)}.")
    if args.use_cpu and (args.frozen_dtype, args.mixed_precision) in (("bfloat16", "fp16"), ("float16", "bf16")):
        raise create_option_error("frozen_dtype", args.frozen_dtype, f"the same dtype as {args.mixed_precision} on CPU")
    if not args.dataloader_in_order:
        raise create_option_error("dataloader_in_order", False, "True, since ranks and resumed runs rely on the order")
    # These optimizers update the weights during the backward pass, and gradient caching runs one pass per chunk.
    if any(name in str(args.optim).lower() for name in ("lomo", "layerwise")):
        raise create_option_error("optim", args.optim, "an optimizer that does not step during the backward pass")
