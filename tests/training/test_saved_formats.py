"""Checkpoints of released versions must load in all later versions. Add new fixtures; never regenerate one."""

from pathlib import Path

import numpy as np
import pytest
import runs
import tiny

from hf_contrastive import ContrastiveError, Embedder

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "saved"
STATEFUL_LOSS_OPTIONS = {
    "mlp_head": True,
    "memory_bank_size": 20,
    "memory_bank_max_drift": 100.0,
    "matryoshka_dims": [4],
}
MINING_OPTIONS = {"mine_negatives": 1, "mining_max_share": 2.0, "cluster_batches": True}
STATEFUL_OPTIONS = STATEFUL_LOSS_OPTIONS | MINING_OPTIONS
FORMATS = {"format-1": {}, "format-2": STATEFUL_OPTIONS, "format-3": STATEFUL_OPTIONS}
TEXTS = ["ba do", "fa ga ka"]


def run_training(output_directory, checkpoint=None, row_count=24, eval_seed=1, **overrides):
    model = tiny.create_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    options = {"pooling": "cls", "query_prompt": "ba ", "max_length": 10, "learning_rate": 1e-2, "max_steps": 4}
    options |= {"per_device_train_batch_size": 8, "save_strategy": "steps", "save_steps": 2} | overrides
    trainer = runs.create_trainer(
        output_directory,
        tiny.create_triplets(row_count),
        model,
        trainer_kwargs={"eval_dataset": tiny.create_triplets(12, eval_seed)},
        **options,
    )
    trainer.train(checkpoint)
    return trainer


@pytest.mark.parametrize("name", FORMATS)
def test_released_checkpoint_loads_and_resumes(tmp_path, name):
    checkpoint, (expected_loaded, expected_resumed) = (
        FIXTURE_DIRECTORY / name / "checkpoint-2",
        np.load(FIXTURE_DIRECTORY / name / "vectors.npy"),
    )
    np.testing.assert_allclose(Embedder.from_pretrained(checkpoint).encode(TEXTS, "query"), expected_loaded, atol=1e-5)
    resumed = run_training(tmp_path, checkpoint, **FORMATS[name])
    np.testing.assert_allclose(resumed.embedder.encode(TEXTS, "query"), expected_resumed, atol=1e-3)
    assert resumed.comparisons["eval"].count == 12


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_released_checkpoint_with_changed_split_resumes_without_verdict(tmp_path, name, caplog):
    checkpoint, options = FIXTURE_DIRECTORY / name / "checkpoint-2", FORMATS[name] | {"row_count": 23}
    resumed = run_training(tmp_path, checkpoint, eval_seed=2, **options)
    assert "may have been trained on the new evaluation rows" in caplog.text
    assert not resumed.comparisons and not (tmp_path / "verdict.json").exists()
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {4} == {resumed.state.global_step}
    assert not run_training(tmp_path / "again", tmp_path / "checkpoint-4", eval_seed=2, **options).comparisons
    with pytest.raises(ContrastiveError, match="the tokenised data"):  # The evaluation rows are unchanged.
        run_training(tmp_path / "other", checkpoint, **options)


def test_current_checkpoint_with_changed_split_is_rejected(tmp_path):
    with pytest.raises(ContrastiveError, match="the tokenised data"):
        run_training(tmp_path, FIXTURE_DIRECTORY / "format-3/checkpoint-2", 23, 2, **STATEFUL_OPTIONS)
