"""Times the commands other than training against the baseline's equivalents, with MiniLM, each in a new process.

    python tests/benchmarks/tools.py DATA_DIRECTORY [JOB ...]

"Call" is only the Python call. "Process" is our command, or a script that calls the baseline, from start to exit.
"""

import argparse
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import libraries

JOBS = ["encode 1", "encode 100", "encode 100000", "evaluate stsb-en", "evaluate squad-retrieval-en", "mine", "load"]
JOBS += ["check", "sequential 500"]


def write_input(job, data, directory):
    kind, _, size = job.partition(" ")
    if kind == "evaluate":
        return data / size
    rng, path = random.Random(0), directory / ("texts.txt" if kind in ("encode", "sequential") else "rows.jsonl")
    queries, passages, qrels = libraries.read_beir(data / "squad-retrieval-en", "train")
    if path.suffix == ".txt":  # Distinct texts, mostly short as in a query log; one in 500 is a passage.
        words, long_texts = " ".join(queries.values()).split(), [" ".join(text.split()) for text in passages.values()]
        texts = {}
        while len(texts) < int(size):
            start, length = rng.randrange(len(words)), 1 + int(rng.expovariate(0.4))
            texts[rng.choice(long_texts) if len(texts) % 500 == 50 else " ".join(words[start : start + length])] = None
        lines = list(texts)
    elif kind == "mine":
        lines = [json.dumps({"anchor": queries[q], "positive": passages[p]}) for q, p in qrels[:2000]]
    else:
        lines = (data / "nli-en/train.jsonl").read_text(encoding="utf-8").splitlines()
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def prepare_call(kind, path):
    from hf_contrastive import ContrastiveConfig, ContrastiveTrainer, Embedder, load_data, mine_hard_negatives

    if kind == "load":
        return lambda: len(load_data(path))
    embedder = Embedder.from_pretrained(libraries.MINILM)
    if kind == "check":
        from hf_contrastive.data.tokenized_dataset import PromptedDataset, TokenizedDataset

        return lambda: len(TokenizedDataset([PromptedDataset(load_data(path))], embedder.tokenize))
    if kind == "encode":
        return lambda: len(embedder.encode(path.read_text(encoding="utf-8").splitlines()))
    if kind == "sequential":
        return lambda: len(list(map(embedder.encode, path.read_text(encoding="utf-8").splitlines())))
    if kind == "mine":
        return lambda: len(mine_hard_negatives(path, embedder))

    def evaluate_model():
        config = ContrastiveConfig(tempfile.gettempdir(), **libraries.QUIET_ARGUMENTS)
        scores = ContrastiveTrainer(embedder.model, config).evaluate(load_data(path, split="test"))
        return round(100 * scores.get("eval_ndcg@10", scores.get("eval_spearman")), 2)

    return evaluate_model


def prepare_baseline_call(kind, path):
    from datasets import Dataset

    if kind == "load":
        return lambda: len(Dataset.from_json(str(path)))
    from sentence_transformers import util

    model = libraries.load_baseline_model(libraries.MINILM, 256)
    if kind == "encode":
        return lambda: len(model.encode(path.read_text(encoding="utf-8").splitlines()))
    if kind == "sequential":
        return lambda: len(list(map(model.encode, path.read_text(encoding="utf-8").splitlines())))
    if kind == "check":  # The baseline has no such command. Tokenizing is the minimum needed for the lengths.

        def tokenize_batch(rows):
            return {name: model.tokenizer(texts, truncation=True).input_ids for name, texts in rows.items()}

        return lambda: len(Dataset.from_json(str(path)).map(tokenize_batch, batched=True))
    if kind == "mine":
        options = {"relative_margin": 0.05, "output_format": "n-tuple", "verbose": False}
        return lambda: len(util.mine_hard_negatives(Dataset.from_list(libraries.read_jsonl(path)), model, **options))
    return lambda: libraries.evaluate_with_baseline(model, path, "test")


def time_process(*command):
    with tempfile.TemporaryDirectory() as cache:
        start_time, environment = time.perf_counter(), os.environ | {"HF_DATASETS_CACHE": cache}
        process = subprocess.run(
            [sys.executable, *command], check=True, capture_output=True, text=True, env=environment
        )
        return process.stdout, time.perf_counter() - start_time


def print_table(data, jobs):
    print("| Job | Result, ours | Baseline | Call, ours, s | Baseline | Process, ours, s | Baseline |")
    print("|---" * 7 + "|")
    for job in jobs:
        with tempfile.TemporaryDirectory() as directory:
            kind, path = job.split()[0], write_input(job, data, Path(directory))
            flags = {
                "encode": ["encode", path, "--output", f"{directory}/out.npy"],
                "evaluate": ["evaluate", "--data", path],
                "mine": ["mine", "--data", path, "--output", f"{directory}/out.jsonl"],
                "load": ["check", path],
                "check": ["check", path],
            }.get(kind)
            output, process_seconds = time_process(__file__, "--call", "ours", kind, path)
            baseline_output, baseline_process_seconds = time_process(__file__, "--call", "baseline", kind, path)
            if flags:
                if kind != "load":
                    flags += ["--model", libraries.MINILM]
                _, process_seconds = time_process("-m", "hf_contrastive", *flags)
        result, call_seconds = output.splitlines()[-1].split()
        baseline_result, baseline_call_seconds = baseline_output.splitlines()[-1].split()
        cells = [job, result, baseline_result, call_seconds, baseline_call_seconds]
        cells += [f"{process_seconds:.1f}", f"{baseline_process_seconds:.1f}"]
        print("| " + " | ".join(cells) + " |", flush=True)
    print(f"\ntrain --help: {time_process('-m', 'hf_contrastive', 'train', '--help')[1]:.2f} s")


def benchmark_search():
    """Time the masked search of mining: 10,000 queries over 1,000,000 random embeddings of dimension 384."""
    import numpy as np
    import torch

    from hf_contrastive.data.positive_groups import KnownPositives
    from hf_contrastive.data.tokenized_dataset import PromptedDataset, TokenizedDataset
    from hf_contrastive.loading.loader import load_data
    from hf_contrastive.mining.miner import Miner, MiningConfig
    from hf_contrastive.ragged import Ragged

    def tokenize_integers(texts):
        return Ragged.from_lengths(np.array(texts).astype(np.int32), np.ones(len(texts), int))

    def create_random_embeddings(text_ids):
        return torch.randn(len(text_ids), 384).div_(384**0.5)

    tokenize_integers.fingerprint = "numbers"
    rows = load_data([{"anchor": str(10**7 + n), "positive": str(n)} for n in range(10_000)])
    tokenized = TokenizedDataset([PromptedDataset(rows)], tokenize_integers, [list(map(str, range(1_000_000)))])
    miner, start_time = Miner(tokenized, KnownPositives(tokenized), 0, MiningConfig(), None), time.perf_counter()
    miner.add_negatives(tokenized.get_negative_lists(with_teacher=False), create_random_embeddings)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"{miner.summary}\n{time.perf_counter() - start_time:.0f} s, {peak_bytes / 1e9:.2f} GB")


def benchmark_latency(data):
    """Encode one query per call. The libraries alternate in one process, so that a change in load affects both."""
    from hf_contrastive import Embedder

    queries = list(libraries.read_beir(data / "squad-retrieval-en", "train")[0].values())[:1000]
    models = {"ours": Embedder.from_pretrained(libraries.MINILM)}
    models["baseline"] = libraries.load_baseline_model(libraries.MINILM, 256)
    times = {name: [] for name in models}
    for index, block in enumerate(itertools.batched(queries, 10, strict=False)):
        for name, query in itertools.product(sorted(models, reverse=index % 2 == 1), block):
            start_time = time.perf_counter()
            models[name].encode(query)
            times[name].append(time.perf_counter() - start_time)
    print(*(f"{name}: {1000 * statistics.median(values):.1f} ms" for name, values in times.items()), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--search", action="store_true", help="time only the search of mining")
    parser.add_argument("--latency", action="store_true", help="time only the encoding of single queries")
    parser.add_argument("--call", nargs=3, metavar=("LIBRARY", "KIND", "PATH"), help="time one call in this process")
    args = parser.parse_args()
    if args.search:
        benchmark_search()
    elif args.call:
        library, kind, path = args.call
        function = (prepare_call if library == "ours" else prepare_baseline_call)(kind, Path(path))
        start_time = time.perf_counter()
        print(function(), f"{time.perf_counter() - start_time:.3g}")
    elif args.data and args.latency:
        benchmark_latency(args.data)
    elif args.data:
        print_table(args.data, args.jobs)
    else:
        parser.error("data is required")


if __name__ == "__main__":
    main()
