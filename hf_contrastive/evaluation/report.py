"""The HTML report of a run: a single file with no external resources."""

from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from ..data.tokenized_dataset import TokenizedDataset
from ..readers.values import truncate_text
from .charts import plot_curve, plot_histogram, render_svg
from .comparison import Comparison
from .formulas import find_best_thresholds
from .tasks import EvaluationResult, Task

_EXAMPLE_COUNT = 10
_MAX_LOSS_POINTS = 200


@dataclass
class Section:
    """The results on one evaluation dataset. `curve` contains (step, main metric) points."""

    name: str
    tokenized: TokenizedDataset
    task: Task
    base: EvaluationResult
    tuned: EvaluationResult
    comparison: Comparison
    curve: list[tuple[float, float]]


def render_report(sections: list[Section], losses: list[float], settings: dict[str, Any]) -> str:
    """Return the report as HTML. `losses` has one value per step, and `settings` is shown as a table."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    context = {"sections": [_build_section_context(section) for section in sections], "settings": settings}
    if losses:
        windows = np.array_split(np.arange(len(losses)), min(len(losses), _MAX_LOSS_POINTS))
        points = [(int(steps[-1]) + 1, float(np.mean(losses[steps[0] : steps[-1] + 1]))) for steps in windows]
        context["loss_chart"] = render_svg(plot_curve(points, "training loss"))
    return environment.get_template("report.html").render(context)


def _suggest_threshold(result: EvaluationResult) -> dict[str, float]:
    """Return the cosine threshold with the best accuracy and its error rates, or {} if a class has no pairs."""
    positive, negative = result.positive, result.negative
    if not (len(positive) and len(negative)):
        return {}
    labels = np.repeat([1, 0], [len(positive), len(negative)])
    value = find_best_thresholds(np.append(positive, negative), labels)["accuracy_threshold"]
    return {"value": value, "recall": (positive >= value).mean(), "false_positive_rate": (negative >= value).mean()}


def _build_section_context(section: Section) -> dict[str, Any]:
    """Return the template variables of one section: its fields, its charts, and the largest gains and losses."""
    task, comparison, base, tuned = section.task, section.comparison, section.base, section.tuned
    similarities = np.concatenate([base.positive, base.negative, tuned.positive, tuned.negative])
    limits = (similarities.min(initial=1), similarities.max(initial=-1))
    threshold = _suggest_threshold(tuned)
    histograms = []
    for result, threshold_value in ((base, None), (tuned, threshold.get("value"))):
        groups = dict(zip(task.group_names, (result.positive, result.negative), strict=True))
        histograms.append(render_svg(plot_histogram(groups, limits, threshold_value)))
    points = [(step, 100 * score) for step, score in section.curve]
    curve_chart = render_svg(plot_curve(points, comparison.metric_name, 100 * comparison.base))

    changes = task.score_examples(tuned.units) - task.score_examples(base.units)
    order = np.argsort(-changes, kind="stable")
    gained, lost = order[changes[order] > 0][:_EXAMPLE_COUNT], order[changes[order] < 0][::-1][:_EXAMPLE_COUNT]
    # `get_strings` scans the dataset, so request all texts in one call.
    text_ids = np.stack([task.left_ids, task.right_ids])[:, np.append(gained, lost)].ravel()
    texts = [truncate_text(text, 300) for text in section.tokenized.get_strings(text_ids)]
    examples = {"gained": gained.tolist(), "lost": lost.tolist()}
    context = {"histograms": histograms, "threshold": threshold, "example_indices": examples}
    return vars(section) | context | {"curve_chart": curve_chart, "text_by_id": dict(zip(text_ids, texts, strict=True))}
