"""A training run that sends itself SIGKILL at a given (event, step)."""

import os
import signal
from pathlib import Path

import runs
import tiny
import torch
from transformers import TrainerCallback

KILL_POINTS = [("after step", 3), ("in backward", 5), ("saving optimizer.pt", 8), ("saving rng_state.pth", 10)]


def train(output_directory, kill_point=(None, None)):
    options = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_tokens_per_chunk": 80}
    model = tiny.create_model(dropout=0.2)
    trainer = runs.create_trainer(
        output_directory, tiny.create_triplets(37), model, per_device_train_batch_size=8, max_steps=12, **options
    )

    def kill_if_reached(event, before_kill=lambda: None):
        if (event, trainer.state.global_step) == kill_point:
            before_kill()
            os.kill(os.getpid(), signal.SIGKILL)

    class KillAfterStep(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            kill_if_reached("after step")

    def save_and_kill(value, path):
        original_save(value, path)
        kill_if_reached(f"saving {Path(path).name}", lambda: os.truncate(path, os.path.getsize(path) // 2))

    if kill_point[0]:
        original_save, torch.save = torch.save, save_and_kill
        trainer.add_callback(KillAfterStep())
        model.embeddings.LayerNorm.weight.register_hook(lambda _: kill_if_reached("in backward"))
    trainer.train(any(output_directory.glob("checkpoint-*")))
    return runs.flatten_weights(model)
