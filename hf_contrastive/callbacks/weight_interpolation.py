"""`blend_with_base`: linear interpolation of the base and the tuned weights (WiSE-FT)."""

from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

from ..errors import ContrastiveError, format_option
from ..log import logger
from ..training.checkpoints import CheckpointState
from .evaluation_cache import EvaluationCache

TUNED_FRACTIONS = (1.0, 0.8, 0.6, 0.4, 0.2)


class WeightInterpolationCallback(TrainerCallback):
    """Ends the run with the interpolation that has the best mean score on the evaluation data."""

    def __init__(self, cache: EvaluationCache, state: CheckpointState, resumed: bool) -> None:
        self.cache, self.run_state, option = cache, state, format_option("blend_with_base")
        self._tuned_weights: dict[str, torch.Tensor] = {}
        if not cache.tasks:
            raise ContrastiveError(f"{option} selects its fraction on evaluation data. Pass pairs to evaluate on.")
        if not resumed:
            state.base_weights = self._copy_weights()
        elif not state.base_weights:
            raise ContrastiveError(f"{option} must be set from the start of a run, which saves the base weights.")

    def _copy_weights(self) -> dict[str, torch.Tensor]:
        parameters = self.cache.model.named_parameters()
        return {name: weight.detach().to("cpu", copy=True) for name, weight in parameters if weight.requires_grad}

    @torch.no_grad()
    def _interpolate_weights(self, tuned: dict[str, torch.Tensor], fraction: float) -> None:
        for name, weight in tuned.items():
            base_weight = self.run_state.base_weights.get(name, weight)
            self.cache.model.get_parameter(name).copy_(base_weight.lerp(weight, fraction))

    def restore_tuned_weights(self) -> None:
        """Undo the interpolation of `on_train_end`."""
        self._interpolate_weights(self._tuned_weights, 1.0)

    def release_tuned_weights(self) -> None:
        self._tuned_weights = {}

    def on_train_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        cache, tuned, results, scores = self.cache, self._copy_weights(), {}, {}
        self._tuned_weights = tuned
        for fraction in TUNED_FRACTIONS:
            self._interpolate_weights(tuned, fraction)
            results[fraction] = by_dataset = cache.evaluate_model()
            scores[fraction] = fmean(by_dataset[name].metrics[task.main_metric] for name, task in cache.tasks.items())
        self._interpolate_weights(tuned, best := max(scores, key=scores.__getitem__))
        for name, result in results[best].items():
            cache.store_result(cache.evaluators[name], result)
        cache.selections.insert(0, f"the blend ({best:.0%} tuned)")
        summary = ", ".join(f"{fraction:.0%}: {100 * score:.2f}" for fraction, score in scores.items())
        logger.info(f"Blended with the base model, keeping {best:.0%} of the tuned weights ({summary}).")
