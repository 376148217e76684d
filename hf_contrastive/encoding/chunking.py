"""Splitting texts into chunks, each of which is one forward pass."""

import math
from bisect import bisect_right

import numpy as np
import torch

from ..attention.layout import round_up_to_power_of_two
from ..ragged import Ragged

# Ten buckets per octave give 3.5% filler on average. Matmul kernels need multiples of 8.
TOKEN_BUCKETS = sorted({8 * math.ceil(2 ** (exponent / 10)) for exponent in range(200)})


def get_preferred_chunk_tokens(device: torch.device) -> int:
    """Return the token count above which throughput stops rising, and a CPU's temporaries leave its cache."""
    return 4096 if device.type == "cpu" else 65536


def split_into_chunks(lengths: np.ndarray, max_tokens: int, max_length_ratio: float) -> list[np.ndarray]:
    """Sort texts by length and split them into chunks of at most `max_tokens`. A longer text is its own chunk.

    With a finite `max_length_ratio` the chunks are padded: padding counts toward `max_tokens`, and the longest text of
    a chunk is at most that multiple of the shortest.
    """
    order = np.argsort(lengths, kind="stable")
    lengths = lengths[order]
    ends, chunks, start = np.cumsum(lengths), [], 0
    while start < len(order):
        if np.isfinite(max_length_ratio):
            window = lengths[start : start + max_tokens // lengths[start]]
            padded_counts = window * np.arange(1, len(window) + 1)
            stop = start + int(((padded_counts <= max_tokens) & (window <= lengths[start] * max_length_ratio)).sum())
        else:
            stop = int(np.searchsorted(ends, ends[start] - lengths[start] + max_tokens, side="right"))
        chunks.append(order[start : (start := max(stop, start + 1))])
    return chunks


def pad_for_onednn(texts: Ragged, max_tokens: int | None) -> Ragged:
    """Append filler texts that round a large chunk up to a multiple of 64 tokens, unless that exceeds `max_tokens`.

    oneDNN builds and caches about a dozen kernels of one megabyte for each new token count.
    """
    filler_count = -len(texts.values) % 64
    if len(texts.values) <= 1024 or (max_tokens and len(texts.values) + filler_count > max_tokens):
        return texts
    return _append_filler(texts, filler_count)


def pad_to_bucket(texts: Ragged) -> Ragged:
    """Append at least one filler token and some empty texts, to reach one of a few static shapes.

    The shape depends only on `texts`. It determines the dropout masks, so a resumed run must get the same one.
    """
    token_count = TOKEN_BUCKETS[bisect_right(TOKEN_BUCKETS, len(texts.values))]
    padded = _append_filler(texts, token_count - len(texts.values))
    # The margin keeps a varying number of filler texts from changing the bucket.
    text_count = round_up_to_power_of_two(max(len(padded), len(texts) + len(texts) // 12 + 2))
    return Ragged.from_lengths(padded.values, np.pad(padded.lengths, (0, text_count - len(padded))))


def get_max_unpadded_tokens(max_tokens: int) -> int:
    """Return the largest token count whose bucket is within `max_tokens`."""
    return TOKEN_BUCKETS[max(0, bisect_right(TOKEN_BUCKETS, max_tokens) - 1)] - 1


def _append_filler(texts: Ragged, filler_count: int) -> Ragged:
    """Filler tokens must belong to a text: attention leaves other rows uninitialized, and NaN would reach gradients."""
    longest_text = texts[int(texts.lengths.argmax())]
    lengths = np.diff(np.append(np.arange(0, filler_count, len(longest_text)), filler_count))
    values = np.append(texts.values, np.resize(longest_text, filler_count))
    return Ragged.from_lengths(values, np.append(texts.lengths, lengths))
