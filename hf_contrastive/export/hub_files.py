"""Which files an upload adds, and which remote files it makes stale."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from .card import CARD_FILE, HISTORY_FILE

_SHARD = "-[0-9]*-of-[0-9]*"
_WEIGHTS = ("model.safetensors", f"model{_SHARD}.safetensors", "model.safetensors.index.json")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# The sentence-transformers (ST) layout.
_ST_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json")
_OPTIMIZER_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt")
_COMMON_FILES = ("config.json", *_WEIGHTS, *_ADAPTER_FILES, *_TOKENIZER_FILES, *_PROCESSOR_FILES, *_ST_FILES)
# `push_model` adds the tokenizer's vocabulary files to both allowlists. "*.py" matches a model's remote code.
MODEL_FILES = (*_COMMON_FILES, HISTORY_FILE, CARD_FILE, "*.py")
_TRAINING_STATE_FILES = (*_OPTIMIZER_FILES, "rng_state*.pth", "trainer_state.json", "contrastive_state.pt")
CHECKPOINT_FILES = (*_COMMON_FILES, HISTORY_FILE, *_TRAINING_STATE_FILES)
ONNX_FILES = ("onnx/model.onnx", "onnx/model.onnx.data")

# The names under which transformers, PEFT, Optimum, sentence-transformers and inference servers look for weights.
_LOADABLE_WEIGHTS = re.compile(
    r"""
    (model|pytorch_model|tf_model|flax_model|rust_model|adapter_model)
        (\.(fp16|bf16|fp32))? (-\d+-of-\d+)? \.(safetensors|bin|h5|msgpack|ot) (\.index(\.(fp16|bf16|fp32))?\.json)?
    | (onnx/model([_.-][^/]*)? | model(_quantized|_optimized)?) \.onnx ([._]data(_\d+)?)?
    | (openvino/)? openvino_model(_[^/]*)? \.(xml|bin)
    """,
    re.VERBOSE,
)


def is_weights_file(name: str) -> bool:
    return _LOADABLE_WEIGHTS.fullmatch(name) is not None


def is_stale_file(name: str, checkpoint_directory: str | None) -> bool:
    """Return whether loaders would combine the remote file `name` with an upload that lacks it, or prefer it."""
    if checkpoint_directory and name.startswith(f"{checkpoint_directory}/"):
        name = name.removeprefix(f"{checkpoint_directory}/")
        return is_weights_file(name) or _matches_any(name, CHECKPOINT_FILES)
    return is_weights_file(name) or _matches_any(name, _COMMON_FILES)


def find_files(directory: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """Return the files under `directory` that match `patterns`, by relative path."""
    files = {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}
    return {name: path for name, path in files.items() if _matches_any(name, patterns)}


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    # In fnmatch, "*" also matches "/", so the depths must be equal too.
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)
