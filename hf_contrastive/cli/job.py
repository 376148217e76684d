"""Builds the config and the trainer of a training job from its parsed flags."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from ..config import ContrastiveConfig
from ..errors import ContrastiveError
from ..trainer import ContrastiveTrainer
from ..training.data_pipeline import UNNAMED
from .job_data import JobData
from .options import disable_transformers_progress_bars


@contextmanager
def _convert_option_errors() -> Iterator[None]:
    """Re-raise the errors with which transformers rejects an option as one-line `ContrastiveError`s."""
    try:
        yield
    except ContrastiveError:
        raise
    except (ValueError, ImportError) as error:
        raise ContrastiveError(" ".join(str(error).split()) or type(error).__name__) from error


@_convert_option_errors()
def create_config(options: Namespace, **overrides: Any) -> ContrastiveConfig:
    values = {field.name: getattr(options, field.name) for field in fields(ContrastiveConfig) if field.init}
    return ContrastiveConfig(**values | overrides)


@_convert_option_errors()
def create_trainer(model: str, config: ContrastiveConfig, data: JobData) -> ContrastiveTrainer:
    if config.eval_strategy != "no" and not data.evaluation:
        flags = "--eval_strategy no --load_best_model_at_end false"
        raise ContrastiveError(f"Evaluation during training needs --eval_data. To disable it, pass {flags}.")
    disable_transformers_progress_bars()
    train, evaluation = (datasets.get(UNNAMED, datasets or None) for datasets in (data.train, data.evaluation))
    return ContrastiveTrainer(model, config, train_dataset=train, eval_dataset=evaluation)
