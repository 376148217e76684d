import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import runs
import tiny

from hf_contrastive import ContrastiveTrainer, Embedder
from hf_contrastive.cli import demo
from hf_contrastive.cli.job_parser import JOB_FLAG_NAMES, JobParser
from hf_contrastive.errors import ContrastiveError, format_option

ROWS = tiny.create_translations(200)


@pytest.fixture
def pairs(tmp_path):
    return runs.write_jsonl(tmp_path / "pairs.jsonl", ROWS)


@pytest.fixture
def job_flags(tmp_path, bert_directory, pairs):
    return ["--model", bert_directory, "--train_data", pairs, "--output_dir", tmp_path / "out", "--max_steps", 8]


@pytest.fixture
def beir_directory(tmp_path):
    passages, queries = ({str(i): row[role] for i, row in enumerate(ROWS)} for role in ("positive", "anchor"))
    qrels = [(index, index, 1) for index in range(200)]
    return runs.write_beir(tmp_path / "beir", passages, queries, train=qrels[:160], test=qrels[160:])


@pytest.fixture
def trainers(monkeypatch):
    """The trainer of each `train()` call, in order."""
    recorded, train = [], ContrastiveTrainer.train

    def record_and_train(self, **kwargs):
        recorded.append(self)
        return train(self, **kwargs)

    monkeypatch.setattr(ContrastiveTrainer, "train", record_and_train)
    return recorded


@pytest.mark.parametrize("command", ["train", "plan", "sweep"])
def test_help_lists_contrastive_options_and_help_all_adds_training_arguments(cli, capsys, command):
    with pytest.raises(SystemExit):
        cli(command, "--help")
    assert "--max_tokens_per_chunk" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        cli(command, "--help_all")
    help_text = capsys.readouterr().out
    assert "--max_tokens_per_chunk" in help_text and "--adam_beta1" in help_text


def test_train_holds_out_reports_verdict_and_protects_existing_model(cli, job_flags, tmp_path, trainers):
    exit_code, _, log = cli("train", *job_flags, "--pooling", "cls", "--bf16")
    assert exit_code == 0 and "Holding out" in log and "Verdict:" in log
    assert not set(trainers[0].train_dataset["anchor"]) & set(trainers[0].eval_dataset["anchor"])
    assert len(trainers[0].train_dataset) + len(trainers[0].eval_dataset) == 200
    assert Embedder.from_pretrained(tmp_path / "out").settings.pooling == "cls"
    assert (tmp_path / "out" / "report.html").exists()
    assert "already contains" in cli("train", *job_flags)[2]
    assert (
        "Resuming from" in cli("train", *job_flags, "--pooling", "cls", "--resume_from_checkpoint", "--max_steps", 9)[2]
    )
    assert cli("train", *job_flags, "--overwrite_output_dir", "--no_hold_out")[0] == 0
    assert not (tmp_path / "out" / "report.html").exists()


def test_train_skips_hold_out_when_disabled_or_unlabeled(cli, job_flags, tmp_path, trainers):
    assert "no verdict" in cli("train", *job_flags, "--no_hold_out")[2]
    (tmp_path / "lines.txt").write_text("\n".join(row["anchor"] for row in ROWS))
    exit_code, _, log = cli("train", *job_flags, "--train_data", tmp_path / "lines.txt", "--overwrite_output_dir")
    assert exit_code == 0 and "no verdict: single texts" in log
    assert [(len(trainer.train_dataset), trainer.eval_dataset) for trainer in trainers] == [(200, None)] * 2


@pytest.mark.parametrize("with_eval_data", [False, True])
def test_train_on_beir_holds_out_from_train_split_only(cli, job_flags, beir_directory, trainers, with_eval_data):
    eval_flags = ["--eval_data", beir_directory] if with_eval_data else []
    assert cli("train", *job_flags, "--train_data", beir_directory, *eval_flags)[0] == 0
    train, dev = set(trainers[0].train_dataset["anchor"]), set(trainers[0].eval_dataset["anchor"])
    assert train | dev == {row["anchor"] for row in ROWS[:160]} and not train & dev
    assert len(trainers[0].evaluators[""].task.documents) == len({row["positive"] for row in ROWS})


def test_train_uses_dev_split_of_named_datasets(cli, job_flags, tmp_path, pairs, trainers):
    for split, rows in (("train", ROWS[:100]), ("dev", ROWS[100:130]), ("test", ROWS[130:])):
        runs.write_jsonl(tmp_path / "splits" / f"{split}.jsonl", rows)
    data = ["--train_data", f"faq={tmp_path / 'splits'}", pairs, "--dataset_weights", '{"faq": 1, "pairs": 2}']
    assert cli("train", *job_flags, *data)[0] == 0
    assert (len(trainers[0].train_dataset["faq"]), len(trainers[0].eval_dataset["faq"])) == (100, 30)
    assert trainers[0].comparisons.keys() == {"faq", "pairs"}


def test_flags_override_recipe(cli, job_flags, tmp_path, trainers):
    (recipe := tmp_path / "r.yaml").write_text(
        "temperature: 0.1\nlearning_rate: 2e-5\nsave_strategy: no\nmax_steps: 1\n"
    )
    assert cli("train", recipe, *job_flags)[0] == 0
    args = trainers[0].args
    assert (args.temperature, args.learning_rate, args.save_strategy, args.max_steps) == (0.1, 2e-5, "no", 8)
    recipe.write_text("temprature: 0.1\n")
    assert "Did you mean temperature?" in cli("train", recipe, *job_flags)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pooling", "avg"], "cls, mean, last"),
        (["--temprature", "1"], "Did you mean --temperature?"),
        (["--learning_rate", "fast"], "invalid float"),
        (["--train_data", "missing.csv"], "no file or directory"),
        (["--model", "./missing"], "no model directory"),
        (["--anchor_column", "title"], "none is called title"),
        (["--fp16", "--bf16"], "At most one"),
        (["--report_to", "nowhere"], "nowhere is not supported"),
        (["--eval_split", "dev"], "no dev split"),
        (["--resume_from_checkpoint"], "no complete checkpoint"),
        (["--push_to_hub"], "Pushing needs a token"),
    ],
    ids=lambda value: value[0],
)
def test_invalid_flag_prints_error_without_traceback(cli, job_flags, flags, message):
    exit_code, _, log = cli("train", *job_flags, *flags)
    assert exit_code == 1 and message in log and "Traceback" not in log and len(log) < 2000


@pytest.mark.parametrize(
    ("command", "keyword", "expected"),
    [
        ("train", "config", "--data_config 'a b'"),
        ("train", "share", "--hold_out 'a b'"),
        ("train", "split", "--train_split 'a b'"),
        ("train", "max_share", "--mining_max_share 'a b'"),
        ("sweep", "num_negatives", "--mine_negatives 'a b'"),
        ("plan", "train_dataset", "--train_data 'a b'"),
        ("mine", "num_negatives", "--num_negatives 'a b'"),
        ("check", "split", "--split 'a b'"),
        ("evaluate", "config", "--data_config 'a b'"),
    ],
)
def test_errors_spell_keywords_as_flags_of_the_command(cli, monkeypatch, command, keyword, expected):
    def raise_option_error(argv):
        raise ContrastiveError(format_option(keyword, "a b"))

    monkeypatch.setattr(f"hf_contrastive.cli.{command}.main", raise_option_error)
    assert cli(command) == (1, "", f"Error: {expected}\n")
    assert format_option(keyword) == f"`{keyword}`"


def test_every_mapped_flag_exists():
    options = JobParser("train").parse_args([])
    assert set(JOB_FLAG_NAMES.values()) <= vars(options).keys()


def test_duplicate_dataset_name_error_quotes_paths(cli, job_flags):
    exit_code, _, log = cli("train", *job_flags, "--train_data", "my data/faq.csv", "other/faq.csv")
    assert exit_code == 1 and shlex.join(["first=my data/faq.csv", "second=other/faq.csv"]) in log


def test_eval_strategy_without_eval_data_error_names_flags(cli, job_flags):
    exit_code, _, log = cli("train", *job_flags, "--no_hold_out", "--eval_strategy", "epoch")
    assert exit_code == 1 and "--eval_strategy no" in log


def test_encode_keeps_lines_and_rows_aligned(cli, bert_directory, tmp_path):
    (tmp_path / "texts.txt").write_text("ba do\n\n如何退货？\n\n", encoding="gbk")
    exit_code, _, log = cli("encode", tmp_path / "texts.txt", "--model", bert_directory, "--output", tmp_path / "v.npy")
    assert exit_code == 0 and "Encoding" in log and "1 lines are blank" in log
    expected = Embedder.from_pretrained(bert_directory).encode(["ba do", "", "如何退货？"])
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), expected)


@pytest.mark.parametrize("name", ["pairs.tab", "pairs.txt", "pairs.ndjson"])
def test_encode_rejects_files_that_train_reads_as_tables(cli, bert_directory, tmp_path, name):
    line = '{"query": "ba", "pos": "do"}' if name.endswith("json") else "ba\tdo"
    (tmp_path / name).write_text(f"{line}\n" * 3)
    exit_code, _, log = cli("encode", tmp_path / name, "--model", bert_directory, "--output", tmp_path / "v.npy")
    assert exit_code == 1 and "is a table" in log and not (tmp_path / "v.npy").exists()


def test_check_reports_roles_token_statistics_and_overlap(cli, bert_directory, tmp_path):
    rows = [
        ("ba", "do", "fa"),
        ("ba", "do", "fa"),
        ("ga 甲", "ka ka ka", "ka ka ka"),
        ("la", "ma " * 9, ""),
        ("na", "", ""),
    ]
    (path := tmp_path / "a.csv").write_text("question,answer,negative\n" + "\n".join(map(",".join, rows)), "utf-8")
    dev = runs.write_jsonl(tmp_path / "b.jsonl", [{"query": "BA", "pos": "do"}, {"query": "pa", "pos": "ra"}])
    exit_code, report, _ = cli("check", path, "--model", bert_directory, "--max_length", 5, "--eval_data", dev)
    assert exit_code == 0
    for expected in (
        "anchor = question",
        "Rows: 4",
        "1 with no positive",
        "positive: do",
        "25.0% [UNK]",
        "33.3% truncated",
    ):
        assert expected in report
    assert "Repeated rows: 1" in report and "their negative: 1" in report and "1 of 2 evaluation rows" in report


def test_evaluate_reads_the_test_split_and_prints_only_json(cli, bert_directory, beir_directory, job_flags, tmp_path):
    cli(
        "train", *job_flags, "--train_data", beir_directory, "--learning_rate", 3e-3, "--max_steps", 30, "--no_hold_out"
    )
    base = json.loads(cli("evaluate", "--model", bert_directory, "--data", beir_directory, "--json")[1])
    compare_command = ["evaluate", "--model", tmp_path / "out", "--baseline", bert_directory, "--data", beir_directory]
    result = json.loads(cli(*compare_command, "--json")[1])
    assert 0 <= base["ndcg@10"] < result["ndcg@10"] <= 1 and result["baseline"] == base
    assert (result["verdict"], result["comparison"]["count"]) == ("better", 40)
    query_count = len({row["anchor"] for row in ROWS[:160]})
    assert f"Verdict: better. nDCG@10 on {query_count} queries" in cli(*compare_command, "--split", "train")[1]


def test_plan_prints_a_row_for_each_batch_size(cli, bert_directory, pairs):
    arguments = ["--model", bert_directory, "--train_data", pairs, "--max_tokens_per_chunk", 100]
    exit_code, table, _ = cli("plan", *arguments, "--batch_size", 4, 64)
    small, large = ([float(cell) for cell in line.split()] for line in table.splitlines()[2:])
    assert exit_code == 0 and small[:4] == [4, 40, 1, 0] and large[2:4] == [7, 6] and large[-1] > 0


def test_sweep_keeps_best_model_records_divergence_and_resumes(cli, job_flags, tmp_path, trainers, monkeypatch):
    sweep, save = ["sweep", *job_flags, "--grid", "learning_rate=0,0.005,1e9"], ContrastiveTrainer.save_model

    def interrupt_third_trainer(self, *args, **kwargs):
        if len(trainers) > 2:
            raise KeyboardInterrupt
        save(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(ContrastiveTrainer, "save_model", interrupt_third_trainer)
        assert cli(*sweep)[0] == 130
    trainers.clear()
    exit_code, table, _ = cli(*sweep)
    assert exit_code == 0 and {trainer.args.learning_rate for trainer in trainers} == {0.005, 1e9}
    assert "diverged" in table and "Best: learning_rate=0.005" in table
    best = json.loads((tmp_path / "out/best/verdict.json").read_text())["eval"]["tuned"]
    assert best == json.loads((tmp_path / "out/sweep.json").read_text())["trials"]["learning_rate=0.005"]["score"]
    assert (tmp_path / "out/sweep.png").read_bytes()[1:4] == b"PNG" and not list((tmp_path / "out/trials").iterdir())
    assert "other options or data" in cli(*sweep, "--temperature", 0.2)[2]


def test_demo_trains_on_standard_library(cli, tmp_path, monkeypatch):
    train, test = demo.split_by_module(300)
    assert (len(train), len(test)) == (300, 100)
    assert not {text for row in train for text in row.values()} & {text for row in test for text in row.values()}
    monkeypatch.chdir(tmp_path)
    model = tiny.save_model(tmp_path / "base", "llama", max_position_embeddings=128)
    exit_code, stdout, _ = cli("demo", "--model", model, "--rows", 60)
    assert exit_code == 0 and "nDCG@10 before" in stdout and "nDCG@10 after" in stdout
    assert Embedder.from_pretrained(demo.DEFAULT_OUTPUT_DIR).settings.max_length == 128


def test_train_excludes_automatically_selected_evaluation_rows(cli, job_flags, tmp_path, trainers):
    train = runs.write_jsonl(tmp_path / "f" / "train.jsonl", ROWS[:150])
    runs.write_jsonl(tmp_path / "f" / "test.jsonl", ROWS[150:])
    runs.write_jsonl(tmp_path / "g" / "dev.jsonl", ROWS)
    for data in ([train, "--eval_data", tmp_path / "f"], [tmp_path / "g", "--train_split", "dev"]):
        assert cli("train", *job_flags, "--overwrite_output_dir", "--max_steps", 1, "--train_data", *data)[0] == 0
        assert not set(trainers[-1].train_dataset["anchor"]) & set(trainers[-1].eval_dataset["anchor"])


def test_help_does_not_import_torch_or_transformers():
    script = """
import contextlib, sys
from hf_contrastive.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {"torch", "transformers", "datasets", "numpy"} & set(sys.modules)
"""
    stdout = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert all(flag in stdout for flag in ("--memory_bank_size", "--grid", "--batch_sizes", "--onnx", "--help_all"))
