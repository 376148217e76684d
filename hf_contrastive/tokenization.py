"""Tokenize texts, and configure a tokenizer's padding and end token."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash
from tokenizers import normalizers, processors

from .batch_encoding import BatchEncoder
from .errors import ContrastiveError, format_option
from .limits import check_text_size
from .ragged import Ragged


@dataclass
class TextTokenizer:
    """A tokenizer bound to the options that determine its output."""

    tokenizer: Any
    max_length: int

    def __call__(self, texts: Sequence[str]) -> Ragged:
        if not texts:
            return Ragged.from_lists([])
        check_text_size(max(map(len, texts)))
        tokens = Ragged.from_lists(self._encoder.encode_texts(texts))
        if not tokens.lengths.all():
            raise ContrastiveError(f"The text {texts[int(tokens.lengths.argmin())]!r} has no tokens. Remove it.")
        return tokens

    @cached_property
    def _encoder(self) -> BatchEncoder:
        return BatchEncoder(self.tokenizer, self.max_length)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that can affect the tokens of a text."""
        tokenizer = self.tokenizer
        # This call also sets the backend's truncation, which makes its serialized state independent of earlier calls.
        sample = self(["Aa é 中文 1.5"]).values.tolist()
        state = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else (tokenizer.get_vocab(), vars(tokenizer))
        options = (self.max_length, tokenizer.truncation_side, tokenizer.split_special_tokens)
        return xxhash.xxh3_128_hexdigest(repr((type(tokenizer).__name__, sample, options, state)).encode())


def prepare_tokenizer(tokenizer: Any, end_token: bool, right_padding: bool, lower_case: bool, inplace: bool) -> Any:
    """Return a tokenizer with which other libraries reproduce the embeddings of the saved model.

    The result has a pad token and, if requested, an end token, right padding and lowercasing. If that requires a
    change, `tokenizer` is copied unless `inplace` is set.
    """
    text_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    encoded = tokenizer("a", return_token_type_ids=True)
    if any(encoded["token_type_ids"]):
        raise ContrastiveError(f"{type(tokenizer).__name__} is unsupported: a single text has nonzero token type IDs.")
    needs_end_token = end_token and encoded["input_ids"][-len(text_ids) :] == text_ids
    needs_right_padding = right_padding and tokenizer.padding_side != "right"
    if not inplace and (needs_end_token or needs_right_padding or lower_case or tokenizer.pad_token is None):
        tokenizer = copy.deepcopy(tokenizer)
    if lower_case:
        enable_lowercasing(tokenizer)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if needs_right_padding:
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    if needs_end_token:
        _append_end_token(tokenizer, prefix_ids=encoded["input_ids"][: -len(text_ids)])
    return tokenizer


def enable_lowercasing(tokenizer: Any) -> None:
    """Lowercase in the normalizer, as sentence-transformers does: `str.lower` would also change special tokens."""
    if not tokenizer.is_fast:
        try:
            tokenizer.do_lower_case = True
        except AttributeError:  # A read-only property of WordPiece tokenizers.
            tokenizer.basic_tokenizer.do_lower_case = True
        return
    normalizer = tokenizer.backend_tokenizer.normalizer
    steps: list[Any] = [] if normalizer is None else [normalizer]
    if isinstance(normalizer, normalizers.Sequence):
        steps = [normalizer[index] for index in range(len(normalizer))]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])


def _append_end_token(tokenizer: Any, prefix_ids: list[int]) -> None:
    """Add the end token in the post-processor, which runs after truncation and is saved in tokenizer.json."""
    if tokenizer.eos_token is None or not tokenizer.is_fast:
        fix = f"Set `tokenizer.eos_token` on a fast tokenizer, or use {format_option('pooling', 'mean')}."
        raise ContrastiveError(f"Cannot add the end token that last-token pooling requires. {fix}")
    prefix, end = [f"s{token_id}" for token_id in prefix_ids], f"s{tokenizer.eos_token_id}"
    tokens = {token_id: tokenizer.convert_ids_to_tokens(token_id) for token_id in {*prefix_ids, tokenizer.eos_token_id}}
    specials = [{"id": f"s{token_id}", "ids": [token_id], "tokens": [token]} for token_id, token in tokens.items()]
    single, pair = [*prefix, "$A", end], [*prefix, "$A", end, "$B:1", f"{end}:1"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, special_tokens=specials)
