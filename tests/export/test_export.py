"""`export_model` and the model card."""

import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import runs
import tiny
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

import hf_contrastive.export
from hf_contrastive import ContrastiveError, Embedder, export_model
from hf_contrastive.export import standalone

ROWS = tiny.create_translations(24)
QUERIES = ["How do I reset my password?"]
DOCUMENTS = ["Open the settings and choose a new password.", "We ship in two days."]
PROMPTS = {"query_prompt": "ba '\"| <b>\n```\n# do: ", "document_prompt": "fi: ", "max_length": 30}


def train_and_save(tmp_path, family="bert", **options):
    base = tiny.save_model(tmp_path / "base", family)
    extra = {"eval_dataset": {"a|<i>": tiny.create_translations(12, seed=1)}}
    trainer = runs.create_trainer(
        tmp_path / "out", ROWS, base, trainer_kwargs=extra, learning_rate=1e-2, **PROMPTS | options
    )
    trainer.train()
    trainer.save_model()
    return trainer


def assert_card_examples_match_trainer(directory, trainer):
    snippets = re.findall(r"^```python\n(.*?)^```", (directory / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert len(snippets) == 3  # sentence-transformers, hf_contrastive and transformers
    for snippet in snippets:
        exec(snippet.replace("path/to/model", str(directory)), namespace := {})
        np.testing.assert_allclose(namespace["queries"], trainer.embedder.encode(QUERIES, "query"), atol=1e-5)
        np.testing.assert_allclose(namespace["documents"], trainer.embedder.encode(DOCUMENTS, "document"), atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [("bert", {"pooling": "cls"}), ("distilbert", {"use_dora": True}), ("llama", {}), ("qwen3", {"pooling": "mean"})],
)
def test_card_examples_reproduce_embeddings_for_adapter_and_export(tmp_path, cli, family, options):
    trainer = train_and_save(tmp_path, family, use_peft=True, **options)
    assert_card_examples_match_trainer(tmp_path / "out", trainer)
    assert cli("export", tmp_path / "out", tmp_path / "merged")[0] == 0
    for name in ("base", "out"):
        shutil.rmtree(tmp_path / name)
    assert_card_examples_match_trainer(tmp_path / "merged", trainer)
    assert trainer.comparisons["a|<i>"].verdict in (tmp_path / "merged" / "README.md").read_text()


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_onnx_export_matches_trained_embeddings(tmp_path, family):
    trainer = train_and_save(tmp_path, family, use_peft=True)
    export_model(tmp_path / "out", tmp_path / "merged", onnx=True)
    path, tokenizer = tmp_path / "merged/onnx/model.onnx", AutoTokenizer.from_pretrained(tmp_path / "merged")
    for texts in (DOCUMENTS, ["ba"]):
        batch = tokenizer(["fi: " + text for text in texts], padding=True, truncation=True, max_length=30)
        inputs = {name: np.array(batch[name]) for name in ("input_ids", "attention_mask")}
        (actual,) = onnxruntime.InferenceSession(path).run(["sentence_embedding"], inputs)
        np.testing.assert_allclose(actual, trainer.embedder.encode(texts, "document"), atol=1e-4)
    assert b"site-packages" not in path.read_bytes()


def test_onnx_export_without_extra_reports_install_command(tmp_path, bert_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    monkeypatch.delitem(sys.modules, "hf_contrastive.export.onnx_export", raising=False)
    monkeypatch.delattr(hf_contrastive.export, "onnx_export", raising=False)
    with pytest.raises(ContrastiveError, match=r"pip install 'hf_contrastive\[onnx\]'"):
        export_model(bert_directory, tmp_path, onnx=True)


def test_export_model_replaces_only_unmodified_export_of_same_source(tmp_path, bert_directory):
    for _ in range(2):
        export_model(bert_directory, tmp_path / "merged")
    with pytest.raises(ContrastiveError, match="not an unmodified export"):
        export_model(tiny.save_model(tmp_path / "other"), tmp_path / "merged")
    (tmp_path / "merged/notes.txt").write_text("user notes")
    for destination in (tmp_path / "merged", tmp_path / "merged/notes.txt", bert_directory):
        with pytest.raises(ContrastiveError, match="not an unmodified export"):
            export_model(bert_directory, destination)
    assert (tmp_path / "merged/notes.txt").read_text() == "user notes"


def test_export_model_writes_nothing_when_embeddings_differ(tmp_path, monkeypatch):
    train_and_save(tmp_path, use_peft=True)
    monkeypatch.setattr("peft.LoraModel.merge_and_unload", lambda self, **_: self.unload())
    with pytest.raises(ContrastiveError, match="differs from its source"):
        standalone.export_model(tmp_path / "out", tmp_path / "merged")
    assert {path.name for path in tmp_path.iterdir()} == {"base", "out"}


def test_card_has_valid_metadata_and_escapes_user_text(tmp_path):
    trainer = train_and_save(tmp_path, mine_negatives=1)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.pipeline_tag, card.data.library_name) == ("sentence-similarity", "sentence-transformers")
    assert card.data.eval_results[0].metric_value == pytest.approx(trainer.comparisons["a|<i>"].tuned, abs=1e-4)
    prose = re.sub(r"^```python\n.*?^```", "", card.text, flags=re.DOTALL | re.MULTILINE)
    assert "negatives | 1 |" in prose and not any(text in prose for text in ("<b>", "<i>", "```", "\n# do"))
    assert str(tmp_path) not in card.content and not any(row["anchor"] in card.content for row in ROWS)
    assert_card_examples_match_trainer(tmp_path / "out", trainer)


@pytest.mark.parametrize("use_peft", [False, True])
def test_save_model_preserves_user_readme(tmp_path, use_peft):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("My notes")
    train_and_save(tmp_path, use_peft=use_peft)
    assert (tmp_path / "out/README.md").read_text() == "My notes"
    assert Embedder.from_pretrained(tmp_path / "out").embedding_dim == 32
