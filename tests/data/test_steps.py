"""Sampling order, positive sampling, false negative masks, prompts and the token cache."""

from collections import Counter

import numpy as np
import pytest
import runs
import tiny
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive import ContrastiveError, Embedder, hold_out, load_data
from hf_contrastive.data import tokenized_dataset as examples_module
from hf_contrastive.data.batches import BatchBuilder
from hf_contrastive.data.sampler import StepSampler
from hf_contrastive.data.tokenized_dataset import PromptedDataset, TokenizedDataset
from hf_contrastive.tokenization import TextTokenizer


def create_batch_builder(rows, tokenizer, seed=0, **prompts):
    return BatchBuilder.from_dataset(
        TokenizedDataset([PromptedDataset(load_data(rows), **prompts)], TextTokenizer(tokenizer, 16)), seed
    )


def get_target_texts(builder, rows, epoch):
    batch = builder.build_batch(np.array(rows), epoch)
    return builder.tokenized.get_strings(batch.pair_indices.candidate_ids[batch.pair_indices.target_indices.tolist()])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 17), st.integers(0, 5))
def test_sampler_yields_each_row_once_per_epoch_in_single_source_steps(sizes, batch_size, epoch):
    spans = [range(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]
    sampler = StepSampler(spans, batch_size, seed=1, epoch=epoch)
    steps = list(sampler)
    assert len(steps) == sampler.steps_per_epoch
    assert sorted(np.concatenate([step.rows for step in steps])) == list(range(sum(sizes)))
    assert all(step.epoch == epoch and set(step.rows) <= set(spans[step.source]) for step in steps)


def test_dataset_weights_set_step_fractions_and_cover_all_rows():
    sampler, steps = StepSampler([range(100), range(100, 110)], 10, seed=0, weights=[1, 3]), []
    for sampler.epoch in range(4):
        steps += sampler
    assert Counter(step.source for step in steps) == {0: 11, 1: 33}
    assert sorted(np.concatenate([step.rows for step in steps if step.source == 0][:10])) == list(range(100))


def test_dataloader_keeps_rows_with_duplicate_positives(tmp_path):
    rows = [
        {"question": f"{a} {b}", "answer": tiny.WORDS[i % 10]}
        for i, a in enumerate(tiny.WORDS[:20])
        for b in tiny.WORDS[:8]
    ]
    trainer, anchors = runs.create_trainer(tmp_path, rows, per_device_train_batch_size=64), []
    for inputs in trainer.get_train_dataloader():
        assert len(inputs["pair_indices"].candidate_ids) <= 10
        anchors += [
            trainer.processing_class.decode(inputs["step_inputs"].texts[i][1:-1])
            for i in inputs["pair_indices"].anchor_indices.tolist()
        ]
    assert sorted(anchors) == sorted(row["question"] for row in rows)


@given(st.integers(0, 99), st.integers(1, 4), st.permutations(range(6)))
def test_positives_rotate_over_epochs_independently_of_batch(tokenizer, seed, positive_count, order):
    rows = [{"anchor": a, "positive": [f"{a} {word}" for word in tiny.WORDS[:positive_count]]} for a in tiny.WORDS[:6]]
    builder = create_batch_builder(rows, tokenizer, seed)
    targets = [get_target_texts(builder, range(6), epoch) for epoch in range(positive_count)]
    assert [sorted(texts) for texts in zip(*targets, strict=True)] == [sorted(row["positive"]) for row in rows]
    assert get_target_texts(builder, order[:3], 0) == [targets[0][row] for row in order[:3]]
    assert len(builder.build_batch(np.arange(6), 0).pair_indices.candidate_ids) == 6


@given(st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(0, 3), st.sampled_from(["", "ba "]))
def test_same_class_texts_are_targets_and_never_negatives(tokenizer, labels, epoch, prompt):
    label_by_text = dict(zip(tiny.WORDS, labels, strict=False))
    builder = create_batch_builder(
        [{"text": t, "label": c} for t, c in label_by_text.items()], tokenizer, query_prompt=prompt
    )
    rows = np.arange(len(labels))
    batch, targets = builder.build_batch(rows, epoch), get_target_texts(builder, rows, epoch)
    candidates = builder.tokenized.get_strings(batch.pair_indices.candidate_ids)
    for (text, label), target in zip(label_by_text.items(), targets, strict=True):
        assert label_by_text[target] == label and (target != text or labels.count(label) == 1)
    expected_masked = {
        (i, j)
        for i in rows
        for j, text in enumerate(candidates)
        if label_by_text[text] == labels[i] and text != targets[i]
    }
    assert set(map(tuple, batch.pair_indices.mask_candidates().nonzero().tolist())) == expected_masked


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=8), st.booleans())
def test_has_negatives_matches_candidate_mask(tokenizer, pairs, use_classes):
    if use_classes:
        rows = [{"text": tiny.WORDS[second], "label": f"class {first % 2}"} for first, second in pairs]
    else:
        rows = [{"anchor": tiny.WORDS[first], "positive": tiny.WORDS[second]} for first, second in pairs]
    builder = create_batch_builder(rows, tokenizer)
    pair_indices = builder.build_batch(np.arange(len(builder.tokenized))).pair_indices
    assert pair_indices.has_negatives() == bool(((~pair_indices.mask_candidates()).sum(1) > 1).any())


def decode_first_anchors(trainer):
    decode = trainer.processing_class.decode
    return sorted(decode(inputs["step_inputs"].texts[0][1:-1]) for inputs in trainer.get_train_dataloader())


def test_dataset_prompts_are_applied_and_saved(tmp_path):
    datasets = {name: [{"anchor": "do", "positive": "fa", "negative": "ga"}] for name in ("faq", "news")}
    trainer = runs.create_trainer(
        tmp_path, datasets, query_prompt="ba ", dataset_prompts={"news": {"query": "ka ", "document": "la "}}
    )
    assert decode_first_anchors(trainer) == ["ba do", "ka do"]
    trainer.save_model()
    assert Embedder.from_pretrained(tmp_path).settings.other_prompts == {"news_query": "ka ", "news_document": "la "}
    for option in ({"dataset_prompts": {"new": "x"}}, {"dataset_weights": {"faq": 1}}):
        with pytest.raises(ContrastiveError, match=next(iter(option))):
            runs.create_trainer(tmp_path, datasets, **option)


def test_row_prompts_are_applied_and_common_prompt_becomes_default(tmp_path):
    rows = [{"query": "do", "pos": ["fa"], "neg": ["ga"], "prompt": prompt} for prompt in ("ba ", "ka ")]
    assert decode_first_anchors(runs.create_trainer(tmp_path, rows, per_device_train_batch_size=1)) == [
        "ba do",
        "ka do",
    ]
    assert runs.create_trainer(tmp_path, rows[:1]).embedder.settings.query_prompt == "ba "


def test_streams_mix_with_datasets_and_restart_when_exhausted(tmp_path):
    datasets = {
        "table": tiny.create_triplets(4),
        "stream": Dataset.from_list(tiny.create_translations(6)).to_iterable_dataset(),
    }
    assert runs.create_trainer(tmp_path, datasets, max_steps=9, per_device_train_batch_size=4).train().global_step == 9


def test_token_cache_is_reused_until_inputs_change(tokenizer, monkeypatch):
    monkeypatch.setattr(examples_module, "_MIN_CACHED_TEXTS", 0)
    tokenized_texts = []

    class RecordingTokenizer(TextTokenizer):
        def __call__(self, texts):
            tokenized_texts.extend(texts)
            return super().__call__(texts)

    def count_tokenized_texts(rows, max_length=16, tokenizer=tokenizer, **prompts):
        tokenize = RecordingTokenizer(tokenizer, max_length)
        assert tokenize.fingerprint
        tokenized_texts.clear()
        examples = TokenizedDataset([PromptedDataset(load_data(rows), **prompts)], tokenize)
        first_anchor = prompts.get("query_prompt", "") + rows[0]["anchor"]
        assert (
            examples.tokens[examples.anchors[0]].tolist()
            == tokenizer(first_anchor, truncation=True, max_length=max_length).input_ids
        )
        return len(tokenized_texts)

    rows, extended_tokenizer = tiny.create_triplets(5, seed=77), tiny.create_tokenizer()
    extended_tokenizer.add_tokens(["zz"])
    assert [count_tokenized_texts(rows * 2), count_tokenized_texts(rows)] == [15, 0]
    assert all(
        [
            count_tokenized_texts(rows[1:]),
            count_tokenized_texts(rows, 4),
            count_tokenized_texts(rows, tokenizer=extended_tokenizer),
            count_tokenized_texts(rows, query_prompt="ba "),
        ]
    )


def test_high_unknown_token_fraction_is_rejected(tmp_path):
    rows = [{"question": "天气很好啊" + word, "answer": "ba"} for word in "甲乙"]
    with pytest.raises(ContrastiveError, match=r"83% of anchor tokens become \[UNK\]"):
        runs.create_trainer(tmp_path, rows, query_prompt="ba do fa ga ka la ma: ")


@given(st.integers(0, 99), st.floats(0.05, 0.5))
def test_hold_out_preserves_rows_and_separates_anchors(seed, fraction):
    rows = [
        {"anchor": case(word), "positive": [f"{word} {case(word)}"]} for word in tiny.WORDS for case in (str, str.upper)
    ]
    train, dev = hold_out(load_data(rows), fraction, seed=seed)
    assert sorted(map(str, [*train, *dev])) == sorted(map(str, rows))
    assert not {text.lower() for text in train["anchor"]} & {text.lower() for text in dev["anchor"]}
    assert len(dev) == 2 * max(10, round(fraction * len(tiny.WORDS)))
