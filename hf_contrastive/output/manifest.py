"""The record of the files that this library wrote in a directory, and of a commit that is in progress."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from ..errors import OutputError
from .files import replace_file

# The prefix of the manifest, the lock file and the staging directories, which are not part of a result.
INTERNAL_PREFIX = ".contrastive_"
MANIFEST_FILE = f"{INTERNAL_PREFIX}manifest.json"


@dataclass
class Manifest:
    """Paths are relative to the manifest's directory, with forward slashes."""

    files: list[str] = field(default_factory=list)  # including subdirectories
    weights_digest: str | None = None  # identifies the saved model, if it was saved by a trainer
    is_complete: bool = True
    # While `is_complete` is False: the staged paths to move into the directory, and the paths to delete.
    additions: list[str] = field(default_factory=list)
    deletions: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the manifest of `directory`, or an empty one if it has none."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            return cls()
        try:
            manifest = cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise OutputError(f"{path} is not a valid manifest ({error}). Delete that file.") from error
        names = map(Path, [*manifest.files, *manifest.additions, *manifest.deletions])
        if any(name.anchor or ".." in name.parts for name in names):
            raise OutputError(f"{path} lists a path outside its directory. Delete that file.")
        return manifest

    def save(self, directory: Path) -> None:
        with replace_file(directory / MANIFEST_FILE) as path:
            path.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")


def check_write_complete(directory: str | os.PathLike[str]) -> None:
    """Reject a directory whose last commit was interrupted. A Hub ID or a missing directory passes.

    Raises:
        OutputError: If `directory` may hold files of two results.
    """
    if not Manifest.load(Path(directory)).is_complete:
        problem = f"A write to {directory} was interrupted or is in progress, so its files are incomplete"
        raise OutputError(f"{problem}. To recover, run the command or script that writes it again.")
