"""On-disk cache of derived data, keyed by a digest of its inputs. Any cache directory may be deleted."""

import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import datasets
import xxhash
from filelock import FileLock

# Increment when a code change produces different content for the same input.
_VERSION = 3


def compute_digest(*parts: object, chunks: Iterable[bytes] = ()) -> str:
    """Hash the `repr` of `parts`, then `chunks`. Checkpoints and sweeps store digests, so the algorithm is fixed."""
    hasher = xxhash.xxh3_128(repr(parts).encode())
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def get_cached_directory(key: str, write: Callable[[Path], None]) -> Path:
    """Return the directory for `key`. On a cache miss, `write` populates it and it is published atomically."""
    root = Path(datasets.config.HF_DATASETS_CACHE, "hf_contrastive", f"v{_VERSION}")
    directory, staging_directory = root / key, root / f"{key}.partial"
    if not directory.exists():
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{key}.lock"):
            if not directory.exists():
                staging_directory.mkdir(exist_ok=True)
                try:
                    write(staging_directory)
                    staging_directory.rename(directory)
                finally:
                    shutil.rmtree(staging_directory, ignore_errors=True)
    return directory
