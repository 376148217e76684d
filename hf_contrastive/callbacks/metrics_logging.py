"""The training metrics that are logged with the loss."""

import time
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..distributed import DistributedContext
from ..losses.info_nce import LossStatistics


class MetricsLogger(TrainerCallback):
    """Accumulates sums on the device, and reads them only in `collect_metrics`."""

    def __init__(self, distributed: DistributedContext, uses_bank: bool) -> None:
        self.distributed, self.uses_bank = distributed, uses_bank
        self._sums = torch.zeros(len(LossStatistics._fields), device=distributed.device)
        self._token_count, self._seconds, self._start_time = 0, 0.0, time.perf_counter()

    def _restart_timer(self, *_: Any, **__: Any) -> None:
        self._start_time = time.perf_counter()

    on_train_begin = on_evaluate = on_save = _restart_timer

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._seconds += time.perf_counter() - self._start_time
        self._restart_timer()

    def record_step(self, statistics: list[Tensor], token_count: int) -> None:
        """Of `statistics`, only the first counts: under Matryoshka, that of the full embeddings."""
        if statistics:
            self._sums += statistics[0].nan_to_num()
        self._token_count += token_count

    def collect_metrics(self) -> dict[str, float]:
        """Return the means since the last call. Every rank must call this."""
        sums, metrics = LossStatistics(*self.distributed.all_reduce_sum(self._sums).tolist()), {}
        self.on_step_end()  # The time that the host waited for the device belongs to these steps.
        if sums.row_count:
            metrics = {
                "in_batch_accuracy": sums.correct_count / sums.row_count,
                "positive_similarity": sums.positive_similarity / sums.row_count,
                "negative_similarity": sums.negative_similarity / max(sums.negative_count, 1),
                "candidates_per_anchor": 1 + sums.negative_count / sums.row_count,
                "masked_per_anchor": sums.masked_count / sums.row_count,
            }
            if self.uses_bank:
                metrics["bank_negatives_per_anchor"] = sums.bank_negative_count / sums.row_count
        if self._token_count:
            metrics["tokens_per_second"] = self._token_count / self._seconds
        self._sums.zero_()
        self._token_count, self._seconds = 0, 0.0
        return metrics
