"""Trains with one library for an epoch and scores the saved model with the baseline's evaluator.

python tests/benchmarks/quality.py DATA_DIRECTORY nli ours
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import libraries
import torch
from datasets import Dataset

TASKS = {
    "nli": {
        "model": "distilbert/distilbert-base-uncased",
        "train": "nli-en/train.jsonl",
        "row_count": 3200,
        "batch_size": 64,
        "loss": "MultipleNegativesRankingLoss",
        "eval_splits": [("stsb-en", "test"), ("stsb-en", "dev")],
    },
    "cosent": {
        "model": "google-bert/bert-base-chinese",
        "train": "stsb-zh/train.jsonl",
        "row_count": None,
        "batch_size": 32,
        "loss": "CoSENTLoss",
        "eval_splits": [("stsb-zh", "dev")],
    },
}
MAX_LENGTH = 64


def train_model(task, library, data, seed, directory):
    rows = libraries.read_jsonl(data / task["train"])
    random.Random(seed).shuffle(rows)
    dataset = Dataset.from_list(rows[: task["row_count"]])
    arguments = {
        "output_dir": directory,
        "per_device_train_batch_size": task["batch_size"],
        "num_train_epochs": 1,
        "learning_rate": 5e-5,
        "warmup_steps": 0.1,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "seed": seed,
    }
    if library == "ours":
        trainer = libraries.create_trainer(libraries.load_model(task["model"], MAX_LENGTH), dataset, **arguments)
    else:
        trainer = libraries.create_baseline_trainer(
            libraries.load_baseline_model(task["model"], MAX_LENGTH), dataset, task["loss"], **arguments
        )
    trainer.train()
    trainer.save_model()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("library", choices=["base", "ours", "baseline"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    task = TASKS[args.task]
    with tempfile.TemporaryDirectory() as directory:
        if args.library != "base":
            train_model(task, args.library, args.data, args.seed, directory)
        model = libraries.load_baseline_model(task["model"] if args.library == "base" else directory, MAX_LENGTH)
        scores = {
            split: libraries.evaluate_with_baseline(model, args.data / name, split)
            for name, split in task["eval_splits"]
        }
    print(json.dumps({"task": args.task, "library": args.library, "seed": args.seed, **scores}))


if __name__ == "__main__":
    main()
