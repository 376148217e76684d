"""Exclusive access to an output. The operating system releases the lock of a killed process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import OutputError

# The purposes for which each (process ID, thread ID, lock file) is held.
_purposes: dict[tuple[int, int, Path], set[str]] = {}


@contextmanager
def hold_lock(path: Path, output: Path, purpose: str) -> Iterator[bool]:
    """Hold the lock file `path`, which guards `output`, and delete it afterwards.

    A thread may nest locks of different `purpose`: a command contains a training run, which contains writes.
    A parent directory that is created for `path` is deleted if it stays empty.

    Yields:
        Whether this is the outermost lock.

    Raises:
        OutputError: If another process or thread holds the lock, or this thread holds it for the same `purpose`.
    """
    in_use = OutputError(f"{output} is in use by another run. Wait for that run to end, or choose another output path.")
    key = os.getpid(), threading.get_ident(), path.parent.resolve() / path.name
    if (purposes := _purposes.get(key)) is not None:
        if purpose in purposes:
            raise in_use
        purposes.add(purpose)
        try:
            yield False
        finally:
            purposes.remove(purpose)
        return
    path, is_new_directory = key[2], not path.parent.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise in_use from None
    _purposes[key] = {purpose}
    try:
        yield True
    finally:
        del _purposes[key]
        with suppress(OSError):  # Windows cannot delete an open file, and a remaining lock file blocks nothing.
            path.unlink()
        lock.release()
        if is_new_directory:
            with suppress(OSError):
                path.parent.rmdir()
