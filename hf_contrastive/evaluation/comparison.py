"""The comparison of a tuned model with its base model, by a paired bootstrap over queries or pairs."""

from dataclasses import dataclass, field

import numpy as np

from .tasks import EvaluationResult, Task

RESAMPLE_COUNT = 1000
# With fewer queries or pairs, the bootstrap confidence interval is far too narrow.
MIN_SAMPLE_SIZE = 10
# Smaller differences are rounding error: another batch shape or world size changes a score by this much.
_MIN_DIFFERENCE = 1e-4
_DISPLAY_NAMES = {"ndcg@10": "nDCG@10", "spearman": "Spearman", "average_precision": "average precision"}


@dataclass
class Comparison:
    """The scores of the base model and the tuned model on one evaluation dataset. A perfect score is 1.

    Args:
        metric: The metric that decides the verdict: "ndcg@10", "spearman" or "average_precision".
        base: The base model's score.
        tuned: The tuned model's score.
        difference: `tuned - base`.
        low: The lower bound of the 95% confidence interval of `difference`.
        high: The upper bound of that interval.
        verdict: "better", "worse" or "too close to call".
        count: The number of queries or pairs.
        unit: What `count` counts: "queries" or "pairs".
        base_metrics: All metrics of the base model, by name.
        tuned_metrics: All metrics of the tuned model, by name.
        caveats: Sentences that qualify the verdict, such as an overlap with the training data.
    """

    metric: str
    base: float
    tuned: float
    difference: float
    low: float
    high: float
    verdict: str
    count: int
    unit: str
    base_metrics: dict[str, float]
    tuned_metrics: dict[str, float]
    caveats: list[str] = field(default_factory=list)

    @property
    def metric_name(self) -> str:
        """The display name of `metric`, such as "nDCG@10"."""
        return _DISPLAY_NAMES[self.metric]

    def __str__(self) -> str:
        scores = f"base {100 * self.base:.2f}, tuned {100 * self.tuned:.2f}, difference {100 * self.difference:+.2f}"
        interval = f"95% interval {100 * self.low:+.2f} to {100 * self.high:+.2f}"
        summary = f"{self.verdict}. {self.metric_name} on {self.count:,} {self.unit}: {scores} ({interval})."
        return "\n".join([summary, *self.caveats])


def compare_results(task: Task, before: EvaluationResult, after: EvaluationResult, caveats: list[str]) -> Comparison:
    """Compare the results of `task` before and after tuning. Both are resampled with the same indices."""
    count, rng = len(before.units), np.random.default_rng(0)
    resamples = (rng.integers(count, size=count) for _ in range(RESAMPLE_COUNT))
    deltas = [task.score_resample(after.units, rows) - task.score_resample(before.units, rows) for rows in resamples]
    low, high = np.percentile(deltas, [2.5, 97.5]).tolist()
    metric, all_metrics = task.main_metric, (before.metrics, after.metrics)
    base, tuned = before.metrics[metric], after.metrics[metric]

    verdict = "too close to call"
    if count < MIN_SAMPLE_SIZE:
        caveats = [*caveats, f"A verdict needs at least {MIN_SAMPLE_SIZE} {task.unit}."]
    elif abs(tuned - base) >= _MIN_DIFFERENCE and (low > 0 or high < 0):
        verdict = "better" if low > 0 else "worse"
    return Comparison(metric, base, tuned, tuned - base, low, high, verdict, count, task.unit, *all_metrics, caveats)
