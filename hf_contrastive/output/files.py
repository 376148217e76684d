"""Atomic replacement of a single file."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from glob import iglob
from pathlib import Path

from ..errors import ContrastiveError, OutputError, format_option, get_first_line
from .locking import hold_lock

# safetensors, tokenizers and torch report a failed write with their own exception types.
_WRITE_ERROR_PATTERN = re.compile(r"os error \d+|I/O error|iostream error|PytorchStreamWriter failed|unexpected pos")


@contextmanager
def stage_file(output: Path, inputs: Iterable[str | os.PathLike[str] | None]) -> Iterator[Path]:
    """Lock `output`, and yield a temporary path that replaces it when the block completes.

    Args:
        output: The file to write.
        inputs: The files, directories and globs that the command reads.

    Raises:
        OutputError: If `output` is a directory, is among `inputs`, or is in use.
    """
    target, option = output.resolve(), format_option("output", output)
    if target.is_dir():
        raise OutputError(f"{option} is a directory. Pass a file path.")
    for source in filter(None, inputs) if target.exists() else ():
        pattern = os.path.expanduser(source)
        paths = (Path(path).resolve() for path in (pattern, *iglob(pattern, recursive=True)))
        if any(target.is_relative_to(path) for path in paths):
            raise OutputError(f"{option} would replace a file of the input {source}. Choose another path.")
    with hold_lock(target.with_name(f".{target.name}.lock"), output, "write"), replace_file(target) as path:
        yield path


@contextmanager
def replace_file(target: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` when the block completes. The caller holds the lock."""
    path = target.with_name(f".{target.name.lstrip('.')}.partial")
    try:
        yield path
        flush_to_disk(path)
        if target.exists():
            with suppress(OSError):  # Some file systems have no permissions.
                shutil.copymode(target, path)
        path.replace(target)
    finally:
        with suppress(OSError):
            path.unlink()


def flush_to_disk(path: Path) -> None:
    """A network file system may report a full disk only here, and a power loss may reorder a write and a rename."""
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def translate_write_errors(output: Path | str) -> Iterator[None]:
    """Re-raise another library's failed write as an `OSError` that names `output`."""
    try:
        yield
    except ContrastiveError, OSError:
        raise
    except Exception as error:
        if _WRITE_ERROR_PATTERN.search(str(error)):
            raise OSError(f"Cannot write {output}: {get_first_line(error)}. Check the free disk space.") from error
        raise
