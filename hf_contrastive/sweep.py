"""The trials of a grid search, and the state that makes it resumable."""

import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from .cache import compute_digest
from .errors import ContrastiveError, OutputError, TrainingFailed
from .log import logger
from .output import directories
from .output.manifest import Manifest
from .output.ownership import SWEEP_FILES, WEIGHT_FILES, find_files, find_owned_files
from .trainer import ContrastiveTrainer
from .training.checkpoint_output import STAGING_DIRECTORY, find_checkpoint_directories
from .training.checkpoints import NoCheckpointError
from .training.model_output import keep_user_card


def resume_or_train(trainer: ContrastiveTrainer) -> None:
    """Train from the latest checkpoint, or from the start if there is none."""
    try:
        trainer.train(resume_from_checkpoint=True)
    except NoCheckpointError:
        trainer.train()


def run_trial(trainer: ContrastiveTrainer) -> dict[str, Any]:
    """Train, from the latest checkpoint if there is one, and return the result. A diverged trial has no score."""
    try:
        resume_or_train(trainer)
        trainer.save_model()
    except TrainingFailed as error:
        logger.warning(str(error))
        return {"score": None, "verdict": "diverged", "cause": str(error)}
    if not (comparisons := list(trainer.comparisons.values())):
        raise ContrastiveError("The evaluation data has no metric to rank trials by. Pass pairs, scores or classes.")
    return {
        "score": fmean(comparison.tuned for comparison in comparisons),
        "base": fmean(comparison.base for comparison in comparisons),
        "metric": comparisons[0].metric_name if len(comparisons) == 1 else "mean score",
        "verdict": ", ".join(comparison.verdict for comparison in comparisons),
    }


class SweepState:
    """The results in `sweep.json`, the running trial under `trials/`, and the best model in `best/`.

    `fingerprint` identifies the fixed options and the data. Saved results are resumed only if theirs is equal.
    `inputs` are the directories of the base models. The caller holds the lock of `directory`.
    """

    def __init__(self, directory: Path, fingerprint: str, inputs: list[Path]) -> None:
        self.directory, self.fingerprint, self.inputs = directory, fingerprint, inputs
        self.path, self.best_directory = directory / "sweep.json", directory / "best"
        self.trials: dict[str, dict[str, Any]] = {}
        directories.check_replaceable(directory, SWEEP_FILES, find_owned_files(directory))
        for source in map(Path.resolve, inputs):
            is_in_best = source.is_relative_to(self.best_directory.resolve())
            if is_in_best or source.is_relative_to((directory / "trials").resolve()):
                raise OutputError(f"A sweep in {directory} would destroy the input {source}. Change --output_dir.")

    def load_trials(self, overwrite: bool) -> None:
        """Load the saved results. With `overwrite`, they and the best model stay until the first trial has ended."""
        if overwrite:
            for trial_directory in self.directory.glob(f"trials/{'[0-9a-f]' * 12}/"):
                _delete_run(trial_directory)
            if self.path.exists() or self.best_directory.exists():
                return
        elif self.path.exists():
            saved = json.loads(self.path.read_text())
            if saved["identity"] != self.fingerprint:
                raise ContrastiveError(f"{self.directory} has a sweep with other options or data. Change --output_dir.")
            self.trials = saved["trials"]
        self.save()

    def get_trial_directory(self, label: str) -> Path:
        return self.directory / "trials" / compute_digest(label)[:12]

    @property
    def best_label(self) -> str | None:
        scores = {label: trial["score"] for label, trial in self.trials.items() if trial["score"] is not None}
        return max(scores, key=scores.__getitem__, default=None)

    def save(self) -> None:
        """Write `sweep.json` before copying the best model, so that the next call completes an interrupted one."""
        content = {"identity": self.fingerprint, "best": self.best_label, "trials": self.trials}
        with directories.stage_directory(self.directory) as write:
            (write.path / self.path.name).write_text(json.dumps(content, indent=2))
            write.obsolete = write.owned.intersection(SWEEP_FILES)
        if self.best_label is None:
            _delete_run(self.best_directory)
        else:
            self._replace_best_model(self.get_trial_directory(self.best_label))
        for label in self.trials:
            _delete_run(self.get_trial_directory(label))

    def _replace_best_model(self, source: Path) -> None:
        manifest = Manifest.load(source)
        if not (manifest.is_complete and find_files(source, WEIGHT_FILES)):  # An earlier call has copied the model.
            return
        with directories.stage_directory(self.best_directory) as write:
            directories.copy_owned_files(source, write.path)
            keep_user_card(self.best_directory, write)
            write.obsolete, write.weights_digest = write.owned, manifest.weights_digest
        _delete_checkpoints(self.best_directory)


def _delete_checkpoints(directory: Path) -> None:
    for checkpoint in find_checkpoint_directories(directory):
        directories.delete_owned_files(checkpoint)
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)


def _delete_run(directory: Path) -> None:
    _delete_checkpoints(directory)
    directories.delete_owned_files(directory)
