"""Only files that the library wrote are replaced, and a directory's verdict and card describe its weights."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import runs
import tiny
import torch
from transformers import AutoModel, TrainerCallback
from write_faults import read_tree

from hf_contrastive import ContrastiveConfig, ContrastiveError, ContrastiveTrainer, Embedder, export_model
from hf_contrastive.output.directories import lock_directory
from hf_contrastive.output.manifest import MANIFEST_FILE

ROWS, DEV = tiny.create_translations(16), tiny.create_translations(12, seed=1)


@pytest.fixture(autouse=True)
def skip_charts(monkeypatch):
    report = "<h1>Did the model get better?</h1>"
    monkeypatch.setattr("hf_contrastive.evaluation.report.render_report", lambda *arguments: report)


@pytest.fixture
def job_flags(tmp_path, bert_directory):
    train, dev = runs.write_jsonl(tmp_path / "pairs.jsonl", ROWS), runs.write_jsonl(tmp_path / "dev.jsonl", DEV)
    data_flags = ["--train_data", train, "--eval_data", dev]
    return ["--model", bert_directory, *data_flags, "--output_dir", tmp_path / "out", "--max_steps", 1]


def train_model(directory, model=None, dev=DEV, callbacks=None, **options):
    trainer_kwargs = {"eval_dataset": dev, "callbacks": callbacks}
    options = {"max_steps": 2, "learning_rate": 1e-2} | options
    trainer = runs.create_trainer(directory, ROWS, model, trainer_kwargs=trainer_kwargs, **options)
    trainer.train()
    return trainer


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"owner": "user"}')
    return path


def read_json(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("flags", [[], ["--overwrite_output_dir"]])
@pytest.mark.parametrize(
    ("command", "name"),
    [("train", "config.json"), ("train", "report.html"), ("sweep", "sweep.json"), ("sweep", "best/verdict.json")],
)
def test_command_rejects_user_file_with_output_name(cli, job_flags, tmp_path, command, name, flags):
    write_user_file(tmp_path / "out" / name)
    expected = read_tree(tmp_path / "out")
    exit_code, _, log = cli(command, *job_flags, *flags)
    assert exit_code == 1 and "did not write" in log and read_tree(tmp_path / "out") == expected


def test_rejected_save_keeps_user_file_and_trained_model(tmp_path):
    path, trainer = write_user_file(tmp_path / "config.json"), train_model(tmp_path, dev=None)
    with pytest.raises(ContrastiveError, match=r"config\.json.*is saved in"):
        trainer.save_model()
    (fallback,) = tmp_path.glob("trained-model-*")
    assert "owner" in path.read_text()
    assert torch.equal(*map(runs.flatten_weights, (Embedder.from_pretrained(fallback).model, trainer.model)))


def test_save_model_accepts_tokenizer_that_user_saved_first(tmp_path):
    tiny.create_tokenizer(decoder=True).save_pretrained(tmp_path)
    runs.create_trainer(tmp_path, ROWS, tiny.create_model("llama"), tiny.create_tokenizer(decoder=True)).save_model()
    assert Embedder.from_pretrained(tmp_path).settings.end_token


def test_checkpoint_rotation_preserves_foreign_files(tmp_path):
    paths = [write_user_file(tmp_path / name) for name in ("checkpoint-notes/a.txt", "checkpoint-1/a.txt")]
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1, "max_steps": 3}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    trainer = train_model(tmp_path, dev=ROWS, save_total_limit=1, **options)
    (state_path,) = tmp_path.glob("checkpoint-*/trainer_state.json")
    assert (
        read_json(state_path)["best_model_checkpoint"] == trainer.state.best_model_checkpoint == str(state_path.parent)
    )
    assert all(list(path.parent.iterdir()) == [path] for path in paths)


def test_commands_do_not_destroy_their_inputs(cli, job_flags, tmp_path, bert_directory):
    output_directory, pairs = tmp_path / "out", tmp_path / "pairs.jsonl"
    assert cli("train", *job_flags)[0] == 0
    shutil.copytree(output_directory / "checkpoint-1", output_directory / "best")
    (texts := tmp_path / "texts.npy").write_text("ba do\n")
    expected = read_tree(tmp_path)
    for arguments in (
        ["train", *job_flags, "--overwrite_output_dir", "--model", output_directory],
        ["train", *job_flags, "--overwrite_output_dir", "--model", output_directory / "checkpoint-1"],
        ["sweep", *job_flags, "--overwrite_output_dir", "--model", output_directory / "best"],
        ["mine", "--model", bert_directory, "--data", pairs, "--output", pairs, "--overwrite"],
        ["mine", "--model", bert_directory, "--data", tmp_path / "*.jsonl", "--output", pairs, "--overwrite"],
        ["encode", texts, "--model", bert_directory, "--output", texts],
    ):
        exit_code, _, log = cli(*arguments)
        assert exit_code == 1 and "the input" in log and read_tree(tmp_path) == expected


def test_export_does_not_replace_base_model_of_its_source(tmp_path, bert_directory):
    shutil.copytree(bert_directory, source := tmp_path / "source")
    export_model(source, tmp_path / "merged")
    shutil.rmtree(source)
    runs.create_trainer(source, ROWS, str(tmp_path / "merged"), use_peft=True).save_model()
    with pytest.raises(ContrastiveError, match="destroy the input"):
        export_model(source, tmp_path / "merged")


@pytest.mark.parametrize("writer", ["earlier version", "transformers"])
def test_model_without_manifest_can_be_overwritten(cli, job_flags, tmp_path, writer):
    if writer == "transformers":
        tiny.save_model(tmp_path / "out", seed=1)
    else:
        assert cli("train", *job_flags)[0] == 0
        shutil.copytree(Path(__file__).parents[1] / "saved/format-1/checkpoint-2", tmp_path / "out/checkpoint-2")
        for path in list(tmp_path.rglob(MANIFEST_FILE)):
            path.unlink()
    flags = ["--overwrite_output_dir", "--pooling", "cls", "--max_steps", 2, "--save_total_limit", 1]
    assert cli("train", *job_flags, *flags)[0] == 0
    assert Embedder.from_pretrained(tmp_path / "out").settings.pooling == "cls"
    assert [path.name for path in tmp_path.glob("out/checkpoint-*")] == ["checkpoint-2"]


def test_verdict_and_card_describe_saved_weights(tmp_path):
    train_model(tmp_path).save_model()
    expected = read_tree(tmp_path)
    trainer = train_model(tmp_path, learning_rate=1e-3)
    trainer.create_model_card()
    assert all((tmp_path / name).read_bytes() == expected[name] for name in ("verdict.json", "README.md"))
    pending_verdict = read_json(tmp_path / "unsaved-run/verdict.json")
    trainer.save_model()
    assert read_json(tmp_path / "verdict.json") == pending_verdict and not (tmp_path / "unsaved-run").exists()

    with torch.no_grad():
        trainer.model.embeddings.word_embeddings.weight.mul_(2)
    for saving_trainer in (trainer, train_model(tmp_path, dev=None)):
        saving_trainer.save_model()
        assert not (tmp_path / "verdict.json").exists() and not (tmp_path / "report.html").exists()
        assert read_json(tmp_path / "contrastive_history.json")["verdicts"] == {}


def test_create_model_card_keeps_user_readme(tmp_path):
    path = write_user_file(tmp_path / "README.md")
    runs.create_trainer(tmp_path, ROWS).create_model_card()
    assert "owner" in path.read_text()


def test_second_train_call_keeps_base_score_and_adds_steps(tmp_path):
    trainer = train_model(tmp_path)
    first_comparison = trainer.comparisons["eval"]
    trainer.train()
    trainer.save_model()
    history = read_json(tmp_path / "contrastive_history.json")
    assert history["options"]["steps"] == 4
    assert history["verdicts"]["eval"]["base"] == first_comparison.base != first_comparison.tuned
    assert "after 4 earlier training steps" in str(train_model(tmp_path, trainer.model).comparisons["eval"])


def test_second_run_on_directory_in_use_is_rejected(cli, job_flags, tmp_path):
    results = []

    class SecondRunCallback(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            results.append(cli("train", *job_flags))

    train_model(tmp_path / "out", dev=None, callbacks=[SecondRunCallback()])
    with lock_directory(tmp_path / "out", "run"), ThreadPoolExecutor() as executor:
        results.append(executor.submit(cli, "sweep", *job_flags).result())
    assert [(exit_code, "in use by another run" in log) for exit_code, _, log in results] == [(1, True)] * 2


def test_train_after_hyperparameter_search_starts_from_new_model(tmp_path, bert_directory):
    def create_trainer():
        args = ContrastiveConfig(str(tmp_path), **runs.QUIET, max_steps=1)
        datasets = {"train_dataset": ROWS, "eval_dataset": DEV}
        return ContrastiveTrainer(args=args, model_init=lambda: AutoModel.from_pretrained(bert_directory), **datasets)

    trainer, reference_trainer = create_trainer(), create_trainer()
    trainer.hyperparameter_search(lambda trial: {}, lambda metrics: metrics["eval_loss"], n_trials=1)
    trainer.train()
    trainer.save_model()
    reference_trainer.train()
    assert torch.equal(runs.flatten_weights(trainer.model), runs.flatten_weights(reference_trainer.model))
    assert read_json(tmp_path / "contrastive_history.json")["options"]["steps"] == 1


def test_run_resumes_from_checkpoint_that_is_also_its_model(tmp_path, bert_directory):
    options = {"dev": None, "save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    train_model(tmp_path, bert_directory, **options)
    expected = read_tree(checkpoint := tmp_path / "checkpoint-2")
    trainer = train_model(tmp_path, str(checkpoint), max_steps=4, resume_from_checkpoint=str(checkpoint), **options)
    assert trainer.state.global_step == 4 and read_tree(checkpoint) == expected


@pytest.mark.parametrize("use_dora", [False, True])
def test_save_model_replaces_user_saved_adapter_only_if_weights_match(tmp_path, bert_directory, use_dora):
    trainer = train_model(tmp_path, bert_directory, dev=None, use_peft=True, use_dora=use_dora, pooling="cls")
    for name in ("current", "earlier"):
        trainer.model.save_pretrained(tmp_path / name)
    trainer.save_model(tmp_path / "current")
    assert Embedder.from_pretrained(tmp_path / "current").settings.pooling == "cls"
    trainer.train()
    with pytest.raises(ContrastiveError, match="did not write"):
        trainer.save_model(tmp_path / "earlier")
