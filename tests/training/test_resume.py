"""A resumed run ends with the same weights as an uninterrupted run."""

import multiprocessing
import shutil
import signal

import killed_run
import pytest
import runs
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig

from hf_contrastive import ContrastiveError
from hf_contrastive.encoding import chunk_planner

ROWS = [{**row, "positive": [row["positive"], row["positive"] + " ba"]} for row in tiny.create_triplets(37)]
STREAM = Dataset.from_list(ROWS).to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=8)
OPTIONS = {"per_device_train_batch_size": 8, "max_steps": 12, "save_strategy": "steps", "save_steps": 1}


def run_training(output_directory, rows=ROWS, checkpoint=None, trainer_kwargs=None, **options):
    trainer = runs.create_trainer(
        output_directory,
        rows,
        tiny.create_model(dropout=0.2),
        None,
        trainer_kwargs,
        learning_rate=1e-3,
        **OPTIONS | options,
    )
    trainer.train(checkpoint)
    return trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1},
        {"rows": STREAM},
        {"rows": {"a": ROWS[:20], "b": ROWS[20:]}, "dataset_weights": {"a": 1, "b": 3}},
        {"fp16": True, "fp16_initial_scale": 2.0**17},
        {"trainer_kwargs": {"peft_config": LoraConfig(target_modules=["query"], lora_dropout=0.1)}},
        {"mlp_head": True, "memory_bank_size": 20, "memory_bank_max_drift": 0.2},
        {"mlp_head": True, "trainer_kwargs": {"peft_config": LoraConfig(target_modules=["query"])}},
        {"mine_negatives": 1, "negatives_per_anchor": 3, "cluster_batches": True, "dataloader_num_workers": 1},
    ],
    ids=[
        "default",
        "accumulation",
        "stream",
        "weighted datasets",
        "fp16",
        "LoRA",
        "bank and head",
        "head and LoRA",
        "negatives",
    ],
)
def test_resume_within_and_between_epochs_is_exact(tmp_path, options):
    baseline = runs.flatten_weights(run_training(tmp_path, **options).model)
    for step in (3, 5, 7):
        resumed = run_training(
            tmp_path / "resumed", checkpoint=tmp_path / f"checkpoint-{step}", save_strategy="no", **options
        )
        assert torch.equal(runs.flatten_weights(resumed.model), baseline)


def test_resume_is_exact_when_free_memory_differs(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(chunk_planner, "get_free_memory", lambda device: 10**6)
        baseline = run_training(tmp_path)
    resumed = run_training(tmp_path, checkpoint=tmp_path / "checkpoint-3")
    assert (
        resumed.embedder.encoder.planner.budget.chunk_tokens
        == baseline.embedder.encoder.planner.budget.chunk_tokens
        < 200
    )
    assert torch.equal(runs.flatten_weights(resumed.model), runs.flatten_weights(baseline.model))


def test_resume_preserves_base_model_for_comparison_and_interpolation(tmp_path):
    options = {
        "trainer_kwargs": {"eval_dataset": tiny.create_triplets(20, seed=5)},
        "blend_with_base": True,
        "eval_strategy": "epoch",
    }
    baseline = run_training(tmp_path, **options)
    resumed = run_training(tmp_path, checkpoint=tmp_path / "checkpoint-5", **options)
    assert resumed.comparisons == baseline.comparisons
    assert torch.equal(runs.flatten_weights(resumed.model), runs.flatten_weights(baseline.model))


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("finished")
    return output_directory, runs.flatten_weights(run_training(output_directory, save_steps=5).model)


@pytest.mark.parametrize("corruption", ["truncated", "missing"])
@pytest.mark.parametrize(
    "file", ["model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json", "contrastive_state.pt"]
)
def test_corrupted_checkpoint_is_skipped(tmp_path, completed_run, caplog, file, corruption):
    shutil.copytree(completed_run[0], tmp_path, dirs_exist_ok=True)
    path = tmp_path / "checkpoint-12" / file
    if corruption == "truncated":
        path.write_bytes(path.read_bytes()[:-40])
    else:
        path.unlink()
    with pytest.raises(ContrastiveError, match="Cannot resume from"):
        run_training(tmp_path, checkpoint=path.parent)
    assert torch.equal(runs.flatten_weights(run_training(tmp_path, checkpoint=True).model), completed_run[1])
    assert "Skipping" in caplog.text and f"Resuming from {tmp_path / 'checkpoint-10'}" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"per_device_train_batch_size": 4}, "batch size was 8"),
        ({"rows": ROWS[1:]}, "data"),
        ({"mlp_head": True}, "mlp_head was not set"),
        ({"weight_decay": 0.1}, "weight_decay was 0.0"),
    ],
)
def test_resume_with_different_configuration_is_rejected(tmp_path, completed_run, overrides, message):
    with pytest.raises(ContrastiveError, match=message):
        run_training(tmp_path, checkpoint=completed_run[0] / "checkpoint-5", **overrides)


def test_repeatedly_killed_run_matches_uninterrupted_weights(tmp_path):
    context = multiprocessing.get_context("forkserver")
    for kill_point in killed_run.KILL_POINTS:
        process = context.Process(target=killed_run.train, args=(tmp_path / "killed", kill_point))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert torch.equal(killed_run.train(tmp_path / "killed"), killed_run.train(tmp_path / "baseline"))


def test_resume_ignores_later_checkpoint_from_previous_run(tmp_path, completed_run, caplog):
    shutil.copytree(completed_run[0], tmp_path, dirs_exist_ok=True)
    run_training(tmp_path, max_steps=2)
    run_training(tmp_path, checkpoint=True, max_steps=3)
    assert f"Resuming from {tmp_path / 'checkpoint-2'}" in caplog.text and "from an earlier run" in caplog.text
