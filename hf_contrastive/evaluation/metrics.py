"""The metrics as local `evaluate.Metric` classes, which need no network access.

Each docstring lists the keyword arguments and the result of `compute`.
"""

from typing import Any, ClassVar

import datasets
import evaluate
import numpy as np

from . import formulas

_FLOAT = datasets.Value("float64")
_FLOAT_LIST = datasets.List(_FLOAT)


class _LocalMetric(evaluate.Metric):
    inputs: ClassVar[dict[str, Any]] = {"predictions": _FLOAT, "references": _FLOAT}

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(self.inputs)
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)


class Correlation(_LocalMetric):
    """The correlation of similarities with gold scores.

    Args:
        predictions: The similarity of each pair.
        references: The gold score of each pair.

    Returns:
        `spearman` and `pearson`. Both are 0 if either input is constant.

    Raises:
        ValueError: The inputs differ in length or are not numeric.
    """

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        arrays = np.array(predictions), np.array(references)
        return {"spearman": formulas.compute_spearman(*arrays), "pearson": formulas.compute_pearson(*arrays)}


class BinaryMatch(_LocalMetric):
    """Binary classification of pairs by a similarity threshold.

    Args:
        predictions: The similarity of each pair.
        references: The label of each pair: 1 for a match, otherwise 0.

    Returns:
        `average_precision`, the best `accuracy` and `f1`, and their `accuracy_threshold` and `f1_threshold`.

    Raises:
        ValueError: The inputs differ in length or are not numeric.
    """

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        scores, labels = np.array(predictions), np.array(references)
        average_precision = formulas.compute_average_precision(scores, labels)
        return {"average_precision": average_precision, **formulas.find_best_thresholds(scores, labels)}


class Retrieval(_LocalMetric):
    """Ranking metrics, as trec_eval defines them.

    Args:
        predictions: For each query, the relevance grades of its results in rank order.
        references: For each query, all its relevance grades, or at least the ten highest.
        relevant: For each query, the number of relevant documents.
        per_query: Return an array with one value per query instead of the mean.

    Returns:
        `ndcg@10`, `mrr@10`, `recall@1`, `recall@5`, `recall@10`, `recall@100` and `map@100`.

    Raises:
        ValueError: The inputs differ in length or are not numeric.
    """

    inputs: ClassVar = {"predictions": _FLOAT_LIST, "references": _FLOAT_LIST, "relevant": datasets.Value("int64")}

    def _compute(self, predictions: list, references: list, relevant: list[int], per_query: bool = False) -> dict:
        gains = _pad_or_truncate(predictions, formulas.RETRIEVAL_DEPTH)
        ideal_gains = _pad_or_truncate([sorted(grades, reverse=True) for grades in references], 10)
        scores = formulas.compute_ranking_metrics(gains, ideal_gains, np.array(relevant))
        return scores if per_query else {name: float(values.mean()) for name, values in scores.items()}


class Alignment(_LocalMetric):
    """The mean squared distance between the embeddings of matching pairs (Wang and Isola, 2020).

    Args:
        predictions: The cosine similarity of each matching pair.

    Returns:
        `alignment`. Lower is better.

    Raises:
        ValueError: `predictions` is not numeric.
    """

    inputs: ClassVar = {"predictions": _FLOAT}

    def _compute(self, predictions: list[float]) -> dict[str, float]:
        return {"alignment": float(np.mean(2 - 2 * np.array(predictions)))}


class Uniformity(_LocalMetric):
    """`log(mean(exp(-2 * squared_distance)))` over the embeddings of random pairs (Wang and Isola, 2020).

    Args:
        predictions: The cosine similarity of each random pair.

    Returns:
        `uniformity`. Lower is more uniform.

    Raises:
        ValueError: `predictions` is not numeric.
    """

    inputs: ClassVar = {"predictions": _FLOAT}

    def _compute(self, predictions: list[float]) -> dict[str, float]:
        return {"uniformity": float(np.log(np.mean(np.exp(4 * np.array(predictions) - 4))))}


def _pad_or_truncate(rows: list[list[float]], length: int) -> np.ndarray:
    return np.array([row[:length] + [0.0] * (length - len(row)) for row in rows])
