"""The parts of docs/simcse.md that are not `hf-contrastive` commands.

python tests/benchmarks/reproduction.py rows DATA/cmrc-retrieval-zh COUNT MAX_LENGTH rows.jsonl
python tests/benchmarks/reproduction.py baseline RECIPE ROWS OUT '{"option": "override"}'
python tests/benchmarks/reproduction.py score MODEL DATA/stsb-en test
python tests/benchmarks/reproduction.py plot docs/simcse.png Unsupervised=first.log,resumed.log Supervised=other.log
"""

import argparse
import json
import re
import time
from pathlib import Path

import libraries
import yaml

CHINESE_BERT = "google-bert/bert-base-chinese"
SKIPPED_OPTIONS = ("query_prompt", "mine_negatives", "eval_strategy", "eval_steps", "save_steps", "save_total_limit")
SKIPPED_OPTIONS += ("load_best_model_at_end", "metric_for_best_model")


def write_rows(data, row_count, max_length, output):
    """Write a sample of the training pairs, with one mined negative each, for both libraries to train on."""
    from hf_contrastive import Embedder, load_data, mine_hard_negatives

    sample = load_data(data).shuffle(seed=0).take(int(row_count)).to_list()
    embedder = Embedder.from_pretrained(CHINESE_BERT, max_length=int(max_length), dtype="bfloat16")
    mined = mine_hard_negatives(sample, embedder, num_negatives=1)
    lines = [
        json.dumps({"anchor": row["anchor"], "positive": row["positive"][0], "negative": negative}, ensure_ascii=False)
        for row in mined
        for negative in row["negative"]
    ]
    Path(output).write_text("\n".join(lines) + "\n", encoding="utf-8")


def train_baseline(recipe, data, output, overrides="{}"):
    """Train the baseline with the recipe's options, and save the final model without the MLP head."""
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.modules import Dense

    options = yaml.safe_load(Path(recipe).read_bytes()) | json.loads(overrides)
    options = {name: value for name, value in options.items() if name not in SKIPPED_OPTIONS}
    model = libraries.load_baseline_model(
        options.pop("model"), options.pop("max_length"), options.pop("pooling", "mean")
    )
    if options.pop("mlp_head", False):
        model.append(Dense(*[model.get_embedding_dimension()] * 2))
    if data.endswith(".txt"):
        dataset = Dataset.from_dict(dict.fromkeys(("anchor", "positive"), Path(data).read_text("utf-8").splitlines()))
    else:
        dataset = Dataset.from_list(libraries.read_jsonl(data))
    loss_options, start_time = {"scale": 1 / options.pop("temperature", 0.05)}, time.perf_counter()
    libraries.create_baseline_trainer(model, dataset, loss_options=loss_options, output_dir=output, **options).train()
    print(f"{time.perf_counter() - start_time:.0f} s")
    del model[2:]
    model.save(output)


def print_score(model, data, split):
    """Load and evaluate the model using only the baseline library."""
    from sentence_transformers import SentenceTransformer

    print(model, split, libraries.evaluate_with_baseline(SentenceTransformer(model), Path(data), split))


def parse_dev_scores(logs):
    """Yield (minutes, score) from the logs of a run and its resumptions. Training has the longest progress bar."""
    pattern = r"\d \[([\d:]+)<[^\]]*it(?:/s)?\]|Base model: eval_spearman ([\d.]+)|'eval_spearman': '?([\d.]+)"
    minutes = 0
    for path in logs:
        previous_minutes = minutes
        for elapsed, base, dev in re.findall(pattern, Path(path).read_text(encoding="utf-8")):
            if elapsed:
                seconds = sum(int(part) * 60**power for power, part in enumerate(elapsed.split(":")[::-1]))
                minutes = max(minutes, previous_minutes + seconds / 60)
            else:
                yield (0, float(base)) if base else (minutes, 100 * float(dev))


def plot_scores(output, *runs):
    from matplotlib.figure import Figure

    axes = (figure := Figure((6, 3.4), layout="constrained")).subplots()
    for name, _, logs in (run.partition("=") for run in runs):
        axes.plot(*zip(*parse_dev_scores(logs.split(",")), strict=True), marker="o", label=name)
    axes.set(xlabel="Minutes", ylabel="Spearman on STS-B dev")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    commands = {"rows": write_rows, "baseline": train_baseline, "score": print_score, "plot": plot_scores}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("arguments", nargs="+")
    args = parser.parse_args()
    commands[args.command](*args.arguments)
