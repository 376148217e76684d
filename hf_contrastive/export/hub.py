"""Hub uploads. Each is a single commit of allowlisted files from a temporary directory."""

import contextvars
import hashlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError

from ..embedder import Embedder
from ..errors import ContrastiveError, format_option
from ..log import logger
from ..models.backbone import get_backbone
from .card import CARD_FILE, add_card_metadata, copy_user_card, get_hub_name, split_card
from .hub_branch import MANIFEST_FILE, Branch, UploadManifest, read_branch
from .hub_errors import call_with_retries, describe_error
from .hub_files import CHECKPOINT_FILES, MODEL_FILES, ONNX_FILES, find_files, is_stale_file, is_weights_file
from .saving import ModelArtifact
from .standalone import create_artifact, export_model

_PATH_FIELDS = {"adapter_config.json": "base_model_name_or_path", "trainer_state.json": "best_model_checkpoint"}


class UploadFailed(ContrastiveError):
    """The Hub rejected an upload, or the connection failed."""


class RepositoryInUse(UploadFailed):
    """A repository that the user did not name holds files from another source."""


class Repository:
    """A Hub model repository with verified write access. It is created if it does not exist.

    With `is_name_derived`, an upload replaces only an earlier upload of `trainer_id` or of the same run.
    """

    def __init__(
        self,
        name: str,
        token: str | None,
        private: bool | None,
        trust_remote_code: bool = False,
        *,
        is_name_derived: bool = False,
        trainer_id: str | None = None,
    ) -> None:
        self._api, self._token, self._trust_remote_code = hub.HfApi(token=token), token, trust_remote_code
        self.name, self._is_name_derived, self._trainer_id = name, is_name_derived, trainer_id
        if not (token or hub.get_token()):
            raise ContrastiveError("Pushing needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")

        def create_repository() -> bool:
            self.name = self._api.create_repo(name, private=private is not False, exist_ok=True).repo_id
            self._check_write_access()
            return bool(private and not self._api.model_info(self.name).private)

        if self._call_before_upload(create_repository):
            option = format_option("hub_private_repo", True)
            raise ContrastiveError(f"{self.name} exists and is public. Choose another repository, or remove {option}.")

    def _call_before_upload[T](self, function: Callable[[], T]) -> T:
        try:
            return call_with_retries(function)
        except Exception as error:  # The client raises many exception types, from two HTTP libraries.
            hint = "Check the repository name, the connection, and that the token has write access."
            raise UploadFailed(f"Cannot write to {self.name} on the Hub: {describe_error(error)}\n{hint}") from error

    def check_before_training(self, revision: str | None, run_id: str | None, is_run_known: bool) -> None:
        """Raise `RepositoryInUse` if no upload could succeed. Without `is_run_known`, any run may still be resumed."""
        if not self._is_name_derived:
            return
        branch = self._call_before_upload(lambda: read_branch(self._api, self.name, revision))
        try:
            self._check_replaceable(branch, run_id)
        except RepositoryInUse:
            if is_run_known or branch.manifest.run_id is None or branch.has_replaced_weights:
                raise

    def _check_replaceable(self, branch: Branch, run_id: str | None) -> None:
        if self._is_name_derived and not branch.is_empty and not branch.is_uploaded_by(self._trainer_id, run_id):
            raise RepositoryInUse(
                f"{self.name}, which is named after {format_option('output_dir')}, holds files that this run did not "
                f"upload. Set {format_option('hub_model_id')} to another name, or pass "
                f"{format_option('hub_model_id', self.name)} to replace its model."
            )

    def _check_write_access(self) -> None:
        """Check explicitly, because `create_repo` succeeds on an existing repository with a read-only token."""
        try:
            self._api.auth_check(self.name, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # A server without this endpoint checks access at upload time.
                raise

    def push_model(
        self,
        artifact: ModelArtifact,
        saved_in: Path,
        message: str,
        revision: str | None = None,
        checkpoint_as: str | None = None,
        with_onnx: bool = False,
        run_id: str | None = None,
    ) -> Future:
        """Snapshot the current weights, and upload them in the background.

        Args:
            artifact: The model to upload.
            saved_in: The directory in which the model is saved. A user-written card in it is uploaded.
            message: The commit message.
            revision: The branch, which is created if necessary. The default is main.
            checkpoint_as: If set, also upload the checkpoint in `saved_in` to this directory of the repository.
            with_onnx: Also upload the ONNX files in `saved_in`.
            run_id: Identifies the training run, if it can be resumed.

        Returns:
            A future whose result is the `CommitInfo`, or which raises `UploadFailed`.
        """
        with ExitStack() as stack:
            staging = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._stage_model(artifact, staging / "model")
            copy_user_card(saved_in, staging / "model")
            vocabulary_files = tuple(artifact.tokenizer.vocab_files_names.values())
            files = find_files(staging / "model", MODEL_FILES + vocabulary_files)
            if with_onnx:
                files |= find_files(saved_in, ONNX_FILES)
            if checkpoint_as:
                code_files = [name for name in files if name.endswith(".py")]  # the model's, and none of the user's
                for name, path in find_files(saved_in, [*CHECKPOINT_FILES, *vocabulary_files, *code_files]).items():
                    # Upload a copy, because Trainer may delete the checkpoint during the upload.
                    files[f"{checkpoint_as}/{name}"] = _copy_without_local_paths(path, staging / str(len(files)))
            cleanup = stack.pop_all()  # The background thread deletes the temporary directory.

        def upload_files() -> hub.CommitInfo:
            saved = f"The complete model is saved in {saved_in}."
            try:
                with cleanup:
                    return call_with_retries(
                        lambda: self._create_commit(files, checkpoint_as, message, revision, run_id)
                    )
            except RepositoryInUse as error:
                raise RepositoryInUse(f"{error}\n{saved} Upload it with `hf-contrastive push`.") from None
            except Exception as error:
                revision_flags = ["--revision", revision] if revision else []
                command = shlex.join(["hf-contrastive", "push", str(saved_in), self.name, *revision_flags])
                hint = f"{saved} To retry, run: {command}"
                raise UploadFailed(f"The upload to {self.name} failed: {describe_error(error)}\n{hint}") from error

        # The thread needs the caller's context, which determines how `format_option` spells options.
        return self._api.run_as_future(contextvars.copy_context().run, upload_files)

    def _stage_model(self, artifact: ModelArtifact, directory: Path) -> None:
        if not artifact.is_adapter or get_hub_name(get_backbone(artifact.model).name_or_path):
            artifact.save(directory, name=self.name)
            return
        # The adapter's base model is a local directory that others cannot load, so upload the merged model.
        artifact.save(adapter_directory := directory.with_name("adapter"))
        export_model(adapter_directory, directory, token=self._token, trust_remote_code=self._trust_remote_code)
        merged = Embedder.from_pretrained(directory, device="cpu", trust_remote_code=self._trust_remote_code)
        create_artifact(merged).write_card(directory, self.name)

    def _create_commit(
        self, files: dict[str, Path], checkpoint_as: str | None, message: str, revision: str | None, run_id: str | None
    ) -> hub.CommitInfo:
        """Add `files` and a manifest, and delete the remote files that they make stale."""
        branch = read_branch(self._api, self.name, revision)
        self._check_replaceable(branch, run_id)
        if revision and not branch.exists and not revision.startswith("refs/"):
            self._api.create_branch(self.name, branch=revision, exist_ok=True)
        manifest = UploadManifest(self._trainer_id, run_id, card_metadata=branch.manifest.card_metadata)
        contents: dict[str, Path | bytes] = {name: path for name, path in files.items() if name != CARD_FILE}
        for name in filter(is_weights_file, files):
            with files[name].open("rb") as file:
                manifest.digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
        if card := self._resolve_card(files[CARD_FILE].read_bytes(), branch, manifest):
            contents[CARD_FILE], manifest.digests[CARD_FILE] = card, hashlib.sha256(card).hexdigest()
        contents[MANIFEST_FILE] = json.dumps(asdict(manifest), indent=2, default=str).encode()
        stale_names = [name for name in branch.files if name not in contents and is_stale_file(name, checkpoint_as)]
        operations: list[hub.CommitOperation] = [hub.CommitOperationDelete(name) for name in stale_names]
        operations += [hub.CommitOperationAdd(name, content) for name, content in contents.items()]
        # With `parent_commit`, the Hub rejects the commit if the branch was edited during the upload.
        return self._api.create_commit(
            self.name, operations, commit_message=message, revision=revision, parent_commit=branch.commit_hash
        )

    def _resolve_card(self, card: bytes, branch: Branch, manifest: UploadManifest) -> bytes | None:
        """Return the card to upload, or None to keep the Hub's. Updates `manifest.card_metadata`."""
        if branch.card is not None and branch.is_card_edited:
            if branch.card == card:
                return card
            metadata, text = split_card(branch.card)
            if text.strip():
                logger.warning(
                    f"The {CARD_FILE} of {self.name} was edited on the Hub and is kept, so its scores and settings may "
                    "describe earlier weights. To upload a new card, delete that file on the Hub."
                )
                return None
            manifest.card_metadata = metadata  # The Hub's form for a new repository writes such a card.
        return add_card_metadata(card, manifest.card_metadata)


def _copy_without_local_paths(source: Path, destination: Path) -> Path:
    shutil.copy(source, destination)
    if field := _PATH_FIELDS.get(source.name):
        content = json.loads(source.read_bytes())
        if content.get(field) and (os.path.isabs(content[field]) or os.path.exists(content[field])):
            content[field] = Path(content[field]).name if field == "best_model_checkpoint" else None
            destination.write_text(json.dumps(content, indent=2), encoding="utf-8")
    return destination
