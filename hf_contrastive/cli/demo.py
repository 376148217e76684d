"""`hf-contrastive demo`: docstring-to-code retrieval on the standard library, so that no dataset is downloaded."""

import ast
import random
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import ContrastiveError
from .options import CommandParser, disable_transformers_progress_bars

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_OUTPUT_DIR = "hf-contrastive-demo"
_EXCLUDED_DIRECTORIES = {"test", "tests", "idlelib", "lib2to3", "site-packages", "dist-packages", "turtledemo"}


def main(argv: list[str]) -> None:
    parser = CommandParser("demo")
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"default: {DEFAULT_MODEL}")
    parser.add_argument("--output_dir", help=f"default: {DEFAULT_OUTPUT_DIR}, with a numeric suffix if that exists")
    parser.add_argument("--rows", type=int, default=1800, help="pairs to train on; a third as many are held out")
    options = parser.parse_args(argv)
    if options.rows < 30:
        parser.error(f"--rows must be at least 30, got {options.rows}")

    from .. import ContrastiveConfig, ContrastiveTrainer
    from .output_directory import claim_output_directory

    disable_transformers_progress_bars()
    names = [DEFAULT_OUTPUT_DIR, *(f"{DEFAULT_OUTPUT_DIR}-{index}" for index in range(2, 10_000))]
    directory = options.output_dir or next(name for name in names if not Path(name).exists())
    train, test = split_by_module(options.rows)
    print(f"Docstring-to-code retrieval: {len(train):,} training pairs, {len(test):,} test pairs from other modules.")
    config = ContrastiveConfig(
        directory, num_train_epochs=1, warmup_steps=0.1, max_length=128, save_strategy="no", logging_strategy="no"
    )
    with claim_output_directory(config, options.model, ("demo", options.model, options.rows)):
        trainer = ContrastiveTrainer(options.model, config, train_dataset=train, eval_dataset=test)
        trainer.train()
        trainer.save_model()
    result = trainer.comparisons["eval"]
    print(f"nDCG@10 before: {100 * result.base:.1f}\nnDCG@10 after:  {100 * result.tuned:.1f} ({result.verdict})")
    print(f"Saved the model in {directory}. Open {Path(directory, 'report.html')} to compare it with the base model.")


def split_by_module(row_count: int) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """Return training and test pairs. Each package is in one split only, and no docstring or function is repeated."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = [path for path in sorted(library.iterdir()) if path.name not in _EXCLUDED_DIRECTORIES]
    random.Random(0).shuffle(modules)
    train: list[dict[str, str]] = []
    test: list[dict[str, str]] = []
    seen: set[str] = set()
    for module in modules:
        split = test if len(test) < row_count // 3 else train
        for path in sorted(module.rglob("*.py")) if module.is_dir() else [module]:
            if path.suffix == ".py" and _EXCLUDED_DIRECTORIES.isdisjoint(path.relative_to(library).parts):
                for summary, code in _iterate_functions(path):
                    if seen.isdisjoint({summary.lower(), code}):
                        seen |= {summary.lower(), code}
                        split.append({"anchor": summary, "positive": code})
        if len(train) >= row_count:
            break
    if not train:
        raise ContrastiveError(f"{library} has no standard library source files. Use `hf-contrastive train` instead.")
    return train[:row_count], test[: row_count // 3]


def _iterate_functions(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the first paragraph of each function's docstring, and its code without the docstring."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and len(node.body) > 1:
            summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
            if len(summary.split()) >= 4:
                node.body = node.body[1:]
                yield summary, ast.unparse(node)
