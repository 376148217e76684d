"""A kill or a failed write at any file operation leaves the old result, the new one, or a rejected directory."""

import os
import random
import re
import signal

import pytest
import runs
import tiny
from write_faults import FaultInjector, read_tree, restore_tree

from hf_contrastive import ContrastiveError, Embedder
from hf_contrastive.output.directories import lock_directory
from hf_contrastive.output.manifest import Manifest

resource = pytest.importorskip("resource", reason="needs POSIX resource limits and fork")
USER_FILES = ("notes.txt", "best/notes.txt", "checkpoint-1/notes.txt")
# Their content depends on the time, or they describe a run whose model is not saved.
VOLATILE_PATTERN = re.compile(r"unsaved-run|checkpoint-|trials/|sweep\.|(^|/)\.")


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """Maps each writing command to a function from the output directory to its arguments."""
    directory = tmp_path_factory.mktemp("inputs")
    model = tiny.save_model(directory / "base", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    pairs = runs.write_jsonl(directory / "pairs.jsonl", tiny.create_translations(12))
    dev = runs.write_jsonl(directory / "dev.jsonl", tiny.create_translations(4, seed=1))
    (texts := directory / "texts.txt").write_text("ba do\nfa ga\n" * 40)
    job = ["--model", model, "--train_data", pairs, "--eval_data", dev, "--save_total_limit", 1]
    sweep = [*job, "--max_steps", 1, "--save_strategy", "no", "--grid", "temperature=0.1"]
    return {
        "train": lambda out: ["train", *job, "--max_steps", 2, "--output_dir", out],
        "sweep": lambda out: ["sweep", *sweep, "--output_dir", out],
        "export": lambda out: ["export", model, out / "export"],
        "mine": lambda out: ["mine", "--model", model, "--data", pairs, "--output", out / "mined.jsonl", "--overwrite"],
        "encode": lambda out: ["encode", texts, "--model", model, "--output", out / "vectors.npy"],
    }


@pytest.fixture(autouse=True)
def skip_slow_output(monkeypatch):
    monkeypatch.setattr("hf_contrastive.evaluation.report.render_report", render_short_report)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def render_short_report(sections, losses, settings):
    return f"<h1>Did the model get better?</h1>{settings}"


def select_result(tree, prefix):
    """Return the files under `prefix` that make up a command's result."""
    names = [name for name in tree if name.startswith(prefix) and not VOLATILE_PATTERN.search(name)]
    return {name: tree[name] for name in names if tree[name] is not None and name not in USER_FILES}


@pytest.mark.parametrize(
    ("name", "prefix", "old_flags", "new_flags"),
    [
        ("train", "", ["--max_steps", 1, "--pooling", "cls"], ["--overwrite_output_dir"]),
        ("sweep", "best", ["--pooling", "cls"], ["--overwrite_output_dir"]),
        ("export", "export", [], []),
        ("mine", "", ["--num_negatives", 1], []),
        ("encode", "", ["--pooling", "cls"], []),
    ],
    ids=["train", "sweep", "export", "mine", "encode"],
)
def test_fault_at_each_file_operation_leaves_one_result(cli, commands, tmp_path, name, prefix, old_flags, new_flags):
    arguments = commands[name](tmp_path)
    assert cli(*arguments, *old_flags)[0] == 0
    for path in (tmp_path / user_file for user_file in USER_FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("user file")
    old_result, injector = select_result(read_tree(tmp_path), prefix), FaultInjector(tmp_path)
    injector.run_command(lambda: cli(*arguments, *new_flags))
    new_result, directory = select_result(read_tree(tmp_path), prefix), tmp_path / prefix
    assert (new_result != old_result or name == "export") and len(injector.trees) > 2

    for tree in injector.trees:
        assert [tree.get(user_file) for user_file in USER_FILES] == [b"user file"] * 3
        if select_result(tree, prefix) in (old_result, new_result):
            continue
        restore_tree(tmp_path, tree)
        with pytest.raises(ContrastiveError, match=r"was interrupted.*To recover"):
            Embedder.from_pretrained(directory)
        assert not (directory / "config.json").exists()  # Other libraries cannot load it either.
        with lock_directory(directory, "write"):
            assert select_result(read_tree(tmp_path), prefix) == new_result
    if name == "train":
        for tree in injector.trees:  # The old checkpoint is deleted only after the new one is complete.
            assert any(f"checkpoint-{step}/trainer_state.json" in tree for step in (1, 2))
            assert ("checkpoint-2" in tree) == ("checkpoint-2/trainer_state.json" in tree)
    for tree in random.Random(0).sample(injector.trees, 3):
        restore_tree(tmp_path, tree)
        assert cli(*arguments, *new_flags)[0] == 0
        assert select_result(read_tree(tmp_path), prefix) == new_result
        assert not [path for path in tmp_path.rglob(".*") if path.name != ".contrastive_manifest.json"]


def test_train_without_flags_resumes_after_failed_commit(cli, commands, tmp_path, monkeypatch):
    arguments, save = commands["train"](tmp_path), Manifest.save

    def fail_after_moving_weights(manifest, directory):
        if (tmp_path / "model.safetensors").exists():
            raise OSError("No space left on device")
        save(manifest, directory)

    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "save", fail_after_moving_weights)
        assert cli(*arguments)[0] == 1
    assert "already contains" in cli(*arguments, "--seed", 1)[2]
    exit_code, _, log = cli(*arguments)
    assert exit_code == 0 and "Resuming from" in log and Embedder.from_pretrained(tmp_path)
    assert "already contains" in cli(*arguments)[2]


@pytest.mark.parametrize("name", ["train", "export", "encode"])
def test_full_disk_in_native_writer_reports_error_and_keeps_result(cli, commands, tmp_path, name):
    arguments = commands[name](tmp_path) + ["--overwrite_output_dir"] * (name == "train")
    assert cli(*arguments)[0] == 0
    expected, limits = read_tree(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        exit_code, _, log = cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert exit_code == 1 and "Error: " in log and read_tree(tmp_path) == expected
