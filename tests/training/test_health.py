"""Health checks stop a failed run and report the cause; the log contains the training metrics."""

import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from datasets import Dataset
from transformers import TrainerCallback

from hf_contrastive import ContrastiveError, Embedder, TrainingFailed

ROWS = tiny.create_triplets(48)
CHECKPOINT_OPTIONS = {
    "per_device_train_batch_size": 8,
    "save_strategy": "steps",
    "save_steps": 1,
    "save_total_limit": 1,
}


class CorruptWeightsCallback(TrainerCallback):
    def __init__(self, step, corrupt):
        self.step, self.corrupt = step, corrupt

    def on_optimizer_step(self, args, state, control, model, **_):
        if state.global_step + 1 >= self.step:
            with torch.no_grad():
                self.corrupt(model.encoder.layer[-1].output.LayerNorm)


def inject_nan(layer_norm):
    layer_norm.bias[0] = torch.nan


def collapse_embeddings(layer_norm):
    layer_norm.weight.mul_(1e-4)
    layer_norm.bias.fill_(1)


@pytest.mark.parametrize(("corrupt", "cause"), [(inject_nan, "not finite"), (collapse_embeddings, "collapsed")])
def test_corrupted_model_fails_and_preserves_last_valid_checkpoint(tmp_path, corrupt, cause):
    trainer = runs.create_trainer(
        tmp_path, ROWS, trainer_kwargs={"callbacks": [CorruptWeightsCallback(3, corrupt)]}, **CHECKPOINT_OPTIONS
    )
    with pytest.raises(TrainingFailed, match=f"{cause} at step 3"):
        trainer.train()
    with pytest.raises(TrainingFailed, match=cause):
        trainer.save_model()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert np.isfinite(Embedder.from_pretrained(tmp_path / "checkpoint-2").encode(["ba"])).all()


@pytest.mark.parametrize(("step", "message"), [(2, "loss is not finite at step 3"), (6, "weights or embeddings")])
def test_nan_weights_fail_training_including_last_step(tmp_path, step, message):
    trainer = runs.create_trainer(
        tmp_path,
        ROWS,
        trainer_kwargs={"callbacks": [CorruptWeightsCallback(step, inject_nan)]},
        per_device_train_batch_size=8,
    )
    with pytest.raises(TrainingFailed, match=message):
        trainer.train()


def test_excessive_learning_rate_fails_training(tmp_path):
    trainer = runs.create_trainer(tmp_path, ROWS, learning_rate=10.0, per_device_train_batch_size=8, num_train_epochs=4)
    with pytest.raises(TrainingFailed):
        trainer.train()


def test_initially_similar_embeddings_are_not_reported_as_collapse(tmp_path):
    model = tiny.create_model(hidden_size=16)
    model.config.initializer_range = 0.02
    assert runs.create_trainer(tmp_path, ROWS, type(model)(model.config), pooling="cls").train().global_step == 2


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (tiny.create_translations(8), {"per_device_train_batch_size": 1}, "batch of 1"),
        ([{"anchor": row["anchor"], "positive": "ba"} for row in ROWS], {}, "No anchor .* has a negative"),
        ([{"anchor": "ba", "positive": row["positive"]} for row in ROWS], {}, "No anchor .* has a negative"),
        ([{"text": row["anchor"], "label": "same"} for row in ROWS], {}, "No anchor .* has a negative"),
        ([{"text": row["anchor"]} for row in ROWS], {}, "dropout"),
        (ROWS[:5], {"dataloader_drop_last": True}, "fewer than the batch size"),
        (ROWS, {"blend_with_base": True}, "evaluation data"),
    ],
)
def test_untrainable_settings_are_rejected_before_first_step(tmp_path, rows, options, message):
    trainer = runs.create_trainer(tmp_path, rows, **options)
    with pytest.raises(ContrastiveError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_stream_without_negatives_fails_training(tmp_path):
    stream = Dataset.from_list([{"anchor": row["anchor"], "positive": "ba"} for row in ROWS]).to_iterable_dataset()
    with pytest.raises(TrainingFailed, match="No anchor had a negative"):
        runs.create_trainer(tmp_path, stream, max_steps=3).train()


def test_frozen_model_is_rejected(tmp_path):
    with pytest.raises(ContrastiveError, match="trainable"):
        runs.create_trainer(tmp_path, ROWS, tiny.create_model().requires_grad_(False)).train()


def test_logged_metrics_match_step_similarities(tmp_path):
    rows = tiny.create_triplets(6)
    rows[1]["anchor"] = rows[0]["anchor"]
    trainer = runs.create_trainer(tmp_path, rows, learning_rate=0.0, logging_steps=1)
    trainer.train()
    anchors = trainer.embedder.encode([row["anchor"] for row in rows])
    cosines = anchors @ trainer.embedder.encode([row[column] for column in ("positive", "negative") for row in rows]).T
    cosines[0, 1] = cosines[1, 0] = np.nan
    logged = trainer.state.log_history[0]
    assert logged["in_batch_accuracy"] == pytest.approx((np.nanargmax(cosines, 1) == range(6)).mean())
    assert logged["positive_similarity"] == pytest.approx(cosines.diagonal().mean(), abs=1e-5)
    assert logged["negative_similarity"] == pytest.approx(np.nanmean(cosines[~np.eye(6, 12, dtype=bool)]), abs=1e-5)
    assert (logged["candidates_per_anchor"], logged["masked_per_anchor"]) == pytest.approx((12 - 2 / 6, 2 / 6))
    assert logged["tokens_per_second"] > 0


FP16_OPTIONS = {"fp16": True, "per_device_train_batch_size": 8, "max_tokens_per_chunk": 60, "logging_steps": 1}


def inject_overflow(trainer, steps):
    def scale_to_infinity(gradient):
        return gradient * torch.inf if trainer.state.global_step + 1 in steps else gradient

    trainer.model.embeddings.LayerNorm.weight.register_hook(scale_to_infinity)
    return trainer


def test_fp16_gradient_cache_yields_unscaled_gradient(tmp_path, tokenizer):
    (actual,) = runs.record_gradients(tmp_path, ROWS[:8], fp16_initial_scale=256, **FP16_OPTIONS)
    assert (
        reference.compute_relative_error(actual, reference.compute_gradient(tiny.create_model(), tokenizer, ROWS[:8]))
        < 2e-2
    )


def test_fp16_overflow_skips_one_step_and_is_logged(tmp_path):
    trainer = inject_overflow(runs.create_trainer(tmp_path, ROWS[:24], temperature=1.0, **FP16_OPTIONS), {2})
    trainer.train()
    logged = [(entry["fp16_scale"], entry["fp16_skipped_steps"]) for entry in trainer.state.log_history[:3]]
    assert logged == [(4096, 0), (2048, 1), (2048, 1)]
    weights = runs.flatten_weights(trainer.model)
    assert weights.isfinite().all() and weights.dtype == torch.float32


@pytest.mark.parametrize(("max_steps", "skipped_steps"), [(100, 20), (3, 3)])
def test_persistent_fp16_overflow_fails_training(tmp_path, max_steps, skipped_steps):
    trainer = inject_overflow(runs.create_trainer(tmp_path, ROWS, max_steps=max_steps, **FP16_OPTIONS), range(101))
    with pytest.raises(TrainingFailed, match=f"overflowed in {skipped_steps} consecutive steps"):
        trainer.train()
