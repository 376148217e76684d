"""Compares LoRA with full fine-tuning: STS-B dev, time, peak memory and saved size, each in a new process.

python tests/benchmarks/lora.py DATA_DIRECTORY
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import libraries

# The row count, the batch size, and the learning rate of full fine-tuning. LoRA's is ten times that.
MODELS = {
    "distilbert/distilbert-base_score-uncased": (640, 32, 5e-5),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (960, 16, 1e-4),
}
METHODS = ("LoRA", "full")
COMMON_ARGUMENTS = {"num_train_epochs": 1, "warmup_steps": 0.1, "max_length": 64, "bf16": True}


def measure_run(data, model, method):
    from hf_contrastive import ContrastiveConfig, ContrastiveTrainer

    row_count, batch_size, learning_rate = MODELS[model]
    options = {"learning_rate": learning_rate}
    if method == "LoRA":
        options = {"use_peft": True, "learning_rate": 10 * learning_rate}
    rows = random.Random(0).sample(libraries.read_jsonl(Path(data, "nli-en/train.jsonl")), row_count)
    with tempfile.TemporaryDirectory() as directory:
        config = ContrastiveConfig(
            directory,
            **libraries.QUIET_ARGUMENTS,
            **COMMON_ARGUMENTS,
            **options,
            per_device_train_batch_size=batch_size,
        )
        trainer, dev = ContrastiveTrainer(model, config, train_dataset=rows), Path(data, "stsb-en/dev.jsonl")
        base_score = f"{100 * trainer.evaluate(dev)['eval_spearman']:.2f}" if method == "LoRA" else ""
        start_time = time.perf_counter()
        trainer.train()
        seconds, peak = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        trainer.save_model()
        size = sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())
        score = trainer.evaluate(dev)["eval_spearman"]
    measurements = f"{100 * score:.2f} | {seconds:.0f} | {peak / 1e9:.2f} | {size / 1e6:.0f}"
    print(f"| {model} | {method} | {base_score} | {measurements} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--run", nargs=2, metavar=("MODEL", "METHOD"), help="measure one run in this process")
    args = parser.parse_args()
    if args.run:
        measure_run(args.data, *args.run)
    else:
        print("| Model | Training | Base | Tuned | Seconds | Peak GB | Saved MB |\n" + "|---" * 7 + "|", flush=True)
        for job in ((model, method) for model in MODELS for method in METHODS):
            command = [sys.executable, __file__, args.data, "--run", *job]
            process = subprocess.run(command, check=True, stdout=subprocess.PIPE)
            print(process.stdout.decode().splitlines()[-1], flush=True)
