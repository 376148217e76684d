"""Evaluating the base model before a run, and comparing the tuned model with it afterwards."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState

from ..config import ContrastiveConfig
from ..data.diagnostics import describe_overlap
from ..data.tokenized_dataset import TokenizedDataset
from ..embedder import Embedder
from ..errors import ContrastiveError, format_option, suggest_nearest
from ..evaluation.comparison import Comparison, compare_results
from ..evaluation.evaluator import Evaluator
from ..evaluation.tasks import EvaluationResult
from ..log import logger
from ..output.ownership import REPORT_FILE, VERDICT_FILE
from ..training.checkpoints import CheckpointState
from ..training.data_pipeline import attach_dataset_prompts
from ..training.lineage import count_trained_steps
from ..training.training_data import get_global_batch_size
from .evaluation_cache import EvaluationCache


def get_metric_key(dataset_name: str, metric: str) -> str:
    """Return the key under which Trainer logs a metric."""
    return "_".join(filter(None, ("eval", dataset_name, metric)))


class BaselineComparisonCallback(TrainerCallback):
    def __init__(
        self, cache: EvaluationCache, training: TokenizedDataset, state: CheckpointState, has_user_metrics: bool
    ) -> None:
        self.cache, self.run_state, self.has_user_metrics = cache, state, has_user_metrics
        self.comparisons: dict[str, Comparison] = {}
        self.files: dict[str, str] = {}  # the text of the verdict and the report, by file name
        self._overlaps = {name: describe_overlap(training, cache.evaluators[name].tokenized) for name in cache.tasks}
        for overlap in filter(None, self._overlaps.values()):
            logger.warning(overlap)

    def on_train_begin(self, args: ContrastiveConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        if not args.compare_with_base or state.global_step:
            return
        if self.cache.evaluators and not self.cache.tasks:
            logger.info("No verdict: the evaluation data does not define which texts are similar.")
        keys = [get_metric_key(name, metric) for name in self.cache.evaluators for metric in ("loss", "uniformity")]
        for name, task in self.cache.tasks.items():
            fingerprint, baselines = self.cache.evaluators[name].fingerprint, self.run_state.baselines
            if fingerprint not in baselines:
                result, caveats = self._evaluate_base_model(name, args)
                if step_count := self.run_state.earlier_steps:
                    caveats.append(f"The base score is that of the model after {step_count:,} earlier training steps.")
                arrays = {key: torch.tensor(value) for key, value in vars(result).items() if key != "metrics"}
                baselines[fingerprint] = {"metrics": result.metrics, "arrays": arrays, "caveats": caveats}
            metrics = baselines[fingerprint]["metrics"]
            logger.info(f"Base model: {get_metric_key(name, task.main_metric)} {100 * metrics[task.main_metric]:.2f}")
            keys += [get_metric_key(name, metric) for metric in metrics]
        metric = args.metric_for_best_model
        if metric and self.cache.tasks and not self.has_user_metrics and not {metric, f"eval_{metric}"} & set(keys):
            problem = f"{format_option('metric_for_best_model', metric)} is not among this data's metrics"
            hint = suggest_nearest("eval_" + metric.removeprefix("eval_"), keys)
            raise ContrastiveError(f"{problem}: {', '.join(dict.fromkeys(keys))}.{hint}")

    def _evaluate_base_model(self, name: str, args: ContrastiveConfig) -> tuple[EvaluationResult, list[str]]:
        """Return the better of the results with this run's pooling and prompts, and with the saved ones."""
        evaluator, metric = self.cache.evaluators[name], self.cache.tasks[name].main_metric
        result, embedder = evaluator.evaluate(), evaluator.embedder
        saved = {key: getattr(embedder.saved, key) for key in ("pooling", "query_prompt", "document_prompt")}
        if saved["pooling"] in ("cls", "mean", "last") and not saved.items() <= vars(embedder.settings).items():
            max_length = embedder.settings.max_length
            base = Embedder(embedder.model, embedder.tokenizer, max_length=max_length, source="", **saved)
            dataset = attach_dataset_prompts(name, evaluator.tokenized.datasets[0].rows, base.settings, args)
            saved_result = Evaluator(dataset, base, evaluator.distributed).evaluate()
            if saved_result.metrics[metric] > result.metrics[metric]:
                caveat = "The base model is scored with its saved pooling and prompts, which score higher."
                return saved_result, [caveat]
        return result, []

    def on_train_end(self, args: ContrastiveConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        if not (args.compare_with_base and self.cache.tasks):
            return
        from ..evaluation.report import Section, render_report  # matplotlib is slow to import.

        sections, offset = [], self.run_state.earlier_steps
        for name, tuned in self.cache.evaluate_model().items():
            evaluator, task = self.cache.evaluators[name], self.cache.tasks[name]
            if (baseline := self.run_state.baselines.get(evaluator.fingerprint)) is None:
                logger.warning("No verdict: the checkpoint has no base model scores for this evaluation data.")
                continue
            base = EvaluationResult(baseline["metrics"], **{key: v.numpy() for key, v in baseline["arrays"].items()})
            caveats = [*filter(None, [self._overlaps[name]]), *baseline["caveats"]]
            caveats += [f"The same data selected {s}, so the tuned score is optimistic." for s in self.cache.selections]
            self.comparisons[name or "eval"] = comparison = compare_results(task, base, tuned, caveats)
            key = get_metric_key(name, comparison.metric)
            scores = {offset + entry["step"]: entry[key] for entry in state.log_history if key in entry}
            curve = {0: comparison.base} | scores
            curve.setdefault(offset + state.global_step, comparison.tuned)
            sections.append(Section(name, evaluator.tokenized, task, base, tuned, comparison, list(curve.items())))
            logger.info(f"Verdict on {name}: {comparison}" if name else f"Verdict: {comparison}")
        if sections and args.should_save:
            embedder = evaluator.embedder
            verdicts = {name: asdict(comparison) for name, comparison in self.comparisons.items()}
            self.files[VERDICT_FILE] = json.dumps(verdicts, indent=2) + "\n"
            loss_name = self.run_state.fingerprint.get("the loss")
            settings = {
                "Base model": Path(embedder.source).name,
                "Steps": f"{count_trained_steps(args, state, self.run_state):,}",
                "Batch size": get_global_batch_size(args),
                "Learning rate": args.learning_rate,
                **({"Loss": loss_name} if loss_name else {"Temperature": args.temperature}),
                "Pooling": embedder.settings.pooling,
                "Length limit": f"{embedder.settings.max_length} tokens",
            }
            self.files[REPORT_FILE] = render_report(sections, self.run_state.losses, settings)
