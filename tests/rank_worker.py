"""Runs all multi-process scenarios in one launch. Each rank saves its results."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import custom_losses
import runs
import signaled_run
import tiny
import torch
from datasets import Dataset
from fake_graphs import FakeRecorder
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import TrainerCallback

from hf_contrastive import ContrastiveError, InfoNCELoss
from hf_contrastive.encoding import cuda_graphs, patches
from hf_contrastive.encoding import memory_budget as budget

CHUNKED_OPTIONS = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_tokens_per_chunk": 40}
ROWS = tiny.create_rows_with_duplicates(37)
REENTRANT = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}
GRADIENT_CASES = {
    "default": (ROWS, {"per_device_train_batch_size": 16}),
    "accumulation and chunks": (ROWS, CHUNKED_OPTIONS),
    "symmetric": (ROWS, {**CHUNKED_OPTIONS, "symmetric": True}),
    "last batch of one row": (tiny.create_triplets(33), CHUNKED_OPTIONS),
    "checkpointing": (ROWS, {**CHUNKED_OPTIONS, "activation_checkpointing": True}),
    "reentrant": (ROWS, {"per_device_train_batch_size": 16, **REENTRANT}),
    "fp16": (ROWS, {**CHUNKED_OPTIONS, "fp16": True, "fp16_initial_scale": 64}),
}
TEACHER_ROWS = tiny.add_teacher_scores(tiny.create_rows_with_duplicates(69))
LOSS_OPTIONS = {"same_side_negatives": True, "matryoshka_dims": [8], "distillation_weight": 0.5, "symmetric": True}
ALL_LOSS_OPTIONS = {**LOSS_OPTIONS, "mlp_head": True, "memory_bank_size": 500, "hard_ratio": 0.1}
ALL_NEGATIVE_OPTIONS = {"mine_negatives": 2, "negatives_per_anchor": 4, "cluster_batches": True}
SCORED_ROWS = [{"s1": r["anchor"], "s2": r["positive"], "score": i % 5} for i, r in enumerate(tiny.create_triplets(32))]
EVAL_DATASETS = {"pairs": tiny.create_rows_with_duplicates(41, seed=2), "scored": SCORED_ROWS}


def train_and_evaluate(directory, batch_size):
    options = {"per_device_train_batch_size": batch_size, "learning_rate": 1e-3, "logging_steps": 1}
    trainer = runs.create_trainer(directory, ROWS, trainer_kwargs={"eval_dataset": EVAL_DATASETS}, **options)
    trainer.evaluate()  # Evaluating before training must not disable DDP wrapping.
    trainer.train()
    metrics = trainer.evaluate() | trainer.state.log_history[0] | {"low": trainer.comparisons["pairs"].low}
    return {name: value for name, value in metrics.items() if not name.endswith(("second", "time"))}


def count_all_reduces(directory, **options):
    trainer, counts = runs.create_trainer(directory, tiny.create_triplets(96), **options), []

    def count_and_all_reduce(state, bucket):
        counts[-1] += bucket.is_last()
        return allreduce_hook(state, bucket)

    class AllReduceCounter(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trainer.model_wrapped.register_comm_hook(None, count_and_all_reduce)

        def on_step_begin(self, *args, **kwargs):
            counts.append(0)

    trainer.add_callback(AllReduceCounter())
    trainer.train()
    assert all(weight.requires_grad for weight in trainer.model.parameters())
    return counts


def train_with_all_options(directory, **batch_options):
    """Return the model's weight update and the head's bias after one epoch with all options enabled."""
    options = {
        **ALL_LOSS_OPTIONS,
        **ALL_NEGATIVE_OPTIONS,
        "memory_bank_max_drift": 100,
        "optim": "sgd",
        "learning_rate": 1e-2,
    }
    trainer = runs.create_trainer(directory, TEACHER_ROWS, **options | batch_options)
    trainer.train()
    return runs.flatten_weights(trainer.model) - runs.flatten_weights(
        tiny.create_model()
    ), trainer.loss.head.bias.detach()


def create_lora_model():
    return get_peft_model(tiny.create_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False))


def train_and_resume(directory, **overrides):
    options = {
        **CHUNKED_OPTIONS,
        "mlp_head": True,
        "memory_bank_size": 30,
        "memory_bank_max_drift": 0.3,
        "max_steps": 5,
        "save_strategy": "steps",
        "save_steps": 3,
        "learning_rate": 1e-3,
    }
    results = []
    for checkpoint in (None, directory / "checkpoint-3"):
        trainer = runs.create_trainer(directory, ROWS, tiny.create_model(dropout=0.2), **options, **overrides)
        trainer.train(checkpoint)
        results.append(runs.flatten_weights(trainer.model))
    return results


def embed_with_dropout(directory):
    """Embed the two views of one text, of which each rank encodes one."""
    trainer = runs.create_trainer(directory, [{"text": "ba"}], tiny.create_model(dropout=0.2))
    batch = trainer.compute_embeddings(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
    return batch.pooled.detach()


def record_replayed_gradients(directory):
    """Return the last step's gradient with fake CUDA graphs, for a full model and an adapter, and the replay count."""
    with patch.object(cuda_graphs, "CudaRecorder", FakeRecorder), patch.object(patches, "MIN_HIDDEN_SIZE", 64):
        options = {**CHUNKED_OPTIONS, "cuda_graphs": True, "num_train_epochs": 2}
        models = tiny.create_model(), create_lora_model()
        gradients = [runs.record_gradients(directory, ROWS[:32], model, **options)[-1] for model in models]
    return gradients, FakeRecorder.replay_count


def record_regularized_gradient(directory):
    model = tiny.create_model()

    def compute_loss(batch):
        return InfoNCELoss()(batch) + model.embeddings.LayerNorm.weight.square().sum()

    options = {"per_device_train_batch_size": 16, "trainer_kwargs": {"loss": compute_loss}}
    return runs.record_gradients(directory, ROWS[:32], model, **options)[0]


def count_chunks(directory):
    trainer = runs.create_trainer(directory, ROWS, **CHUNKED_OPTIONS | {"gradient_accumulation_steps": 1})
    steps = [inputs["step_inputs"] for inputs in trainer.get_train_dataloader()]
    return [(len(step.chunks), step.retained_count) for step in steps]


def get_data_mismatch_error(directory, rank):
    try:
        runs.create_trainer(directory, tiny.create_triplets(8, seed=rank)).train()
    except ContrastiveError as error:
        return str(error)


def main(directory):
    budget.get_preferred_chunk_tokens = lambda device: 64  # Several chunks then keep their activations.
    rank = int(os.environ["RANK"])
    results = {
        name: runs.record_gradients(directory, rows, **options) for name, (rows, options) in GRADIENT_CASES.items()
    }
    results["stream"] = runs.record_gradients(
        directory, Dataset.from_list(ROWS).to_iterable_dataset(), max_steps=2, **CHUNKED_OPTIONS
    )
    results["scored"] = runs.record_gradients(directory, SCORED_ROWS, **CHUNKED_OPTIONS)
    results["metrics"] = train_and_evaluate(directory, 16)
    results["all-reduce counts"] = count_all_reduces(directory, **CHUNKED_OPTIONS) + count_all_reduces(
        directory, per_device_train_batch_size=16
    )
    results["resumed"] = train_and_resume(directory / "resumed")
    results["objectives"] = runs.record_gradients(
        directory, TEACHER_ROWS, **CHUNKED_OPTIONS, **LOSS_OPTIONS, memory_bank_size=500, hard_ratio=0.1
    )
    results["weight updates"] = train_with_all_options(directory, **CHUNKED_OPTIONS)
    results["adapter"] = runs.record_gradients(
        directory, ROWS, create_lora_model(), **CHUNKED_OPTIONS, activation_checkpointing=True
    )
    results["resumed adapter"] = train_and_resume(directory / "adapter", use_peft=True)
    for name in custom_losses.LOSSES:
        results[f"{name} loss"] = custom_losses.record_gradients(directory, name, **CHUNKED_OPTIONS)
    results["resumed loss"] = custom_losses.train_and_resume(directory / "loss", **CHUNKED_OPTIONS)
    results["graphs"] = record_replayed_gradients(directory)
    results["regularized"] = record_regularized_gradient(directory)
    results["chunk counts"] = count_chunks(directory)
    results["dropout embeddings"] = embed_with_dropout(directory)
    results["terminated"] = signaled_run.terminate_last_rank(directory / "terminated", rank)
    results["mismatch error"] = get_data_mismatch_error(directory, rank)
    torch.save(results, directory / f"rank{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
