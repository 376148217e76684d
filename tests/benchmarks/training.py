"""Times complete training runs against the baseline's fastest configuration, each in a new process.

    python tests/benchmarks/training.py DATA_DIRECTORY

The time is measured from the trainer's construction to the end of train(), with an empty token cache.
"""

import argparse
import gc
import itertools
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import libraries
import psutil

BERT, CHINESE_BERT = "google-bert/bert-base-uncased", "google-bert/bert-base-chinese"
PRECISIONS = ("bf16", "float32")
TIE_RATIO = 1.35  # Trial times within this ratio do not decide between the plain and the cached loss.


class Workload(NamedTuple):
    dataset: str
    model: str
    batch_size: int
    precisions: tuple = ("bf16",)
    pooling: str = "mean"
    max_length: int = 256
    max_cpu_steps: int = 99
    lora: bool = False
    cpu_memory_limit_gb: float | None = None
    include_in_mean: bool = True


WORKLOADS = {
    "triplets": Workload("nli", libraries.MINILM, 64, PRECISIONS),
    "triplets-bert": Workload("nli", BERT, 64, pooling="cls"),
    "passages": Workload("squad", libraries.MINILM, 32, PRECISIONS),
    "seven-negatives": Workload("squad-7", libraries.MINILM, 16, PRECISIONS),
    "chinese-pairs": Workload("stsb-zh", CHINESE_BERT, 32),
    "chinese-passages": Workload("cmrc", CHINESE_BERT, 32),
    "large-batch": Workload("squad", libraries.MINILM, 1024, PRECISIONS, max_cpu_steps=1, cpu_memory_limit_gb=6),
    "lora-decoder": Workload("squad", "HuggingFaceTB/SmolLM2-135M-Instruct", 16, pooling="last", lora=True),
    "simcse": Workload("wiki", BERT, 64, pooling="cls", max_length=32, include_in_mean=False),
    "equal-lengths": Workload("equal", libraries.MINILM, 32, max_length=64, include_in_mean=False),
    "unseen": Workload("code", "intfloat/e5-small-v2", 32, include_in_mean=False),
}
# The loss options of each baseline configuration. Only the cached losses have any.
BASELINES = {
    "plain": {},
    **{f"cached, {count} texts": {"mini_batch_size": count} for count in (8, 16, 32, 128)},
    **{f"cached, {count} tokens": {"mini_batch_num_tokens": count} for count in (512, 2048, 16384)},
    "plain, 4 workers": {},
    "plain, FlashAttention": {},
}
DEFAULT_BASELINES = {
    "cpu": ["plain", "cached, 16 texts", "cached, 512 tokens"],
    "cuda": ["plain", "plain, 4 workers", "cached, 128 texts", "cached, 16384 tokens"],
}
if find_spec("flash_attn"):
    DEFAULT_BASELINES["cuda"].append("plain, FlashAttention")


def is_cached(baseline):
    return bool(BASELINES[baseline])


def load_rows(dataset, data, row_count):
    """Return a sample of at most `row_count` rows."""
    rng = random.Random(0)

    def sample_items(items, count=row_count):
        return rng.sample(items, min(count, len(items)))

    if dataset in ("nli", "stsb-zh"):
        return sample_items(libraries.read_jsonl(data / {"nli": "nli-en"}.get(dataset, dataset) / "train.jsonl"))
    if dataset == "wiki":
        sentences = sample_items((data / "wiki-en/sentences.txt").read_text(encoding="utf-8").splitlines())
        return [{"anchor": text, "positive": text} for text in sentences]
    if dataset == "code":
        from hf_contrastive.cli.demo import split_by_module

        return sample_items(split_by_module(1800)[0])
    directory = data / ("cmrc-retrieval-zh" if dataset == "cmrc" else "squad-retrieval-en")
    queries, passages, qrels = libraries.read_beir(directory, "train")
    if dataset == "equal":  # All of these are truncated to max_length.
        texts = sample_items([text for text in passages.values() if len(text.split()) > 64], 2 * row_count)
        return [{"anchor": first, "positive": second} for first, second in zip(texts[::2], texts[1::2], strict=False)]
    rows = sample_items([{"anchor": queries[query], "positive": passages[passage]} for query, passage in qrels])
    if dataset == "squad-7":
        unused_passages = sorted(set(passages.values()) - {row["positive"] for row in rows})
        negatives = itertools.cycle(sample_items(unused_passages, 7 * row_count))
        rows = [row | {f"negative_{index}": next(negatives) for index in range(1, 8)} for row in rows]
    return rows


def create_trainer_factory(workload, variant):
    """Load the model, which is not timed, and return a function from a dataset and arguments to a trainer."""
    if variant == "ours":
        from peft import get_peft_model

        model, tokenizer, max_length = libraries.load_model(workload.model, workload.max_length)
        if workload.lora:
            model = get_peft_model(model, libraries.create_lora_config())
        options = {"query_prompt": "", "document_prompt": "", "pooling": workload.pooling}
        return partial(libraries.create_trainer, (model, tokenizer, max_length), **options)
    flash = "Flash" in variant
    model = libraries.load_baseline_model(workload.model, workload.max_length, workload.pooling, flash=flash)
    if workload.lora:
        model.add_adapter(libraries.create_lora_config())
    if workload.dataset == "stsb-zh":
        loss = "CoSENTLoss"
    else:
        loss = "CachedMultipleNegativesRankingLoss" if is_cached(variant) else "MultipleNegativesRankingLoss"
    options = {"loss": loss, "loss_options": BASELINES[variant]}
    if "workers" in variant:
        options |= libraries.WORKER_ARGUMENTS
    return partial(libraries.create_baseline_trainer, model, **options)


def measure_run(data, workload_name, variant, precision, steps, batch_size=None, model=None, device="cpu"):
    """Train once and return the time and memory. `variant` is "ours" or a key of `BASELINES`."""
    import datasets
    import torch

    libraries.import_library("ours" if variant == "ours" else "baseline")
    workload = WORKLOADS[workload_name]
    batch_size = batch_size or workload.batch_size
    workload = workload._replace(model=model or workload.model)
    rows = load_rows(workload.dataset, Path(data), batch_size * steps)
    dataset = datasets.Dataset.from_list(rows[: len(rows) // batch_size * batch_size])
    initial_bytes = psutil.Process().memory_info().rss
    options = {"per_device_train_batch_size": batch_size, "num_train_epochs": 1, "bf16": precision == "bf16"}
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(None):
        datasets.config.HF_DATASETS_CACHE = directory
        create_trainer = create_trainer_factory(workload, variant)
        if device != "cpu":  # Exclude driver initialization and kernel loading from the time, like imports.
            warmup_dataset = datasets.Dataset.from_list(load_rows(workload.dataset, Path(data), 8))
            create_trainer(warmup_dataset, output_dir=directory, **options).train()
            gc.collect()
            torch.accelerator.reset_peak_memory_stats()
        start_time = time.perf_counter()
        trainer = create_trainer(dataset, output_dir=directory, use_cpu=device == "cpu", **options)
        trainer.train()
        if device != "cpu":
            torch.accelerator.synchronize()
        seconds = time.perf_counter() - start_time
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if device != "cpu":
        peak_bytes, initial_bytes = torch.accelerator.max_memory_allocated(), 0
    result = {
        "steps": trainer.state.global_step,
        "seconds": seconds,
        "peak_gb": peak_bytes / 1e9,
        "added_gb": (peak_bytes - initial_bytes) / 1e9,
    }
    if variant == "ours":
        result["utilization"] = estimate_matmul_seconds(trainer, precision) / seconds
    return result


def estimate_matmul_seconds(trainer, precision):
    """Return the time of the run's linear layers at peak matmul throughput, without recomputation."""
    import torch

    from hf_contrastive.kernels.matmul import accelerate_float32_matmul, is_emulated

    token_count = sum(len(batch["step_inputs"].texts.values) for batch in trainer.get_train_dataloader())
    modules = trainer.model.named_modules()
    layers = [module for name, module in modules if isinstance(module, torch.nn.Linear) and "pooler" not in name]
    flops = token_count * sum(layer.weight.numel() * (6 if layer.weight.requires_grad else 4) for layer in layers)
    size, durations = 2048 if trainer.args.use_cpu else 8192, []
    use_bf16 = precision == "bf16" and not (trainer.args.use_cpu and is_emulated(torch.bfloat16))
    matrix = torch.randn(size, size, device=trainer.args.device).to(torch.bfloat16 if use_bf16 else torch.float32)
    with accelerate_float32_matmul(fast=True):
        for _ in range(6):
            start_time = time.perf_counter()
            float((matrix @ matrix)[0, 0])
            durations.append(time.perf_counter() - start_time)
    return flops * min(durations) / (2 * size**3)


def measure_baselines(baselines, amortized_steps, **job):
    """Time each baseline configuration after a small warm-up run.

    The first configuration also incurs page faults, so it is timed again and that cost is amortized.
    """
    first = baselines[0]
    warmup = measure_run(variant=first, **job | {"steps": 1, "batch_size": 4})
    results = {baseline: measure_run(variant=baseline, **job) for baseline in baselines}
    # Peak RSS never decreases, so it is attributable only to the first configuration.
    first_gb = results[first]["peak_gb"] - warmup["peak_gb"] + warmup["added_gb"]
    seconds = {baseline: result["seconds"] for baseline, result in results.items()}
    if amortized_steps > 1:
        repeat_seconds = measure_run(variant=first, **job)["seconds"]
        seconds[first] = (seconds[first] + (amortized_steps - 1) * repeat_seconds) / amortized_steps
    return {"seconds": seconds, "first_gb": first_gb}


def initialize_worker(memory_limit_gb):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Errors propagate as exceptions.
    if memory_limit_gb:
        resource.setrlimit(resource.RLIMIT_DATA, (int(memory_limit_gb * 1e9),) * 2)


def run_in_subprocess(function, memory_limit_gb=None, **job):
    """Return the result of `function`, or None if it exceeded `memory_limit_gb`."""
    context = libraries.get_process_context("forkserver" if job.get("device") == "cuda" else "spawn")
    with ProcessPoolExecutor(1, context, initialize_worker, (memory_limit_gb,)) as pool:
        try:
            return pool.submit(function, **job).result()
        except (MemoryError, RuntimeError) as error:
            if memory_limit_gb and (isinstance(error, MemoryError) or "alloc" in str(error)):
                return None
            raise


def select_baselines(workload, baselines, job):
    """Return the configurations to run in full, and the memory of one step of the plain loss if it was measured.

    A short trial compares the plain and cached losses poorly, as their memory use differs, so a near tie keeps both.
    """
    if workload.dataset == "stsb-zh":  # CoSENT has no cached variant.
        baselines = [baseline for baseline in baselines if not is_cached(baseline)]
    amortized_steps = 1
    if job["device"] == "cpu":
        amortized_steps, job = job["steps"], job | {"steps": 1}
        if workload.cpu_memory_limit_gb:  # Only the cached loss fits, and its time per text is constant.
            baselines, job = list(filter(is_cached, baselines)), job | {"batch_size": 32}
    if len(baselines) == 1:
        return baselines, None
    trial = run_in_subprocess(measure_baselines, baselines=baselines, amortized_steps=amortized_steps, **job)
    seconds = trial["seconds"]
    rounded_seconds = {baseline: round(value, 1) for baseline, value in seconds.items()}
    print(job["workload_name"], job["precision"], rounded_seconds, file=sys.stderr, flush=True)
    best, *slower = sorted(seconds, key=seconds.get)
    ties = [name for name in slower if is_cached(name) != is_cached(best) and seconds[name] < TIE_RATIO * seconds[best]]
    return [best, *ties[:1]], trial["first_gb"] if baselines[0] == "plain" else None


def format_seconds(seconds, decimals):
    """Format the median, followed by the range if there are several values."""
    median = f"{statistics.median(seconds):.{decimals}f}"
    if len(seconds) == 1:
        return median
    return f"{median} ({min(seconds):.{decimals}f}-{max(seconds):.{decimals}f})"


def benchmark_workload(name, precision, args):
    """Print one table row and return the speedup, or None if a run was out of memory."""
    workload, start_time = WORKLOADS[name], time.perf_counter()
    steps, memory_limit_gb, decimals = args.steps, None, 2
    if args.device == "cpu":
        steps, memory_limit_gb, decimals = min(steps, workload.max_cpu_steps), workload.cpu_memory_limit_gb, 1
    job = {"data": args.data, "workload_name": name, "precision": precision, "steps": steps, "device": args.device}
    baselines, plain_gb = select_baselines(workload, args.baselines, job)
    variants, repeats = ["ours", *baselines], []
    for _ in range(args.repeats):
        repeats.append([run_in_subprocess(measure_run, memory_limit_gb, variant=item, **job) for item in variants])
        if time.perf_counter() - start_time > args.timeout:
            break
    if failed := next((runs for runs in repeats if None in runs), None):
        times = ["out of memory" if run is None else f"{run['seconds']:.1f}" for run in failed]
        cells = [name, precision, f"{steps} x 1", times[0], ", ".join(times[1:]), ", ".join(baselines), *[""] * 4]
        print("| " + " | ".join(cells) + " |", flush=True)
        return None
    results = {
        variant: {key: [run[key] for run in runs] for key in runs[0]}
        for variant, runs in zip(variants, zip(*repeats, strict=True), strict=True)
    }
    medians = {variant: statistics.median(result["seconds"]) for variant, result in results.items()}
    best = min(baselines, key=medians.get)
    plain_gb = next((max(results[item]["added_gb"]) for item in baselines if not is_cached(item)), plain_gb)
    speedup = medians[best] / medians["ours"]
    cells = [
        name,
        precision,
        f"{results['ours']['steps'][0]} x {len(repeats)}",
        format_seconds(results["ours"]["seconds"], decimals),
        format_seconds(results[best]["seconds"], decimals),
        best,
        f"{speedup:.2f}x",
        f"{statistics.median(results['ours']['utilization']):.0%}",
        f"{max(results['ours']['added_gb']):.2f}",
        f"{plain_gb:.2f}" if plain_gb else "",
    ]
    print("| " + " | ".join(cells) + " |", flush=True)
    return speedup


def get_precisions(name, args):
    """Default to float32 on a CPU that emulates bf16, where the baseline's slow bf16 would inflate the speedup."""
    import torch

    from hf_contrastive.kernels.matmul import is_emulated

    emulated = args.device == "cpu" and is_emulated(torch.bfloat16)
    return args.precisions or (["float32"] if emulated else WORKLOADS[name].precisions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=3600, help="seconds after which a row starts no new repeat")
    parser.add_argument("--baselines", nargs="+", choices=BASELINES, help="configurations to choose from")
    args = parser.parse_args()
    args.baselines = args.baselines or DEFAULT_BASELINES[args.device]

    headers = "Workload | Precision | Steps x runs | Ours, s | Baseline, s | Fastest baseline | Speedup | Utilization"
    print(f"| {headers} | Ours, GB | Plain baseline, GB |\n" + "|---" * 10 + "|")
    speedups = []
    for name in args.workloads:
        for precision in get_precisions(name, args):
            speedup = benchmark_workload(name, precision, args)
            if speedup and WORKLOADS[name].include_in_mean:
                speedups.append(speedup)
    if speedups:
        print(f"\nGeometric mean of {len(speedups)} rows: {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
