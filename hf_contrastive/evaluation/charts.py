"""Matplotlib figures that render without a display."""

from collections.abc import Mapping, Sequence
from io import StringIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_BLUE, _ORANGE, _GRAY = "#2563eb", "#ea580c", "#6b7280"


def _create_figure(x_label: str, y_label: str, base_score: float | None = None) -> tuple[Figure, Axes]:
    """Return an empty chart, with a horizontal line at `base_score` if it is given."""
    figure = Figure(figsize=(4.8, 2.7))
    axes = figure.add_axes((0.14, 0.18, 0.83, 0.78))
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label)
    axes.spines[["top", "right"]].set_visible(False)
    if base_score is not None:
        axes.axhline(base_score, color=_GRAY, linestyle="--", linewidth=1, label="base model")
        axes.legend(frameon=False)
    return figure, axes


def plot_curve(points: Sequence[tuple[float, float]], y_label: str, base_score: float | None = None) -> Figure:
    """Plot (step, value) points as a line."""
    figure, axes = _create_figure("step", y_label, base_score)
    axes.plot(*zip(*points, strict=True), color=_BLUE, linewidth=1.4, marker="o" if len(points) < 25 else "")
    axes.locator_params(axis="x", integer=True)
    return figure


def plot_histogram(groups: Mapping[str, np.ndarray], limits: tuple[float, float], threshold: float | None) -> Figure:
    """Plot the distributions of two labeled groups of cosine similarities between `limits`."""
    figure, axes = _create_figure("cosine similarity", "fraction")
    bin_edges = np.linspace(limits[0], max(limits[1], limits[0] + 1e-3), 41)
    for (label, similarities), color in zip(groups.items(), (_BLUE, _ORANGE), strict=True):
        fractions = np.histogram(similarities, bin_edges)[0] / max(len(similarities), 1)
        axes.stairs(fractions, bin_edges, fill=True, alpha=0.55, color=color, label=label)
    if threshold is not None:
        axes.axvline(threshold, ymax=0.85, color="black", linestyle="--", linewidth=1)
    axes.margins(y=0.3)
    axes.legend(frameon=False, loc="upper left", ncols=2, fontsize=8)
    return figure


def plot_trials(scores: Mapping[str, float | None], x_label: str, y_label: str, base_score: float | None) -> Figure:
    """Plot one point for each trial of a sweep. A score of None marks a trial that diverged."""
    figure, axes = _create_figure(x_label, y_label, base_score)
    figure.set_size_inches(max(5.5, 0.9 * len(scores)), 4)
    axes.plot([np.nan if score is None else score for score in scores.values()], "o", color=_BLUE)
    labels = [f"{label}\n(diverged)" if score is None else label for label, score in scores.items()]
    axes.set_xticks(range(len(scores)), labels, parse_math=False)
    axes.set_xlim(-0.5, len(scores) - 0.5)
    return figure


def render_svg(figure: Figure) -> str:
    """Return the figure as an `<svg>` element, without the XML prolog or metadata."""
    figure.savefig(buffer := StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
