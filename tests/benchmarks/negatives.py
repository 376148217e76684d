"""Compares negative sampling methods, and the retrieval recipe with the baseline. Prints one JSON line per run.

    python tests/benchmarks/negatives.py DATA_DIRECTORY code "in-batch only" mined --seeds 0 1

The time is measured from the trainer's construction to the end of train(), so it includes mining and clustering.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import libraries
import numpy as np
import yaml
from datasets import Dataset
from transformers import AutoModel, AutoTokenizer

from hf_contrastive import Embedder
from hf_contrastive.cli.demo import split_by_module

MAX_LENGTH, ROW_COUNT = 128, 1024
COMMON_ARGUMENTS = {
    "per_device_train_batch_size": 64,
    "num_train_epochs": 1,
    "learning_rate": 1e-4,
    "warmup_steps": 0.1,
}
TEACHER = {"cross_encoder": "cross-encoder/ms-marco-MiniLM-L6-v2", "distillation_weight": 1.0}
SAME_ORDER = {"per_device_train_batch_size": 32, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
RUNS = {
    "in-batch only": COMMON_ARGUMENTS,
    "batch 16": COMMON_ARGUMENTS | {"per_device_train_batch_size": 16},
    "batch 256": COMMON_ARGUMENTS | {"per_device_train_batch_size": 256},
    "temperature 0.025": COMMON_ARGUMENTS | {"temperature": 0.025},
    "random": COMMON_ARGUMENTS | {"negatives_per_anchor": 1},
    "mined": COMMON_ARGUMENTS | {"mine_negatives": 1},
    "bank": COMMON_ARGUMENTS | {"memory_bank_size": 4096},
    "bank, stale entries too": COMMON_ARGUMENTS | {"memory_bank_size": 4096, "memory_bank_max_drift": 100.0},
    "clustered": COMMON_ARGUMENTS | {"cluster_batches": True},
    "distillation": COMMON_ARGUMENTS | {"mine_negatives": 1} | TEACHER,
    "ours, same order": SAME_ORDER,
}
BASELINE_RUNS = {"baseline defaults": {}, "baseline, same order": SAME_ORDER}


class Task(NamedTuple):
    model: str
    train: list[tuple[str, str]]
    dev: list[tuple[str, str]]
    test: list[tuple[str, str]]
    test_corpus: list[str]


def load_code_task(data, directory):
    train, test = ([tuple(row.values()) for row in split] for split in split_by_module(1800))
    return Task(libraries.MINILM, train[:ROW_COUNT], train[-600:], test, [])


def load_squad_task(data, directory, reverse=False):
    """The model is the first two layers of DistilBERT. A fifth of the training articles are the dev split."""
    name = "distilbert/distilbert-base-uncased"
    AutoModel.from_pretrained(name, n_layers=2).save_pretrained(directory)
    AutoTokenizer.from_pretrained(name).save_pretrained(directory)
    source = data / "squad-retrieval-en"
    titles = {row["_id"]: row["title"] for row in libraries.read_jsonl(source / "corpus.jsonl")}
    (queries, passages, qrels), test = libraries.read_beir(source, "train"), libraries.read_beir(source, "test")[2]
    rng = random.Random(0)
    articles = sorted({titles[passage] for _, passage in qrels})
    dev_articles = set(rng.sample(articles, len(articles) // 5))
    train, dev = ([pair for pair in qrels if (titles[pair[1]] in dev_articles) == is_dev] for is_dev in (False, True))
    if reverse:  # All the questions of 200 passages, so that each anchor has about five positives.
        passage_ids = set(rng.sample(sorted({passage for _, passage in train}), 200))
        splits = ([pair for pair in train if pair[1] in passage_ids], dev, test)
        return Task(directory, *([(passages[p], queries[q]) for q, p in split] for split in splits), [])
    splits = (rng.sample(train, ROW_COUNT), dev, test)
    return Task(
        directory, *([(queries[q], passages[p]) for q, p in split] for split in splits), list(passages.values())
    )


TASKS = {"code": load_code_task, "squad": load_squad_task, "squad-reversed": partial(load_squad_task, reverse=True)}


def compute_ndcg(model, pairs, corpus):
    """Return 100 x nDCG@10, computed independently of both libraries' evaluators."""
    embedder = Embedder.from_pretrained(model, max_length=MAX_LENGTH, dtype="bfloat16")
    relevant = {}
    for query, document in pairs:
        relevant.setdefault(query, set()).add(document)
    documents = sorted({*corpus, *(document for _, document in pairs)})
    ranked = np.argsort(-embedder.encode(relevant, "query") @ embedder.encode(documents, "document").T)[:, :10]
    discounts = 1 / np.log2(np.arange(2, 12))
    scores = [
        discounts @ [documents[index] in positives for index in indices] / discounts[: len(positives)].sum()
        for positives, indices in zip(relevant.values(), ranked, strict=True)
    ]
    return round(100 * float(np.mean(scores)), 2)


def get_options(run):
    if run != "recipe":
        return (RUNS | BASELINE_RUNS)[run]
    recipe = yaml.safe_load((Path(__file__).parents[2] / "recipes/retrieval.yaml").read_text())
    return {name: value for name, value in recipe.items() if name != "model"}


def time_training(task, run, seed, directory, overrides):
    pairs = random.Random(seed).sample(task.train, len(task.train)) if "same order" in run else task.train
    dataset = Dataset.from_list([{"anchor": anchor, "positive": positive} for anchor, positive in pairs])
    if run in BASELINE_RUNS:
        create_trainer = partial(
            libraries.create_baseline_trainer, libraries.load_baseline_model(task.model, MAX_LENGTH)
        )
    else:
        create_trainer = partial(libraries.create_trainer, libraries.load_model(task.model, MAX_LENGTH))
    options, start_time = get_options(run) | overrides, time.perf_counter()
    trainer = create_trainer(dataset, output_dir=directory, seed=seed, bf16=True, use_cpu=True, **options)
    trainer.train()
    seconds = time.perf_counter() - start_time
    trainer.save_model()
    return round(seconds, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("runs", nargs="+", choices=["base", "recipe", *RUNS, *BASELINE_RUNS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--splits", nargs="+", choices=["dev", "test"], default=["dev"])
    parser.add_argument("--overrides", type=json.loads, default={}, help="options to override, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as base_directory, tempfile.TemporaryDirectory() as tuned_directory:
        task = TASKS[args.task](args.data, base_directory)
        for seed in args.seeds:
            for run in args.runs:
                seconds = 0 if run == "base" else time_training(task, run, seed, tuned_directory, args.overrides)
                splits = {"dev": (task.dev, []), "test": (task.test, task.test_corpus)}
                model = task.model if run == "base" else tuned_directory
                scores = {name: compute_ndcg(model, *splits[name]) for name in args.splits}
                line = {"task": args.task, "run": run, **args.overrides, "seed": seed, "seconds": seconds, **scores}
                print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
