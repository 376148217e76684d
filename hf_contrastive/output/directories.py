"""Staged and committed writes to a directory that may also hold the user's files.

A commit first records its plan in the manifest. From then on loaders reject the directory, and whoever next locks it
completes the plan from the staged files.
"""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import OutputError
from .files import flush_to_disk, translate_write_errors
from .locking import hold_lock
from .manifest import INTERNAL_PREFIX, MANIFEST_FILE, Manifest
from .ownership import find_owned_files

_LOCK_FILE, _STAGING_DIRECTORY = f"{INTERNAL_PREFIX}lock", f"{INTERNAL_PREFIX}staging"
# Identifies a command that started in the directory and has not finished. Any other writer deletes it.
COMMAND_FILE = f"{INTERNAL_PREFIX}command"
# No library loads or resumes without these, so a commit deletes them first and adds them last.
_ENTRY_FILES = ("config.json", "adapter_config.json", "trainer_state.json")


@dataclass
class StagedWrite:
    """The files under `path`, and the changes that committing them makes in the destination."""

    path: Path
    owned: set[str]  # the destination's paths that may be replaced
    obsolete: set[str] = field(default_factory=set)  # paths to delete; each must be in `owned`
    weights_digest: str | None = None


@contextmanager
def lock_directory(directory: Path, purpose: str) -> Iterator[None]:
    """Lock `directory` for a "command", a "run" or a "write", and complete an interrupted commit.

    Raises:
        OutputError: If `directory` is a file, or is in use.
    """
    if directory.is_file():
        raise OutputError(f"{directory} is a file. Choose another output directory.")
    with hold_lock(directory / _LOCK_FILE, directory, purpose) as is_outermost:
        if not (manifest := Manifest.load(directory)).is_complete:
            _apply_plan(directory, manifest)
        if is_outermost:
            shutil.rmtree(directory / _STAGING_DIRECTORY, ignore_errors=True)
            if purpose != "command":
                (directory / COMMAND_FILE).unlink(missing_ok=True)
        yield


@contextmanager
def stage_directory(directory: Path, inputs: Collection[Path] = ()) -> Iterator[StagedWrite]:
    """Lock `directory`, and yield an empty staging directory whose content is committed when the block completes.

    Args:
        directory: The destination.
        inputs: Directories whose files must not be replaced or deleted.

    Raises:
        OutputError: If `directory` is in use, or the commit would destroy an input or a file that is not owned.
    """
    with lock_directory(directory, "write"), translate_write_errors(directory):
        staging_directory = directory / _STAGING_DIRECTORY
        try:
            create_empty_directory(staging_directory)
            owned, digest = find_owned_files(directory), Manifest.load(directory).weights_digest
            yield (write := StagedWrite(staging_directory, owned, weights_digest=digest))
            _commit_write(directory, write, inputs)
        finally:
            if Manifest.load(directory).is_complete:
                shutil.rmtree(staging_directory, ignore_errors=True)


def move_directory(source: Path, destination: Path, inputs: Collection[Path] = ()) -> None:
    """Replace the owned files of `destination` with the files of `source`, a temporary directory next to it."""
    if destination.exists():
        with stage_directory(destination, inputs) as write:
            for path in list(source.iterdir()):
                shutil.move(path, write.path)
            write.obsolete = write.owned
    else:
        Manifest(_flush_files(source)).save(source)
        source.rename(destination)


def copy_owned_files(source: Path, destination: Path) -> None:
    """Copy the owned files of `source` to the staging directory `destination`."""
    for name in sorted(find_owned_files(source)):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir():
            (destination / name).mkdir(exist_ok=True)
        else:
            shutil.copy(source / name, destination / name)


def delete_owned_files(directory: Path) -> None:
    """Delete the files that this library wrote in `directory`, and then `directory` itself if it is empty."""
    if find_owned_files(directory) or not Manifest.load(directory).is_complete:
        with stage_directory(directory) as write:
            write.obsolete = write.owned
    with suppress(OSError):
        if all(path.name.startswith(INTERNAL_PREFIX) for path in directory.iterdir()):
            shutil.rmtree(directory)


def create_empty_directory(path: Path) -> None:
    """Create a staging directory, and delete what a killed process left in it."""
    if path.exists():
        shutil.rmtree(path)
    path.mkdir()


def check_replaceable(directory: Path, names: Iterable[str], owned: set[str], inputs: Collection[Path] = ()) -> None:
    """Raise `OutputError` if one of `names` is a file in `directory` that is not in `owned`, or belongs to `inputs`."""
    names = sorted(name for name in names if os.path.lexists(directory / name) and not (directory / name).is_dir())
    targets = {(directory / name).parent.resolve() / Path(name).name for name in names}
    for source in inputs:
        paths = [*source.resolve().glob("*"), *source.resolve().glob("1_Pooling/*")]
        if targets.intersection([*paths, *map(Path.resolve, paths)]):
            raise OutputError(f"Writing to {directory} would destroy the input {source}. Choose another directory.")
    if foreign_names := [name for name in names if name not in owned]:
        problem = f"{directory} contains {', '.join(foreign_names)}, which hf_contrastive did not write"
        raise OutputError(f"{problem} and does not replace. Move those files, or choose another output directory.")


def _flush_files(staging_directory: Path) -> list[str]:
    """Write the staged files to disk, and return the relative paths of all staged files and subdirectories."""
    paths = sorted(staging_directory.rglob("*"))
    for path in filter(Path.is_file, paths):
        flush_to_disk(path)
    return [path.relative_to(staging_directory).as_posix() for path in paths]


def _commit_write(directory: Path, write: StagedWrite, inputs: Collection[Path]) -> None:
    additions, unchanged = _flush_files(write.path), set()
    for name in additions:
        staged, existing = write.path / name, directory / name
        if existing.exists() and staged.is_dir() != existing.is_dir():
            raise OutputError(f"{existing} has the name of an output. Move it, or choose another output directory.")
        if name not in write.owned and existing.is_file() and filecmp.cmp(staged, existing, shallow=False):
            unchanged.add(name)
    deletions = sorted(write.obsolete.difference(additions))
    check_replaceable(directory, [*additions, *deletions], write.owned | unchanged, inputs)
    files = sorted(write.owned.union(additions).difference(deletions))
    if not (additions or deletions) and files == Manifest.load(directory).files:
        return
    manifest = Manifest(files, write.weights_digest, False, additions, deletions)
    manifest.save(directory)
    _apply_plan(directory, manifest)


def _apply_plan(directory: Path, manifest: Manifest) -> None:
    """Every step is idempotent, so this also completes a plan that was partly applied."""
    staging_directory = directory / _STAGING_DIRECTORY
    remaining = [name for name in manifest.additions if (staging_directory / name).exists()]
    for name in _ENTRY_FILES:
        if name in remaining or name in manifest.deletions:
            (directory / name).unlink(missing_ok=True)
    for name in reversed(manifest.deletions):
        if (directory / name).is_dir():
            with suppress(OSError):  # It still holds files of the user.
                (directory / name).rmdir()
        else:
            (directory / name).unlink(missing_ok=True)
    for name in sorted(remaining, key=lambda name: name in _ENTRY_FILES):
        if (staging_directory / name).is_dir():
            (directory / name).mkdir(exist_ok=True)
        else:
            (staging_directory / name).replace(directory / name)
    if manifest.files:
        Manifest(manifest.files, manifest.weights_digest).save(directory)
    else:
        (directory / MANIFEST_FILE).unlink()
