"""What each CPU fast path saves: training runs with one of them disabled, each in a fresh process.

python tests/benchmarks/ablation.py DATA_DIRECTORY
"""

import argparse
import statistics
from contextlib import nullcontext
from pkgutil import resolve_name
from unittest.mock import patch

import training

# The name of each fast path, the workload that it is measured on, and the attribute that is replaced to disable it.
FAST_PATHS = {
    "input recomputation": ("passages", "hf_contrastive.kernels.recompute.RecomputedInput.from_tensor"),
    "blocked attention": ("passages", "hf_contrastive.attention.packed.compute_blocked_attention"),
    "dropout table": ("passages", "hf_contrastive.encoding.patches.apply_dropout"),
    "allocator": ("passages", "hf_contrastive.training.allocator.retain_freed_memory"),
    "fused LoRA": ("lora-decoder", "hf_contrastive.encoding.patches.is_plain_lora"),
    "half matmul": ("triplets", "hf_contrastive.encoding.encoder.emulate_half_matmul"),
}


def create_replacement(name):
    if name == "blocked attention":
        return resolve_name("hf_contrastive.attention.packed._compute_grouped_attention")
    if name == "dropout table":
        return resolve_name("torch.nn.Dropout.forward")
    return lambda *_: nullcontext() if name in ("allocator", "half matmul") else None


def measure_without(name, **job):
    with patch(FAST_PATHS[name][1], create_replacement(name)) if name else nullcontext():
        return training.measure_run(variant="ours", **job)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--fast_paths", nargs="+", choices=FAST_PATHS, default=list(FAST_PATHS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    print("| Fast path | Workload | Time without it | Memory without it |\n|---|---|---|---|")
    for name in args.fast_paths:
        job = {"data": args.data, "workload_name": FAST_PATHS[name][0], "precision": "float32", "steps": args.steps}
        if name == "half matmul":  # Without it, a full batch takes minutes.
            job |= {"precision": "bf16", "batch_size": 8}
        pairs = [
            [training.run_in_subprocess(measure_without, name=disabled, **job) for disabled in (None, name)]
            for _ in range(args.repeats)
        ]
        ratios = (statistics.median(off[key] / on[key] for on, off in pairs) for key in ("seconds", "added_gb"))
        print(f"| {name} | `{job['workload_name']}` | {' | '.join(f'{ratio:.2f}x' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
