"""Rejecting options that cannot apply to the training data, and data that provides no training signal."""

import numpy as np

from ..config import ContrastiveConfig
from ..errors import ContrastiveError, format_option
from ..loading.streams import Stream
from ..options import list_options
from .training_data import TrainingData, get_global_batch_size


def check_options_apply(data: TrainingData, args: ContrastiveConfig) -> None:
    tokenized, lists, count = data.tokenized, data.builder.negative_lists, args.negatives_per_anchor or 0
    is_unscored = np.isnan(tokenized.scores)
    stream_spans = [span for index, span in enumerate(tokenized.spans) if isinstance(data.sources[index], Stream)]
    for name in list_options("needs_dataset"):
        if (value := getattr(args, name)) and stream_spans:
            problem = "needs all rows and their positives before the first step, which a stream does not provide"
            fix = "Load the data with load_data, or remove the option."
            raise ContrastiveError(f"{format_option(name, value)} {problem}. {fix}")
    if any((is_unscored[span] & (tokenized.negatives.lengths[span] < count)).any() for span in stream_spans):
        problem = f"A stream has rows with fewer than {count} negatives, and no corpus to sample more from"
        fix = f"Lower {format_option('negatives_per_anchor')}, or load the data with load_data."
        raise ContrastiveError(f"{problem}. {fix}")
    for name in list_options("needs_negatives"):
        if (value := getattr(args, name)) and not is_unscored.any():
            raise ContrastiveError(f"Scored pairs have no negatives, so {format_option(name, value)} cannot apply.")
    has_scores = not (np.isnan(lists.negative_scores).all() or np.isnan(lists.positive_scores).all())
    if args.distillation_weight and not (has_scores or (args.cross_encoder and len(lists.positive_scores))):
        mining = f"{format_option('mine_negatives')} and {format_option('cross_encoder')}"
        problem = f"{format_option('distillation_weight', args.distillation_weight)} needs teacher scores"
        raise ContrastiveError(f"{problem}. Add the columns pos_scores and neg_scores, or set {mining}.")


def check_negatives_exist(data: TrainingData, args: ContrastiveConfig) -> None:
    tokenized = data.tokenized
    for (name, dataset), span in zip(data.datasets.items(), tokenized.spans, strict=True):
        label, rows = f"the dataset {name!r}" if name else "the data", np.arange(span.start, span.stop)
        uses_listed = tokenized.negatives.lengths[rows].any() and args.negatives_per_anchor != 0
        if get_global_batch_size(args) == 1 and not (uses_listed or args.negatives_per_anchor or args.mine_negatives):
            option = format_option("per_device_train_batch_size")
            raise ContrastiveError(f"A batch of 1 leaves {label} with no negatives. Increase {option}.")
        # The extremes include rare rows that differ in any column that produces a negative.
        anchors = tokenized.canonical_ids[tokenized.anchors]
        columns = (anchors, tokenized.classes, tokenized.scores, tokenized.negatives.lengths)
        extremes = [rows[select(column[rows])] for column in columns for select in (np.argmin, np.argmax)]
        sample = data.builder.build_batch(np.union1d(rows[:: -(-len(rows) // 512)], extremes))
        if not (isinstance(dataset, Stream) or args.mine_negatives or sample.pair_indices.has_negatives()):
            problem = f"No anchor in {label} has a negative: all rows share one anchor, positive, class or score"
            raise ContrastiveError(f"{problem}. Add rows that differ, or a column of negatives.")
