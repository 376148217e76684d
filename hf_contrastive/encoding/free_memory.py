"""Measure the memory that this process uses and can still allocate."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# The limit file, the usage file and the `memory.stat` key for reclaimable page cache, for cgroup v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def get_free_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        free, total = module.mem_get_info(device)
        fraction = module.get_per_process_memory_fraction(device) if device.type == "cuda" else 1
        return min(free + module.memory_reserved(device), int(total * fraction)) - module.memory_allocated(device)
    host_available = min([psutil.virtual_memory().available, *iterate_cgroup_headroom()])
    return min([host_available // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), *_iterate_ulimit_headroom()])


def get_used_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    return torch.accelerator.memory_allocated(device)


def iterate_cgroup_headroom(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield the bytes available under the limit of each cgroup that contains this process."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        *file_names, reclaimable_key = _CGROUP_FILES[1 if controllers else 0]
        leaf = Path(group.lstrip("/"))
        for directory in (root / ("memory" if controllers else "") / path for path in (leaf, *leaf.parents)):
            try:
                stats = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
                limit, usage = (int((directory / name).read_text()) for name in file_names)
                yield limit - usage + int(stats[reclaimable_key])
            except OSError, ValueError, KeyError:  # This cgroup is not readable, or its limit is "max".
                continue


def _iterate_ulimit_headroom() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - used
