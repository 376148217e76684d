"""Hard negative mining, compared with brute force."""

import json
import re

import numpy as np
import pytest
import runs
import tiny
import torch
import transformers as tf
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, Embedder, hold_out, load_data, mine_hard_negatives
from hf_contrastive.evaluation import search

EMBEDDER = Embedder(tiny.create_model(), tiny.create_tokenizer(), query_prompt="ba ")


def lowercase_rows(rows):
    return [json.loads(json.dumps(row).lower()) for row in rows]


def rank_candidates(rows, row, corpus=(), max_share=0.95):
    """Return the candidates for `row`, most similar first."""
    same_anchor_rows = [other for other in rows if other["anchor"] == row["anchor"]]
    positives = {text for other in same_anchor_rows for text in other["positive"]}
    texts = sorted({*corpus, *(text for other in rows for text in other["positive"] + other["negative"])})
    cosines = EMBEDDER.encode(texts, "document") @ EMBEDDER.encode(row["anchor"], "query")
    scores = dict(zip(texts, cosines, strict=True))
    min_positive = min(scores[text] for text in positives)
    max_score = np.inf if max_share is None else min_positive - abs(min_positive) * (1 - max_share)
    excluded = {row["anchor"], *positives, *(text for other in same_anchor_rows for text in other["negative"])}
    return sorted((t for t in texts if t not in excluded and scores[t] <= max_score), key=scores.get, reverse=True)


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(1, 5), st.integers(0, 3), st.sampled_from([0.95, 0.8, None]))
def test_mine_hard_negatives_matches_brute_force(seed, num_negatives, range_min, max_share):
    rows, corpus = lowercase_rows(tiny.create_rows_with_duplicates(20, seed)), tiny.WORDS[:9]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_QUERY_BLOCK_SIZE", 5)
        patch.setattr(search, "_CORPUS_BLOCK_SIZE", 7)
        mined = mine_hard_negatives(
            rows, EMBEDDER, num_negatives=num_negatives, max_share=max_share, range_min=range_min, corpus=corpus
        )
    for row, actual in zip(rows, mined, strict=True):
        assert actual == row | {
            "negative": row["negative"] + rank_candidates(rows, row, corpus, max_share)[range_min:][:num_negatives]
        }


def test_range_max_samples_from_entire_rank_range():
    rows = lowercase_rows(tiny.create_rows_with_duplicates(30))
    sampled = set()
    for seed in range(12):
        mined = mine_hard_negatives(
            rows, EMBEDDER, num_negatives=2, range_min=2, range_max=7, max_share=None, seed=seed
        )
        sampled |= set(mined[0]["negative"][-2:])
    assert sampled == set(rank_candidates(rows, rows[0], max_share=None)[2:7])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_negatives": 0}, "`num_negatives` must be an integer of at least 1, got 0."),
        ({"range_min": 1.5}, "`range_min` must be an integer of at least 0, got 1.5."),
        ({"range_min": 2, "range_max": 4}, "`range_max` must be an integer of at least 5 ("),
        ({"max_share": -1.0}, "`max_share` must be greater than 0, got -1.0."),
    ],
)
def test_mine_hard_negatives_names_invalid_option(options, message):
    with pytest.raises(ContrastiveError, match=re.escape(message)):
        mine_hard_negatives(tiny.create_triplets(4), EMBEDDER, **options)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    directory, config = tmp_path_factory.mktemp("reranker"), tiny.create_model().config
    config.num_labels = 1
    tf.BertForSequenceClassification(config).save_pretrained(directory)
    tiny.create_tokenizer().save_pretrained(directory)
    return directory


def test_cross_encoder_filters_candidates_and_writes_teacher_scores(tmp_path, reranker):
    model, tokenizer = tf.AutoModelForSequenceClassification.from_pretrained(reranker), tiny.create_tokenizer()

    def compute_logits(row, texts):
        return [model(**tokenizer(row["anchor"], text, return_tensors="pt")).logits.item() for text in texts]

    rows = [row | {"positive": [row["positive"]], "negative": [row["negative"]]} for row in tiny.create_triplets(12)]
    mined = mine_hard_negatives(rows, EMBEDDER, num_negatives=2, cross_encoder=reranker)
    for row, actual in zip(rows, mined, strict=True):
        candidates = rank_candidates(rows, row, max_share=None)[:10]
        probabilities = torch.tensor(compute_logits(row, row["positive"] + candidates)).sigmoid()
        accepted = [
            text
            for text, probability in zip(candidates, probabilities[1:], strict=True)
            if probability <= 0.95 * probabilities[0]
        ]
        assert actual["negative"] == row["negative"] + accepted[:2]
        for role in ("positive", "negative"):
            assert actual[f"{role}_scores"] == pytest.approx(compute_logits(row, actual[role]), abs=1e-4)

    options = {"distillation_weight": 1.0, "query_prompt": "ba "}
    (expected_gradient,) = runs.record_gradients(tmp_path, mined, **options)
    (actual_gradient,) = runs.record_gradients(tmp_path, rows, mine_negatives=2, cross_encoder=str(reranker), **options)
    torch.testing.assert_close(actual_gradient, expected_gradient, rtol=1e-4, atol=1e-5)


def test_cross_encoder_rejects_embedding_model(bert_directory):
    with pytest.raises(ContrastiveError, match="is not a cross-encoder"):
        mine_hard_negatives(tiny.create_triplets(4), EMBEDDER, cross_encoder=bert_directory)


LAYOUTS = {
    "pairs": tiny.create_translations(20),
    "teacher scores": tiny.add_teacher_scores(tiny.create_rows_with_duplicates(20)),
    "single texts": [{"text": row["anchor"]} for row in tiny.create_triplets(20)],
    "classes": [{"text": row["anchor"], "label": "abc"[i % 3]} for i, row in enumerate(tiny.create_triplets(20))],
    "0 and 1": [
        {"s1": row["anchor"], "s2": row["positive"], "label": i % 2} for i, row in enumerate(tiny.create_triplets(20))
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mine_command_keeps_all_rows_and_writes_trainable_output(tmp_path, cli, bert_directory, layout):
    data, output = runs.write_jsonl(tmp_path / "rows.jsonl", LAYOUTS[layout]), tmp_path / "mined.jsonl"
    command = ["mine", "--model", bert_directory, "--data", data, "--output", output, "--max_share", "none"]
    exit_code, _, log = cli(*command)
    assert exit_code == 0 and "Mined 60 negatives for 20 rows" in log
    for before, after in zip(load_data(data), load_data(output), strict=True):
        assert after["negative"][:-3] == before.get("negative", [])
        assert all(after[name] == before[name] for name in ("anchor", "positive", "label") if name in before)
    flags = ["--model", bert_directory, "--train_data", output, "--output_dir", tmp_path / "o"]
    if layout == "teacher scores":
        flags += ["--distillation_weight", 1]
    assert cli("train", *flags)[0] == 0
    assert "exists" in cli(*command)[2]


def test_row_without_candidates_is_kept_and_counted(caplog):
    mined = mine_hard_negatives([{"anchor": "ba", "positive": word} for word in ("do", "fi")], EMBEDDER)
    assert list(mined["negative"]) == [[], []]
    assert "2 rows got fewer than 3, and are kept. Skipped candidates: 2 that are known positives" in caplog.text


def test_mining_excludes_test_split_passages_from_corpus(tmp_path):
    train, test = tiny.create_translations(3), tiny.create_translations(5, seed=1)
    for name, rows in (("train", train), ("test", test)):
        runs.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    corpus = ["do re", *(row["positive"] for row in test)]
    expected = {"do re", train[1]["positive"], train[2]["positive"]}
    for data, options in [
        (tmp_path, {"corpus": corpus}),
        (load_data(tmp_path), {"corpus": dict(enumerate(corpus))}),
        (train, {"corpus": DatasetDict(train=Dataset.from_dict({"text": corpus})), "held_out": [tmp_path]}),
    ]:
        mined = mine_hard_negatives(data, EMBEDDER, num_negatives=9, max_share=None, **options)
        assert set(mined[0]["negative"]) == expected


def test_train_command_mines_without_held_out_and_test_passages(tmp_path, cli, bert_directory):
    rows = tiny.create_triplets(80)
    for name, split_rows in (("train", rows[:60]), ("test", rows[60:])):
        runs.write_jsonl(
            tmp_path / "data" / f"{name}.jsonl", [{"query": r["anchor"], "pos": r["positive"]} for r in split_rows]
        )
    corpus = runs.write_jsonl(
        tmp_path / "corpus.jsonl", [{"text": text} for text in ["ba", *(r["positive"] for r in rows)]]
    )
    flags = ["--train_data", tmp_path / "data", "--mine_negatives", 1, "--negatives_corpus", corpus, "--max_steps", 1]
    assert (
        "for 50 rows, from 51 texts"
        in cli("train", "--model", bert_directory, "--output_dir", tmp_path / "o", *flags)[2]
    )


def test_hold_out_after_mining_logs_warning(caplog):
    hold_out(mine_hard_negatives(tiny.create_translations(80), EMBEDDER))
    assert "mine after the split" in caplog.text
