"""The state and the callbacks of one `train` call."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerState

from .callbacks.baseline_comparison import BaselineComparisonCallback
from .callbacks.evaluation_cache import EvaluationCache
from .callbacks.health_check import HealthCheckCallback, check_dropout_enabled, select_probe_texts
from .callbacks.interruption import InterruptionCallback
from .callbacks.metrics_logging import MetricsLogger
from .callbacks.model_preparation import ModelPreparationCallback
from .callbacks.run_completion import RunCompletionCallback
from .callbacks.weight_interpolation import WeightInterpolationCallback
from .config import ContrastiveConfig
from .distributed import DistributedContext
from .embedder import Embedder
from .evaluation.embeddings import DatasetEncoder
from .loading.streams import Stream
from .log import logger
from .losses.memory_bank import MemoryBank
from .output.directories import check_replaceable
from .output.ownership import REPORT_FILE, VERDICT_FILE, find_owned_files
from .signals import SignalDeferral
from .training import lineage
from .training.checkpoint_output import CheckpointWriter
from .training.checkpoints import CheckpointState, read_global_step
from .training.fingerprint import DATA_KEY, compare_fingerprints, compute_fingerprint
from .training.mining_stages import apply_mining_results, cluster_rows, mine_negatives
from .training.model_output import compute_weights_digest, find_input_directories
from .training.step_loss import StepLoss
from .training.training_data import TrainingData


class TrainingRun:
    def __init__(
        self,
        args: ContrastiveConfig,
        data: TrainingData,
        embedder: Embedder,
        loss: StepLoss,
        cache: EvaluationCache,
        accelerator: Accelerator,
        checkpoint: Path | None,
        has_user_metrics: bool,
        previous_run: TrainingRun | None,
        directory: Path,
    ) -> None:
        self.args, self.data, self.embedder, self.loss, self.cache = args, data, embedder, loss, cache
        self.distributed = DistributedContext(args.process_index, args.world_size, args.device)
        self.cleanup, self.state = ExitStack(), self._load_state(checkpoint)
        if checkpoint is None:
            self._inherit_state(previous_run)
        self.interruption: InterruptionCallback | None = None  # set while the run is in progress
        self._resumed_step = read_global_step(checkpoint) if checkpoint else 0
        self._final_step_count: int | None = None  # set when the run has ended, as is `_final_digest`
        self._final_digest: str | None = None
        inputs = find_input_directories(embedder)
        self.checkpoints = CheckpointWriter(directory, args, self.distributed, inputs)
        probe = select_probe_texts(data.tokenized.tokens)
        if any(set(part.rows.column_names) <= {"anchor", "prompt"} for part in data.tokenized.datasets):
            check_dropout_enabled(embedder, probe)
        self.health = HealthCheckCallback(embedder, probe, self.state, accelerator.scaler)
        self.metrics = MetricsLogger(self.distributed, uses_bank=args.memory_bank_size > 0)
        self.comparison = BaselineComparisonCallback(cache, data.tokenized, self.state, has_user_metrics)
        self.callbacks: list[TrainerCallback] = [self.health]
        self.interpolation: WeightInterpolationCallback | None = None
        if args.blend_with_base:
            self.interpolation = WeightInterpolationCallback(cache, self.state, resumed=checkpoint is not None)
            self.callbacks.append(self.interpolation)
        preparation = ModelPreparationCallback(embedder, self.state.chunk_tokens, self.cleanup)
        self.callbacks += [self.comparison, preparation, self.metrics]

        encoder = DatasetEncoder(data.tokenized, embedder, self.distributed)
        with accelerator.autocast():
            if args.mine_negatives and not self.state.mined:
                self.state.mined = mine_negatives(data, encoder, args)
            if args.cluster_batches and not self.state.orders:
                self.state.orders = cluster_rows(data, encoder, args)
        self.data = apply_mining_results(data, self.state.mined, self.state.orders)

    def _load_state(self, checkpoint: Path | None) -> CheckpointState:
        args, state = self.args, CheckpointState.load(checkpoint) if checkpoint else CheckpointState()
        fingerprint = compute_fingerprint(self.data, args, self.embedder.settings.pooling)
        fingerprint |= self.loss.compute_fingerprint()
        if is_split_changed := self._is_split_changed(state, fingerprint):
            logger.warning(
                f"{checkpoint} is from an earlier version, and its training and evaluation rows differ from this "
                "run's, as they do after `hold_out`. The run continues on the new rows. It will have no verdict, "
                "because the model may have been trained on the new evaluation rows."
            )
            state.fingerprint[DATA_KEY], state.baselines = fingerprint[DATA_KEY], {}
        is_equal = not checkpoint or compare_fingerprints(state.fingerprint, fingerprint, args.ignore_data_skip)
        if is_split_changed or not is_equal:
            state.mined, state.orders = [], []  # These and the bank may refer to different texts.
            state.loss_state.pop("bank._extra_state", None)
        uses_scaler = args.mixed_precision == "fp16"
        return replace(state, fingerprint=fingerprint, world_size=args.world_size, uses_scaler=uses_scaler)

    def _is_split_changed(self, state: CheckpointState, fingerprint: dict[str, Any]) -> bool:
        """Return whether a checkpoint of format 1 or 2, whose hold-out had other rules, has another train/dev split."""
        if state.format >= 3 or state.fingerprint[DATA_KEY] == fingerprint[DATA_KEY]:
            return False
        return any(evaluator.fingerprint not in state.baselines for evaluator in self.cache.evaluators.values())

    def _inherit_state(self, previous_run: TrainingRun | None) -> None:
        """If the model is already trained, continue its step count, and compare it with the original base model."""
        self.state.earlier_steps = lineage.get_step_count(self.embedder.model)
        if previous_run and previous_run._final_digest == compute_weights_digest(self.embedder.model):
            self.state.baselines = dict(previous_run.state.baselines)

    def prepare_output(self, max_steps: int, save_checkpoint: Callable[[], None]) -> TrainerCallback:
        """Check that the run can write to its directory, and add the callback that writes its verdict.

        Returns:
            The callback that stops the run after a signal, which must follow all others.
        """
        args, directory = self.args, self.checkpoints.directory

        def check_directory() -> None:
            self.checkpoints.check_destinations(self._resumed_step, max_steps)
            if args.compare_with_base and self.cache.tasks:
                check_replaceable(directory, [VERDICT_FILE, REPORT_FILE], find_owned_files(directory))

        self.distributed.run_on_writers(check_directory, args.should_save)
        deferral = self.cleanup.enter_context(SignalDeferral(has_launcher=args.world_size > 1))
        self.interruption = interruption = InterruptionCallback(deferral, self.distributed, save_checkpoint)
        self.callbacks.append(RunCompletionCallback(directory, self.comparison, interruption, self.interpolation))
        self.cleanup.callback(self.callbacks.clear)  # They refer to the trainer, through `save_checkpoint`.
        self.cleanup.callback(setattr, self, "interruption", None)
        return interruption

    def record_final_weights(self, state: TrainerState, is_finished: bool) -> None:
        """Record the weights that the run ends with, also if it is interrupted."""
        step_count = self.get_step_count(state)
        if is_finished:
            step_count = lineage.count_trained_steps(self.args, state, self.state)
        self._final_step_count, self._final_digest = step_count, compute_weights_digest(self.embedder.model)
        lineage.attach_step_count(self.embedder.model, step_count, self._final_digest)

    def get_step_count(self, state: TrainerState) -> int:
        """Return the number of optimizer steps behind the current weights, including those of earlier runs."""
        return self._final_step_count or self.state.earlier_steps + state.global_step

    def has_final_weights(self, digest: str) -> bool:
        """Return whether `digest` is that of the weights that the run ended with, or the run has not yet ended."""
        return self._final_digest in (None, digest)

    def initialize_loss(self, max_steps: int) -> None:
        """Create an empty memory bank, restore the loss from the checkpoint, and make it equal on all ranks."""
        args, embedder = self.args, self.embedder
        if size := min(args.memory_bank_size, len(self.data.tokenized.canonical_ids)):
            storage = torch.zeros(size, embedder.embedding_dim, device=args.device)
            # Drift is small early in warm-up, yet the bank does most harm there.
            options = args.hard_ratio, args.memory_bank_max_drift, args.get_warmup_steps(max_steps)
            encode_probe = partial(embedder.encode_tokens, self.health.probe)
            self.loss.bank = MemoryBank(storage, *options, encode_probe, self.data.builder.find_false_negatives)
        self.loss.load_state_dict(self.state.loss_state, strict=False)
        self.distributed.broadcast_tensors([*self.loss.parameters(), *self.loss.buffers()])

    def save_state(self, directory: Path) -> None:
        budget: Any = self.embedder.encoder.planner.budget
        chunk_tokens = budget.chunk_tokens if budget else self.state.chunk_tokens
        replace(self.state, loss_state=self.loss.get_checkpoint_state(), chunk_tokens=chunk_tokens).save(directory)

    def log_summary(self) -> None:
        if (bank := self.loss.bank) is not None and bank.stale_count:
            summary = f"The memory bank dropped {int(bank.stale_count):,} of {bank.pushed_count:,} entries"
            logger.info(f"{summary}, because their drift exceeded memory_bank_max_drift={bank.max_drift}.")
        for dataset in self.data.datasets.values():
            if isinstance(dataset, Stream):
                dataset.report_skipped()
