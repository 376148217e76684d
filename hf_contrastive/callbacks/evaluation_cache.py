"""Reuse of evaluation results. A run often ends with an evaluation, and encoding a corpus again can take minutes."""

from collections.abc import Mapping

import torch

from ..evaluation.evaluator import Evaluator
from ..evaluation.tasks import EvaluationResult, Task


class EvaluationCache:
    """The latest result of each evaluator that has a task, valid while the model's weights are unchanged."""

    def __init__(self, model: torch.nn.Module, evaluators: Mapping[str, Evaluator]) -> None:
        self.model, self.evaluators = model, evaluators
        self.tasks: dict[str, Task] = {name: evaluator.task for name, evaluator in evaluators.items() if evaluator.task}
        self.selections: list[str] = []  # what was selected on the evaluation data
        self._results: dict[Evaluator, tuple[list[float], EvaluationResult]] = {}

    def store_result(self, evaluator: Evaluator, result: EvaluationResult) -> None:
        if evaluator in self.evaluators.values():
            self._results[evaluator] = self._compute_checksums(), result

    def evaluate_model(self) -> dict[str, EvaluationResult]:
        checksums = self._compute_checksums()
        cached = {evaluator: result for evaluator, (key, result) in self._results.items() if key == checksums}
        return {name: cached.get(self.evaluators[name]) or self.evaluators[name].evaluate() for name in self.tasks}

    def _compute_checksums(self) -> list[float]:
        return torch.stack([weight.detach().sum(dtype=torch.float32) for weight in self.model.parameters()]).tolist()
