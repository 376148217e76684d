"""`export_model`: a model directory that needs no base model, verified against its source."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..embedder import Embedder
from ..errors import ContrastiveError
from ..models.backbone import get_backbone
from ..output.directories import check_replaceable, stage_directory
from ..output.manifest import INTERNAL_PREFIX
from .card import HISTORY_FILE, History, copy_user_card, get_hub_name
from .saving import ModelArtifact

TOLERANCE = 1e-4
_MANIFEST_FILE = "contrastive_export.json"
_TEST_TEXTS = ["How do I reset my password?", "a", "如何修改密码？", "One of many words, 1 of 2. " * 40]


def create_artifact(embedder: Embedder) -> ModelArtifact:
    """Return the artifact of a loaded model, with its saved history if it has one."""
    if embedder.encoder.head:
        raise ContrastiveError(f"{embedder.source} has Dense modules, which cannot be saved. Use it without exporting.")
    history = History(**embedder.files.read_json(HISTORY_FILE) or {"base_model": get_hub_name(embedder.files.name)})
    return ModelArtifact(
        embedder.model, embedder.tokenizer, embedder.settings, embedder.embedding_dim, history, embedder.files.token
    )


def export_model(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    onnx: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | None = None,
    trust_remote_code: bool = False,
) -> float:
    """Write a standalone copy of a model, with any adapter merged in float32.

    The copy is reloaded, and is moved to `destination` only if its embeddings match those of `source`.

    Args:
        source: A model or an adapter: a directory or a Hub repository ID.
        destination: A new or empty directory, or an unmodified export of the same `source`, which is replaced.
        onnx: Also write and verify `onnx/model.onnx`. Requires the `onnx` extra.
        revision: The branch, tag or commit of a Hub `source`. Default: `main`.
        subfolder: The directory of the model within `source`.
        token: The Hub token for downloading `source`.
        trust_remote_code: Allow the model to run code from its repository.

    Returns:
        The maximum absolute difference between the embeddings of the export and of `source`, on four test texts.

    Raises:
        ContrastiveError: `destination` contains other files, `source` cannot be loaded, merged or converted to ONNX,
            the `onnx` extra is missing, or the difference exceeds 1e-4.
    """
    directory = Path(destination).expanduser().resolve()
    source_hash = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(os.path.expanduser(source))))
    if directory.is_file():
        _check_replaceable(directory, source_hash)
    with stage_directory(directory) as write:
        _check_replaceable(directory, source_hash)
        options = {"device": "cpu", "token": token, "trust_remote_code": trust_remote_code}
        location = {"revision": revision, "subfolder": subfolder}
        difference = _write_export(source, location, write.path, onnx, options)
        manifest = {"source": source_hash, "files": _hash_files(write.path)}
        (write.path / _MANIFEST_FILE).write_text(json.dumps(manifest, indent=2))
        _check_replaceable(directory, source_hash)
        write.owned.update(_hash_files(directory))  # These include a card that was copied from the source.
        write.obsolete, write.weights_digest = write.owned, None
    return difference


def _write_export(
    source: str | os.PathLike[str], location: dict[str, Any], staging: Path, onnx: bool, options: dict[str, Any]
) -> float:
    """Write and verify the copy in the destination's staging directory, and return its difference from `source`."""
    if onnx:
        from . import onnx_export  # Imported before the model is loaded, so that a missing extra fails early.

    embedder = Embedder.from_pretrained(source, **location, **options)
    # The destination may be an earlier export that has since become the adapter's base model.
    inputs = [
        Path(name) for name in (embedder.source, get_backbone(embedder.model).name_or_path) if os.path.isdir(name)
    ]
    names = set(os.listdir(staging.parent))
    check_replaceable(staging.parent, names, names, inputs)
    artifact, expected = create_artifact(embedder), embedder.encode(_TEST_TEXTS, "query")
    if artifact.is_adapter:
        try:
            artifact.model = artifact.model.merge_and_unload(safe_merge=True)
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise ContrastiveError(f"The adapter of {source} cannot be merged: {error}") from error
        vars(artifact.model).pop("peft_config", None)

    artifact.save(staging)
    copy_user_card(Path(embedder.source), staging)
    del embedder, artifact
    exported = Embedder.from_pretrained(staging, **options)
    difference = _check_embeddings("The exported model", exported.encode(_TEST_TEXTS, "query"), expected)
    if onnx:
        actual = onnx_export.write_and_run(exported, staging / "onnx" / "model.onnx", _TEST_TEXTS)
        difference = max(difference, _check_embeddings("The ONNX model", actual, expected))
    return difference


def _check_embeddings(label: str, actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the maximum absolute difference. Raise if it exceeds `TOLERANCE` or is NaN."""
    if (difference := float(abs(actual - expected).max())) <= TOLERANCE:
        return difference
    raise ContrastiveError(f"{label} differs from its source by {difference:.1e} > {TOLERANCE}. Nothing was written.")


def _hash_files(directory: Path) -> dict[str, str]:
    """Return the SHA-256 digest of each file except the manifests and staged files, by relative path."""
    digests = {}
    for path in sorted(directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        if path.is_file() and name != _MANIFEST_FILE and not name.startswith(INTERNAL_PREFIX):
            with path.open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _check_replaceable(path: Path, source_hash: str) -> None:
    """Reject a destination unless it is empty, or an unmodified export of the same source."""
    if path.is_dir() and all(name.startswith(INTERNAL_PREFIX) for name in os.listdir(path)):
        return
    if not (is_unmodified_export(path) and json.loads((path / _MANIFEST_FILE).read_bytes())["source"] == source_hash):
        raise ContrastiveError(f"The destination {path} is not an unmodified export of this model. Choose another.")


def is_unmodified_export(directory: Path) -> bool:
    """Return whether the files in `directory` match the manifest that `export_model` wrote."""
    manifest_path = directory / _MANIFEST_FILE
    return manifest_path.is_file() and json.loads(manifest_path.read_bytes())["files"] == _hash_files(directory)
