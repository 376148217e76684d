import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel

from hf_contrastive import ContrastiveError, Embedder

ROWS = tiny.create_rows_with_duplicates(32)
CHUNKED_OPTIONS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_tokens_per_chunk": 40}


def flatten_frozen_weights(model):
    return torch.cat([w.detach().flatten().float() for name, w in model.named_parameters() if "lora_" not in name])


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "mpnet", "qwen3", "llama"])
def test_default_adapter_gradient_matches_reference_in_every_linear_layer(tmp_path, tokenizer, family):
    options = {"use_peft": True, "lora_dropout": 0.0, "pooling": "mean"}
    model = runs.create_trainer(tmp_path, ROWS, tiny.create_model(family), **options).model
    adapter_weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in adapter_weights:
        torch.nn.init.normal_(weight, std=0.05)
    checkpointing = {"activation_checkpointing": family != "mpnet"}
    (actual,) = runs.record_gradients(tmp_path, ROWS, model, pooling="mean", **CHUNKED_OPTIONS, **checkpointing)
    assert reference.compute_relative_error(actual, reference.compute_gradient(model, tokenizer, ROWS)) < 1e-4
    linear_names = [name for name, m in tiny.create_model(family).named_modules() if isinstance(m, torch.nn.Linear)]
    assert len(adapter_weights) == 2 * sum("pooler" not in name for name in linear_names)
    assert all(weight.grad.any() for weight in adapter_weights)


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize(
    "precision", [{}, {"bf16": True}, {"frozen_dtype": "bfloat16"}, {"frozen_dtype": "float16", "fp16": True}], ids=str
)
def test_base_weights_stay_frozen_and_adapter_trains_in_float32(tmp_path, family, precision):
    base_directory = tiny.save_model(tmp_path / "base", family)
    options = {"learning_rate": 3e-3, "num_train_epochs": 6, "logging_steps": 1, "fp16_initial_scale": 8}
    trainer = runs.create_trainer(tmp_path / "out", ROWS, base_directory, use_peft=True, **options, **precision)
    before = flatten_frozen_weights(trainer.model)
    trainer.train()
    assert torch.equal(flatten_frozen_weights(trainer.model), before)
    parameter_types = {(weight.requires_grad, str(weight.dtype)) for weight in trainer.model.parameters()}
    assert parameter_types == {(True, "torch.float32"), (False, f"torch.{precision.get('frozen_dtype', 'float32')}")}
    assert trainer.state.log_history[5]["loss"] < 0.9 * trainer.state.log_history[0]["loss"]


def test_best_adapter_is_reloaded_saved_without_base_and_trainable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base_directory = tiny.save_model("base")
    options = {"use_peft": True, "lora_r": 2, "learning_rate": 1e-2, "pooling": "cls", "num_train_epochs": 3}
    highest_loss_options = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    trainer = runs.create_trainer(
        "out",
        ROWS,
        base_directory,
        trainer_kwargs={"eval_dataset": ROWS},
        eval_strategy="epoch",
        save_strategy="epoch",
        **options,
        **highest_loss_options,
    )
    trainer.train()
    trainer.save_model()
    assert trainer.state.best_global_step == 1
    assert (tmp_path / "out/adapter_model.safetensors").stat().st_size < (
        tmp_path / "base/model.safetensors"
    ).stat().st_size / 5

    monkeypatch.chdir(tmp_path / "out")  # The base model was loaded from a relative path.
    expected = Embedder.from_pretrained("checkpoint-1").encode("ba do")
    peft_model = PeftModel.from_pretrained(AutoModel.from_pretrained(tmp_path / "base"), ".")
    continued = runs.create_trainer(tmp_path / "continued", ROWS, str(tmp_path / "out"), **options)
    for embedder in (trainer.embedder, Embedder(peft_model), continued.embedder):
        np.testing.assert_allclose(embedder.encode("ba do"), expected, atol=1e-6)
    continued.train()
    assert abs(continued.embedder.encode("ba do") - expected).max() > 1e-2
    with pytest.raises(ContrastiveError, match="adapter has 2"):
        runs.create_trainer(tmp_path, ROWS, str(tmp_path / "out"), **options | {"lora_r": 4})


def test_named_adapter_is_saved_and_resumed(tmp_path, bert_directory):
    def train_and_encode(checkpoint):
        model = get_peft_model(AutoModel.from_pretrained(bert_directory), LoraConfig(), adapter_name="faq")
        trainer = runs.create_trainer(
            tmp_path, ROWS, model, learning_rate=1e-2, num_train_epochs=2, save_strategy="epoch"
        )
        trainer.train(checkpoint)
        trainer.save_model()
        return trainer.embedder.encode("ba do")

    np.testing.assert_allclose(train_and_encode(None), train_and_encode(tmp_path / "checkpoint-1"), atol=1e-6)
    np.testing.assert_allclose(Embedder.from_pretrained(tmp_path).encode("ba do"), train_and_encode(True), atol=1e-6)


def test_adapter_is_rejected_on_base_model_modified_in_memory(tmp_path, bert_directory):
    model = AutoModel.from_pretrained(bert_directory)
    (first := runs.create_trainer(tmp_path, ROWS, model, use_peft=True)).train()
    with pytest.raises(ContrastiveError, match="already contains an adapter"):
        runs.create_trainer(tmp_path, ROWS, model, use_peft=True)
    with pytest.raises(ContrastiveError, match="trained since it was loaded"):
        runs.create_trainer(tmp_path, ROWS, first.model.merge_and_unload(), use_peft=True)


def test_peft_config_without_targets_gets_defaults_and_is_not_mutated(tmp_path):
    config = LoraConfig()
    trainer = runs.create_trainer(
        tmp_path, ROWS, tiny.create_model("distilbert"), trainer_kwargs={"peft_config": config}
    )
    assert config.target_modules is None and sum(w.requires_grad for w in trainer.model.parameters()) == 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_r": 4}, "no effect without use_peft"),
        ({"frozen_dtype": "bfloat16"}, "under an adapter"),
        ({"use_peft": True, "lora_target_modules": ["query", "valeu"]}, "Did you mean value"),
        ({"use_peft": True, "trainer_kwargs": {"peft_config": LoraConfig()}}, "Give one"),
    ],
)
def test_inconsistent_lora_options_are_rejected(tmp_path, options, message):
    with pytest.raises(ContrastiveError, match=message):
        runs.create_trainer(tmp_path, ROWS, **options)
