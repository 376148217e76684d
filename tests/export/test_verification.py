"""A final save reproduces the model in memory, and a model that cannot be saved is rejected before training."""

import json

import numpy as np
import pytest
import runs
import tiny
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers

from hf_contrastive import ContrastiveError, Embedder
from hf_contrastive.export import verification

ROWS = tiny.create_triplets(8)
TEXTS = ["ba do", "Fa <item> ga " * 40]


def assert_saved_model_matches(trainer):
    trainer.train()
    trainer.save_model()
    actual = Embedder.from_pretrained(trainer.args.output_dir).encode(TEXTS)
    np.testing.assert_allclose(actual, trainer.embedder.encode(TEXTS), atol=1e-4)


def remove_layer(model):
    del model.encoder.layer[0]


def add_tokens(model):
    model.resize_token_embeddings(260, mean_resizing=False)


def edit_token_embedding(model):
    model.get_input_embeddings().weight.data[255] += 1  # No probe text contains this token.


def replace_activation(model):
    model.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.Tanh()


def add_hook(model):
    model.encoder.layer[0].output.dense.register_forward_hook(lambda _, __, output: 2 * output)


def edit_config(model):
    model.config.layer_norm_eps = 1.0


@pytest.mark.parametrize(
    ("change", "use_peft"),
    [
        *[(change, False) for change in (remove_layer, replace_activation, add_hook, edit_config)],
        *[(change, True) for change in (remove_layer, add_tokens, edit_token_embedding, replace_activation)],
    ],
)
def test_unsavable_change_is_rejected_before_training_and_on_save(tmp_path, bert_directory, change, use_peft):
    change(model := tf.AutoModel.from_pretrained(bert_directory))
    trainer = runs.create_trainer(tmp_path, ROWS, model, use_peft=use_peft)
    for method in (trainer.train, trainer.save_model):
        with pytest.raises(ContrastiveError, match="would not reproduce"):
            method()
    assert trainer.state.global_step == 0


def test_recorded_changes_are_saved_and_accept_an_adapter(tmp_path, bert_directory):
    model, tokenizer = tf.AutoModel.from_pretrained(bert_directory, add_pooling_layer=False), tiny.create_tokenizer()
    tokenizer.add_tokens(["<item>"])
    add_tokens(model)
    remove_layer(model)
    model.config.num_hidden_layers = 1
    assert_saved_model_matches(runs.create_trainer(tmp_path / "full", ROWS, model, tokenizer))
    assert_saved_model_matches(runs.create_trainer(tmp_path / "lora", ROWS, str(tmp_path / "full"), use_peft=True))


def test_trainable_weight_outside_adapter_is_rejected(tmp_path, bert_directory):
    trainer = runs.create_trainer(tmp_path, ROWS, bert_directory, use_peft=True)
    trainer.model.embeddings.LayerNorm.weight.requires_grad_(True)
    with pytest.raises(ContrastiveError, match=r"LayerNorm\.weight is trainable"):
        trainer.train()


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "all", "modules_to_save": ["LayerNorm"], "use_dora": True},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": [4, 5]},
    ],
    ids=str,
)
def test_adapter_variants_pass_verification(tmp_path, bert_directory, options):
    extra = {"peft_config": LoraConfig(**options)}
    assert_saved_model_matches(runs.create_trainer(tmp_path, ROWS, bert_directory, None, extra, learning_rate=1e-2))


def test_merged_adapter_passes_verification(tmp_path, bert_directory):
    model = get_peft_model(tf.AutoModel.from_pretrained(bert_directory), LoraConfig(init_lora_weights=False))
    model.merge_adapter()
    runs.create_trainer(tmp_path, ROWS, model).save_model()


def test_adapter_is_saved_with_base_model_that_has_no_name(tmp_path):
    assert_saved_model_matches(runs.create_trainer(tmp_path, ROWS, use_peft=True, learning_rate=1e-2))


def test_save_detects_wrong_weights_in_files(tmp_path, monkeypatch):
    trainer = runs.create_trainer(tmp_path, ROWS)
    monkeypatch.setattr(trainer.model, "save_pretrained", tiny.create_model(seed=1).save_pretrained)
    with pytest.raises(ContrastiveError, match="missing or differ"):
        trainer.save_model()


@pytest.mark.parametrize("use_peft", [False, True])
def test_verification_shares_weights_and_preserves_random_state(tmp_path, bert_directory, monkeypatch, use_peft):
    trainer, pointers = runs.create_trainer(tmp_path, ROWS, bert_directory, use_peft=use_peft), []
    compute_hidden_states, random_state = verification._compute_hidden_states, torch.get_rng_state()

    def record_pointers(model, input_ids):
        pointers.append({weight.data_ptr() for weight in model.parameters()})
        return compute_hidden_states(model, input_ids)

    monkeypatch.setattr(verification, "_compute_hidden_states", record_pointers)
    trainer.save_model()
    assert len(pointers) == 2 and pointers[0] == pointers[1]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_tokenizer_changes_survive_saving(tmp_path):
    tokenizer = tf.BertTokenizer(vocab=tiny.create_tokenizer().get_vocab())
    tokenizer.backend_tokenizer.normalizer, tokenizer.truncation_side = normalizers.NFKC(), "left"
    assert_saved_model_matches(runs.create_trainer(tmp_path, ROWS, None, tokenizer, max_length=9))


def test_tokenizer_is_saved_for_model_type_that_overrides_its_class(tmp_path):
    assert_saved_model_matches(trainer := runs.create_trainer(tmp_path, ROWS, tiny.create_model("qwen2")))
    for trust_remote_code in (None, True):
        reloaded = tf.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=trust_remote_code)
        assert reloaded(TEXTS).input_ids == trainer.processing_class(TEXTS).input_ids


REMOTE_CODE = """from transformers import BertConfig, BertModel

class Config(BertConfig):
    model_type = "custom"

class Model(BertModel):
    config_class = Config

    def forward(self, *args, **kwargs):
        return (super().forward(*args, **kwargs)[0].tanh(),)
"""


@pytest.mark.parametrize("use_peft", [False, True])
def test_model_with_remote_code_passes_verification(tmp_path, use_peft):
    base = tiny.save_model(directory := tmp_path / "base")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    config = json.loads((directory / "config.json").read_text()) | {"model_type": "custom", "auto_map": auto_map}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "custom.py").write_text(REMOTE_CODE)
    trainer = runs.create_trainer(tmp_path / "out", ROWS, base, trust_remote_code=True, use_peft=use_peft)
    trainer.train()
    trainer.save_model()
    actual = Embedder.from_pretrained(tmp_path / "out", trust_remote_code=True).encode(TEXTS)
    np.testing.assert_allclose(actual, trainer.embedder.encode(TEXTS), atol=1e-5)


def test_adapter_from_add_adapter_passes_verification(tmp_path, bert_directory):
    (model := tf.AutoModel.from_pretrained(bert_directory)).add_adapter(LoraConfig(target_modules=["query"]), "faq")
    assert_saved_model_matches(runs.create_trainer(tmp_path, ROWS, model, learning_rate=1e-2))
