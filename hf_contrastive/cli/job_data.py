"""Loads the training and evaluation data of a job. A test split is used only if `--eval_split` names it."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..errors import ContrastiveError, spell_options_as_flags
from ..loading.holdout import HoldOutError, exclude_anchors, hold_out
from ..loading.loader import load_source, load_training_sources
from ..log import logger
from ..readers.files import MissingSplitError, SplitSelector
from ..readers.names import infer_split
from ..readers.sources import ReadOptions
from ..schema.canonical import get_metadata
from ..training.data_pipeline import UNNAMED
from .job_parser import JOB_FLAG_NAMES


class JobData:
    """The `train` and `evaluation` datasets by name. Rows that are held out for evaluation are removed from `train`."""

    def __init__(self, options: Namespace, with_evaluation: bool = True) -> None:
        self._options, self._read_options = options, ReadOptions.from_attributes(options)
        sources, splits = _parse_sources(options.train_data), SplitSelector.from_name(options.train_split)
        self.train: dict[str, Dataset] = load_training_sources(sources, self._read_options, splits, options.data_config)
        self.evaluation: dict[str, Dataset] = {}
        if with_evaluation:
            with spell_options_as_flags(JOB_FLAG_NAMES | {"split": "eval_split"}):
                self._load_evaluation({name: sources[name] for name in self.train})

    def _load_evaluation(self, train_sources: dict[str, str]) -> None:
        train_names = {Path(path).resolve(): name for name, path in train_sources.items()}
        for name, path in (_parse_sources(self._options.eval_data) or train_sources).items():
            if (train_name := train_names.get(Path(path).resolve())) is None:
                self.evaluation[name] = self._load_separate_source(path)
            elif (dev := self._load_dev_split(train_name, path)) is not None:
                self.evaluation[name] = dev
            else:
                self._hold_out_rows(name, train_name)

    def _load_dev_split(self, train_name: str, path: str) -> Dataset | None:
        """Return the evaluation split of a training source, or None if rows must be held out instead."""
        options, metadata = self._options, get_metadata(self.train[train_name])
        if not options.eval_split:
            if options.hold_out is not None or infer_split(options.train_split or "") == "dev":
                return None
            if metadata and not metadata.has_splits:
                return self.train[train_name] if options.eval_data else None
        try:
            splits = SplitSelector.from_name(options.eval_split or "dev")
            return load_source(path, self._read_options, splits, options.data_config, lenient=len(self.train) > 1)
        except MissingSplitError:
            if options.eval_split:
                raise
            return None

    def _load_separate_source(self, path: str) -> Dataset:
        """Return the dev split of a source that is not trained on, or else a hold-out of its train split."""
        options, read_options = self._options, self._read_options
        if options.hold_out is not None:
            raise ContrastiveError("--hold_out splits the training data, so it conflicts with a separate --eval_data.")
        try:
            return load_source(path, read_options, SplitSelector.from_name(options.eval_split, ("dev",)), lenient=True)
        except MissingSplitError as error:
            if options.eval_split:
                raise
            try:
                _, dev = hold_out(load_source(path, read_options, SplitSelector(), lenient=True), seed=options.seed)
            except MissingSplitError, HoldOutError:
                raise MissingSplitError(f"{error} The flag for evaluation data is --eval_split.") from None
        row_count = sum(map(len, self.train.values()))
        self.train = {name: exclude_anchors(dataset, dev) for name, dataset in self.train.items()}
        logger.info(f"{path} has no dev split, so evaluation uses {len(dev):,} rows of its train split.")
        logger.info(f"Excluded {row_count - sum(map(len, self.train.values())):,} training rows with those anchors.")
        return dev

    def _hold_out_rows(self, eval_name: str, train_name: str) -> None:
        options, suffix = self._options, f" of {train_name}" if train_name else ""
        if options.no_hold_out or options.hold_out == 0:
            logger.info(f"No hold-out{suffix} and no verdict, as requested.")
            return
        limits: dict[str, Any] = {"share": options.hold_out, "max_anchors": None} if options.hold_out else {}
        try:
            train, dev = hold_out(self.train[train_name], seed=options.seed, **limits)
        except HoldOutError as error:
            logger.info(f"No hold-out{suffix} and no verdict: {error}. Pass --eval_data to get one.")
            return
        self.train[train_name], self.evaluation[eval_name] = train, dev
        summary = f"Holding out {len(dev):,} of {len(train) + len(dev):,} rows{suffix} to compare with the base model"
        logger.info(f"{summary}; no anchor is in both splits. --no_hold_out trains on every row.")


def _parse_sources(value: dict[str, str] | list[str] | str | None) -> dict[str, str]:
    """Map dataset names to paths. Several sources are named by `NAME=PATH`, or else by their file names."""
    if isinstance(value, dict):
        return value
    items = [value] if isinstance(value, str) else value or []
    sources: dict[str, str] = {}
    for item in items:
        name, separator, path = item.partition("=")
        if not separator or not name.replace("-", "_").isidentifier() or Path(item).exists():
            name, path = Path(item).name.partition(".")[0] if len(items) > 1 else UNNAMED, item
        if name in sources:
            example = shlex.join([f"first={sources[name]}", f"second={path}"])
            raise ContrastiveError(f"Two datasets are named {name!r}. Pass distinct names, as in {example}.")
        sources[name] = path
    return sources
