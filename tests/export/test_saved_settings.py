"""A model's settings are read from the files that its weights came from, and are never guessed."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import runs
import tiny
import transformers as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from hf_contrastive import ContrastiveError, Embedder, export_model
from hf_contrastive.models.serving_layout import get_cache_directory

ROWS = tiny.create_triplets(8)
TEXTS = ["ba do", "Fa [SEP] GA"]
MAIN, TAGGED = "a" * 40, "b" * 40


def save_embedding_model(directory, seed, **settings):
    runs.create_trainer(directory, ROWS, tiny.create_model(seed=seed), **settings).save_model()


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    directory = tmp_path_factory.mktemp("snapshots")
    save_embedding_model(directory / MAIN, 0, pooling="mean")
    save_embedding_model(directory / TAGGED, 1, pooling="cls", query_prompt="ba ")
    save_embedding_model(directory / TAGGED / "small", 2, pooling="last")
    return directory


@pytest.fixture
def repository(snapshots):
    """Put user/model in the Hub cache, with the branch main and the tag v1. The Hub itself is offline."""
    cache = get_cache_directory("user/model")
    shutil.copytree(snapshots, cache / "snapshots")
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(MAIN)
    (cache / "refs/v1").write_text(TAGGED)
    yield cache / "snapshots"
    shutil.rmtree(cache)


@pytest.mark.parametrize(
    ("source", "path"),
    [({}, MAIN), ({"revision": "v1"}, TAGGED), ({"revision": "v1", "subfolder": "small"}, f"{TAGGED}/small")],
)
def test_revision_and_subfolder_select_weights_and_settings(tmp_path, repository, source, path):
    expected = Embedder.from_pretrained(repository / path).encode(TEXTS, "query")
    by_name = runs.create_trainer(tmp_path / "a", ROWS, "user/model", use_peft=True, **source)
    loaded = runs.create_trainer(
        tmp_path / "b", ROWS, tf.AutoModel.from_pretrained("user/model", **source), use_peft=True
    )
    embedders = [Embedder.from_pretrained("user/model", **source)]
    for trainer in (by_name, loaded):
        trainer.save_model()
        embedders += [trainer.embedder, Embedder.from_pretrained(trainer.args.output_dir)]
    for embedder in embedders:
        np.testing.assert_allclose(embedder.encode(TEXTS, "query"), expected, atol=1e-5)


def test_commands_take_revision_and_subfolder(tmp_path, repository, cli):
    source, data = ["--revision", "v1", "--subfolder", "small"], runs.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    assert cli("export", "user/model", tmp_path / "exported", *source)[0] == 0
    assert Embedder.from_pretrained(tmp_path / "exported").settings.pooling == "last"
    arguments = ["--model", "user/model", *source, "--baseline", tmp_path / "exported", "--data", data, "--json"]
    metrics = json.loads(cli("evaluate", *arguments)[1])
    assert all(metrics[name] == pytest.approx(value) for name, value in metrics["baseline"].items())
    with pytest.raises(ContrastiveError, match="omitted for the directory"):
        export_model(tmp_path / "exported", tmp_path / "copy", revision="v1")


def test_local_subfolder_is_detected_from_weight_files(snapshots):
    model = tf.AutoModel.from_pretrained(snapshots / TAGGED, subfolder="small")
    assert Embedder(model).settings.pooling == "last"


def test_ambiguous_revision_is_rejected(repository):
    shutil.copy(repository / MAIN / "model.safetensors", repository / TAGGED)
    model = tf.AutoModel.from_pretrained("user/model", revision="v1")
    with pytest.raises(ContrastiveError, match="Cannot determine"):
        Embedder(model)
    assert Embedder(model, revision="v1").settings.pooling == "cls"


@pytest.mark.parametrize("filename", ["modules.json", "config_sentence_transformers.json"])
def test_unreadable_settings_are_not_replaced_by_defaults(repository, filename):
    edit_json(repository / TAGGED / "config.json", architectures=["BertForMaskedLM"])
    (repository / TAGGED / filename).unlink()
    for overrides in ({}, {"pooling": "cls"}):
        with pytest.raises(ContrastiveError, match=f"Cannot read {filename}"):
            Embedder.from_pretrained("user/model", revision="v1", **overrides)
    if filename == "modules.json":
        Embedder.from_pretrained("user/model", revision="v1", pooling="cls", query_prompt="")


def test_forbidden_settings_file_is_not_treated_as_missing(repository, monkeypatch):
    def deny_download(*args, **kwargs):
        raise OSError("403 Forbidden")

    model = tf.AutoModel.from_pretrained("user/model")
    shutil.rmtree(repository / TAGGED)
    (repository / MAIN / "modules.json").unlink()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", deny_download)
    with pytest.raises(ContrastiveError, match="403"):
        Embedder(model)


def save_sentence_transformer(directory, base, *extra_modules, **options):
    all_modules = [modules.Transformer(base), modules.Pooling(32), *extra_modules]
    SentenceTransformer(modules=all_modules, device="cpu", **options).save(str(directory), create_model_card=False)
    return str(directory)


def assert_matches_sentence_transformers(embedder, directory):
    expected = SentenceTransformer(str(directory), device="cpu").encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(embedder.encode(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["query", "passage", "clustering"])
def test_default_prompt_name_is_applied_and_saved(tmp_path, bert_directory, name):
    prompts = {"query": "ba ", "passage": "do ", "clustering": "fa "}
    base = save_sentence_transformer(tmp_path / "base", bert_directory, prompts=prompts, default_prompt_name=name)
    (trainer := runs.create_trainer(tmp_path / "out", ROWS, base)).save_model()
    for directory in (base, tmp_path / "out"):
        assert_matches_sentence_transformers(trainer.embedder, directory)


def test_lower_case_keeps_special_tokens(tmp_path, bert_directory):
    base = Path(save_sentence_transformer(tmp_path / "base", bert_directory))
    edit_json(base / "sentence_bert_config.json", do_lower_case=True)
    edit_json(base / "tokenizer.json", normalizer=None)
    (trainer := runs.create_trainer(tmp_path / "out", ROWS, str(base))).save_model()
    for directory in (base, tmp_path / "out"):
        assert_matches_sentence_transformers(trainer.embedder, directory)


@pytest.mark.parametrize(
    "keys", [[(None, "extra")], [(None, "hidden"), (None, None), ("hidden", "sentence_embedding")]]
)
def test_dense_modules_follow_their_keys(tmp_path, bert_directory, keys):
    layers = [
        modules.Dense(32, 32, module_input_name=input_key or "sentence_embedding", module_output_name=output_key)
        for input_key, output_key in keys
    ]
    directory = save_sentence_transformer(tmp_path, bert_directory, *layers)
    assert_matches_sentence_transformers(Embedder.from_pretrained(directory), directory)


def test_dense_module_on_token_embeddings_is_rejected(tmp_path, bert_directory):
    layer = modules.Dense(32, 32, module_input_name="token_embeddings", module_output_name="sentence_embedding")
    with pytest.raises(ContrastiveError, match="token_embeddings"):
        Embedder.from_pretrained(save_sentence_transformer(tmp_path, bert_directory, layer))


def test_mining_loads_both_models_from_subfolders(tmp_path, snapshots, cli):
    tf.BertForSequenceClassification(tiny.create_model(num_labels=1).config).save_pretrained(tmp_path / "reranker")
    tiny.create_tokenizer().save_pretrained(tmp_path / "reranker")
    files = ["--data", runs.write_jsonl(tmp_path / "rows.jsonl", ROWS), "--output", tmp_path / "mined.jsonl"]
    reranker = ["--cross_encoder", tmp_path, "--cross_encoder_subfolder", "reranker"]
    assert cli("mine", "--model", snapshots, "--subfolder", MAIN, *reranker, *files)[0] == 0
