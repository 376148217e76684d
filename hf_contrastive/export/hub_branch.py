"""The contents of a Hub branch, compared with the manifest of the last upload to it."""

import hashlib
import json
import tempfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub.errors import RevisionNotFoundError

from .card import CARD_FILE, HISTORY_FILE, is_generated_card

MANIFEST_FILE = "contrastive_upload.json"


@dataclass
class UploadManifest:
    """What an upload wrote. It is part of the commit, so that the next upload can detect changes by others."""

    trainer_id: str | None = None
    run_id: str | None = None  # only for a run with checkpoints, which a resumed run shares
    digests: dict[str, str] = field(default_factory=dict)  # the SHA-256 of the weights and the card, by path
    card_metadata: dict[str, Any] = field(default_factory=dict)  # from a card on the Hub that had no text

    @classmethod
    def parse_json(cls, content: bytes | None) -> Self:
        """Return an empty manifest if `content` is missing or invalid."""
        try:
            values = json.loads(content or "{}")
            return cls(**{item.name: values[item.name] for item in fields(cls)})
        except KeyError, TypeError, ValueError:
            return cls()


@dataclass
class Branch:
    """A branch at one commit. A branch that does not exist has the contents of main, from which it is created."""

    exists: bool
    commit_hash: str | None
    files: dict[str, hub.RepoFile]
    manifest: UploadManifest
    card: bytes | None
    is_card_edited: bool

    @property
    def is_empty(self) -> bool:
        return self.files.keys() <= {".gitattributes"}

    @property
    def has_replaced_weights(self) -> bool:
        digests = self.manifest.digests
        return any(file.lfs and digests.get(name) not in (None, file.lfs.sha256) for name, file in self.files.items())

    def is_uploaded_by(self, trainer_id: str | None, run_id: str | None) -> bool:
        is_same_trainer = trainer_id is not None and trainer_id == self.manifest.trainer_id
        is_same_run = run_id is not None and run_id == self.manifest.run_id
        return (is_same_trainer or is_same_run) and not self.has_replaced_weights


def read_branch(api: hub.HfApi, repository_name: str, revision: str | None) -> Branch:
    try:
        exists, commit_hash = True, api.model_info(repository_name, revision=revision).sha
    except RevisionNotFoundError:
        exists, commit_hash = False, api.model_info(repository_name).sha
    entries = api.list_repo_tree(repository_name, recursive=True, revision=commit_hash)
    files = {entry.path: entry for entry in entries if isinstance(entry, hub.RepoFile)}
    contents = {}
    with tempfile.TemporaryDirectory() as cache_directory:
        for name in files.keys() & {MANIFEST_FILE, CARD_FILE}:
            path = api.hf_hub_download(repository_name, name, revision=commit_hash, cache_dir=cache_directory)
            contents[name] = Path(path).read_bytes()
    manifest, card = UploadManifest.parse_json(contents.get(MANIFEST_FILE)), contents.get(CARD_FILE)
    if card is None:
        is_card_edited = False
    elif MANIFEST_FILE not in files and is_generated_card(card):
        # Without a manifest, a generated card is unedited if it last changed together with its source data.
        entries = api.list_repo_tree(repository_name, expand=True, revision=commit_hash)
        last_commits = {entry.path: entry.last_commit and entry.last_commit.oid for entry in entries}
        is_card_edited = last_commits[CARD_FILE] != last_commits.get(HISTORY_FILE)
    else:
        is_card_edited = hashlib.sha256(card).hexdigest() != manifest.digests.get(CARD_FILE)
    return Branch(exists, commit_hash, files, manifest, card, is_card_edited)
