"""A training command's claim on its output directory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..cache import compute_digest
from ..config import ContrastiveConfig
from ..distributed import DistributedContext
from ..errors import OutputError
from ..output import ownership
from ..output.directories import COMMAND_FILE, check_replaceable, lock_directory, stage_directory
from ..output.manifest import Manifest


def reject_existing_model(directory: Path, alternative: str = "") -> None:
    """Raise if `directory` contains weights or a checkpoint. `alternative` is appended to the suggested fix."""
    for pattern in ("*.safetensors", "checkpoint-*", "*model*.bin"):
        if path := next(directory.glob(pattern), None):
            raise OutputError(f"{directory} already contains {path.name}. Pass another --output_dir{alternative}.")


def check_model_files(directory: Path, inputs: list[Path], overwrite: bool) -> None:
    """Reject a `directory` in which saving a model would fail. With `overwrite`, any model in it may be replaced."""
    model_names = ownership.find_files(directory, ownership.MODEL_FILES)
    names = model_names | ownership.find_files(directory, [ownership.VERDICT_FILE, ownership.REPORT_FILE])
    owned = ownership.find_owned_files(directory)
    for source in inputs:
        owned |= ownership.find_duplicate_tokenizer(directory, source)
    has_weights = ownership.find_files(directory, [*ownership.WEIGHT_FILES, "pytorch_model*.bin"])
    adopted = model_names - owned if overwrite and has_weights else set()
    check_replaceable(directory, names, owned | adopted, inputs)
    if adopted:
        with stage_directory(directory) as write:
            write.owned |= adopted


@contextmanager
def claim_output_directory(
    config: ContrastiveConfig, model: str, command: object, overwrite: bool = False, alternative: str = ""
) -> Iterator[bool]:
    """Lock and check `config.output_dir` for the duration of a command. Every rank must call this.

    Args:
        config: The command's configuration.
        model: The directory or Hub ID of the model to train.
        command: The command's options, whose `repr` identifies it.
        overwrite: Whether an existing model may be replaced.
        alternative: As in `reject_existing_model`.

    Yields:
        Whether the directory's last writer was the same command, and did not finish.
    """
    directory, digest = Path(config.output_dir), compute_digest(command)
    command_path, source = directory / COMMAND_FILE, Path(model).expanduser()

    def check_directory() -> bool:
        stack.enter_context(lock_directory(directory, "command"))
        is_retry = command_path.is_file() and command_path.read_text() == digest
        if not (is_retry or overwrite or config.resume_from_checkpoint):
            reject_existing_model(directory, alternative)
        check_model_files(directory, [source] if source.is_dir() else [], overwrite)
        if overwrite or config.resume_from_checkpoint:
            command_path.unlink(missing_ok=True)
        elif not is_retry:
            command_path.write_text(digest)
        return is_retry

    with ExitStack() as stack:
        distributed = DistributedContext(config.process_index, config.world_size, config.device)
        is_retry = distributed.run_on_writers(check_directory, config.should_save)
        is_finished = False
        try:
            yield bool(is_retry)
            is_finished = True
        finally:
            has_progress = any(ownership.find_files(directory, ["checkpoint-*", "*.safetensors"]))
            has_progress = has_progress or not Manifest.load(directory).is_complete
            if config.should_save and (is_finished or not has_progress):
                command_path.unlink(missing_ok=True)
