"""The options that `ContrastiveConfig` adds, and their validation. Imports nothing slow, so `--help` can list them."""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any

from .embedding_config import check_pooling
from .errors import ContrastiveError, create_option_error, format_option
from .limits import MAX_ROW_TEXTS


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _is_count(value: Any, minimum: int = 0, maximum: float = math.inf) -> bool:
    return value is None or (type(value) is int and minimum <= value <= maximum)


# A check is a requirement for the error message, and a predicate that tests it.
_POSITIVE = ("a number above 0", _is_positive)
_NON_NEGATIVE = ("0 or a number above 0", lambda value: value == 0 or _is_positive(value))
_FRACTION = ("above 0 and below 1", lambda value: _is_positive(value) and value < 1)
_PROBABILITY = ("at least 0 and below 1", lambda value: 0 <= value < 1)
_COUNT = ("an integer of at least 0", _is_count)
_POSITIVE_INT = ("an integer above 0", lambda value: _is_count(value, minimum=1))
_ROW_SIZE = (f"an integer from 0 to {MAX_ROW_TEXTS:,}", lambda value: _is_count(value, maximum=MAX_ROW_TEXTS))
_DIMS = ("a list, such as [256, 128, 64]", lambda value: isinstance(value, list | tuple | None))
_PROMPT = ("a string (dataset_prompts sets one for each dataset)", lambda value: isinstance(value, str | None))
_NAME = ("a string", lambda value: isinstance(value, str | None))
_DTYPE = ("float32, bfloat16 or float16", lambda value: value in (None, "float32", "bfloat16", "float16"))

# Metadata that several options share. `list_options` describes the flags.
_LOSS: dict[str, Any] = {"builtin_loss": True, "fingerprint": True}
_NEGATIVES: dict[str, Any] = {"needs_negatives": True, "fingerprint": True}
_MINING: dict[str, Any] = {"requires": ["mine_negatives"], "fingerprint": True}
_RERANKER: dict[str, Any] = {"requires": ["cross_encoder"], "fingerprint": True}
_CORPUS: dict[str, Any] = {"requires": ["mine_negatives", "negatives_per_anchor"]}
_BANK: dict[str, Any] = {"requires": ["memory_bank_size"], "fingerprint": True}
_LORA: dict[str, Any] = {"requires": ["use_peft"], "fingerprint": True, "lora": True}


class _OptionHelp(str):
    """Help text that carries an option's metadata. `HfArgumentParser` would pass other field metadata to argparse."""

    metadata: dict[str, Any]


def define_option(default: Any, help_text: str, **metadata: Any) -> Any:
    """Return a dataclass field for an option.

    `metadata` may hold a `check` of the value, the flags of `list_options`, and `requires`: the options of which at
    least one must be set for this option to have an effect.
    """
    (text := _OptionHelp(help_text)).metadata = metadata
    return field(default=default, metadata={"help": text})


@dataclass
class ContrastiveOptions:
    temperature: float = define_option(0.05, "The divisor of cosine similarities.", check=_POSITIVE, builtin_loss=True)
    symmetric: bool = define_option(False, "Also score each positive against the batch's anchors.", builtin_loss=True)
    same_side_negatives: bool = define_option(
        False, "Also score anchors against anchors, and positives against candidates.", **_LOSS, needs_negatives=True
    )
    matryoshka_dims: list[int] | None = define_option(
        None, "Also train the embeddings truncated to these dimensions.", check=_DIMS, fingerprint=True
    )
    distillation_weight: float = define_option(0.0, "The distillation loss weight.", check=_NON_NEGATIVE, **_LOSS)
    teacher_temperature: float = define_option(
        1.0, "The softmax temperature of teacher scores.", check=_POSITIVE, requires=["distillation_weight"], **_LOSS
    )
    mlp_head: bool = define_option(False, "Apply SimCSE's MLP head after pooling, in training only.", fingerprint=True)

    negatives_per_anchor: int | None = define_option(
        None, "Negatives to sample per row and epoch; random if too few. Default: all.", check=_ROW_SIZE, **_NEGATIVES
    )
    mine_negatives: int = define_option(
        0, "Hard negatives to mine per row before training.", check=_ROW_SIZE, needs_dataset=True, **_NEGATIVES
    )
    mining_max_share: float = define_option(0.95, "Mine only up to this fraction of the positive's score.", **_MINING)
    mining_range_min: int = define_option(0, "Mining skips this many of the most similar candidates.", **_MINING)
    mining_range_max: int | None = define_option(None, "Mining samples randomly up to this rank.", **_MINING)
    cross_encoder: str | None = define_option(None, "A reranker to filter mined negatives and be a teacher.", **_MINING)
    cross_encoder_revision: str | None = define_option(None, "The reranker's branch, tag or commit.", **_RERANKER)
    cross_encoder_subfolder: str | None = define_option(None, "The reranker's directory within its name.", **_RERANKER)
    negatives_corpus: str | None = define_option(
        None, "A file or BEIR directory of passages for random and mined negatives.", needs_dataset=True, **_CORPUS
    )
    cluster_batches: bool = define_option(
        False, "Batch together rows that the initial model embeds similarly.", needs_dataset=True, fingerprint=True
    )
    memory_bank_size: int = define_option(
        0, "Past candidates to keep as negatives.", check=_COUNT, builtin_loss=True, needs_dataset=True, **_NEGATIVES
    )
    hard_ratio: float = define_option(
        0.5, "The fraction of an anchor's candidates that are its hardest bank entries.", check=_FRACTION, **_BANK
    )
    memory_bank_max_drift: float = define_option(
        0.001, "Evict bank entries once embeddings drift by this fraction of their distance.", check=_POSITIVE, **_BANK
    )

    pooling: str | None = define_option(None, "cls, mean or last. Default: as saved; else mean, or last for a decoder.")
    max_length: int | None = define_option(
        None, "Truncate texts to this many tokens. Default: as saved; else the model's limit.", check=_POSITIVE_INT
    )
    query_prompt: str | None = define_option(None, "The prefix of each anchor. Default: as saved.", check=_PROMPT)
    document_prompt: str | None = define_option(None, "The prefix of each document. Default: as saved.", check=_PROMPT)
    revision: str | None = define_option(None, "The branch, tag or commit of a Hub model. Default: main.", check=_NAME)
    subfolder: str | None = define_option(None, "The model's directory within its repository or path.", check=_NAME)
    trust_remote_code: bool = define_option(False, "Allow a model loaded by name to run code from its repository.")

    use_peft: bool = define_option(False, "Train a LoRA adapter, and freeze the model's weights.", fingerprint=True)
    lora_r: int = define_option(16, "The rank of the adapter.", check=_POSITIVE_INT, **_LORA)
    lora_alpha: int = define_option(32, "Scale the adapter's output by this / lora_r.", check=_POSITIVE_INT, **_LORA)
    lora_dropout: float = define_option(0.05, "Dropout on the adapter's input.", check=_PROBABILITY, **_LORA)
    lora_target_modules: list[str] | None = define_option(None, "Layers to adapt. Default: all linear layers.", **_LORA)
    lora_modules_to_save: list[str] | None = define_option(None, "Layers to fully train and save too.", **_LORA)
    use_rslora: bool = define_option(False, "Scale by lora_alpha / sqrt(lora_r) (rank-stabilized LoRA).", **_LORA)
    use_dora: bool = define_option(False, "Also train a magnitude for each output (DoRA).", **_LORA)
    frozen_dtype: str | None = define_option(
        None, "The dtype of frozen weights. bfloat16 and float16 halve their memory.", check=_DTYPE, fingerprint=True
    )

    max_tokens_per_chunk: int | None = define_option(
        None, "The chunk size for gradient caching, in tokens. Default: what fits in free memory.", check=_POSITIVE_INT
    )
    cuda_graphs: bool = define_option(False, "Pad steps to a few static shapes, and replay them as CUDA graphs.")
    fp16_initial_scale: float = define_option(4096.0, "The initial loss scale with fp16.", check=_POSITIVE)

    anchor_column: str | None = define_option(None, "The column of anchors. Default: detected by its name.")
    positive_column: str | None = define_option(None, "The columns of positives, separated by commas, or none.")
    negative_column: str | None = define_option(None, "The columns of negatives, separated by commas, or none.")
    label_column: str | None = define_option(None, "The column of scores, labels or classes, or none.")
    label_meaning: str | None = define_option(None, "grades, classes, or a list: 0=entailment,2=contradiction,1=skip.")
    header: bool | None = define_option(None, "Whether a table's first row holds column names. Default: detected.")
    encoding: str | None = define_option(None, "The encoding of text files, such as cp1252. Default: detected.")
    dataset_weights: dict | str | None = define_option(
        None, "With several datasets, the sampling weight of each, by name. Default: every row once per epoch."
    )
    dataset_prompts: dict | str | None = define_option(
        None, 'With several datasets, prompts by name: a query prompt, or {"query": ..., "document": ...}.'
    )

    compare_with_base: bool = define_option(True, "With evaluation data, evaluate the base model and report a verdict.")
    blend_with_base: bool = define_option(False, "Interpolate tuned and base weights, in the best ratio on eval data.")


_METADATA = {option.name: option.metadata["help"].metadata for option in fields(ContrastiveOptions)}


def list_options(flag: str) -> list[str]:
    """Return the names of the options whose metadata sets `flag`.

    The flags are:
        fingerprint: A value other than the default is part of the checkpoint's fingerprint.
        needs_dataset: The option cannot be used with a stream.
        needs_negatives: The option cannot be used if all rows are scored pairs.
        builtin_loss: The option configures the built-in loss.
        lora: The option is passed to `LoraConfig`.
    """
    return [name for name, metadata in _METADATA.items() if metadata.get(flag)]


# Maps the options of `use_peft` to their names in `LoraConfig`, which keeps the prefix for two of them.
LORA_OPTIONS = {name: name.removeprefix("lora_") for name in list_options("lora")}
LORA_OPTIONS.update(lora_alpha="lora_alpha", lora_dropout="lora_dropout")


def is_lower_better(metric: str | None) -> bool:
    """Return whether `metric` is minimized. Trainer itself handles the loss."""
    return str(metric).endswith(("alignment", "uniformity"))


def get_option_defaults() -> dict[str, Any]:
    """Return the defaults of the options that `TrainingArguments` lacks."""
    return {option.name: option.default for option in fields(ContrastiveOptions)}


def check_options(args: Any) -> None:
    """Raise `ContrastiveError` if an option is out of range, has no effect, or conflicts with another."""
    check_pooling(args.pooling)
    checks = {name: _METADATA[name]["check"] for name in list_options("check")}
    sizes = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    for name, (requirement, is_valid) in (checks | dict.fromkeys(sizes, _POSITIVE_INT)).items():
        if not is_valid(getattr(args, name)):
            raise create_option_error(name, getattr(args, name), requirement)
    for name, default in get_option_defaults().items():
        value, required = getattr(args, name), _METADATA[name].get("requires")
        if required and value != default and not any(getattr(args, other) for other in required):
            problem = f"{format_option(name, value)} has no effect without {' or '.join(required)}"
            raise ContrastiveError(f"{problem}. Remove it, or set {format_option(required[0])}.")
    if args.cluster_batches and args.train_sampling_strategy != "random":
        raise create_option_error("train_sampling_strategy", args.train_sampling_strategy, "random for cluster_batches")
    if args.negatives_per_anchor == 0 and (args.mine_negatives or args.distillation_weight):
        raise create_option_error("negatives_per_anchor", 0, "above 0 for hard negative mining or distillation")
    weights = parse_mapping("dataset_weights", args.dataset_weights)
    if not all(map(_is_positive, weights.values())):
        raise create_option_error("dataset_weights", weights, "above 0 for every dataset")
    for name, prompts in parse_mapping("dataset_prompts", args.dataset_prompts).items():
        roles = prompts if isinstance(prompts, dict) else {"query": prompts}
        if not (roles.keys() <= {"query", "document"} and all(isinstance(text, str) for text in roles.values())):
            raise create_option_error("dataset_prompts", {name: prompts}, "strings, or query and document strings")


def parse_mapping(name: str, value: Any) -> dict[str, Any]:
    """Return the `value` of the option `name`, which is a dict, a JSON object or None, as a dict."""
    try:
        mapping = json.loads(value) if isinstance(value, str) else value or {}
    except ValueError:
        mapping = None
    if not isinstance(mapping, dict):
        raise create_option_error(name, value, 'a mapping from dataset names to values, such as {"faq": ...}')
    return mapping
