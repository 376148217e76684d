"""Exact top-k search in blocks, so that memory use does not grow with the product of query and corpus size."""

from collections.abc import Callable

import torch
from torch import Tensor

_QUERY_BLOCK_SIZE, _CORPUS_BLOCK_SIZE = 1024, 16384


def search_top_k(
    queries: Tensor, corpus: Tensor, k: int, mask_scores: Callable[[Tensor, slice, slice], None] | None = None
) -> tuple[Tensor, Tensor]:
    """Return each query's `k` highest dot products and their corpus indices.

    Among equal scores the higher index ranks first, as in trec_eval. `mask_scores` is called with each block of scores
    and its query and corpus slices, and may set scores to `-inf` in place.
    """
    results = []
    for query_start in range(0, len(queries), _QUERY_BLOCK_SIZE):
        query_slice = slice(query_start, query_start + _QUERY_BLOCK_SIZE)
        scores = queries.new_zeros(len(queries[query_slice]), 0)
        indices = scores.long()
        for start in range(0, len(corpus), _CORPUS_BLOCK_SIZE):
            with torch.autocast(queries.device.type, enabled=False):
                block_scores = queries[query_slice] @ corpus[start : start + _CORPUS_BLOCK_SIZE].T
            if mask_scores:
                mask_scores(block_scores, query_slice, slice(start, start + _CORPUS_BLOCK_SIZE))
            new_scores, columns = _select_top_k(block_scores, k)
            scores, indices = torch.cat([scores, new_scores], 1), torch.cat([indices, columns + start], 1)
            scores, indices = _sort_top_k(scores, indices, k)
        results.append((scores, indices))
    return torch.cat([scores for scores, _ in results]), torch.cat([indices for _, indices in results])


def _select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return up to `k + 1` scores per row, which include the top `k`, and their column indices."""
    column_count = scores.shape[1]
    top_scores, indices = scores.topk(min(k + 1, column_count))
    if column_count > k:
        # `topk` breaks a tie at rank k arbitrarily, so the few rows with such a tie are fully sorted.
        is_tied = (top_scores[:, k - 1] == top_scores[:, k]) & top_scores[:, k].isfinite()
        all_indices = torch.arange(column_count, device=scores.device).expand(int(is_tied.sum()), -1)
        top_scores[is_tied], indices[is_tied] = _sort_top_k(scores[is_tied], all_indices, k + 1)
    return top_scores, indices


def _sort_top_k(scores: Tensor, indices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sort each row by descending (score, index) and keep the first `k` columns."""
    indices, order = indices.sort(descending=True)
    scores, order = scores.gather(1, order).sort(descending=True, stable=True)
    return scores[:, :k], indices.gather(1, order[:, :k])
