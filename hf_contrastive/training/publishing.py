"""The description of a run in its model card, and the schedule of its uploads."""

import hashlib
import pickle
import uuid
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from transformers.trainer_utils import HubStrategy

from ..config import ContrastiveConfig
from ..embedder import Embedder
from ..errors import ContrastiveError
from ..evaluation.comparison import Comparison
from ..export.card import History, get_hub_name
from ..export.saving import ModelArtifact
from ..log import logger
from ..models.backbone import get_backbone
from ..options import get_option_defaults
from .checkpoints import STATE_FILE, CheckpointState
from .training_data import get_global_batch_size

if TYPE_CHECKING:
    from ..export.hub import Repository

_LISTED_OPTIONS = ("learning_rate", "warmup_steps", "weight_decay", "temperature", "seed")
# The arguments of `Trainer.create_model_card`, and their names in the Hub's metadata.
_METADATA_KEYS = {name: name for name in ("language", "license", "tags", "model_name")}
_METADATA_KEYS |= {"dataset_tags": "datasets", "dataset": "datasets"}
# A trainer creates a new `Publisher` for each token, so its own copy of the arguments is what identifies it.
_ARGUMENTS_BY_TRAINER_ID: WeakValueDictionary[str, ContrastiveConfig] = WeakValueDictionary()


def describe_run(
    model: Any, args: ContrastiveConfig, facts: dict[str, Any], comparisons: dict[str, Comparison], card: dict[str, Any]
) -> History:
    """`facts` are listed before the options, and `card` holds the arguments of `create_model_card`."""
    card = {name: value for name, value in card.items() if value is not None}
    base_model = card.pop("finetuned_from", None) or get_backbone(model).name_or_path
    if unknown := sorted(card.keys() - _METADATA_KEYS.keys()):
        fields = ", ".join(["finetuned_from", *_METADATA_KEYS])
        raise ContrastiveError(f"The card has no field {unknown[0]!r}. Use {fields}.")
    metadata = {_METADATA_KEYS[name]: value for name, value in card.items()}
    metadata |= {name: [metadata[name]] for name in ("tags", "datasets") if isinstance(metadata.get(name), str)}

    options = facts | {"batch size": get_global_batch_size(args)}
    options |= {name: getattr(args, name) for name in _LISTED_OPTIONS}
    if "loss" in facts:
        del options["temperature"]
    options["precision"] = args.mixed_precision if args.mixed_precision in ("bf16", "fp16") else "float32"
    for name, default in get_option_defaults().items():
        # Only numbers and booleans: the other options hold paths, column names and prompts.
        if (value := getattr(args, name)) != default and isinstance(value, int | float) and name != "max_length":
            options[name] = value
    adapter = getattr(model, "active_peft_config", None)
    options |= {f"adapter {key}": getattr(adapter, key) for key in ("r", "lora_alpha") if hasattr(adapter, key)}
    verdicts = {name: asdict(comparison) for name, comparison in comparisons.items()}
    return History(get_hub_name(base_model), options, verdicts, metadata)


def create_run_artifact(embedder: Embedder, named_prompts: dict[str, str], history: History) -> ModelArtifact:
    settings = replace(embedder.settings, other_prompts=embedder.settings.other_prompts | named_prompts)
    return ModelArtifact(
        embedder.model, embedder.tokenizer, settings, embedder.embedding_dim, history, embedder.files.token
    )


def find_run_id(directory: Path) -> str | None:
    """Return the ID of the run that wrote the checkpoint `directory`, or of the last run with a checkpoint in it."""
    start_times = []
    for path in [*directory.glob(STATE_FILE), *directory.glob(f"checkpoint-*/{STATE_FILE}")]:
        with suppress(OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError):  # an incomplete checkpoint
            start_times.append(CheckpointState.load(path.parent, mmap=True).start_time)
    return _compute_run_id(max(start_times)) if start_times else None


def _compute_run_id(start_time: float) -> str:
    return hashlib.sha256(repr(start_time).encode()).hexdigest()[:32]


def _get_trainer_id(args: ContrastiveConfig) -> str:
    known_ids = (trainer_id for trainer_id, known_args in _ARGUMENTS_BY_TRAINER_ID.items() if known_args is args)
    trainer_id = next(known_ids, None) or uuid.uuid4().hex
    _ARGUMENTS_BY_TRAINER_ID[trainer_id] = args
    return trainer_id


class Publisher:
    """The uploads of one trainer, which run sequentially in the background."""

    def __init__(self, args: ContrastiveConfig, token: str | None, private: bool | None) -> None:
        self.args, self._token, self._private = args, token, args.hub_private_repo if private is None else private
        self._last_upload: Future | None = None
        self.run_start_time: float | None = None  # set once the trainer has started a run
        self.repository, self._hub_model_id = self._open_repository(), args.hub_model_id
        self.check_repository()

    def check_repository(self) -> None:
        """Raise `RepositoryInUse` if the uploads of this run would be refused."""
        self._update_repository()
        run_id = self._find_run_id(Path(self.args.output_dir))
        self.repository.check_before_training(self.args.hub_revision, run_id, self.run_start_time is not None)

    def _update_repository(self) -> None:
        if self.args.hub_model_id != self._hub_model_id:  # The error for a repository in use asks for this change.
            self.wait_for_upload()
            self.repository, self._hub_model_id = self._open_repository(), self.args.hub_model_id

    def _open_repository(self) -> Repository:
        from ..export.hub import Repository

        args = self.args
        return Repository(
            args.hub_model_id or Path(args.output_dir).resolve().name,
            self._token,
            self._private,
            args.trust_remote_code,
            is_name_derived=not args.hub_model_id,
            trainer_id=_get_trainer_id(args),
        )

    def _find_run_id(self, directory: Path) -> str | None:
        """Before a run starts, identify it by the checkpoint that it resumes or the newest one in `output_dir`."""
        if self.run_start_time is not None:
            return _compute_run_id(self.run_start_time)
        for path in (directory, Path(str(self.args.resume_from_checkpoint))):
            if (path / STATE_FILE).exists():
                return find_run_id(path)
        return find_run_id(Path(self.args.output_dir))

    def _start_upload(
        self, artifact: ModelArtifact, directory: Path, message: str, revision: str | None, checkpoint_as: str | None
    ) -> Future:
        self._update_repository()
        run_id = self._find_run_id(directory)
        self._last_upload = self.repository.push_model(
            artifact, directory, message, revision or self.args.hub_revision, checkpoint_as, run_id=run_id
        )
        return self._last_upload

    def should_push_checkpoint(self) -> bool:
        """As in Trainer, a checkpoint that is saved during an upload is skipped unless all are requested."""
        pushes_all = self.args.hub_always_push or self.args.hub_strategy == HubStrategy.ALL_CHECKPOINTS
        is_idle = self._last_upload is None or self._last_upload.done()
        return self.args.hub_strategy != HubStrategy.END and (pushes_all or is_idle)

    def push_checkpoint(self, artifact: ModelArtifact, directory: Path, step: int) -> None:
        """A failure is logged as a warning, because it must not stop the run."""
        paths = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: directory.name}
        message, path = f"Training in progress, step {step}", paths.get(self.args.hub_strategy)
        try:
            self._start_upload(artifact, directory, message, None, path).add_done_callback(_log_upload_failure)
        except (ContrastiveError, OSError) as error:
            logger.warning(f"Step {step} is not uploaded: {error}")

    def push_model(self, artifact: ModelArtifact, directory: Path, message: str, revision: str | None) -> Future:
        return self._start_upload(artifact, directory, message, revision, None)

    def wait_for_upload(self) -> None:
        wait([self._last_upload] if self._last_upload else [])


def _log_upload_failure(upload: Future) -> None:
    if error := upload.exception():
        logger.warning(str(error))
