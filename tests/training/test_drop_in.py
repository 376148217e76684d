"""ContrastiveTrainer as a drop-in replacement for Trainer, with standard TrainingArguments."""

import copy
import math

import numpy as np
import pytest
import reference
import runs
import tiny
import torch
import transformers as tf
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_contrastive import ContrastiveConfig, ContrastiveDataCollator, ContrastiveError, ContrastiveTrainer

TRAIN_DATASET = Dataset.from_list(tiny.create_translations(64))
EVAL_DATASET = Dataset.from_list(tiny.create_translations(21, seed=1))


@pytest.fixture
def create_trainer(tmp_path, tokenizer):
    def build_trainer(model=None, arguments=None, **options):
        defaults = {**runs.QUIET, "num_train_epochs": 1, "learning_rate": 1e-3}
        args = tf.TrainingArguments(str(tmp_path), **defaults | (arguments or {}))
        if model is None and "model_init" not in options:
            model = tiny.create_model()
        return ContrastiveTrainer(
            model, args, **{"train_dataset": TRAIN_DATASET, "processing_class": tokenizer, **options}
        )

    return build_trainer


def test_training_reduces_loss_and_preserves_model_identity_and_args(tmp_path, tokenizer):
    model = tiny.create_model()
    args = tf.TrainingArguments(str(tmp_path), learning_rate=5e-3, logging_steps=8, hub_token="secret", **runs.QUIET)
    before = copy.deepcopy(args)
    trainer = ContrastiveTrainer(model, args, None, TRAIN_DATASET, None, tokenizer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2
    assert trainer.model is model and isinstance(trainer, tf.Trainer)
    assert args == before and vars(args).keys() == vars(before).keys()


def test_callbacks_fire_in_order_and_can_make_padded_calls(create_trainer, tokenizer):
    texts, events = ["ba", "do re mi fa so"], []

    class EventRecorder(tf.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            events.append("begin")

        def on_substep_end(self, *args, **kwargs):
            events.append("substep")

        def on_step_end(self, args, state, control, model, **kwargs):
            padded = model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state[0, :3]
            torch.testing.assert_close(padded, model(**tokenizer(texts[0], return_tensors="pt")).last_hidden_state[0])
            events.append(state.epoch)

    trainer = create_trainer(arguments={"gradient_accumulation_steps": 4}, callbacks=[EventRecorder()])
    trainer.train()
    assert events == ["begin", *["substep"] * 3, 0.5, "begin", *["substep"] * 3, 1.0]
    assert trainer.model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) for module in trainer.model.modules())


def test_custom_optimizer_updates_weights(create_trainer, tokenizer):
    model = tiny.create_model()
    arguments = {"max_steps": 1, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    before = runs.flatten_weights(model)
    create_trainer(model, arguments, optimizers=(torch.optim.SGD(model.parameters(), lr=0.01), None)).train()
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, list(TRAIN_DATASET)[:8], list(TRAIN_DATASET))
    assert reference.compute_relative_error(before - runs.flatten_weights(model), 0.01 * expected) < 1e-4


def test_model_init_creates_new_model_for_each_run(create_trainer, bert_directory):
    trainer = create_trainer(model_init=lambda: tf.AutoModel.from_pretrained(bert_directory), processing_class=None)
    results = []
    for _ in range(2):
        trainer.train()
        results.append(runs.flatten_weights(trainer.model))
    assert trainer.embedder.model is trainer.model
    assert torch.equal(*results)
    assert not torch.equal(results[0], runs.flatten_weights(tf.AutoModel.from_pretrained(bert_directory)))


def test_eval_loss_is_mean_over_rows(create_trainer, tokenizer):
    rows = list(EVAL_DATASET)
    batches = [rows[start : start + 8] for start in range(0, 21, 8)]
    expected = (
        sum(
            reference.compute_loss(tiny.create_model(), tokenizer, batch, rows).item() * len(batch) for batch in batches
        )
        / 21
    )
    assert create_trainer(eval_dataset=EVAL_DATASET).evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert create_trainer(train_dataset=None).evaluate(EVAL_DATASET)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_compute_metrics_and_predict_receive_similarities_and_targets(create_trainer):
    def compute_accuracy(prediction):
        return {"hits": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}

    trainer = create_trainer(eval_dataset=EVAL_DATASET, compute_metrics=compute_accuracy)
    output = trainer.predict(EVAL_DATASET)
    anchors, positives = (trainer.embedder.encode(EVAL_DATASET[name]) for name in ("anchor", "positive"))
    assert output.predictions.shape == (21, 8)
    np.testing.assert_allclose(output.predictions[range(21), output.label_ids], (anchors * positives).sum(1), atol=1e-5)
    assert output.metrics["test_hits"] == trainer.evaluate()["eval_hits"] == compute_accuracy(output)["hits"]


def test_batch_eval_metrics_calls_compute_metrics_per_batch(create_trainer):
    calls = []

    def count_rows(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {"rows": sum(row_count for row_count, _ in calls)}

    metrics = create_trainer(
        arguments={"batch_eval_metrics": True}, eval_dataset=EVAL_DATASET, compute_metrics=count_rows
    ).evaluate()
    assert calls == [(8, False), (8, False), (5, True)] and metrics["eval_rows"] == 21


def test_best_checkpoint_loads_completely_with_legacy_weight_names(create_trainer, tmp_path):
    model_directory = tiny.save_model(tmp_path / "old")
    legacy_names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    state = load_file(f"{model_directory}/model.safetensors")
    for new, old in legacy_names.items():
        state = {name.replace(new, old): value for name, value in state.items()}
    save_file(state, f"{model_directory}/model.safetensors", {"format": "pt"})

    scores = iter([1, 5, 2, 3])
    step_options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    arguments = {**step_options, "load_best_model_at_end": True, "metric_for_best_model": "custom"}
    trainer = create_trainer(
        model_directory, arguments, eval_dataset=EVAL_DATASET, compute_metrics=lambda _: {"custom": next(scores)}
    )
    trainer.train()
    best_model = tf.AutoModel.from_pretrained(tmp_path / "checkpoint-4")
    assert torch.equal(runs.flatten_weights(trainer.model), runs.flatten_weights(best_model))
    assert "The same data selected the checkpoint" in str(trainer.comparisons["eval"])


@pytest.mark.parametrize("metric", ["loss", "ndcg@10"])
def test_early_stopping_ends_training_without_improvement(create_trainer, metric):
    arguments = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": metric, "learning_rate": 0.0}
    trainer = create_trainer(arguments=arguments, eval_dataset=EVAL_DATASET, callbacks=[tf.EarlyStoppingCallback(2)])
    assert trainer.train().global_step == 3


def test_report_to_receives_loss_and_training_metrics(create_trainer, tmp_path):
    create_trainer(arguments={"report_to": "tensorboard", "logging_steps": 4}).train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.out*")))).Reload()
    assert {"train/loss", "train/in_batch_accuracy"} <= set(events.Tags()["scalars"])


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
        {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn", "num_train_epochs": 1},
    ],
    ids=["checkpointing", "reentrant", "workers", "spawned workers"],
)
def test_checkpointing_and_dataloader_workers_preserve_weights(create_trainer, arguments):
    epochs = {"num_train_epochs": arguments.get("num_train_epochs", 2)}
    baseline, variant = (
        create_trainer(tiny.create_model(dropout=0.2), epochs | options) for options in ({}, arguments)
    )
    for trainer in (baseline, variant):
        for layer in trainer.model.encoder.layer:
            layer.attention.self.key.bias.requires_grad = False  # Its gradient is rounding noise, which Adam amplifies.
        tf.set_seed(0)
        trainer.train()
    torch.testing.assert_close(
        runs.flatten_weights(variant.model), runs.flatten_weights(baseline.model), rtol=0, atol=1e-6
    )


def test_bf16_computes_in_bf16_and_keeps_float32_weights(create_trainer):
    model, output_dtypes = tiny.create_model().bfloat16(), set()
    trainer = create_trainer(model, {"bf16": True})
    layer = model.encoder.layer[0].output.dense
    layer.register_forward_hook(lambda module, _, output: output_dtypes.add(output.dtype) if module.training else None)
    assert math.isfinite(trainer.train().training_loss)
    assert output_dtypes == {torch.bfloat16}
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert trainer.embedder.encoder.backend.is_packed


def test_trainer_counts_tokens_and_flops(create_trainer, tokenizer):
    arguments = {"include_num_input_tokens_seen": "non_padding", "gradient_accumulation_steps": 2}
    rows = tiny.create_triplets(16)
    trainer = create_trainer(arguments=arguments, train_dataset=rows)
    trainer.train()
    assert trainer.state.total_flos > 0
    assert trainer.state.num_input_tokens_seen == sum(len(tokenizer(t).input_ids) for r in rows for t in r.values())


def test_padding_collator_is_accepted_and_contrastive_collator_supplies_settings(create_trainer, tokenizer):
    assert (
        create_trainer(data_collator=tf.DataCollatorWithPadding(tokenizer), processing_class=None).train().global_step
        == 8
    )
    settings = create_trainer(data_collator=ContrastiveDataCollator(tokenizer, 7, "ba ")).embedder.settings
    assert (settings.max_length, settings.query_prompt) == (7, "ba ")


def test_model_with_task_head_is_rejected_and_base_model_trains(create_trainer):
    model = tf.AutoModelForSequenceClassification.from_config(tiny.create_model().config)
    with pytest.raises(ContrastiveError, match=r"task head.*model\.base_model"):
        create_trainer(model)
    assert create_trainer(model.base_model).train().global_step == 8


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"push_to_hub": True}, {}, "Pushing needs a token"),
        ({"auto_find_batch_size": True}, {}, "auto_find_batch_size"),
        ({"label_smoothing_factor": 0.1}, {}, "label_smoothing_factor"),
        ({"neftune_noise_alpha": 5}, {}, "neftune"),
        ({"train_sampling_strategy": "group_by_length"}, {}, "random or sequential"),
        ({"bf16_full_eval": True}, {}, "full_eval"),
        ({}, {"data_collator": list}, "custom collator"),
        ({}, {"compute_loss_func": min, "loss": max}, "compute_loss_func"),
        ({}, {"train_dataset": TRAIN_DATASET.select([])}, "no rows"),
        ({}, {"train_dataset": [{"input_ids": [1, 2]}, {"input_ids": [3]}]}, "Pass the texts"),
        ({}, {"train_dataset": {"one": TRAIN_DATASET.to_iterable_dataset()}}, "max_steps"),
        ({}, {"model": "/no/such/model"}, "no model directory"),
        ({}, {"model": "nobody/nothing"}, "Cannot load the model nobody/nothing"),
        ({}, {"processing_class": None}, "Pass one"),
    ],
)
def test_unsupported_arguments_are_rejected_before_training(create_trainer, arguments, options, message):
    with pytest.raises(ContrastiveError, match=message):
        create_trainer(arguments=arguments, **options)


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharded_training_error_names_backend(tmp_path, monkeypatch, name):
    args = tf.TrainingArguments(str(tmp_path), use_cpu=True)
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    with pytest.raises(ContrastiveError, match=name):
        ContrastiveTrainer(tiny.create_model(), args)


def test_multiple_gpus_in_one_process_error_shows_launch_command(tmp_path):
    args = tf.TrainingArguments(str(tmp_path), use_cpu=True)
    args._n_gpu = 4
    with pytest.raises(ContrastiveError, match="accelerate launch --num_processes 4"):
        ContrastiveTrainer(tiny.create_model(), args)


@pytest.mark.parametrize(
    "options",
    [{"pooling": "avg"}, {"temperature": 0}, {"temperature": math.nan}, {"max_length": 0}, {"dataset_weights": "x"}],
    ids=str,
)
def test_invalid_option_error_names_option(options):
    with pytest.raises(ContrastiveError, match=next(iter(options))):
        ContrastiveConfig(**options)


def test_second_trainer_resets_precision_and_inherits_embedding_settings(tmp_path):
    model, output_dtypes = tiny.create_model(), []
    layer = model.encoder.layer[0].output.dense
    layer.register_forward_hook(
        lambda module, _, output: output_dtypes.append(output.dtype) if module.training else None
    )
    for options in ({"pooling": "cls"}, {"bf16": True}, {}):
        (trainer := runs.create_trainer(tmp_path, TRAIN_DATASET, model, **options)).train()
        assert output_dtypes[-1] == (torch.bfloat16 if "bf16" in options else torch.float32)
        assert trainer.embedder.settings.pooling == "cls"


def test_optimizer_created_before_adapter_is_rejected(create_trainer):
    model = tiny.create_model()
    optimizers = (torch.optim.AdamW(model.parameters()), None)
    with pytest.raises(ContrastiveError, match="optimizer holds none"):
        create_trainer(model, optimizers=optimizers, peft_config=LoraConfig(target_modules=["query"])).train()


def test_callback_can_provide_metric_for_best_model(create_trainer):
    class CustomMetricCallback(tf.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_custom"] = 7

    trainer = create_trainer(
        None,
        {"eval_strategy": "epoch", "metric_for_best_model": "custom"},
        eval_dataset=EVAL_DATASET,
        callbacks=[CustomMetricCallback()],
    )
    trainer.train()
    assert trainer.state.best_metric == 7
