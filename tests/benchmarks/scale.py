"""Time and memory from `hf-contrastive train` on a large file to the end of its first step, cold and from the cache.

python tests/benchmarks/scale.py DATA_DIRECTORY
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import libraries
import psutil


def measure_first_step(file, directory):
    """Return the time and the peak private memory: RSS minus memory-mapped files."""
    options = [
        "--model",
        libraries.MINILM,
        "--train_data",
        file,
        "--output_dir",
        directory / "out",
        "--overwrite_output_dir",
    ]
    options += ["--max_steps", "1", "--save_strategy", "no", "--no_hold_out"]
    environment, peak_bytes, start_time = (
        os.environ | {"HF_DATASETS_CACHE": str(directory / "cache")},
        0,
        time.perf_counter(),
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([sys.executable, "-m", "hf_contrastive", "train", *options], env=environment, **quiet)
    while process.poll() is None:
        memory = process.memory_info()
        peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        time.sleep(0.05)
    assert process.returncode == 0
    return f"{time.perf_counter() - start_time:.0f} s, {peak_bytes / 1e9:.2f} GB"


def main(data):
    rows = libraries.read_jsonl(data / "nli-en/train.jsonl")
    print("| Rows | First run | Second run |\n|---|---|---|")
    for row_count in (100_000, 300_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "rows.jsonl")
            with file.open("w") as out:
                # Append the index, so that every text is distinct and must be tokenized.
                for index, row in enumerate(islice(cycle(rows), row_count)):
                    print(json.dumps({role: f"{text} {index}" for role, text in row.items()}), file=out)
            cold, cached = (measure_first_step(file, Path(directory)) for _ in range(2))
            print(f"| {row_count:,} | {cold} | {cached} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    main(parser.parse_args().data)
