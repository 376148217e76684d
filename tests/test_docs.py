"""Runs the documentation's examples and the recipes on a tiny model."""

import re
import runpy
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pandas
import pytest
import runs
import tiny

from hf_contrastive import Embedder
from hf_contrastive.options import ContrastiveOptions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL_PATTERN = r"(sentence-transformers|distilbert|google-bert)/[\w-]+|(?<=--model )M\b"


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    """Write the examples' input files to the working directory, and return a tiny model to replace the Hub models."""
    monkeypatch.chdir(tmp_path)
    rows = tiny.create_translations(80)
    table = pandas.DataFrame({"question": [row["anchor"] for row in rows], "answer": [row["positive"] for row in rows]})
    for name in ("pairs.csv", "faq.csv"):
        table.to_csv(name, index=False)
    table.to_excel("faq.xlsx", index=False, header=["问题", "答案"])
    for name in ("texts.txt", "sentences.txt"):
        Path(name).write_text("\n".join(table.question))
    for name in ("rows.jsonl", "nli.jsonl"):
        runs.write_jsonl(Path(name), tiny.create_triplets(60))
    scored = [{"sentence1": r["anchor"], "sentence2": r["positive"], "score": i % 5} for i, r in enumerate(rows)]
    runs.write_jsonl(Path("scored.jsonl"), scored)
    qrels = [(index, index, 1) for index in range(80)]
    runs.write_beir(Path("beir_folder"), dict(table.answer), dict(table.question), train=qrels[:70], test=qrels[70:])
    Path("recipes").symlink_to(ROOT / "recipes")
    return tiny.save_model(tmp_path / "base", dropout=0.1, max_position_embeddings=512)


def find_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def find_commands(page):
    """Return the page's commands, except the benchmarks on DATA, which is not in the repository."""
    lines = "".join(find_examples(page, "bash")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("hf-contrastive ") and "DATA" not in line]


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page, "python")], ids=lambda path: path.name)
def test_python_examples_run(model_directory, page):
    runs.create_trainer("out", None, model_directory).save_model()
    for example in find_examples(page, "python"):
        exec(re.sub(MODEL_PATTERN, model_directory, example), {})
    assert Embedder.from_pretrained("out").encode("ba", "query").shape == (32,)


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page)], ids=lambda path: path.name)
def test_command_examples_run(model_directory, cli, page):
    for line in find_commands(page):
        arguments = shlex.split(re.sub(MODEL_PATTERN, model_directory, line))[1:]
        if arguments[0] in ("train", "sweep"):
            arguments += ["--model", model_directory, "--max_steps", "2", "--use_cpu"]
        elif "out" in arguments and not Path("out").exists():
            runs.create_trainer("out", None, model_directory).save_model()
        exit_code, _, log = cli(*arguments)
        assert exit_code == 0, f"{line}\n{log}"


def test_quick_start_example_has_at_most_eight_lines():
    assert len(list(filter(None, find_examples(ROOT / "docs/quick-start.md", "python")[0].splitlines()))) <= 8


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_yaml_recipes_run(model_directory, cli, recipe):
    flags = [
        "--model",
        model_directory,
        "--train_data",
        "pairs.csv",
        "--output_dir",
        "out",
        "--max_steps",
        2,
        "--use_cpu",
    ]
    if "decoder" in recipe.name:
        flags += ["--model", tiny.save_model("decoder", "llama", max_position_embeddings=512)]
    if "simcse" in recipe.name:
        flags += ["--eval_data", "scored.jsonl"]
    if "unsupervised" in recipe.name:
        flags += ["--train_data", "sentences.txt"]
    if "matryoshka" in recipe.name:
        flags += ["--matryoshka_dims", 16, 8]
    exit_code, _, log = cli("train", recipe, *flags)
    assert exit_code == 0 and "Verdict" in log, log
    assert Embedder.from_pretrained("out").encode("ba", "query").shape == (32,)


@pytest.mark.parametrize("script", sorted(ROOT.glob("recipes/python/*.py")), ids=lambda path: path.name)
def test_python_recipes_run(model_directory, monkeypatch, script):
    monkeypatch.setattr(sys, "argv", [script.name, model_directory, "pairs.csv", "out"])
    runpy.run_path(str(script), run_name="__main__")
    assert Embedder.from_pretrained("out").encode("ba", "query").shape == (32,)


def render_option_reference():
    rows = [f"| `{o.name}` | {o.default} | {o.metadata['help']} |" for o in fields(ContrastiveOptions)]
    intro = "What `ContrastiveConfig` adds to `TrainingArguments`. Each is also a flag of `train` and a recipe key."
    comment = "<!-- Made from hf_contrastive/options.py by: python tests/test_docs.py -->"
    return "\n".join(["# Options", "", comment, "", intro, "", "| Option | Default | |", "|---|---|---|", *rows, ""])


def test_option_reference_matches_code():
    assert (ROOT / "docs/options.md").read_text(encoding="utf-8") == render_option_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings], (
                f"{target}#{anchor}"
            )


if __name__ == "__main__":
    (ROOT / "docs/options.md").write_text(render_option_reference(), encoding="utf-8")
