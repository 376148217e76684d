"""The values that must not change for a resumed run to be exact. Checkpoints store these keys."""

from pathlib import Path
from typing import Any

from ..cache import compute_digest
from ..config import ContrastiveConfig
from ..errors import ContrastiveError, format_option
from ..options import LORA_OPTIONS, get_option_defaults, list_options
from .training_data import TrainingData, get_global_batch_size

DATA_KEY = "the tokenised data"
# Checkpoints of format 1 lack these keys, so they cannot be compared there.
_ADAM_OPTIONS = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
# These determine the parameters that the saved optimizer state belongs to.
_PARAMETER_KEYS = ("mlp_head", "use_peft", "the loss parameters", *LORA_OPTIONS)


def compute_fingerprint(data: TrainingData, args: ContrastiveConfig, pooling: str) -> dict[str, Any]:
    tokenized, defaults = data.tokenized, get_option_defaults()
    arrays: list[Any] = [tokenized.token_hashes, tokenized.anchors, tokenized.positives.values]
    arrays += [tokenized.negatives.values, tokenized.scores, tokenized.classes]
    values = {name: getattr(args, name) for name in list_options("fingerprint")}
    options = {name: repr(value) for name, value in values.items() if value != defaults[name]}
    if args.cross_encoder:  # Checkpoints may be uploaded, so they contain no local path.
        options["cross_encoder"] = Path(args.cross_encoder).name
    if args.distillation_weight:
        teacher_scores = tokenized.get_negative_lists(with_teacher=True)[1:]
        options["the teacher's scores"] = compute_digest(chunks=(array.tobytes() for array in teacher_scores))[:12]
    return options | {
        "the batch size": get_global_batch_size(args),
        "the seed": data.builder.seed,
        # The saved optimizer state would silently override new values of the learning rate and the Adam options.
        "the learning rate": args.learning_rate,
        **{name: getattr(args, name) for name in (*_ADAM_OPTIONS, "temperature", "symmetric")},
        "pooling": pooling,
        "the order of steps": repr((args.dataset_weights, args.dataloader_drop_last, args.train_sampling_strategy)),
        DATA_KEY: compute_digest(chunks=(array.tobytes() for array in arrays))[:12],
    }


def compare_fingerprints(saved: dict[str, Any], current: dict[str, Any], allow_changes: bool) -> bool:
    """Return whether the fingerprints match. Raise on a difference unless `allow_changes` permits it."""
    is_equal = True
    for key in current | saved:
        before, after = saved.get(key, "not set"), current.get(key, "not set")
        if before == after or (key in _ADAM_OPTIONS and key not in saved):
            continue
        if key in _PARAMETER_KEYS or not allow_changes:
            fix = "Restore it, or start a new run with the checkpoint as the model."
            if key not in _PARAMETER_KEYS:
                fix += f" {format_option('ignore_data_skip', True)} resumes inexactly."
            raise ContrastiveError(f"Cannot resume: {key} was {before} and is now {after}. {fix}")
        is_equal = False
    return is_equal
