"""Batch encoding with the Rust backend of a fast tokenizer, which skips the text that truncation would discard."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from tokenizers import models
from transformers import TokenizersBackend

# The characters that are encoded together: enough to occupy the backend's threads, in about 100 MB.
_BATCH_CHARACTERS = 1_000_000
# The first prefix of a long text has this many characters per kept token. It grows if that is too few.
_PREFIX_CHARACTERS_PER_TOKEN = 6
# How far normalizers, pre-tokenizers and added tokens may look ahead, apart from runs of whitespace.
_LOOKAHEAD_CHARACTERS = 256
# Truncation is state of the backend, which threads share. One call already uses all cores.
_BACKEND_LOCK = threading.Lock()


def split_into_batches(texts: Iterable[str], max_text_cost: int = _BATCH_CHARACTERS) -> Iterator[list[str]]:
    """Yield consecutive batches of bounded size. A text counts as at most `max_text_cost` characters."""
    batch, character_count = [], 0
    for text in texts:
        batch.append(text)
        character_count += min(len(text), max_text_cost) + 100  # The constant accounts for the overhead per text.
        if character_count > _BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


class BatchEncoder:
    """Returns the `input_ids` of `tokenizer(texts, truncation=True, max_length=max_length)`."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        subclasses = [cls for cls in type(tokenizer).__mro__ if cls not in TokenizersBackend.__mro__]
        preprocesses_text = any("__call__" in vars(cls) or "_encode_plus" in vars(cls) for cls in subclasses)
        self._uses_backend = isinstance(tokenizer, TokenizersBackend) and not preprocesses_text

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        token_lists = self._encode_long_texts(texts)
        remaining = (text for text, token_ids in zip(texts, token_lists, strict=True) if token_ids is None)
        encoded = (token_ids for batch in split_into_batches(remaining) for token_ids in self._encode_batch(batch))
        return [next(encoded) if token_ids is None else token_ids for token_ids in token_lists]

    def _call_tokenizer(self, texts: list[str]) -> list[list[int]]:
        """Call the tokenizer, which also applies its truncation and special-token options to the backend."""
        ids_only = {"return_attention_mask": False, "return_token_type_ids": False}
        return self.tokenizer(texts, truncation=True, max_length=self.max_length, **ids_only)["input_ids"]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        with _BACKEND_LOCK:
            if not self._uses_backend or len(texts) == 1:
                return self._call_tokenizer(texts)
            self._call_tokenizer([""])
            encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts)
        return [encoding.ids for encoding in encodings]

    def _encode_long_texts(self, texts: Sequence[str]) -> list[list[int] | None]:
        """Return the tokens of each text that a prefix determines, and None for the other texts."""
        token_lists: list[list[int] | None] = [None] * len(texts)
        # A suffix never determines its tokens: pre-tokenizers match from the start of the text.
        if not self._uses_backend or self.tokenizer.truncation_side != "right":
            return token_lists
        length = _PREFIX_CHARACTERS_PER_TOKEN * self.max_length + _LOOKAHEAD_CHARACTERS
        pending: Iterable[int] = range(len(texts))
        while pending := [index for index in pending if len(texts[index]) > 2 * length and token_lists[index] is None]:
            batches = split_into_batches(texts[index][:length] for index in pending)
            results = (token_ids for batch in batches for token_ids in self._encode_prefixes(batch))
            for index, token_ids in zip(pending, results, strict=True):
                token_lists[index] = token_ids
            length *= 4
        return token_lists

    def _encode_prefixes(self, prefixes: list[str]) -> list[list[int] | None]:
        backend = self.tokenizer.backend_tokenizer
        with _BACKEND_LOCK:
            empty_ids = self._call_tokenizer([""])[0]
            backend.no_truncation()
            encodings = backend.encode_batch(prefixes)
        return [self._truncate_prefix(*pair, len(empty_ids)) for pair in zip(prefixes, encodings, strict=True)]

    def _truncate_prefix(self, prefix: str, encoding: Any, special_count: int) -> list[int] | None:
        """Return the tokens that truncation keeps, or None if the text after `prefix` could change them."""
        token_ids, is_special = encoding.ids, encoding.special_tokens_mask
        if len(token_ids) <= self.max_length or self.max_length <= special_count:
            return None
        suffix_count = special_count - is_special.index(0)
        kept_end, text_end = self.max_length - suffix_count, len(token_ids) - suffix_count
        # Whitespace patterns and added tokens with `lstrip` match runs of any length.
        last_offset = len(prefix.rstrip()) - _LOOKAHEAD_CHARACTERS
        for index in range(kept_end, text_end):
            if encoding.token_to_chars(index)[1] > last_offset:
                break
            # Each word is tokenized independently, and so is each side of a position that no token can span.
            starts_word = encoding.token_to_word(index - 1) != encoding.token_to_word(index)
            if starts_word or (index > kept_end + 16 and self._is_token_barrier(*token_ids[index - 1 : index + 1])):
                return token_ids[:kept_end] + token_ids[text_end:]
        return None

    def _is_token_barrier(self, left_id: int, right_id: int) -> bool:
        """Return whether no token spans the boundary of two tokens, for text that is not split into short words."""
        if self._vocabulary_bigrams is None or self.tokenizer.unk_token_id in (left_id, right_id):
            return False
        left, right = map(self.tokenizer.backend_tokenizer.id_to_token, (left_id, right_id))
        is_byte = left.startswith("<0x") or right.startswith("<0x")
        return not is_byte and (left[-1], right[0]) not in self._vocabulary_bigrams

    @cached_property
    def _vocabulary_bigrams(self) -> set[tuple[str, str]] | None:
        """The adjacent characters within tokens, or None if a token also depends on the rest of its word."""
        model = (backend := self.tokenizer.backend_tokenizer).model
        is_plain_bpe = isinstance(model, models.BPE) and not (
            model.continuing_subword_prefix or model.end_of_word_suffix
        )
        if not (is_plain_bpe or isinstance(model, models.Unigram)):
            return None
        return {bigram for token in backend.get_vocab() for bigram in pairwise(token)}
