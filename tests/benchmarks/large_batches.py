"""Memory and time by batch size, on nli-en. Each measurement comes from a new process.

    python tests/benchmarks/large_batches.py DATA_DIRECTORY table     # time per row, under a memory limit
    python tests/benchmarks/large_batches.py DATA_DIRECTORY plan      # `hf-contrastive plan` against measurement
    python tests/benchmarks/large_batches.py DATA_DIRECTORY loss      # only the loss, at batch size 65,536

The limit is RLIMIT_DATA, which counts virtual rather than resident memory, so it is stricter than a container's.
"""

import argparse
import resource
import subprocess
import sys
import time

import libraries
from training import PRECISIONS, measure_run, run_in_subprocess

MEMORY_LIMIT_GB = 4
PLAN_BATCH_SIZES = {libraries.MINILM: (16, 256), "distilbert/distilbert-base-uncased": (8, 64)}


def print_table(job):
    print("| Batch | Rows | Seconds | Milliseconds per row | Peak GB |\n|---|---|---|---|---|")
    for batch_size, row_count in ((64, 512), (64, 1024), (64, 2048), (4096, 4096)):
        result = run_in_subprocess(
            measure_run, MEMORY_LIMIT_GB, variant="ours", batch_size=batch_size, steps=row_count // batch_size, **job
        )
        seconds, peak_gb = result["seconds"], result["peak_gb"]
        print(
            f"| {batch_size:,} | {row_count:,} | {seconds:.1f} | {1000 * seconds / row_count:.1f} | {peak_gb:.2f} |",
            flush=True,
        )


def compare_plan(job):
    print("| Model | Batch | Planned GB | Measured GB | Planned s | Measured s |\n|---|---|---|---|---|---|")
    for model, batch_sizes in PLAN_BATCH_SIZES.items():
        options = ["--model", model, "--train_data", f"{job['data']}/nli-en", "--max_length", "256"]
        if job["precision"] == "bf16":
            options.append("--bf16")
        command = [sys.executable, "-m", "hf_contrastive", "plan", *options, "--batch_size", *map(str, batch_sizes)]
        rows = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[2:]
        for batch_size, row in zip(batch_sizes, map(str.split, rows), strict=True):
            result = run_in_subprocess(measure_run, variant="ours", model=model, batch_size=batch_size, steps=3, **job)
            cells = [model, batch_size, row[-1], f"{result['peak_gb']:.2f}", row[-3], f"{result['seconds'] / 3:.2f}"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def benchmark_loss(job):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_GB * 10**9,) * 2)
    import torch

    from hf_contrastive import info_nce_loss

    anchor, positive = (torch.randn(65536, 384, requires_grad=True) for _ in range(2))
    start_time = time.perf_counter()
    info_nce_loss(anchor, positive).backward()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{time.perf_counter() - start_time:.0f} s, {peak_gb:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("benchmark", choices=["table", "plan", "loss"])
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    args = parser.parse_args()
    benchmarks = {"table": print_table, "plan": compare_plan, "loss": benchmark_loss}
    benchmarks[args.benchmark]({"data": args.data, "workload_name": "triplets", "precision": args.precision})
