"""Distributed training in separate processes, with the gloo backend on the loopback interface."""

import subprocess
import sys
from pathlib import Path

import custom_losses
import pytest
import rank_worker as worker
import reference
import runs
import tiny
import torch
import yaml

RECIPES = Path(__file__).parents[2] / "recipes" / "accelerate"


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    address = ["--master_addr", "127.0.0.1", "--master_port", str(runs.find_free_port())]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", *address]
    subprocess.run([*command, worker.__file__, directory], check=True, timeout=300)
    return [torch.load(directory / f"rank{rank_index}.pt") for rank_index in range(2)]


@pytest.mark.parametrize("name", worker.GRADIENT_CASES)
def test_distributed_gradient_matches_reference_for_full_and_partial_batches(rank_results, tokenizer, name):
    rows, options = worker.GRADIENT_CASES[name]
    assert len(rank_results[0][name]) == 2
    for step, batch in enumerate((rows[:32], rows[32:])):
        expected = reference.compute_gradient(
            tiny.create_model(), tokenizer, batch, rows, symmetric=options.get("symmetric", False)
        )
        for result in rank_results:
            assert reference.compute_relative_error(result[name][step], expected) < (2e-2 if name == "fp16" else 1e-4)


def test_distributed_loss_options_and_memory_bank_match_reference_gradient(rank_results, tokenizer):
    rows = worker.TEACHER_ROWS
    for step, start in enumerate((0, 32, 64)):
        options = {**worker.LOSS_OPTIONS, "bank": reference.list_candidates(rows[:start]), "hard_ratio": 0.1}
        expected = reference.compute_gradient(tiny.create_model(), tokenizer, rows[start : start + 32], rows, **options)
        for result in rank_results:
            assert reference.compute_relative_error(result["objectives"][step], expected) < 1e-4


def test_distributed_mining_clustering_sampling_and_head_match_single_process(rank_results, tmp_path):
    baseline = worker.train_with_all_options(tmp_path, per_device_train_batch_size=32)
    for result in rank_results:
        for actual, expected in zip(result["weight updates"], baseline, strict=True):
            assert reference.compute_relative_error(actual, expected) < 1e-3


def test_distributed_stream_and_scored_pair_gradients_match_reference(rank_results, tokenizer, tmp_path):
    for actual, rows in zip(rank_results[1]["stream"], (worker.ROWS[:32], worker.ROWS[32:]), strict=True):
        assert (
            reference.compute_relative_error(actual, reference.compute_gradient(tiny.create_model(), tokenizer, rows))
            < 1e-4
        )
    assert (
        reference.compute_relative_error(
            rank_results[1]["scored"][0], runs.record_gradients(tmp_path, worker.SCORED_ROWS)[0]
        )
        < 1e-4
    )


def test_distributed_metrics_and_comparison_match_single_process(rank_results, tmp_path):
    expected = worker.train_and_evaluate(tmp_path, 32)
    assert {"eval_pairs_ndcg@10", "eval_scored_spearman", "eval_pairs_loss", "in_batch_accuracy"} <= expected.keys()
    for result in rank_results:
        assert result["metrics"] == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_gradients_are_all_reduced_once_per_step(rank_results):
    assert rank_results[0]["all-reduce counts"] == [1] * 6


def test_distributed_resume_is_exact(rank_results):
    assert torch.equal(*rank_results[1]["resumed"]) and torch.equal(*rank_results[1]["resumed adapter"])


def test_distributed_adapter_gradient_matches_reference(rank_results, tokenizer):
    expected = reference.compute_gradient(worker.create_lora_model(), tokenizer, worker.ROWS[:32], worker.ROWS)
    assert all(reference.compute_relative_error(result["adapter"][0], expected) < 1e-4 for result in rank_results)


@pytest.mark.parametrize("name", custom_losses.LOSSES)
def test_distributed_custom_loss_gradient_matches_reference(rank_results, name):
    for result in rank_results:
        custom_losses.assert_reference_gradients(result[f"{name} loss"], name)


def test_distributed_loss_parameters_resume_exactly(rank_results):
    assert torch.equal(*rank_results[1]["resumed loss"])
    assert torch.equal(rank_results[0]["resumed loss"][0], rank_results[1]["resumed loss"][0])


def test_distributed_replayed_step_gradient_matches_reference(rank_results, tokenizer):
    for index, model in enumerate([tiny.create_model(), worker.create_lora_model()]):
        expected = reference.compute_gradient(model, tokenizer, worker.ROWS[:32])
        for gradients, replay_count in (result["graphs"] for result in rank_results):
            assert replay_count > 20 and reference.compute_relative_error(gradients[index], expected) < 1e-4


def test_distributed_loss_on_model_parameter_matches_reference(rank_results, tokenizer):
    model = tiny.create_model()
    loss = reference.compute_loss(model, tokenizer, worker.ROWS[:32]) + model.embeddings.LayerNorm.weight.square().sum()
    loss.backward()
    for result in rank_results:
        assert reference.compute_relative_error(result["regularized"], reference.flatten_gradients(model)) < 1e-4


def test_ranks_agree_on_chunk_counts(rank_results):
    assert rank_results[0]["chunk counts"] == rank_results[1]["chunk counts"]
    assert len(set(rank_results[0]["chunk counts"])) > 1


def test_ranks_use_different_dropout_masks(rank_results):
    assert not torch.allclose(*rank_results[0]["dropout embeddings"], atol=1e-3)


def test_ranks_with_different_data_raise_error(rank_results):
    assert all("different rows" in result["mismatch error"] for result in rank_results)


def test_two_nodes_match_single_process_weights(tmp_path, cli):
    train_command = [*runs.create_sgd_command(tmp_path, tiny.create_rows_with_duplicates(75)), "--use_cpu"]
    assert cli(*train_command, "--output_dir", tmp_path / "single", "--per_device_train_batch_size", 16)[0] == 0

    config = yaml.safe_load((RECIPES / "multi-node.yaml").read_text())
    assert config["num_machines"] == 2
    loopback = {"main_process_ip": "127.0.0.1", "main_process_port": runs.find_free_port(), "mixed_precision": "no"}
    (tmp_path / "nodes.yaml").write_text(yaml.safe_dump(config | loopback | {"num_processes": 2}))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "nodes.yaml"]
    job = [
        "-m",
        "hf_contrastive",
        *train_command,
        "--output_dir",
        tmp_path / "distributed",
        "--per_device_train_batch_size",
        "8",
    ]
    launchers = [subprocess.Popen([*launch, "--machine_rank", str(machine), *job]) for machine in range(2)]
    try:
        assert [launcher.wait(timeout=200) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert runs.compute_distributed_update_error(tmp_path) < 1e-4


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.name)
def test_accelerate_loads_each_recipe(path):
    from accelerate.commands.config import load_config_from_file

    assert load_config_from_file(str(path)).num_processes >= 1


def test_signal_on_one_rank_stops_all_ranks_with_complete_checkpoint(rank_results):
    for exit_code, names in (result["terminated"] for result in rank_results):
        assert exit_code == 143 and {"rng_state_0.pth", "rng_state_1.pth", "trainer_state.json"} <= set(names)
