"""Step time and memory on one GPU in bf16, against each configuration of the baseline.

    python tests/benchmarks/gpu.py DATA_DIRECTORY [--workloads NAME ...] [--configurations NAME ...]

Each configuration runs in a new process. The time to the first step runs from the trainer's construction to the end of
that step, with an empty token cache; the processes share torch's compilation cache. The steady-state time is the mean
of the steps after the warm-up. `baseline-flash` is unpadded FlashAttention 2 with dataloader workers.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
import traceback
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpu_workloads
import libraries

BASELINE_CONFIGURATIONS = [
    f"baseline-{name}{suffix}" for suffix in ("", "-compile") for name in ("default", "workers", "flash")
]
OUR_CONFIGURATIONS = ["ours-eager", "ours-graphs", "ours-compile", "ours-graphs-compile"]
COLUMNS = ["Workload", "Configuration", "First step, s", "Step, ms", "Allocated, GB", "Reserved, GB", "Loss", "Speedup"]


class Measurement(NamedTuple):
    first_step_seconds: float
    step_milliseconds: float
    allocated_gb: float
    reserved_gb: float
    loss: float

    def format_cells(self):
        return [f"{value:.{decimals}f}" for value, decimals in zip(self, (1, 1, 2, 2, 3), strict=True)]


def create_trainer_factory(workload, configuration, model_directory, device):
    """Load the model onto `device`, which is not timed, and return a function from a dataset to a trainer."""
    features = configuration.split("-")
    options = {"torch_compile": "compile" in features}
    if options["torch_compile"] and device == "cpu":
        options["torch_compile_backend"] = "eager"  # A dry run traces the model, but generates no code.
    if "ours" in features:
        from peft import get_peft_model

        model, tokenizer, max_length = libraries.load_model(model_directory, workload.max_length)
        if workload.lora:
            model = get_peft_model(model, libraries.create_lora_config())
        if "graphs" in features:
            options["cuda_graphs"] = True
        options |= {"pooling": workload.pooling, "query_prompt": "", "document_prompt": ""}
        return partial(libraries.create_trainer, (model.to(device), tokenizer, max_length), **options)

    model = libraries.load_baseline_model(model_directory, workload.max_length, workload.pooling).to(device)
    if workload.lora:
        model.add_adapter(libraries.create_lora_config())
    if "flash" in features:
        from baseline_flash import enable_unpadded_attention

        enable_unpadded_attention(model)
    if "default" not in features:
        options |= libraries.WORKER_ARGUMENTS
    if mini_batch_size := workload.baseline_mini_batch_size:
        options |= {"loss": "CachedMultipleNegativesRankingLoss", "loss_options": {"mini_batch_size": mini_batch_size}}
    return partial(libraries.create_baseline_trainer, model, **options)


def measure_configuration(workload, configuration, rows, model_directory, output_directory, device):
    import datasets
    import torch

    is_cuda, last_step = device == "cuda", workload.warmup_steps + workload.timed_steps
    timestamps = {}

    def record_timestamp(step):
        if step in (1, workload.warmup_steps, last_step):  # Synchronizing in every step would stall the host.
            if is_cuda:
                torch.cuda.synchronize()
            timestamps[step] = time.perf_counter()

    datasets.config.HF_DATASETS_CACHE = output_directory
    dataset = datasets.Dataset.from_list(rows)
    create_trainer = create_trainer_factory(workload, configuration, model_directory, device)
    options = {"per_device_train_batch_size": workload.batch_size, "max_steps": last_step, "learning_rate": 1e-5}
    start_time = time.perf_counter()
    trainer = create_trainer(dataset, output_dir=output_directory, bf16=is_cuda, use_cpu=not is_cuda, **options)
    libraries.call_after_each_step(trainer, record_timestamp)
    loss = trainer.train().training_loss
    return Measurement(
        first_step_seconds=timestamps[1] - start_time,
        step_milliseconds=1000 * (timestamps[last_step] - timestamps[workload.warmup_steps]) / workload.timed_steps,
        allocated_gb=torch.cuda.max_memory_allocated() / 1e9 if is_cuda else 0,
        reserved_gb=torch.cuda.max_memory_reserved() / 1e9 if is_cuda else 0,
        loss=loss,
    )


def send_result(connection, function):
    os.setsid()  # A timeout then also ends the dataloader and compiler workers.
    try:
        with redirect_stdout(None):
            result = function(), None
    except Exception as error:
        traceback.print_exc(limit=-6)
        result = None, type(error).__name__
    connection.send(result)


def run_with_timeout(function, timeout):
    """Call `function` in a new process. Return its result and None, or None and the reason for its failure."""
    context = libraries.get_process_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_result, args=(sender, function))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            return None, f"timeout after {timeout:g} s"
        result = receiver.recv()
        process.join(5)
        return result
    except EOFError:
        process.join()
        return None, f"exit code {process.exitcode}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def describe_device(device):
    import torch

    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'Dry run on the CPU'}, torch {torch.__version__}"


def format_row(cells):
    return "| " + " | ".join([*cells, *[""] * (len(COLUMNS) - len(cells))]) + " |"


def format_table(results):
    """`results` has a `Measurement` or a reason for failure, by workload and then by configuration."""
    lines, speedups = [format_row(COLUMNS), "|---" * len(COLUMNS) + "|"], {name: [] for name in OUR_CONFIGURATIONS}
    for workload_name, workload_results in results.items():
        times = {
            name: item.step_milliseconds for name, item in workload_results.items() if isinstance(item, Measurement)
        }
        fastest_baseline = min(times.keys() & BASELINE_CONFIGURATIONS, key=times.get, default=None)
        for configuration, result in workload_results.items():
            cells = result.format_cells() if configuration in times else [f"failed: {result}"]
            if configuration == fastest_baseline:
                cells.append("fastest baseline")
            elif fastest_baseline and configuration in times and configuration in OUR_CONFIGURATIONS:
                speedups[configuration].append(speedup := times[fastest_baseline] / times[configuration])
                cells.append(f"{speedup:.2f}x")
            lines.append(format_row([workload_name, configuration, *cells]))
    for configuration, values in speedups.items():
        if values:
            label = f"Geometric mean of {len(values)} of {len(results)}"
            lines.append(format_row([label, configuration, *[""] * 5, f"{statistics.geometric_mean(values):.2f}x"]))
    return "\n".join(lines)


def benchmark_workload(name, args, directory):
    """Print each configuration's row when it finishes, and return the results by configuration."""
    workload = gpu_workloads.WORKLOADS[name]
    if args.dry_run:
        workload = gpu_workloads.shrink_workload(workload)
    workload = workload._replace(
        warmup_steps=args.warmup_steps or workload.warmup_steps, timed_steps=args.timed_steps or workload.timed_steps
    )
    model_directory = directory / "-".join(map(str, workload.architecture))
    if not model_directory.exists():
        save_model = partial(gpu_workloads.save_random_model, workload.architecture, args.tokenizers, model_directory)
        if failure := run_with_timeout(save_model, None)[1]:
            raise SystemExit(f"Cannot create the model of {name}: {failure}. On an offline host, pass --tokenizers.")
    rows, workload_results = gpu_workloads.create_rows(workload, args.data), {}
    for configuration in args.configurations:
        with tempfile.TemporaryDirectory(dir=directory) as output_directory:
            job = workload, configuration, rows, str(model_directory), output_directory, args.device
            measurement, failure = run_with_timeout(partial(measure_configuration, *job), args.timeout)
        workload_results[configuration] = measurement or failure
        cells = measurement.format_cells() if measurement else [f"failed: {failure}"]
        print(format_row([name, configuration, *cells]), flush=True)
    return workload_results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="has nli-en, wiki-en and squad-retrieval-en")
    workloads, configurations = list(gpu_workloads.WORKLOADS), [*BASELINE_CONFIGURATIONS, *OUR_CONFIGURATIONS]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--configurations", nargs="+", choices=configurations, default=configurations)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each configuration")
    parser.add_argument("--warmup_steps", type=int, help="default: by workload")
    parser.add_argument("--timed_steps", type=int, help="default: by workload")
    parser.add_argument("--tokenizers", type=Path, help="has the subdirectories wordpiece and bpe; default: the Hub")
    parser.add_argument("--dry_run", action="store_true", help="check the script with tiny models on the CPU")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `run_with_timeout` then ends its process.
    args.device = "cpu" if args.dry_run else "cuda"
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    description, failure = run_with_timeout(partial(describe_device, args.device), None)
    if failure:
        raise SystemExit(f"Cannot use a CUDA device: {failure}. To check the script on a CPU, pass --dry_run.")
    print(format_row(COLUMNS), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        results = {name: benchmark_workload(name, args, Path(directory)) for name in args.workloads}
    print(f"\n{description}\n\n{format_table(results)}")
    if any(isinstance(result, str) for by_configuration in results.values() for result in by_configuration.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
