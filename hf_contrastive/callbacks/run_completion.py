"""The end of a run: it either stops for a signal, or writes its verdict and report."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ..config import ContrastiveConfig
from ..log import logger
from ..output.ownership import REPORT_FILE
from ..training.model_output import compute_weights_digest, write_run_files
from .baseline_comparison import BaselineComparisonCallback
from .interruption import InterruptionCallback
from .weight_interpolation import WeightInterpolationCallback


class RunCompletionCallback(TrainerCallback):
    def __init__(
        self,
        directory: Path,
        comparison: BaselineComparisonCallback,
        interruption: InterruptionCallback,
        interpolation: WeightInterpolationCallback | None,
    ) -> None:
        self.directory, self.comparison = directory, comparison
        self.interruption, self.interpolation = interruption, interpolation

    def on_train_end(self, args: ContrastiveConfig, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if signal_number := self.interruption.gather_signal():
            self.comparison.comparisons.clear()
            self.comparison.files.clear()
            if self.interpolation:
                self.interpolation.restore_tuned_weights()
            # The weights of the best checkpoint do not match the optimizer's state.
            has_loaded_best = args.load_best_model_at_end and state.best_model_checkpoint is not None
            self.interruption.stop_run(signal_number, state.global_step, can_save=not has_loaded_best)
        if self.interpolation:
            self.interpolation.release_tuned_weights()
        if args.should_save:
            digest = compute_weights_digest(kwargs["model"])
            directory = write_run_files(self.directory, self.comparison.files, digest, replaces_verdict=True)
            if self.comparison.files:
                suffix = "" if directory == self.directory else f", until the model is saved in {self.directory}"
                logger.info(f"Report: {directory / REPORT_FILE}{suffix}")
