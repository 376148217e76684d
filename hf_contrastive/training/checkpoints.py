"""The state that a checkpoint holds in addition to Trainer's files, and the search for a complete checkpoint."""

import json
import re
import time
import zipfile
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import torch
from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..config import ContrastiveConfig
from ..errors import ContrastiveError, format_option
from ..log import logger
from ..output.manifest import Manifest

FORMAT = 3
STATE_FILE = "contrastive_state.pt"
# Trainer writes this file last, so its presence marks a checkpoint as complete.
TRAINER_STATE_FILE = "trainer_state.json"
_FORMAT_2_KEYS = {"identity": "fingerprint", "started": "start_time", "processes": "world_size"}
_FORMAT_2_KEYS |= {"scaled": "uses_scaler", "first_spread": "initial_variance"}


class NoCheckpointError(ContrastiveError):
    """The output directory has no checkpoint to resume from."""


@dataclass
class CheckpointState:
    """The state of a run that Trainer does not save. Only tensors and plain values, so loading runs no code."""

    format: int = FORMAT  # of the checkpoint that this state was loaded from
    fingerprint: dict[str, Any] = field(default_factory=dict)
    start_time: float = field(default_factory=time.time)  # distinguishes runs that share an output directory
    world_size: int = 1
    uses_scaler: bool = False
    chunk_tokens: int | None = None
    initial_variance: float | None = None
    skipped_steps: int = 0
    earlier_steps: int = 0  # of earlier runs on the same model object
    losses: list[float] = field(default_factory=list)
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict)
    base_weights: dict[str, Tensor] = field(default_factory=dict)
    loss_state: dict[str, Any] = field(default_factory=dict)
    mined: list[Tensor] = field(default_factory=list)
    orders: list[Tensor] = field(default_factory=list)

    def save(self, directory: Path) -> None:
        torch.save(vars(self) | {"format": FORMAT}, directory / STATE_FILE)

    @classmethod
    def load(cls, directory: Path, mmap: bool = False) -> Self:
        """`mmap` skips reading the tensors. The result is then valid only until the file is overwritten."""
        values = torch.load(directory / STATE_FILE, "cpu", weights_only=True, mmap=mmap)
        if (version := values["format"]) > FORMAT:
            raise ContrastiveError(f"{directory} has format {version}, from a newer hf_contrastive. Upgrade to resume.")
        if version < 3:
            values["loss_state"] = {f"head.{name}": tensor for name, tensor in values.pop("head", {}).items()}
            if bank := values.pop("bank", None):
                values["loss_state"]["bank._extra_state"] = bank | {"is_valid": bank["places"] >= 0}
        return cls(**{_FORMAT_2_KEYS.get(key, key): value for key, value in values.items()})


def find_checkpoint(requested: str | Path | bool | None, args: ContrastiveConfig) -> Path | None:
    """Resolve `resume_from_checkpoint`. Every rank must call this."""
    if not requested:
        return None
    if requested is not True and str(requested).lower() != "true":
        if error := _gather_checkpoint_error(Path(requested), args):
            fix = f"Name a complete checkpoint, or use {format_option('resume_from_checkpoint', True)}."
            raise ContrastiveError(f"Cannot resume from {requested}: {error}. {fix}")
        return Path(requested)
    names = set(gather_object([path.name for path in Path(args.output_dir).glob("checkpoint-*")]))
    steps = sorted((int(name[11:]) for name in names if re.fullmatch(r"checkpoint-\d+", name)), reverse=True)
    directories = [Path(args.output_dir, f"checkpoint-{step}") for step in steps]
    errors = {directory: _gather_checkpoint_error(directory, args) for directory in directories}
    complete = [directory for directory in directories if not errors[directory]]
    # An earlier run in the same directory may have left checkpoints with higher step numbers.
    latest = max(complete, key=lambda directory: CheckpointState.load(directory, mmap=True).start_time, default=None)
    for directory in takewhile(lambda directory: directory != latest, directories):
        logger.warning(f"Skipping {directory}: {errors[directory] or 'it is from an earlier run'}.")
    if latest is None:
        option = format_option("resume_from_checkpoint")
        raise NoCheckpointError(f"{args.output_dir} has no complete checkpoint. Start the run without {option}.")
    logger.info(f"Resuming from {latest}.")
    return latest


def read_global_step(checkpoint: Path) -> int:
    return json.loads((checkpoint / TRAINER_STATE_FILE).read_bytes())["global_step"]


def _gather_checkpoint_error(directory: Path, args: ContrastiveConfig) -> str | None:
    return next(filter(None, gather_object([_find_checkpoint_error(directory, args)])), None)


def _find_checkpoint_error(directory: Path, args: ContrastiveConfig) -> str | None:
    if not directory.is_dir():
        return "the directory does not exist"
    if not Manifest.load(directory).is_complete:
        return "its write was interrupted"
    for path in directory.iterdir():
        if not _is_file_complete(path):
            return f"{path.name} is truncated"
    patterns = [TRAINER_STATE_FILE, STATE_FILE, "optimizer.pt", "scheduler.pt", "*model*.safetensors"]
    if (directory / STATE_FILE).exists():
        state = CheckpointState.load(directory, mmap=True)
        is_per_rank = state.world_size == args.world_size > 1
        patterns.append(f"rng_state_{args.process_index}.pth" if is_per_rank else "rng_state*.pth")
        if state.uses_scaler:
            patterns.append("scaler.pt")
    return next((f"it has no {pattern}" for pattern in patterns if not any(directory.glob(pattern))), None)


def _is_file_complete(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                return True
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        return path.suffix not in (".pt", ".pth") or zipfile.is_zipfile(path)
    except SafetensorError, ValueError:
        return False
