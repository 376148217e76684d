"""Save a tokenizer so that `AutoTokenizer` reproduces its tokens."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..batch_encoding import BatchEncoder
from ..embedding_config import EmbeddingConfig
from ..errors import ContrastiveError, format_option
from ..models.backbone import is_remote_code, translate_loading_errors
from ..tokenization import enable_lowercasing

_PROBE_TEXTS = ["How do I reset my password?", " a  b\n", "如何修改密码？ Écrit 1.25", "One of many words, 1 of 2."]
_GENERIC_CLASS: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
# For some model types, such as qwen2, AutoTokenizer ignores `tokenizer_class` unless there is an `auto_map`. It imports
# the module only with `trust_remote_code=True`.
_AUTO_MAP = {"AutoTokenizer": [None, "tokenization_generic.GenericTokenizer"]}
_MODULE_SOURCE = """from transformers import PreTrainedTokenizerFast


class GenericTokenizer(PreTrainedTokenizerFast):
    pass
"""


def save_tokenizer(directory: Path, tokenizer: Any, settings: EmbeddingConfig) -> None:
    """Save `tokenizer`, and verify the tokens of the reloaded one.

    Some tokenizer classes rebuild their normalizer and template on loading, which discards changes such as an added
    end token. Those are saved as `PreTrainedTokenizerFast`.

    Raises:
        ContrastiveError: If the reloaded tokenizer returns other tokens.
    """
    tokenizer.save_pretrained(directory)
    config_path = directory / "tokenizer_config.json"
    config = json.loads(config_path.read_bytes())
    # `save_pretrained` omits these attributes if they were assigned after loading.
    for name, default in (("truncation_side", "right"), ("split_special_tokens", False)):
        if config.get(name, default) != getattr(tokenizer, name):
            config[name] = getattr(tokenizer, name)
    texts = [*_PROBE_TEXTS, *(f"a {token} b" for token in list(tokenizer.get_added_vocab())[-8:])]
    texts.append(" ".join(texts))
    expected = BatchEncoder(tokenizer, settings.max_length).encode_texts(texts)
    for overrides in ({}, _GENERIC_CLASS, _GENERIC_CLASS | {"auto_map": _AUTO_MAP}):
        if (config | overrides).get("auto_map") == _AUTO_MAP:
            (directory / "tokenization_generic.py").write_text(_MODULE_SOURCE, encoding="utf-8")
        config_path.write_text(json.dumps(config | overrides, indent=2), encoding="utf-8")
        with translate_loading_errors("saved tokenizer", type(tokenizer).__name__):
            reloaded = AutoTokenizer.from_pretrained(directory, trust_remote_code=is_remote_code(tokenizer))
        if settings.lower_case:
            enable_lowercasing(reloaded)
        if BatchEncoder(reloaded, settings.max_length).encode_texts(texts) == expected:
            return
    fix = "Use the model's tokenizer without changes to its class, normalizer or template."
    if settings.end_token:
        fix += f" If it loses its end token, pass {format_option('pooling', 'mean')}."
    raise ContrastiveError(f"{type(tokenizer).__name__} returns other tokens after it is saved and loaded. {fix}")
