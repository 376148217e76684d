"""Find the revision and subfolder of a model that the user loaded. Transformers records only its name."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import ContrastiveError, format_option
from .serving_layout import ModelFiles, get_cache_directory, read_layout
from .weights import get_base_weights, is_equal_after_rounding


def find_source(base: Any, token: str | None, compare_layouts: bool) -> ModelFiles:
    """Return the files under `base.name_or_path`, on disk or in the Hub cache, that `base` was loaded from.

    Raises:
        ContrastiveError: With `compare_layouts`, if its weights fit several sources whose settings differ.
    """
    default = ModelFiles(base.name_or_path, token)
    candidates = _list_candidates(default)
    if len(candidates) > 1:
        weights = get_base_weights(base)
        matches = [files for files, directory in candidates.items() if _contains_weights(directory, weights, base)]
    else:
        matches = []
    first, *others = matches or sorted(candidates, key=lambda files: files != default) or [default]
    for other in others if compare_layouts else ():
        if read_layout(first) != read_layout(other):
            problem = f"Cannot determine whether the model was loaded from {first} or {other}, whose settings differ"
            options = f"{format_option('revision')} or {format_option('subfolder')}"
            raise ContrastiveError(
                f"{problem}. Pass the {options} that it was loaded with, or pass its name as `model`."
            )
    return first


def _list_candidates(default: ModelFiles) -> dict[ModelFiles, Path]:
    """Return each revision and subfolder that has weights, with its directory. The default comes first."""
    if not default.name:
        return {}
    roots: dict[str | None, Path] = {None: Path(default.name)}
    if not os.path.isdir(default.name):
        cache = get_cache_directory(default.name)
        main_commit = (cache / "refs/main").read_text().strip() if (cache / "refs/main").is_file() else None
        snapshots = sorted(cache.glob("snapshots/*"), key=lambda path: (path.name != main_commit, path.name))
        roots = {None if path.name == main_commit else path.name: path for path in snapshots}
    candidates = {}
    for revision, root in roots.items():
        for pattern in ("config.json", "*/config.json", "*/*/config.json"):
            for directory in sorted(path.parent for path in root.glob(pattern)):
                if any(directory.glob("model*.safetensors")) or any(directory.glob("pytorch_model*.bin")):
                    subfolder = "/".join(directory.relative_to(root).parts)
                    candidates[replace(default, revision=revision, subfolder=subfolder)] = directory
    return candidates


def _contains_weights(directory: Path, weights: dict[str, Any], base: Any) -> bool:
    """Compare one row of each matrix. Files that cannot be compared count as a match."""
    for path in directory.glob("model*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    weight: Any = weights.get(name, weights.get(name.removeprefix(f"{base.base_model_prefix}.")))
                    is_matrix = weight is not None and weight.dim() > 1
                    if is_matrix and not is_equal_after_rounding(file.get_slice(name)[:1], weight[:1]):
                        return False
        except SafetensorError:
            return False
    return True
