"""The serving layout: the files that specify pooling, prompts and maximum length for sentence-transformers.

`write_layout` writes the format of sentence-transformers up to 5.3, which later versions and inference servers also
read. `read_layout` reads both that format and the newer one.
"""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub

from ..embedding_config import EmbeddingConfig
from ..errors import ContrastiveError, create_option_error, get_first_line

ADAPTER_KEY = "hf_contrastive"  # the key of the `EmbeddingConfig` in an adapter's `auto_mapping`
BASE_SUBFOLDER_KEY = "hf_contrastive_base_subfolder"  # the key of the base model's Hub subfolder, in the same mapping
BUNDLED_BASE_DIRECTORY = "base_model"  # holds the base model of an adapter, if that model has no name to load it by
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "last": "pooling_mode_lasttoken",
}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
# Options of the Transformer module that change tokens or embeddings in ways that this library does not reproduce.
_LOADING_OPTIONS = ("model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs")
_UNSUPPORTED_OPTIONS = ("processing_kwargs", "query_length", "document_length", "query_expansion", *_LOADING_OPTIONS)


class UnreachableFileError(ContrastiveError):
    """A file is not cached, and the Hub did not report whether it exists."""


def get_cache_directory(name: str) -> Path:
    """Return the directory of the repository `name` in the Hub cache."""
    return Path(hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))


@dataclass(frozen=True)
class ModelFiles:
    """Access to the files of a model in a directory or on the Hub."""

    name: str
    token: str | None = field(default=None, repr=False)
    revision: str | None = None
    subfolder: str = ""
    strict: bool = True  # whether a failed lookup raises an error, instead of counting as a missing file
    revalidate: bool = False  # whether to query the Hub even if the result is cached

    @classmethod
    def from_options(cls, name: str, token: str | None, revision: str | None, subfolder: str | None) -> Self:
        """Validate the user's options. The subfolder of a directory becomes part of `name`."""
        name, subfolder = os.path.expanduser(name), os.fspath(subfolder or "").strip("/")
        if not os.path.isdir(name):
            return cls(name, token, revision, subfolder)
        if revision not in (None, "main"):
            raise create_option_error("revision", revision, f"omitted for the directory {name}")
        if not os.path.isdir(directory := os.path.join(name, subfolder) if subfolder else name):
            raise create_option_error("subfolder", subfolder, f"a directory in {name}")
        return cls(directory, token)

    def __str__(self) -> str:
        path = f"{self.name}/{self.subfolder}" if self.subfolder else self.name
        return f"{path} at revision {self.revision}" if self.revision else path

    @property
    def loading_options(self) -> dict[str, Any]:
        """The arguments of `from_pretrained` that select these files."""
        return {"token": self.token, "revision": self.revision, "subfolder": self.subfolder}

    def get_path(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if it does not exist."""
        filename = f"{self.subfolder}/{filename}" if self.subfolder else filename
        if not self.name or os.path.isdir(self.name):
            return Path(self.name, filename) if self.name and Path(self.name, filename).is_file() else None
        try:
            # The cached commit is the one that the weights came from. The cache also records missing files.
            cached = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
            if cached is not None and not self.revalidate:
                return Path(cached) if isinstance(cached, str) else None
            revision = self.revision if self.revalidate else self.get_cached_commit() or self.revision
            return Path(hub.hf_hub_download(self.name, filename, revision=revision, token=self.token))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The Hub client also propagates the errors of its HTTP library.
            # A mirror reports a missing file with a plain 404, which the client wraps in a connection error.
            response = getattr(error.__cause__, "response", None)
            if not self.strict or getattr(response, "status_code", None) == 404:
                return None
            raise UnreachableFileError(f"Cannot read {filename} of {self}: {get_first_line(error)}") from error

    def get_cached_commit(self) -> str | None:
        """Return the commit that the branch or tag `revision` had when it was last downloaded."""
        path = get_cache_directory(self.name) / "refs" / (self.revision or "main")
        return path.read_text().strip() if path.is_file() else None

    def read_json(self, filename: str) -> Any:
        """Return the parsed content of `filename`, or an empty dict if it does not exist."""
        path = self.get_path(filename)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise ContrastiveError(f"{path} is not valid JSON ({error}). Save {self.name} again.") from error


def read_layout(files: ModelFiles) -> tuple[EmbeddingConfig, bool, list[tuple[str, str]]]:
    """Read the serving layout of a model.

    Returns:
        The saved configuration, whether pooling includes the prompt's tokens, and the type and directory of each
        module that follows pooling. That list is empty unless it has a Dense module.

    Raises:
        ContrastiveError: If the layout is incomplete or uses an unsupported feature.
    """
    modules = files.read_json("modules.json")
    if not modules:
        return EmbeddingConfig(), True, []
    # Reduce the built-in modules to their class names. Custom modules keep their full import paths.
    types = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module["type"]) for module in modules]
    transformer = files.read_json("sentence_bert_config.json")
    general = files.read_json("config_sentence_transformers.json")
    unsupported = [name for name in types[2:] if name not in ("Dense", "Normalize")]
    unsupported += [name for name in _UNSUPPORTED_OPTIONS if transformer.get(name)]
    if general.get("truncate_dim"):
        unsupported.append("truncate_dim")
    if "message" in transformer.get("modality_config", {}):
        unsupported.append("a chat template")
    if types[:2] != ["Transformer", "Pooling"] or modules[0]["path"]:
        unsupported = [f"the modules {', '.join(types)}"]
    if unsupported:
        fix = "Use another model, or save only its transformer with `save_pretrained()`, which changes the embeddings."
        raise ContrastiveError(f"{files.name} uses {', '.join(unsupported)}, which is unsupported. {fix}")

    pooling = files.read_json(f"{modules[1]['path']}/config.json")
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag)]
    if not modes:
        raise ContrastiveError(f"{files.name} lacks a pooling mode in {modules[1]['path']}/config.json. Copy it again.")
    prompts = {name: prompt for name, prompt in (general.get("prompts") or {}).items() if prompt}
    # This library always writes the key `document`, so its other prompts may have any name.
    document_names = ("document",) if ADAPTER_KEY in general else _DOCUMENT_PROMPTS
    document_name = next((name for name in document_names if name in prompts), "document")
    default_name = general.get("default_prompt_name") if general.get("default_prompt_name") in prompts else None
    query, document, default = (prompts.get(name or "", "") for name in ("query", document_name, default_name))
    config = EmbeddingConfig(
        pooling=(modes if isinstance(modes, str) else "+".join(modes)).replace("lasttoken", "last"),
        # The newer format stores the maximum length only in the tokenizer's configuration.
        max_length=transformer.get("max_seq_length")
        or files.read_json("tokenizer_config.json").get("model_max_length", 0),
        query_prompt=query if query or document else default,
        document_prompt=document if query or document else default,
        other_prompts={name: prompt for name, prompt in prompts.items() if name not in ("query", document_name)},
        default_prompt_name="document" if default_name == document_name else default_name,
        lower_case=bool(transformer.get("do_lower_case")),
        end_token=bool(general.get("hf_contrastive", {}).get("end_token")),
        matryoshka_dims=general.get("hf_contrastive", {}).get("matryoshka_dims", []),
    )
    head_modules = [(name, module["path"]) for name, module in zip(types[2:], modules[2:], strict=True)]
    return config, pooling.get("include_prompt", True), head_modules if "Dense" in types else []


def write_layout(directory: Path, config: EmbeddingConfig, embedding_dim: int) -> None:
    """Write the serving layout for `config` to `directory`."""
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    pooling_flags = {flag: mode == config.pooling for mode, flag in _POOLING_FLAGS.items()}
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{class_name}"}
            for index, (class_name, path) in enumerate(modules.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": config.max_length, "do_lower_case": config.lower_case},
        "1_Pooling/config.json": {"word_embedding_dimension": embedding_dim, **pooling_flags, "include_prompt": True},
        "config_sentence_transformers.json": {
            "prompts": config.prompts,
            "default_prompt_name": config.default_prompt_name,
            "similarity_fn_name": "cosine",
            "hf_contrastive": {"end_token": config.end_token, "matryoshka_dims": config.matryoshka_dims},
        },
    }
    for path in modules.values():
        (directory / path).mkdir(parents=True, exist_ok=True)
    for filename, content in files.items():
        (directory / filename).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
