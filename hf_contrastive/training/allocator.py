"""Configure glibc's allocator to reuse freed memory between training steps."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_MXFAST, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = 1, -1, -3, -4
# Disable fast bins: their small chunks prevent adjacent free blocks from coalescing.
_TRAINING_PARAMETERS = {_MXFAST: 0, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# `mallopt` permanently disables dynamic thresholds, so restore the values that they reach with large tensors.
_RESTORED_PARAMETERS = {_MXFAST: 128, _MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}


@contextmanager
def retain_freed_memory(device: torch.device) -> Iterator[None]:
    """Keep freed memory in the heap. By default glibc unmaps activations, so every step incurs page faults."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _TRAINING_PARAMETERS.items():
        libc.mallopt(parameter, value)
    _enable_huge_pages(libc)
    try:
        yield
    finally:
        for parameter, value in _RESTORED_PARAMETERS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def _enable_huge_pages(libc: ctypes.CDLL) -> None:
    """Enable transparent huge pages for the address range that the heap will grow into, without committing it."""
    # These resource limits also count address space that is reserved but unused.
    if any(psutil.Process().rlimit(resource)[0] >= 0 for resource in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)):
        return
    libc.malloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(psutil.virtual_memory().available // 2)
    if address := libc.malloc(size):
        page_address = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        libc.madvise(page_address, size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))
