"""Negative sampling and clustered batches."""

import random

import numpy as np
import pytest
import runs
import tiny
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, hold_out, load_data
from hf_contrastive.data.batches import BatchBuilder
from hf_contrastive.data.tokenized_dataset import PromptedDataset, TokenizedDataset
from hf_contrastive.loading.corpus import Corpus
from hf_contrastive.tokenization import TextTokenizer

TEXT_TOKENIZER = TextTokenizer(tiny.create_tokenizer(), 64)


def create_batch_builder(rows, negative_count, seed=0):
    dataset = load_data(rows)
    return BatchBuilder.from_dataset(
        TokenizedDataset([PromptedDataset(dataset)], TEXT_TOKENIZER, [Corpus(dataset)]), seed, negative_count
    )


def get_negative_texts(builder, rows=None, epoch=0):
    batch = builder.build_batch(np.arange(len(builder.tokenized)) if rows is None else np.array(rows), epoch)
    texts = [text.lower() for text in builder.tokenized.get_strings(batch.pair_indices.candidate_ids)]
    rows = zip(batch.pair_indices.negative_indices, batch.pair_indices.negative_mask, strict=True)
    return [[texts[index] for index in indices[mask]] for indices, mask in rows]


@given(st.integers(0, 10**6), st.integers(0, 12), st.integers(4, 24))
def test_sampling_prefers_row_negatives_and_excludes_positives_and_duplicates(seed, negative_count, row_count):
    rows = tiny.create_rows_with_duplicates(row_count, seed)
    builder = create_batch_builder(rows, negative_count, seed)
    actual = get_negative_texts(builder)
    pool = {text.lower() for row in rows for text in row["positive"] + row["negative"]}
    for row, sampled in zip(rows, actual, strict=True):
        anchor = row["anchor"].lower()
        excluded = {anchor} | {other["positive"][0].lower() for other in rows if other["anchor"].lower() == anchor}
        row_negatives = {text.lower() for text in row["negative"]} - excluded
        assert len(sampled) == len(set(sampled)) == min(negative_count, len(pool - excluded))
        assert set(sampled) <= pool - excluded and len(row_negatives & set(sampled)) == min(
            negative_count, len(row_negatives)
        )
    assert get_negative_texts(builder, [3, 1]) == [actual[3], actual[1]]


def test_negatives_are_resampled_uniformly_each_epoch():
    rows = [{"anchor": "ba", "positive": ["do"], "negative": tiny.WORDS[20:26]}]
    rows += [{"anchor": f"{word} a", "positive": [word], "negative": []} for word in tiny.WORDS[30:40]]
    builder = create_batch_builder(rows, 2)
    epochs = [get_negative_texts(builder, [0, 1], epoch) for epoch in range(240)]
    for row, choice_count in enumerate((6, 16)):
        counts = np.unique([sampled[row] for sampled in epochs], return_counts=True)[1]
        assert len(counts) == choice_count and counts.min() > counts.mean() / 2


def test_random_negatives_exclude_anchor_class():
    rows = [{"text": word, "label": "abc"[index % 3]} for index, word in enumerate(tiny.WORDS[:12])]
    labels = {row["text"]: row["label"] for row in rows}
    for row, sampled in zip(rows, get_negative_texts(create_batch_builder(rows, 20)), strict=True):
        assert len(sampled) == 8 and row["label"] not in map(labels.get, sampled)


@pytest.mark.parametrize("option", ["negatives_per_anchor", "mine_negatives"])
def test_passages_judged_only_in_held_out_data_are_never_negatives(tmp_path, option):
    passages, queries = (
        {f"{prefix}{i}": f"{prefix} {word}" for i, word in enumerate(tiny.WORDS[:80])} for prefix in "pq"
    )
    judgments = [(f"q{i}", f"p{i}", 1) for i in range(70)]
    train, dev = hold_out(
        load_data(runs.write_beir(tmp_path / "beir", passages, queries, train=judgments[:60], test=judgments[60:]))
    )
    options = {option: 200} | ({"mining_max_share": np.inf} if option == "mine_negatives" else {})
    trainer = runs.create_trainer(tmp_path, train, **options)
    trainer.train()
    unjudged = {passages[f"p{i}"] for i in range(70, 80)}
    actual = {text for sampled in get_negative_texts(trainer.training_data.builder) for text in sampled}
    assert len(dev) == 10 and actual == {row["positive"][0] for row in train} | unjudged


def test_negatives_corpus_excludes_evaluation_passages(tmp_path):
    rows, dev = tiny.create_translations(4), tiny.create_translations(12, seed=1)
    (tmp_path / "corpus.txt").write_text("\n".join(["ba do fi.", *(row["positive"].upper() for row in dev)]))
    options = {"negatives_per_anchor": 99, "negatives_corpus": str(tmp_path / "corpus.txt")}
    trainer = runs.create_trainer(tmp_path, rows, trainer_kwargs={"eval_dataset": dev}, **options)
    assert set(get_negative_texts(trainer.training_data.builder)[0]) == {
        "ba do fi.",
        *(row["positive"] for row in rows[1:]),
    }


def test_stream_sampling_matches_dataset_and_rejects_corpus_options(tmp_path):
    rng = random.Random(0)
    rows = [row | {"negative": [tiny.create_sentence(rng) for _ in range(4)]} for row in tiny.create_triplets(8)]
    stream = Dataset.from_list(rows).to_iterable_dataset()
    actual, expected = (
        runs.record_gradients(tmp_path, data, max_steps=1, negatives_per_anchor=2) for data in (stream, rows)
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)
    for options in ({"negatives_per_anchor": 5}, {"memory_bank_size": 9}, {"cluster_batches": True}):
        with pytest.raises(ContrastiveError, match="load_data"):
            runs.create_trainer(tmp_path, stream, max_steps=1, **options)


def get_clustered_steps(tmp_path, rows, epoch):
    trainer = runs.create_trainer(
        tmp_path, rows, cluster_batches=True, per_device_train_batch_size=8, learning_rate=0.0
    )
    trainer.train()
    sampler = trainer.training_data.create_sampler(trainer.args)
    sampler.epoch = epoch
    return [step.rows.tolist() for step in sampler]


def test_clustered_steps_group_similar_rows_and_contain_each_row_once(tmp_path):
    rng = random.Random(0)
    topics = [tiny.WORDS[3 * (index % 4) :][:3] for index in range(101)]
    rows = [{role: tiny.create_sentence(rng, 8, 12, words) for role in ("anchor", "positive")} for words in topics]
    first, second = (get_clustered_steps(tmp_path, rows, epoch) for epoch in (0, 1))
    assert first != second and sorted(row for step in first for row in step) == list(range(101))
    assert (
        np.mean([np.bincount(np.array(step) % 4).max() / len(step) for step in first]) > 0.75
    )  # Random batches: 0.45.


def test_clustering_avoids_steps_with_only_duplicate_positives(tmp_path):
    rows = [{"anchor": f"{tiny.WORDS[i % 8]} {i}", "positive": tiny.WORDS[i % 8]} for i in range(64)]
    assert min(len({row % 8 for row in step}) for step in get_clustered_steps(tmp_path, rows, 0)) >= 7
