"""The comparison with the base model, and the HTML report."""

import json
import random
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import runs
import tiny
import torch
from transformers import TrainerCallback

from hf_contrastive import ContrastiveError
from hf_contrastive.evaluation.comparison import compare_results
from hf_contrastive.evaluation.evaluator import Evaluator
from hf_contrastive.evaluation.tasks import EvaluationResult, RetrievalTask

TRAIN, DEV = tiny.create_translations(256), tiny.create_translations(60, seed=1)
TRAINING_OPTIONS = {"learning_rate": 3e-3, "num_train_epochs": 3}


def train_with_evaluation(output_directory, rows=TRAIN, model=None, dev=DEV, **options):
    trainer = runs.create_trainer(
        output_directory, rows, model, trainer_kwargs={"eval_dataset": dev}, **TRAINING_OPTIONS | options
    )
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def tuned_trainer(tmp_path_factory):
    trainer = train_with_evaluation(tmp_path_factory.mktemp("tuned_trainer"))
    trainer.save_model()
    return trainer


def test_verdict_is_better_after_successful_training(tmp_path, tuned_trainer):
    result = tuned_trainer.comparisons["eval"]
    assert result.verdict == "better" and 0 < result.low < result.difference < result.high
    assert result.base == runs.create_trainer(tmp_path, None).evaluate(DEV)["eval_ndcg@10"]
    assert result.tuned == tuned_trainer.evaluate()["eval_ndcg@10"]
    with open(f"{tuned_trainer.args.output_dir}/verdict.json") as file:
        assert json.load(file)["eval"]["tuned"] == result.tuned


def test_verdict_is_too_close_to_call_at_zero_learning_rate(tmp_path):
    result = train_with_evaluation(tmp_path, model=tiny.create_model(dropout=0.1), learning_rate=0.0).comparisons[
        "eval"
    ]
    assert (result.verdict, result.difference) == ("too close to call", 0)


def create_shuffled_rows():
    answers = random.Random(0).sample([row["positive"] for row in TRAIN], len(TRAIN))
    return [{**row, "positive": answer} for row, answer in zip(TRAIN, answers, strict=True)]


def test_blend_with_base_recovers_score_after_training_on_shuffled_labels(tmp_path, tuned_trainer):
    unblended = train_with_evaluation(tmp_path / "unblended", create_shuffled_rows(), tuned_trainer.args.output_dir)
    blended = train_with_evaluation(
        tmp_path / "blended", create_shuffled_rows(), tuned_trainer.args.output_dir, blend_with_base=True
    )
    assert unblended.comparisons["eval"].verdict == "worse"
    assert blended.comparisons["eval"].tuned == blended.evaluate()["eval_ndcg@10"] > unblended.comparisons["eval"].tuned
    assert "selected the blend (20% tuned)" in str(blended.comparisons["eval"])
    expected = runs.flatten_weights(tuned_trainer.model).lerp(runs.flatten_weights(unblended.model), 0.2)
    torch.testing.assert_close(runs.flatten_weights(blended.model), expected)


def test_base_score_uses_saved_pooling_when_higher(tmp_path, tuned_trainer):
    result = train_with_evaluation(
        tmp_path, model=tuned_trainer.args.output_dir, pooling="cls", learning_rate=0.0
    ).comparisons["eval"]
    assert result.base == pytest.approx(tuned_trainer.comparisons["eval"].tuned) and result.verdict == "worse"


def test_each_evaluation_dataset_has_metrics_and_comparison(tmp_path):
    scored_pairs = [{"s1": row["anchor"], "s2": row["positive"], "score": index % 5} for index, row in enumerate(DEV)]
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = train_with_evaluation(
        tmp_path, dev={"faq": DEV, "sts": scored_pairs}, metric_for_best_model="faq_ndcg@10", **options
    )
    assert {name: result.metric for name, result in trainer.comparisons.items()} == {
        "faq": "ndcg@10",
        "sts": "spearman",
    }
    assert sum("eval_sts_spearman" in entry for entry in trainer.state.log_history) == 3
    assert trainer.state.best_metric == trainer.comparisons["faq"].tuned


def test_unknown_metric_for_best_model_is_rejected(tmp_path):
    with pytest.raises(ContrastiveError, match="Did you mean eval_ndcg@10"):
        train_with_evaluation(tmp_path, metric_for_best_model="ndcg")


def test_comparison_reports_overlap_with_training_data(tmp_path):
    assert "20 of 20 evaluation rows" in str(
        train_with_evaluation(tmp_path, dev=TRAIN[:20], max_steps=1).comparisons["eval"]
    )


def test_trainer_skips_hold_out_and_comparison_unless_requested(tmp_path):
    for trainer in (
        train_with_evaluation(tmp_path, dev=None, max_steps=1),
        train_with_evaluation(tmp_path, compare_with_base=False, max_steps=1),
    ):
        assert len(trainer.training_data.tokenized) == len(TRAIN) and trainer.comparisons == {}
    assert not list(tmp_path.iterdir())


def compare_scores(before, after):
    task = object.__new__(RetrievalTask)
    results = [EvaluationResult({"ndcg@10": units.mean()}, units, units, units) for units in (before, after)]
    return compare_results(task, *results, [])


def test_bootstrap_is_paired_and_interval_width_matches_theory():
    rng = np.random.default_rng(0)
    base, change = rng.random(400), rng.normal(0.01, 0.04, 400)
    result = compare_scores(base, base + change)
    assert result.verdict == "better"
    assert result.high - result.low == pytest.approx(2 * 1.96 * change.std() / 20, rel=0.1)
    assert compare_scores(base, base + change - 0.009 + 0.001).verdict == "too close to call"
    assert compare_scores(base[:4], base[:4] + 0.1).verdict == "too close to call"


def test_report_escapes_markup_and_loads_no_external_resources(tmp_path):
    markup = '<script>alert(1)</script><img src="https://example.invalid/x"> {{ 7*7 }} 问题'
    dev = [{name: f"{text} {markup}" for name, text in row.items()} for row in DEV]
    train_with_evaluation(tmp_path, dev={"<i>one</i>": dev, "two": DEV}, max_length=5)
    tags, attributes, text = set(), [], []

    class ReportParser(HTMLParser):
        def handle_starttag(self, tag, tag_attributes):
            tags.add(tag)
            attributes.extend(tag_attributes)

        def handle_data(self, data):
            text.append(data)

    ReportParser().feed(page := (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert markup in "".join(text) and "<i>one</i>" in "".join(text) and "Suggested threshold" in page
    assert "svg" in tags and not tags & {"script", "img", "i", "iframe", "object"}
    assert all(value.startswith(("#", "data:")) for name, value in attributes if name.endswith(("href", "src")))
    assert not re.search(r"url\((?!#)|@import", page) and "default-src 'none'" in page


@pytest.mark.parametrize("changed", [False, True])
def test_comparison_reuses_last_evaluation_only_for_unchanged_weights(tmp_path, monkeypatch, changed):
    class WeightPerturbationCallback(TrainerCallback):
        def on_evaluate(self, args, state, control, model, **_):
            model.embeddings.word_embeddings.weight.data[4:20] += changed * torch.randn(16, 32)

    encode_calls, encode, rows = [], Evaluator.encode_texts, tiny.create_translations(64)
    monkeypatch.setattr(Evaluator, "encode_texts", lambda evaluator: encode_calls.append(1) or encode(evaluator))
    extra = {"eval_dataset": rows[32:], "callbacks": [WeightPerturbationCallback()]}
    (trainer := runs.create_trainer(tmp_path, rows[:32], trainer_kwargs=extra, eval_strategy="epoch")).train()
    assert len(encode_calls) == 2 + changed
    assert trainer.comparisons["eval"].tuned == trainer.evaluate()["eval_ndcg@10"]
