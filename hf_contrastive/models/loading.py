"""Load a model's tokenizer, saved settings and Dense modules, and resolve the user's overrides against them."""

import os
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..embedding_config import EmbeddingConfig, check_pooling
from ..errors import ContrastiveError, create_option_error, format_option
from ..tokenization import prepare_tokenizer
from . import backbone
from .pooling import SUPPORTED, load_head
from .serving_layout import ModelFiles, UnreachableFileError, get_cache_directory, read_layout
from .source_lookup import find_source

_MODEL_MARKERS = ("modules.json", "config.json", "adapter_config.json")


def load_components(
    model: Any,
    tokenizer: Any,
    overrides: dict[str, Any],
    source: str | None,
    revision: str | None,
    subfolder: str | None,
    token: str | None,
    trust_remote_code: bool,
    change_tokenizer: bool,
) -> tuple[ModelFiles, EmbeddingConfig, EmbeddingConfig, Any, nn.Sequential]:
    """Load everything that `Embedder` needs in addition to `model`.

    `overrides` maps fields of `EmbeddingConfig` to values, where None selects the saved value. The other arguments
    are those of `Embedder`.

    Returns:
        The files of `source`, the saved configuration, the resolved configuration, the prepared tokenizer, and the
        modules that follow pooling.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    check_pooling(overrides.get("pooling"))
    backbone.check_text_encoder(model)
    base = backbone.get_backbone(model)
    attached = backbone.get_attached_embedding_config(model) if source is None else None
    if source is not None:
        files = ModelFiles.from_options(source, token, revision, subfolder)
    elif revision is None and subfolder is None:
        files = backbone.get_attached_source(base, token) or find_source(base, token, compare_layouts=not attached)
        backbone.attach_source(base, files)
    else:
        ModelFiles.from_options(base.name_or_path, token, revision, subfolder)
        backbone.attach_source(base, files := ModelFiles(base.name_or_path, token, revision, subfolder or ""))
    if attached:
        saved, pools_prompt, head_modules = EmbeddingConfig(**attached), True, list[tuple[str, str]]()
    else:
        saved, pools_prompt, head_modules = _read_saved_settings(files, overrides)

    tokenizer = _load_tokenizer(files, base, trust_remote_code) if tokenizer is None else tokenizer
    _check_tokenizer(tokenizer, files, base)
    config = _resolve_config(saved, overrides, base, tokenizer)
    if not pools_prompt and (config.query_prompt or config.document_prompt):
        raise ContrastiveError(f"{files.name} leaves prompts out of pooling, which is unsupported. Use another model.")
    # Left padding shifts absolute positions, but does not affect rotary position embeddings.
    right_padding = not getattr(base.config, "rope_parameters", None)
    tokenizer = prepare_tokenizer(
        tokenizer, config.end_token, right_padding, config.lower_case, inplace=change_tokenizer
    )
    if config.max_length <= (special_count := tokenizer.num_special_tokens_to_add()):
        raise create_option_error("max_length", config.max_length, f"more than the {special_count} special tokens")
    return files, saved, config, tokenizer, load_head(files, head_modules)


def _read_saved_settings(
    files: ModelFiles, overrides: dict[str, Any]
) -> tuple[EmbeddingConfig, bool, list[tuple[str, str]]]:
    """Return `read_layout(files)`. Settings that cannot be read must be replaced by `overrides`, not by defaults."""
    fix = "Make the model reachable"
    try:
        if os.path.isdir(files.name) and not any(files.get_path(name) for name in _MODEL_MARKERS):
            raise UnreachableFileError(f"Cannot read the saved pooling: {files} is not the model's directory.")
        files.get_path("modules.json")
    except UnreachableFileError as error:
        # A model that came from the Hub cache has a repository, which may also hold prompts.
        has_prompts = "query_prompt" in overrides or "document_prompt" in overrides
        if "pooling" in overrides and (has_prompts or not get_cache_directory(files.name).exists()):
            return EmbeddingConfig(), True, []
        options = f"{format_option('pooling')} and {format_option('query_prompt')}, which may be ''"
        raise ContrastiveError(f"{error}\n{fix}, or set pooling and prompts with {options}.") from error
    try:
        return read_layout(files)
    except UnreachableFileError as error:
        raise ContrastiveError(f"{error}\n{fix}: this file holds its settings.") from error


def _load_tokenizer(files: ModelFiles, base: Any, trust_remote_code: bool) -> Any:
    if not files.name:
        raise ContrastiveError("The model has no name to load a tokenizer from. Pass one (`processing_class=...`).")
    # An adapter that PEFT saved has no tokenizer files, so fall back to those of its base model.
    if files.name != base.name_or_path and not files.get_path("tokenizer_config.json"):
        files = backbone.get_attached_source(base, files.token) or ModelFiles(base.name_or_path, files.token)
    with backbone.translate_loading_errors("tokenizer of", str(files)):
        return AutoTokenizer.from_pretrained(files.name, trust_remote_code=trust_remote_code, **files.loading_options)


def _check_tokenizer(tokenizer: Any, files: ModelFiles, base: Any) -> None:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ContrastiveError(f"The tokenizer is a {type(tokenizer).__name__}. Load one with `AutoTokenizer`.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ContrastiveError(f"{files.name} has no tokenizer files. Save the tokenizer there, or pass one.")
    if len(tokenizer) > (vocabulary_size := base.get_input_embeddings().weight.shape[0]):
        fix = "Use the model's tokenizer, or call `model.resize_token_embeddings(len(tokenizer))`."
        raise ContrastiveError(f"The tokenizer has {len(tokenizer):,} tokens, the model {vocabulary_size:,}. {fix}")


def _resolve_default_prompt_name(saved: EmbeddingConfig, config: EmbeddingConfig) -> str | None:
    """Keep the saved name, unless it only named the prompt of both roles and that prompt is overridden."""
    name, role_prompts = saved.default_prompt_name, {config.query_prompt, config.document_prompt}
    is_shared = name is not None and saved.query_prompt == saved.document_prompt == saved.prompts[name]
    if name is not None and config.prompts[name] and not (is_shared and role_prompts != {saved.query_prompt}):
        return name
    return "query" if config.query_prompt and len(role_prompts) == 1 else None


def _resolve_config(saved: EmbeddingConfig, overrides: dict[str, Any], base: Any, tokenizer: Any) -> EmbeddingConfig:
    """Apply `overrides` to `saved`, and derive the values that neither specifies from the model and tokenizer."""
    config = replace(saved, **overrides)
    pooling = config.pooling or ("last" if backbone.is_causal(base) else "mean")
    if pooling not in SUPPORTED:
        raise ContrastiveError(f"The saved {pooling} pooling is unsupported. Set {format_option('pooling')}.")
    if pooling == "cls" and backbone.is_causal(base):
        raise create_option_error("pooling", pooling, "last or mean: a decoder's first token never sees the text")

    max_length, limit = overrides.get("max_length"), backbone.get_length_limit(base)
    if max_length is None:
        # A tokenizer without a length limit reports a very large `model_max_length`.
        max_length = min(saved.max_length or tokenizer.model_max_length, limit or 10**9)
        max_length = max_length if max_length < 10**9 else 512
    elif limit and max_length > limit:
        raise create_option_error("max_length", max_length, f"lower: the model has positions for {limit} tokens")

    # A model that was saved with last-token pooling keeps the tokenization that it was trained with.
    end_token = saved.end_token or (pooling == "last" and saved.pooling != "last")
    dims = sorted(set(config.matryoshka_dims), reverse=True)
    config = replace(config, default_prompt_name=_resolve_default_prompt_name(saved, config))
    return replace(config, pooling=pooling, max_length=max_length, end_token=end_token, matryoshka_dims=dims)
