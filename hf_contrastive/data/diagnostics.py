"""Dataset statistics and warnings: token lengths, unknown tokens, duplicates and overlap with evaluation data."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..errors import ContrastiveError
from ..tokenization import TextTokenizer
from .tokenized_dataset import TokenizedDataset

# The number of evenly spaced texts per role on which the fraction of unknown tokens is measured.
_UNKNOWN_SAMPLE_SIZE = 20_000
# The number of texts of `max_length` tokens that are tokenized again to detect truncation.
_TRUNCATION_SAMPLE_SIZE = 300


@dataclass(frozen=True)
class TextStatistics:
    """Statistics of the distinct texts in one role. Lengths are in tokens."""

    role: str
    text_count: int
    median_length: int
    p95_length: int
    max_length: int
    truncated_fraction: float
    unknown_fraction: float

    def __str__(self) -> str:
        lengths = f"median {self.median_length}, 95th percentile {self.p95_length}, maximum {self.max_length}"
        fractions = f"{self.truncated_fraction:.1%} truncated; {self.unknown_fraction:.1%} [UNK]"
        return f"{self.role}s: {self.text_count:,} distinct; tokens {lengths}; {fractions}"


@dataclass(frozen=True)
class Diagnostics:
    row_count: int
    texts: list[TextStatistics]
    duplicate_row_count: int
    contradicting_row_count: int  # rows in which a positive is also a negative

    def get_text_warnings(self) -> list[str]:
        """Return warnings about unknown tokens and truncation."""
        messages = []
        for stats in self.texts:
            if stats.unknown_fraction > 0.05:
                messages.append(f"{stats.unknown_fraction:.0%} of {stats.role} tokens are [UNK]. Try another model.")
            if (fraction := stats.truncated_fraction) > 0.25:
                messages.append(f"{fraction:.0%} of {stats.role}s are truncated to {stats.max_length} tokens.")
        return messages

    def get_warnings(self) -> list[str]:
        """Return the warnings about texts, and those about contradicting and duplicate rows."""
        messages = self.get_text_warnings()
        if row_count := self.contradicting_row_count:
            messages.append(f"{row_count:,} rows also list a positive as a negative. It stays positive.")
        if self.duplicate_row_count > 0.01 * self.row_count:
            messages.append(f"{self.duplicate_row_count:,} rows duplicate an earlier row. All are used for training.")
        return messages

    def check_unknown_tokens(self) -> None:
        """Raise `ContrastiveError` if at least half of the tokens in a role are unknown."""
        for stats in self.texts:
            if (fraction := stats.unknown_fraction) >= 0.5:
                fix = "Use a model whose vocabulary covers the data's language, or a multilingual one."
                raise ContrastiveError(f"{fraction:.0%} of {stats.role} tokens become [UNK]. {fix}")


def diagnose_dataset(
    tokenized: TokenizedDataset, span: range, tokenize: TextTokenizer, prompts: tuple[str, str]
) -> Diagnostics:
    """Compute the diagnostics of the rows in `span`. `prompts` holds their query prompt and document prompt."""
    rows = np.arange(span.start, span.stop)
    positives, negatives = tokenized.positives.take(rows), tokenized.negatives.take(rows)
    roles = {"anchor": tokenized.anchors[rows], "positive": positives.values, "negative": negatives.values}
    statistics = []
    for role, text_ids in roles.items():
        if len(text_ids):
            prompt = prompts[0] if role == "anchor" else prompts[1]
            statistics.append(_compute_text_statistics(role, np.unique(text_ids), tokenized, tokenize, prompt))

    # Encode each (row index, canonical text ID) pair as one integer.
    text_count = len(tokenized.canonical_ids)
    negative_pairs = negatives.list_indices * text_count + tokenized.canonical_ids[negatives.values]
    positive_pairs = positives.list_indices * text_count + tokenized.canonical_ids[positives.values]
    contradicting_rows = np.unique(negatives.list_indices[np.isin(negative_pairs, positive_pairs)])

    # A sum of token hashes, with a different odd factor for each role, is independent of the order within lists.
    row_hashes = tokenized.token_hashes[tokenized.anchors[rows]] + tokenized.classes[rows].astype(np.uint64)
    row_hashes += tokenized.scores[rows].view(np.uint64)
    for factor, texts in ((3, positives), (5, negatives)):
        np.add.at(row_hashes, texts.list_indices, tokenized.token_hashes[texts.values] * np.uint64(factor))
    return Diagnostics(len(rows), statistics, len(rows) - len(np.unique(row_hashes)), len(contradicting_rows))


def _compute_text_statistics(
    role: str, text_ids: np.ndarray, tokenized: TokenizedDataset, tokenize: TextTokenizer, prompt: str
) -> TextStatistics:
    lengths = tokenized.tokens.lengths[text_ids]
    ids_at_limit = text_ids[lengths == tokenize.max_length]
    truncated_fraction = len(ids_at_limit) / len(text_ids)
    if len(ids_at_limit):
        # A text of `max_length` tokens may fit exactly, so tokenize a sample with a higher limit.
        strings = tokenized.get_strings(ids_at_limit[:_TRUNCATION_SAMPLE_SIZE], prompted=True)
        tokens = replace(tokenize, max_length=tokenize.max_length + 1)(strings)
        truncated_fraction *= float((tokens.lengths > tokenize.max_length).mean())

    sample = tokenized.tokens.take(text_ids[:: math.ceil(len(text_ids) / _UNKNOWN_SAMPLE_SIZE)])
    # Exclude the prompt and the special tokens, which every text contains.
    template_ids, unknown_id = tokenize.tokenizer(prompt.rstrip())["input_ids"], tokenize.tokenizer.unk_token_id
    unknown_count = int((sample.values == unknown_id).sum()) - len(sample) * template_ids.count(unknown_id)
    unknown_fraction = max(0, unknown_count) / max(1, len(sample.values) - len(sample) * len(template_ids))
    median, p95 = np.percentile(lengths, [50, 95]).astype(int).tolist()
    return TextStatistics(role, len(text_ids), median, p95, int(lengths.max()), truncated_fraction, unknown_fraction)


def describe_overlap(training: TokenizedDataset, evaluation: TokenizedDataset) -> str | None:
    """Return a message that counts the evaluation rows that also occur in `training`, or None if there are none."""
    training_anchors = training.token_hashes[training.anchor_document_ids]
    anchor_count = int(np.isin(evaluation.token_hashes[evaluation.anchor_document_ids], training_anchors).sum())
    is_shared_pair = np.isin(_hash_pairs(evaluation), _hash_pairs(training))
    pair_count = len(np.unique(evaluation.positives.list_indices[is_shared_pair]))
    if not (anchor_count or pair_count):
        return None
    return (
        f"Overlap with the training data: {anchor_count:,} of {len(evaluation):,} evaluation rows share an anchor, "
        f"and {pair_count:,} share an anchor-positive pair. This leakage inflates the tuned model's scores."
    )


def _hash_pairs(tokenized: TokenizedDataset) -> np.ndarray:
    """Return a hash of each anchor-positive pair that is independent of the order of its two texts."""
    anchor_ids = tokenized.anchor_document_ids[tokenized.positives.list_indices]
    return tokenized.token_hashes[anchor_ids] + tokenized.token_hashes[tokenized.positives.values]
