"""Metric formulas on NumPy arrays.

The bootstrap calls these 2,000 times. There, `sklearn.metrics.average_precision_score` takes 4 to 15 times as long as
`compute_average_precision`, and `scipy.stats.spearmanr` about 1.25 times as long as `compute_spearman`.
"""

import numpy as np
from scipy.stats import rankdata

RETRIEVAL_DEPTH = 100
RECALL_CUTOFFS = (1, 5, 10, 100)


def compute_pearson(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the Pearson correlation, or 0 if it is undefined because `scores` or `labels` is constant."""
    return float(np.corrcoef(scores, labels)[0, 1]) if np.ptp(scores) and np.ptp(labels) else 0.0


def compute_spearman(scores: np.ndarray, labels: np.ndarray) -> float:
    return compute_pearson(rankdata(scores), rankdata(labels))


def _count_by_threshold(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct scores in descending order, and the predicted and true positives with each as threshold."""
    order = np.argsort(-scores)
    last_indices = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    return scores[order][last_indices], last_indices + 1, np.cumsum(labels[order])[last_indices]


def compute_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    _, predicted_positives, true_positives = _count_by_threshold(scores, labels)
    precision = true_positives / predicted_positives
    return float(np.diff(true_positives, prepend=0) @ precision / max(true_positives[-1], 1))


def find_best_thresholds(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Return the best accuracy and F1 of the classifier `scores >= threshold`, and the threshold of each."""
    levels, predicted_positives, true_positives = _count_by_threshold(scores, labels)
    # Each threshold is the midpoint to the next lower score. An extra first threshold predicts no positives.
    thresholds = np.append(np.nextafter(levels[0], np.inf), (levels + np.append(levels[1:], levels[-1])) / 2)
    predicted_positives, true_positives = np.append(0, predicted_positives), np.append(0, true_positives)
    accuracy = (len(scores) - true_positives[-1] - predicted_positives + 2 * true_positives) / len(scores)
    curves = {"accuracy": accuracy, "f1": 2 * true_positives / np.maximum(predicted_positives + true_positives[-1], 1)}
    best_scores = {name: float(curve.max()) for name, curve in curves.items()}
    return best_scores | {f"{name}_threshold": float(thresholds[curve.argmax()]) for name, curve in curves.items()}


def compute_ranking_metrics(gains: np.ndarray, ideal_gains: np.ndarray, relevant: np.ndarray) -> dict[str, np.ndarray]:
    """Return each query's metrics, as trec_eval defines them. A query with no relevant document scores 0.

    Args:
        gains: `[queries, RETRIEVAL_DEPTH]`, the relevance grades of the results in rank order.
        ideal_gains: `[queries, 10]`, each query's highest relevance grades in descending order.
        relevant: `[queries]`, the number of relevant documents.
    """
    ranks, hits, relevant_counts = np.arange(1, RETRIEVAL_DEPTH + 1), gains > 0, np.maximum(relevant, 1)
    cumulative_hits, discounts = hits.cumsum(1), 1 / np.log2(ranks[:10] + 1)
    return {
        "ndcg@10": gains[:, :10] @ discounts / np.maximum(ideal_gains @ discounts, 1e-30),
        "mrr@10": (hits / ranks)[:, :10].max(1),
        **{f"recall@{k}": cumulative_hits[:, k - 1] / relevant_counts for k in RECALL_CUTOFFS},
        f"map@{RETRIEVAL_DEPTH}": (hits * cumulative_hits / ranks).sum(1) / relevant_counts,
    }
