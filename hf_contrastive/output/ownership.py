"""Which files of a directory this library wrote. No other file is replaced or deleted."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .manifest import MANIFEST_FILE, Manifest

VERDICT_FILE, REPORT_FILE = "verdict.json", "report.html"
SWEEP_FILES = ("sweep.json", "sweep.png")
WEIGHT_FILES = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "adapter_config.json"),
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *(
        "vocab.txt",
        "vocab.json",
        "merges.txt",
        "tokenizer.model",
        "spiece.model",
        "sentencepiece.bpe.model",
        "spm.model",
    ),
)
MODEL_FILES = (
    *WEIGHT_FILES,
    *TOKENIZER_FILES,
    *("config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("1_Pooling", "1_Pooling/config.json", "2_Normalize", "contrastive_history.json", "training_args.bin"),
)
CHECKPOINT_FILES = ("contrastive_state.pt", "trainer_state.json", "optimizer.pt", "scheduler.pt", "scaler.pt")
_CARD_FILE, _CARD_MARKER = "README.md", b"<!-- Written by hf_contrastive."


def find_files(directory: Path, patterns: Iterable[str]) -> set[str]:
    """Return the relative paths in `directory` that match one of the glob `patterns`."""
    return {path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)}


def select_names(names: Iterable[str], patterns: Iterable[str]) -> set[str]:
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def find_owned_files(directory: Path) -> set[str]:
    """Return the relative paths of the files and subdirectories that this library wrote in `directory`."""
    has_manifest = (directory / MANIFEST_FILE).exists()
    names = set(Manifest.load(directory).files) if has_manifest else _recognize_model_files(directory)
    # Users edit or replace these by hand, so their content decides.
    names -= {_CARD_FILE, VERDICT_FILE, REPORT_FILE}
    if _CARD_MARKER in _read_bytes(directory / _CARD_FILE):
        names.add(_CARD_FILE)
    if b"<h1>Did the model get better?</h1>" in _read_bytes(directory / REPORT_FILE):
        names.add(REPORT_FILE)
    verdicts = _read_object(directory / VERDICT_FILE).values()
    if verdicts and all(isinstance(item, dict) and {"base", "tuned", "verdict"} <= item.keys() for item in verdicts):
        names.add(VERDICT_FILE)
    return {name for name in names if (directory / name).exists(follow_symlinks=False)}


def _recognize_model_files(directory: Path) -> set[str]:
    """Identify the files of a directory that has no manifest: a copy, a download, or an earlier version's output."""
    names: set[str] = set()
    if "hf_contrastive" in _read_object(directory / "config_sentence_transformers.json"):
        names |= find_files(directory, MODEL_FILES)
        # A model with remote code is saved with its modules, and a named adapter with a subdirectory.
        for name in ("config.json", "tokenizer_config.json"):
            if "auto_map" in _read_object(directory / name):
                names |= find_files(directory, ["configuration*.py", "modeling*.py", "tokenization*.py"])
        weights = _read_bytes(directory / "adapter_model.safetensors")
        for path in directory.glob("*/adapter_model.safetensors") if weights else ():
            if not (path.parent / "modules.json").exists() and path.read_bytes() == weights:
                names |= {path.parent.name, *find_files(directory, [f"{path.parent.name}/adapter_*"])}
    if (directory / "contrastive_state.pt").exists():
        names |= find_files(directory, [*CHECKPOINT_FILES, "rng_state*.pth"])
    if exported_files := _read_object(directory / "contrastive_export.json").get("files"):
        names |= {"contrastive_export.json", *find_files(directory, ["onnx/*"]).intersection(exported_files)}
    if {"identity", "trials"} <= _read_object(directory / SWEEP_FILES[0]).keys():
        names.update(SWEEP_FILES)
    return names


def find_duplicate_tokenizer(directory: Path, staging_directory: Path) -> set[str]:
    """Return the tokenizer files in `directory` if they hold the staged vocabulary, so replacing them loses nothing."""
    if not (existing := _read_object(directory / "tokenizer.json").get("model")):
        return set()
    is_duplicate = existing == _read_object(staging_directory / "tokenizer.json").get("model")
    return find_files(directory, TOKENIZER_FILES) if is_duplicate else set()


def _read_bytes(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read_bytes(path))
    except ValueError:
        return {}
    return content if isinstance(content, dict) else {}
