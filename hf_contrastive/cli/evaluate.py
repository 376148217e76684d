"""`hf-contrastive evaluate`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from ..errors import ContrastiveError
from .options import CommandParser, add_model_options, add_read_options, add_source_options, load_embedder


def main(argv: list[str]) -> None:
    parser = CommandParser("evaluate")
    parser.add_argument("--data", required=True, help="a file, directory, glob or Hub dataset ID; default split: test")
    parser.add_argument("--baseline", help="a model to compare with; the model options apply to both")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with scores from 0 to 1")
    add_model_options(parser)
    add_source_options(parser, "baseline")
    add_read_options(parser)
    options = parser.parse_args(argv)
    with redirect_stdout(sys.stderr):
        metrics, comparison = _evaluate_models(options)

    if options.json:
        if comparison:
            summary = {key: value for key, value in asdict(comparison).items() if not key.endswith("_metrics")}
            metrics = dict(metrics, baseline=comparison.base_metrics, verdict=comparison.verdict, comparison=summary)
        print(json.dumps(metrics))
        return
    columns = {"baseline": comparison.base_metrics, "model": metrics} if comparison else {"model": metrics}
    print(f"{'':20}" + "".join(f"{title:>10}" for title in columns))
    for name in metrics:
        cells = [f"{values[name]:10.4f}" if name in values else " " * 10 for values in columns.values()]
        print(f"{name:20}" + "".join(cells))
    if comparison:
        print(f"Verdict: {comparison}")


def _evaluate_models(options: Any) -> tuple[dict[str, Any], Any]:
    """Return the metrics of `--model`, and its comparison with `--baseline` or None."""
    from ..data.diagnostics import diagnose_dataset
    from ..data.tokenized_dataset import attach_prompts
    from ..evaluation.comparison import compare_results
    from ..evaluation.evaluator import Evaluator
    from ..loading.loader import load_source
    from ..log import logger
    from ..readers.files import SplitSelector
    from ..readers.sources import ReadOptions

    splits = SplitSelector.from_name(options.split, ("test", "dev"))
    dataset = load_source(options.data, ReadOptions.from_attributes(options), splits, options.data_config)
    evaluators = []
    models = {"": options.model} | ({"baseline_": options.baseline} if options.baseline else {})
    for prefix, model in models.items():
        embedder = load_embedder(model, options, prefix)
        evaluator = Evaluator(attach_prompts(dataset, embedder.settings, options.query_prompt), embedder)
        tokenized, prompts = evaluator.tokenized, (embedder.settings.query_prompt, embedder.settings.document_prompt)
        for warning in diagnose_dataset(tokenized, tokenized.spans[0], embedder.tokenize, prompts).get_text_warnings():
            logger.warning(f"{model}: {warning}")
        evaluators.append(evaluator)
    if (task := evaluators[0].task) is None:
        raise ContrastiveError(f"{options.data} has no relevance labels. Pass --data with pairs, scores or classes.")
    result, *baseline = [evaluator.evaluate() for evaluator in evaluators]
    return result.metrics, compare_results(task, baseline[0], result, []) if baseline else None
