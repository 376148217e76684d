"""A training run that sends itself a signal in the middle of a step."""

import os
import signal

import runs
import tiny
from transformers import TrainerCallback

ROWS = tiny.create_triplets(32)
OPTIONS = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}


class SignalCallback(TrainerCallback):
    def __init__(self, step, signal_number, count=1):
        self.step, self.signal_number, self.count = step, signal_number, count

    def on_substep_end(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            for _ in range(self.count):
                signal.raise_signal(self.signal_number)


def create_trainer(directory, callbacks=None, eval_dataset=None, **options):
    trainer_kwargs = {"callbacks": callbacks, "eval_dataset": eval_dataset}
    return runs.create_trainer(
        directory, ROWS, tiny.create_model(dropout=0.2), None, trainer_kwargs, **OPTIONS | options
    )


def terminate_last_rank(directory, rank):
    """Send SIGTERM to rank 1 only. Return this rank's exit code, and the files of the checkpoint."""
    try:
        create_trainer(directory, [SignalCallback(2, signal.SIGTERM, count=rank)]).train()
    except SystemExit as error:
        return error.code, sorted(os.listdir(directory / "checkpoint-2"))
