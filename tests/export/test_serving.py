"""Other loaders reproduce the trained embeddings from a saved model directory."""

import json
import zipfile
from pathlib import Path
from string import ascii_lowercase
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import runs
import tiny
import torch
import transformers as tf
from peft import LoraConfig, PeftModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from hf_contrastive import ContrastiveError, Embedder

ROWS = tiny.create_triplets(16)
TEXTS = [row["anchor"] for row in ROWS] + ["问题 Ba", " ba do ", "fa " * 80]
PROMPTS = {"query_prompt": "ba: ", "document_prompt": "do fa: "}


def assert_loaders_agree(directory, expected=None):
    embedder, baseline = Embedder.from_pretrained(directory), SentenceTransformer(str(directory), device="cpu")
    for role, encode in (("query", baseline.encode_query), ("document", baseline.encode_document)):
        actual = embedder.encode(TEXTS, role)
        np.testing.assert_allclose(encode(TEXTS, normalize_embeddings=expected is None), actual, atol=1e-5)
        if expected:
            np.testing.assert_allclose(expected.encode(TEXTS, role), actual, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "pooling"),
    [("bert", "mean"), ("bert", "cls"), ("bert", "last"), ("roberta", "cls"), ("llama", None), ("qwen3", "mean")],
)
def test_sentence_transformers_reproduces_saved_model_and_checkpoint(tmp_path, family, pooling):
    base, options = tiny.save_model(tmp_path / "base", family), {"save_strategy": "epoch", "learning_rate": 1e-3}
    trainer = runs.create_trainer(tmp_path / "out", ROWS, base, pooling=pooling, max_length=12, **PROMPTS, **options)
    trainer.train()
    trainer.save_model()
    for directory in (tmp_path / "out", tmp_path / "out" / "checkpoint-1"):
        assert_loaders_agree(directory, trainer.embedder)


def test_saved_adapter_reproduces_trained_embeddings(tmp_path, bert_directory):
    extra = {"peft_config": LoraConfig(target_modules=["query", "value"])}
    trainer = runs.create_trainer(
        tmp_path, ROWS, bert_directory, trainer_kwargs=extra, pooling="cls", learning_rate=1e-2, **PROMPTS
    )
    trainer.train()
    trainer.save_model()
    assert_loaders_agree(tmp_path, trainer.embedder)
    reloaded = PeftModel.from_pretrained(tf.AutoModel.from_pretrained(bert_directory), tmp_path, is_trainable=True)
    assert runs.create_trainer(tmp_path, ROWS, reloaded).embedder.settings == trainer.embedder.settings
    with pytest.raises(ContrastiveError, match="already contains an adapter"):
        runs.create_trainer(tmp_path, ROWS, bert_directory).train()


def test_save_model_writes_legacy_sentence_transformers_layout(tmp_path):
    runs.create_trainer(tmp_path, ROWS, pooling="last", query_prompt="ba ", document_prompt="ba ").save_model()
    module_types = [module["type"] for module in json.loads((tmp_path / "modules.json").read_text())]
    assert module_types == [f"sentence_transformers.models.{name}" for name in ("Transformer", "Pooling", "Normalize")]
    pooling = json.loads((tmp_path / "1_Pooling" / "config.json").read_text())
    assert [enabled for name, enabled in pooling.items() if name.startswith("pooling_mode_")] == [False] * 5 + [True]
    assert pooling["word_embedding_dimension"] == 32
    actual = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(actual, Embedder.from_pretrained(tmp_path).encode(TEXTS), atol=1e-5)


def save_sentence_transformer(directory, base, pooling="cls", *extra_modules, include_prompt=True, **options):
    transformer = modules.Transformer(base, max_seq_length=9)
    all_modules = [transformer, modules.Pooling(32, pooling, include_prompt), *extra_modules]
    SentenceTransformer(modules=all_modules, device="cpu", **options).save(str(directory), create_model_card=False)
    return str(directory)


@pytest.mark.parametrize("pooling", ["cls", "max"])
@pytest.mark.parametrize("by_name", [True, False])
def test_save_model_preserves_base_model_settings(tmp_path, bert_directory, by_name, pooling):
    base = save_sentence_transformer(
        tmp_path / "base", bert_directory, pooling, prompts={"query": "ba ", "document": "do ", "x": "fa"}
    )
    assert_loaders_agree(base)
    model = base if by_name else type(tiny.create_model()).from_pretrained(base)
    runs.create_trainer(tmp_path / "out", ROWS, model).save_model()
    settings = Embedder.from_pretrained(tmp_path / "out").settings
    assert (settings.pooling, settings.max_length, settings.query_prompt) == (pooling, 9, "ba ")
    assert (settings.document_prompt, settings.other_prompts) == ("do ", {"x": "fa"})


def test_dense_modules_are_supported_for_encoding_and_rejected_for_training(tmp_path, bert_directory):
    base = save_sentence_transformer(
        tmp_path / "base", bert_directory, "mean", modules.Dense(32, 16), modules.Normalize()
    )
    assert_loaders_agree(base)
    with pytest.raises(ContrastiveError, match="Dense"):
        runs.create_trainer(tmp_path, ROWS, base)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("mean", modules.LayerNorm(32)), {}, "LayerNorm"),
        (("weightedmean",), {}, "weightedmean"),
        (("mean",), {"include_prompt": False, "prompts": {"query": "ba "}}, "prompts out of pooling"),
    ],
)
def test_from_pretrained_rejects_unsupported_modules_and_pooling(tmp_path, bert_directory, arguments, options, message):
    with pytest.raises(ContrastiveError, match=message):
        Embedder.from_pretrained(save_sentence_transformer(tmp_path, bert_directory, *arguments, **options))


def test_trainer_requires_pooling_when_base_settings_are_unreachable(tmp_path):
    model = tiny.create_model()
    model.name_or_path = "nobody/unreachable"
    with pytest.raises(ContrastiveError, match="set pooling"):
        runs.create_trainer(tmp_path, ROWS, model)
    assert runs.create_trainer(tmp_path, ROWS, model, pooling="cls").embedder.settings.pooling == "cls"


def test_saved_files_contain_no_hub_token(tmp_path, bert_directory):
    options = {"hub_token": "hf_notarealtoken", "save_strategy": "epoch", "report_to": "tensorboard"}
    trainer = runs.create_trainer(tmp_path, ROWS, bert_directory, trainer_kwargs={"eval_dataset": ROWS}, **options)
    trainer.train()
    trainer.save_model()
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        members = zipfile.ZipFile(path) if zipfile.is_zipfile(path) else None
        contents = [members.read(name) for name in members.namelist()] if members else [path.read_bytes()]
        assert not any(b"notarealtoken" in content for content in contents), path
    assert torch.load(tmp_path / "training_args.bin", weights_only=False).temperature == 0.05


def test_remote_code_requires_trust_remote_code(tmp_path):
    directory = Path(tiny.save_model(tmp_path / "base"))
    config = json.loads((directory / "config.json").read_text())
    remote_code_config = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
    }
    (directory / "config.json").write_text(json.dumps(config | remote_code_config))
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ContrastiveError, match="trust_remote_code"):
        Embedder.from_pretrained(directory)
    assert not (tmp_path / "ran").exists()


def test_end_token_survives_tokenizer_reload_and_overwrite(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", "<|padding|>", "Ġ", *ascii_lowercase])}

    def create_neox_tokenizer():
        return tf.GPTNeoXTokenizer(vocab=vocabulary, merges=[])

    for name, create_tokenizer in (
        ("default", lambda: tiny.create_tokenizer(decoder=True)),
        ("neox", create_neox_tokenizer),
    ):
        tokenizer, directory = create_tokenizer(), tmp_path / name
        trainer = runs.create_trainer(directory, ROWS, tiny.create_model("llama"), tokenizer)
        trainer.save_model()
        if name == "default":
            tokenizer.save_pretrained(directory)
        assert_loaders_agree(directory, trainer.embedder)
        continued = runs.create_trainer(directory, ROWS, str(directory), create_tokenizer())
        np.testing.assert_allclose(continued.embedder.encode(TEXTS), trainer.embedder.encode(TEXTS), atol=1e-5)
    with pytest.raises(ContrastiveError, match="lack the end token"):
        trainer.embedder.embed(create_neox_tokenizer()(["ba"], return_tensors="pt"))


def test_mirror_404_is_treated_as_missing_settings_file(tmp_path, monkeypatch):
    def fail_download(*args, **kwargs):
        cause = OSError("404 Not Found")
        cause.response = SimpleNamespace(status_code=404)
        raise huggingface_hub.errors.LocalEntryNotFoundError("not in the cache") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    model = tiny.create_model()
    model.name_or_path = "somebody/plain"
    assert runs.create_trainer(tmp_path, ROWS, model).embedder.settings.pooling == "mean"
