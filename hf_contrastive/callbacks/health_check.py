"""Stopping a run that has diverged or collapsed, before it saves anything."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerState

from ..embedder import Embedder
from ..encoding.patches import set_training_mode
from ..errors import ContrastiveError, TrainingFailed, format_option
from ..kernels.dropout import fork_rng
from ..models.backbone import get_device
from ..ragged import Ragged
from ..training.checkpoints import CheckpointState

CHECK_INTERVAL = 50
# The loss scale halves with each skipped step, so this many reduce it by a factor of a million.
MAX_CONSECUTIVE_SKIPS = 20
_MAX_STEPS_WITHOUT_NEGATIVES = 200
_ADVICE = "Lower the learning rate, add warm-up or raise the temperature. Earlier checkpoints are unchanged."


def select_probe_texts(texts: Ragged) -> Ragged:
    """Return up to 8 distinct short texts. They are suffixes, because a prompt makes all prefixes equal."""
    indices = np.linspace(0, len(texts) - 1, 8).astype(int)
    return Ragged.from_lists(sorted({(int(texts[index][0]), *texts[index][1:][-23:].tolist()) for index in indices}))


def check_dropout_enabled(embedder: Embedder, probe: Ragged) -> None:
    model = embedder.model
    with torch.no_grad(), set_training_mode(model, training=True), fork_rng(get_device(model)):
        if torch.equal(*(embedder.encoder.embed(model, probe) for _ in range(2))):
            problem = "Unsupervised SimCSE needs two views of a text that differ by dropout, and this model has none"
            fix = "Train on pairs, or load the model with dropout, such as attention_dropout=0.1."
            raise ContrastiveError(f"{problem}. {fix}")


class HealthCheckCallback(TrainerCallback):
    """Losses and loss scales stay on the device until `check_steps`, so the host does not wait for each step."""

    def __init__(self, embedder: Embedder, probe: Ragged, state: CheckpointState, scaler: Any) -> None:
        self.embedder, self.probe, self.run_state, self.scaler = embedder, probe, state, scaler
        self._losses: list[Tensor] = []
        self._scales: list[Tensor] = []
        self._step = self._step_count = self._consecutive_skips = self._steps_without_negatives = 0

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._step = state.global_step
        self._record_scale()
        self.check_model()

    def record_step(self, loss: Tensor, has_negatives: bool) -> None:
        self._losses.append(loss)
        self._step, self._step_count = self._step + 1, self._step_count + 1
        self._steps_without_negatives = 0 if has_negatives else self._steps_without_negatives + 1
        self._check_negatives(_MAX_STEPS_WITHOUT_NEGATIVES)

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._record_scale()
        if state.global_step % CHECK_INTERVAL == 0:
            self.check_model()

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.check_model()
        if 0 < self._step_count == state.global_step:  # The run was not resumed.
            self._check_skips(self._step_count)
            self._check_negatives(self._step_count)

    def _record_scale(self) -> None:
        # A fused optimizer skips a step inside its kernel, so only the decreasing scale reveals it.
        if self.scaler is not None:
            self._scales.append(self.scaler.scale(torch.ones((), device=get_device(self.embedder.model))))

    def check_steps(self) -> None:
        """Read and check the losses and loss scales since the last call."""
        losses, scales = (torch.stack(values).tolist() if values else [] for values in (self._losses, self._scales))
        self._losses, self._scales = [], self._scales[-1:]
        self.run_state.losses += losses
        for step, loss in enumerate(losses, self._step - len(losses) + 1):
            if self.scaler is None and not math.isfinite(loss):  # Under fp16, the scaler skips such a step.
                raise TrainingFailed(f"The loss is not finite at step {step}. {_ADVICE}")
        for is_skipped in (np.diff(scales) < 0).tolist():
            self.run_state.skipped_steps += is_skipped
            self._consecutive_skips = self._consecutive_skips + 1 if is_skipped else 0
            self._check_skips(MAX_CONSECUTIVE_SKIPS)

    def check_model(self) -> None:
        """Run `check_steps`, then check the weights and the embeddings of the probe texts."""
        self.check_steps()
        embeddings, step = self.embedder.encode_tokens(self.probe), self._step
        # A sum is not finite if any of its terms is not.
        sums = [weight.detach().sum() for weight in self.embedder.model.parameters() if weight.element_size() >= 4]
        if not torch.stack([*sums, embeddings.sum()]).isfinite().all():
            raise TrainingFailed(f"The weights or embeddings are not finite at step {step}. {_ADVICE}")
        variance = float(embeddings.cpu().double().var(0, correction=0).sum())  # 1 minus the mean cosine
        if self.run_state.initial_variance is None:
            self.run_state.initial_variance = variance
        # The threshold is also relative, because an untrained model may start with this little variance and learn.
        if len(embeddings) > 2 and variance < max(min(1e-4, self.run_state.initial_variance / 100), 1e-13):
            evidence = f"different texts have a mean cosine of {1 - variance:.5f}"
            raise TrainingFailed(f"The embeddings have collapsed at step {step}: {evidence}. {_ADVICE}")

    def _check_skips(self, limit: int) -> None:
        if self._consecutive_skips >= limit:
            options = f"{format_option('fp16_initial_scale')} or {format_option('learning_rate')}"
            fix = f"Use bf16 or float32, or lower {options}."
            raise TrainingFailed(f"fp16 overflowed in {limit} consecutive steps, which were skipped. {fix}")

    def _check_negatives(self, limit: int) -> None:
        if self._steps_without_negatives >= limit:
            fix = "Shuffle the data, increase the batch size, or add negatives."
            raise TrainingFailed(f"No anchor had a negative in {limit} consecutive steps. {fix}")
