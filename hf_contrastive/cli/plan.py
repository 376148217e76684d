"""`hf-contrastive plan`."""

import tempfile

from ..readers.values import to_list
from ..training.allocator import retain_freed_memory
from ..training.estimate import estimate_costs
from .job import create_config, create_trainer
from .job_data import JobData
from .job_parser import JobParser

_TRAINING_ONLY = {"eval_strategy": "no", "push_to_hub": False, "load_best_model_at_end": False}


def main(argv: list[str]) -> None:
    options = JobParser("plan").parse_job(argv)
    sizes = to_list(options.per_device_train_batch_size)
    with tempfile.TemporaryDirectory() as directory:
        config = create_config(options, output_dir=directory, per_device_train_batch_size=min(sizes), **_TRAINING_ONLY)
        trainer = create_trainer(options.model, config, JobData(options, with_evaluation=False))
    if config.activation_checkpointing:
        trainer.model.activation_checkpointing_enable()
    trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
    sizes = [size * config.gradient_accumulation_steps for size in sizes]
    with retain_freed_memory(config.device), trainer.embedder.encoder.prepare_run():
        rows = estimate_costs(trainer.training_data, trainer.embedder, trainer.args, sizes, trainer.create_optimizer())

    print(f"Estimates for one process on {config.device}, in chunks of up to {rows[-1].chunk_tokens:,} tokens:")
    print(f"{'batch':>8}{'tokens':>10}{'chunks':>8}{'replayed':>10}{'s/step':>10}{'min/epoch':>11}{'peak GB':>9}")
    for row in rows:
        counts = f"{row.batch_size:8}{row.token_count:10}{row.chunk_count:8}{row.recomputed_count:10}"
        print(f"{counts}{row.seconds:10.2f}{row.seconds * row.steps_per_epoch / 60:11.1f}{row.peak_bytes / 1e9:9.2f}")
