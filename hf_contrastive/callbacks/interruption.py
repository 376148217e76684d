"""Stopping a run with a checkpoint after SIGINT or SIGTERM."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback, TrainerState

from ..distributed import DistributedContext
from ..errors import format_option
from ..log import logger
from ..signals import SignalDeferral, raise_interruption


class InterruptionCallback(TrainerCallback):
    """Raises instead of setting `should_training_stop`, which would end the run with a verdict."""

    def __init__(
        self, deferral: SignalDeferral, distributed: DistributedContext, save_checkpoint: Callable[[], None]
    ) -> None:
        self.deferral, self.distributed, self.save_checkpoint = deferral, distributed, save_checkpoint
        self._has_started = False
        self._saved_step: int | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._has_started:  # Before the first step there is no progress, so a signal stops the run at once.
            self._has_started = True
            self.deferral.install_handlers()

    def on_save(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._saved_step = state.global_step

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if signal_number := self.gather_signal():
            self.stop_run(signal_number, state.global_step)

    on_epoch_end = on_step_end

    @contextmanager
    def stop_on_loader_error(self, step: int) -> Iterator[None]:
        """Stop with a checkpoint if fetching a batch fails after a signal, which may also have killed the workers."""
        try:
            yield
        except Exception:
            # Other ranks may already be in the next step, and a checkpoint needs all of them.
            if not self.deferral.signal_number or self.distributed.world_size > 1:
                raise
            self.stop_run(self.deferral.signal_number, step)

    def gather_signal(self) -> int:
        """Return the number of a signal that any rank has received, or 0. Every rank must call this."""
        return -self.distributed.all_reduce_min([-self.deferral.signal_number])[0]

    def stop_run(self, signal_number: int, step: int, can_save: bool = True) -> None:
        logger.warning(f"Received {signal.Signals(signal_number).name} at step {step}. A second signal stops at once.")
        if can_save and self._saved_step != step:
            self.save_checkpoint()
        logger.warning(f"The run is not finished. Continue it with {format_option('resume_from_checkpoint', True)}.")
        raise_interruption(signal_number)
