"""The training that a model has had in this process, so that a later run does not take it for the base model."""

from typing import Any

from transformers import TrainerState

from ..config import ContrastiveConfig
from ..models.backbone import get_backbone
from .checkpoints import CheckpointState
from .model_output import compute_weights_digest

_ATTRIBUTE = "contrastive_step_count"


def count_trained_steps(args: ContrastiveConfig, state: TrainerState, run_state: CheckpointState) -> int:
    """Return the number of optimizer steps behind the weights that a finished run ends with."""
    best_step = state.best_global_step if args.load_best_model_at_end and state.best_model_checkpoint else None
    return run_state.earlier_steps + (best_step or state.global_step)


def attach_step_count(model: Any, step_count: int, digest: str) -> None:
    """Record that the weights of `model`, which have `digest`, are the result of `step_count` optimizer steps."""
    setattr(get_backbone(model), _ATTRIBUTE, (digest, step_count))


def get_step_count(model: Any) -> int:
    """Return the count from `attach_step_count`, or 0 if there is none or the weights have since been replaced."""
    digest, step_count = getattr(get_backbone(model), _ATTRIBUTE, (None, 0))
    return step_count if step_count and digest == compute_weights_digest(model) else 0
