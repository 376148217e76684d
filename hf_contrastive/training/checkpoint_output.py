"""Committing and deleting checkpoints. Trainer would write them in place, and delete any directory of that name."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import TrainerState

from ..config import ContrastiveConfig
from ..distributed import DistributedContext
from ..output.directories import check_replaceable, create_empty_directory, delete_owned_files, move_directory
from ..output.files import translate_write_errors
from ..output.manifest import INTERNAL_PREFIX, Manifest
from ..output.ownership import CHECKPOINT_FILES, MODEL_FILES, find_files, find_owned_files
from .checkpoints import STATE_FILE, TRAINER_STATE_FILE, CheckpointState

STAGING_DIRECTORY = f"{INTERNAL_PREFIX}checkpoint"


def find_checkpoint_directories(directory: Path) -> dict[Path, int]:
    """Return the step of each `checkpoint-STEP` subdirectory."""
    matches = {path: re.fullmatch(r"checkpoint-(\d+)", path.name) for path in directory.glob("checkpoint-*/")}
    return {path: int(match[1]) for path, match in matches.items() if match}


class CheckpointWriter:
    """The checkpoints of one run in `directory`, which the run has locked. `inputs` are never replaced or deleted."""

    def __init__(
        self, directory: Path, args: ContrastiveConfig, distributed: DistributedContext, inputs: Collection[Path]
    ) -> None:
        self.directory, self.args, self.distributed, self.inputs = directory, args, distributed, inputs
        self.staging_directory = directory / STAGING_DIRECTORY
        self.is_redirected = False

    def check_destinations(self, resumed_step: int, max_steps: int) -> None:
        """Reject before training an existing directory that a checkpoint after `resumed_step` may not replace."""
        interval = self.args.save_steps if self.args.save_strategy == "steps" and self.args.save_steps >= 1 else 1
        for path, step in find_checkpoint_directories(self.directory).items():
            is_scheduled = resumed_step < step <= max_steps and (step == max_steps or step % interval == 0)
            if self.args.save_strategy != "no" and is_scheduled:
                names = find_files(path, [*MODEL_FILES, *CHECKPOINT_FILES])
                if Manifest.load(path).is_complete:
                    check_replaceable(path, names, find_owned_files(path), self.inputs)

    @contextmanager
    def redirect_trainer(self) -> Iterator[None]:
        """Make `Trainer` take `staging_directory` for its output directory."""
        self.is_redirected = True
        try:
            yield
        finally:
            self.is_redirected = False

    @contextmanager
    def stage_checkpoint(self, state: TrainerState) -> Iterator[Path]:
        """Yield the final path of the checkpoint that Trainer writes in the block. Every rank must call this."""
        path, is_writer = self.directory / f"checkpoint-{state.global_step}", self.args.should_save
        self.distributed.run_on_writers(lambda: create_empty_directory(self.staging_directory), is_writer)
        try:
            with self.redirect_trainer(), translate_write_errors(path):
                yield path
            self.distributed.all_reduce_min([0])  # Wait until every rank has written its RNG state.
            if state.best_global_step:  # Trainer looked for the best checkpoint in the staging directory.
                best_path = self.directory / f"checkpoint-{state.best_global_step}"
                if best_path == path or best_path.exists():
                    state.best_model_checkpoint = str(best_path)
            self.distributed.run_on_writers(lambda: self._commit_checkpoint(path, state), is_writer)
        finally:
            if is_writer:
                shutil.rmtree(self.staging_directory, ignore_errors=True)

    def _commit_checkpoint(self, path: Path, state: TrainerState) -> None:
        state.save_to_json(str(self.staging_directory / path.name / TRAINER_STATE_FILE))
        move_directory(self.staging_directory / path.name, path, self.inputs)

    def delete_oldest(self, protected: Collection[str | Path | None]) -> None:
        """Apply `save_total_limit`. The `protected` checkpoints count toward it, but are never deleted."""
        if not (self.args.should_save and (limit := self.args.save_total_limit) and limit > 0):
            return
        inputs, order = {path.resolve() for path in self.inputs}, {}
        for path, step in find_checkpoint_directories(self.directory).items():
            if path.resolve() in inputs or path.is_symlink():
                continue
            if Manifest.load(path).is_complete and STATE_FILE in find_owned_files(path):
                order[path] = _read_start_time(path), step
            elif not Manifest.load(path).is_complete or all(x.name.startswith(INTERNAL_PREFIX) for x in path.iterdir()):
                delete_owned_files(path)  # An earlier deletion or replacement was interrupted.
        kept = {Path(path).resolve() for path in protected if path}
        candidates = [path for path in sorted(order, key=order.__getitem__) if path.resolve() not in kept]
        for path in candidates[: max(len(order) - limit, 0)]:
            delete_owned_files(path)


def _read_start_time(checkpoint: Path) -> float:
    try:
        return CheckpointState.load(checkpoint, mmap=True).start_time
    except RuntimeError, OSError, ValueError:  # A checkpoint that cannot be resumed is deleted first.
        return 0.0
