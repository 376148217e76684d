"""Writing a trained model, and the verdict, report and card, which are only ever beside the weights they describe."""

import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..cache import compute_digest
from ..embedder import Embedder
from ..errors import OutputError
from ..export.card import CARD_FILE
from ..export.saving import check_destination
from ..models.backbone import get_backbone
from ..output import ownership
from ..output.directories import StagedWrite, lock_directory, stage_directory
from ..output.ownership import REPORT_FILE, VERDICT_FILE, WEIGHT_FILES, find_files, select_names
from ..signals import SignalDeferral

# Holds the files that describe a run while its output directory has the weights of another.
UNSAVED_RUN_DIRECTORY = "unsaved-run"
_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def compute_weights_digest(model: torch.nn.Module) -> str:
    """Hash a checksum of each weight. Integer sums wrap exactly, so the digest is the same on every device."""
    sums = []
    for weight in model.parameters():
        dtype = _INTEGER_DTYPES[weight.element_size()]
        sums.append(weight.detach().view(dtype).sum(dtype=dtype).long().cpu())
    return compute_digest(torch.stack(sums).tolist())


def find_input_directories(embedder: Embedder) -> list[Path]:
    """Return the local directories that the model and its base model were loaded from."""
    names = embedder.source, get_backbone(embedder.model).name_or_path
    return [Path(name) for name in names if name and os.path.isdir(name)]


def save_model(
    directory: Path, embedder: Embedder, write_files: Callable[[Path], None], texts: Mapping[str, str], is_trained: bool
) -> None:
    """Replace the model in `directory`, with its verdict, report and card. A first signal takes effect afterwards.

    Args:
        directory: The destination.
        embedder: The model that `write_files` writes.
        write_files: Writes the model to a staging directory.
        texts: Further files, by name.
        is_trained: Whether the weights differ from those in the directory that they were loaded from.

    Raises:
        OutputError: If `directory` is in use, or an input or a file of the user's would be destroyed. A trained model
            is then saved in a new subdirectory, so that it is not lost.
    """
    with SignalDeferral() as deferral:
        deferral.install_handlers()
        inputs = find_input_directories(embedder) if is_trained else []
        try:
            _replace_model(directory, embedder.model, write_files, texts, inputs)
        except OutputError as error:
            if not (is_trained and directory.is_dir()):
                raise
            fallback = Path(tempfile.mkdtemp(prefix="trained-model-", dir=directory))
            _replace_model(fallback, embedder.model, write_files, texts, inputs)
            raise OutputError(f"{error} The trained model is saved in {fallback} instead.") from None


def _replace_model(
    directory: Path, model: Any, write_files: Callable[[Path], None], texts: Mapping[str, str], inputs: Collection[Path]
) -> None:
    with stage_directory(directory, inputs) as write:
        check_destination(directory, model)
        write_files(write.path)
        for name, text in texts.items():
            (write.path / name).write_text(text, encoding="utf-8")
        keep_user_card(directory, write)
        if "tokenizer.json" not in write.owned:
            write.owned |= ownership.find_duplicate_tokenizer(directory, write.path)
        if "adapter_config.json" not in write.owned:
            write.owned |= _find_duplicate_adapter(directory, write.path)
        # Listing weights that are not owned rejects them, because a loader could prefer them to the new ones.
        write.obsolete = write.owned.difference(ownership.SWEEP_FILES) | find_files(directory, WEIGHT_FILES)
        write.weights_digest = compute_weights_digest(model)


def _find_duplicate_adapter(directory: Path, staging_directory: Path) -> set[str]:
    """Return the adapter files in `directory` if they hold the staged weights, as after PEFT's `save_pretrained`."""
    paths = [parent / "adapter_model.safetensors" for parent in (directory, staging_directory)]
    try:
        # The staged DoRA magnitudes have a ".weight" suffix that PEFT omits.
        existing, staged = ({k.removesuffix(".weight"): v for k, v in load_file(path).items()} for path in paths)
    except OSError, SafetensorError:
        return set()
    is_duplicate = existing.keys() == staged.keys() and all(torch.equal(existing[key], staged[key]) for key in staged)
    return find_files(directory, ["adapter_model.safetensors", "adapter_config.json"]) if is_duplicate else set()


def keep_user_card(directory: Path, write: StagedWrite) -> None:
    """Drop the staged card if `directory` has a README that the user wrote or edited."""
    if (directory / CARD_FILE).exists() and CARD_FILE not in write.owned:
        (write.path / CARD_FILE).unlink(missing_ok=True)


def write_run_files(directory: Path, files: Mapping[str, str], digest: str, replaces_verdict: bool = False) -> Path:
    """Write text `files` that describe the weights with `digest`, and return the directory that holds them.

    That is `directory`, unless it has other weights. With `replaces_verdict`, an earlier run's verdict is deleted.
    """
    with stage_directory(directory) as write:
        weights = find_files(directory, WEIGHT_FILES)
        has_other_weights = bool(weights) and write.weights_digest != digest
        subdirectory = UNSAVED_RUN_DIRECTORY if has_other_weights else ""
        for name, text in files.items():
            (write.path / subdirectory).mkdir(exist_ok=True)
            (write.path / subdirectory / name).write_text(text, encoding="utf-8")
        if replaces_verdict:
            write.obsolete = select_names(write.owned, [UNSAVED_RUN_DIRECTORY, f"{UNSAVED_RUN_DIRECTORY}/*"])
            if not weights & write.owned:
                write.obsolete |= write.owned & {VERDICT_FILE, REPORT_FILE}
            if not weights:
                write.obsolete |= write.owned & {CARD_FILE}
    return directory / subdirectory


def write_card(directory: Path, model: Any, write_card_to: Callable[[Path], None]) -> None:
    """Write a model card as `write_run_files` does, unless `directory` has a README of the user's."""
    with lock_directory(directory, "card"), tempfile.TemporaryDirectory() as temporary_directory:
        if CARD_FILE in ownership.find_owned_files(directory) or not (directory / CARD_FILE).exists():
            write_card_to(Path(temporary_directory))
            card = Path(temporary_directory, CARD_FILE).read_text(encoding="utf-8")
            write_run_files(directory, {CARD_FILE: card}, compute_weights_digest(model))
