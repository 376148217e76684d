"""The step gradient matches the reference for every model family, chunk size and accumulation setting."""

import pytest
import reference
import runs
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from hf_contrastive import Embedder
from hf_contrastive.encoding import chunk_planner
from hf_contrastive.encoding import memory_budget as budget
from hf_contrastive.losses import info_nce

ROWS = tiny.create_rows_with_duplicates(32)


def assert_matches_reference(actual, model, tokenizer, rows, **options):
    assert (
        reference.compute_relative_error(actual, reference.compute_gradient(model, tokenizer, rows, **options)) < 1e-4
    )


@pytest.mark.parametrize(
    "rows", [tiny.create_triplets(12), tiny.create_rows_with_duplicates(12)], ids=["distinct", "duplicates"]
)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_model_family_gradient_matches_reference(tmp_path, tokenizer, family, rows):
    model = tiny.create_model(family)
    (actual,) = runs.record_gradients(tmp_path, rows, model, pooling="mean")
    assert_matches_reference(actual, model, tokenizer, rows)
    fallback_backends = {"mpnet": "padded", "deberta": "padded", "convbert": "equal lengths"}
    assert Embedder(model, tokenizer).encoder.backend.name == fallback_backends.get(family, "packed")


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "cls"},
        {"pooling": "last"},
        {"symmetric": True},
        {"temperature": 0.5},
        {"max_length": 4},
        {"query_prompt": "ba: ", "document_prompt": "do re: ", "symmetric": True},
    ],
    ids=str,
)
def test_option_gradient_matches_reference(tmp_path, tokenizer, options):
    (actual,) = runs.record_gradients(tmp_path, ROWS, **options)
    assert_matches_reference(actual, tiny.create_model(), tokenizer, ROWS, **options)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    "split",
    [
        {"max_tokens_per_chunk": 40},
        {"max_tokens_per_chunk": 1},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_tokens_per_chunk": 40},
        {"activation_checkpointing": True, "max_tokens_per_chunk": 100},
        {"dataloader_num_workers": 2},
    ],
    ids=str,
)
def test_chunking_and_accumulation_preserve_full_and_partial_batch_gradients(tmp_path, tokenizer, split, symmetric):
    rows = tiny.create_rows_with_duplicates(37)
    full_batch, last_batch = runs.record_gradients(tmp_path, rows, symmetric=symmetric, **split)
    assert_matches_reference(full_batch, tiny.create_model(), tokenizer, rows[:32], all_rows=rows, symmetric=symmetric)
    assert_matches_reference(last_batch, tiny.create_model(), tokenizer, rows[32:], all_rows=rows, symmetric=symmetric)


def test_tiled_loss_gradient_matches_reference(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(info_nce, "MAX_TILE_ELEMENTS", 100)
    (actual,) = runs.record_gradients(tmp_path, ROWS, symmetric=True)
    assert_matches_reference(actual, tiny.create_model(), tokenizer, ROWS, symmetric=True)


def test_stream_masks_positives_within_each_step(tmp_path, tokenizer):
    stream = Dataset.from_list(ROWS).to_iterable_dataset()
    first, second = runs.record_gradients(tmp_path, stream, per_device_train_batch_size=16, max_steps=2)
    assert_matches_reference(first, tiny.create_model(), tokenizer, ROWS[:16])
    assert_matches_reference(second, tiny.create_model(), tokenizer, ROWS[16:])


def test_positives_are_masked_across_datasets(tmp_path, tokenizer):
    datasets = {"first": ROWS[:16], "second": ROWS[16:]}
    for actual, rows in zip(runs.record_gradients(tmp_path, datasets), datasets.values(), strict=True):
        assert_matches_reference(actual, tiny.create_model(), tokenizer, rows, all_rows=ROWS)


def test_adapter_gradient_matches_reference(tmp_path, tokenizer):
    model = get_peft_model(tiny.create_model(), LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    (actual,) = runs.record_gradients(tmp_path, ROWS, model, max_tokens_per_chunk=60)
    assert_matches_reference(actual, model, tokenizer, ROWS)


def test_scored_pair_gradient_matches_cosent_reference(tmp_path, tokenizer):
    rows = [
        {"text1": r["anchor"], "text2": r["positive"], "score": i % 5} for i, r in enumerate(tiny.create_triplets(12))
    ]
    (actual,) = runs.record_gradients(tmp_path, rows, max_tokens_per_chunk=40)
    model = tiny.create_model()
    left, right = (
        torch.stack([reference.compute_embedding(model, tokenizer(row[column])["input_ids"], "mean") for row in rows])
        for column in ("text1", "text2")
    )
    cosines = (left * right).sum(1) / 0.05
    terms = [cosines[j] - cosines[i] for i in range(12) for j in range(12) if rows[i]["score"] > rows[j]["score"]]
    torch.log(1 + torch.stack(terms).exp().sum()).backward()
    assert reference.compute_relative_error(actual, reference.flatten_gradients(model)) < 1e-4


@pytest.mark.parametrize("family", ["bert", "llama", "mpnet"])
def test_gradient_cache_reproduces_first_pass_dropout(tmp_path, family):
    passes = runs.record_forward_passes(tmp_path, ROWS, tiny.create_model(family, dropout=0.3), max_tokens_per_chunk=50)
    first_pass = [states for grad_enabled, states in passes if not grad_enabled]
    second_pass = [states for grad_enabled, states in passes if grad_enabled][:0:-1]
    assert len(first_pass) == len(second_pass) > 3
    for expected, actual in zip(first_pass, second_pass, strict=True):
        torch.testing.assert_close(expected, actual, rtol=0, atol=1e-6)


def test_gradient_cache_recomputes_only_chunks_that_exceed_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "get_preferred_chunk_tokens", lambda device: 64)

    def count_recomputed_chunks(free_bytes):
        monkeypatch.setattr(chunk_planner, "get_free_memory", lambda device: free_bytes)
        return sum(
            not grad_enabled for grad_enabled, _ in runs.record_forward_passes(tmp_path, ROWS, tiny.create_model())
        )

    assert 0 == count_recomputed_chunks(10**10) < count_recomputed_chunks(2 * 10**6) < count_recomputed_chunks(0)


def test_gradient_is_bitwise_independent_of_retained_chunk_count(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "get_preferred_chunk_tokens", lambda device: 64)
    gradients = []
    for free_bytes in (10**10, 2 * 10**6, 0):
        monkeypatch.setattr(chunk_planner, "get_free_memory", lambda device, free_bytes=free_bytes: free_bytes)
        gradients += runs.record_gradients(tmp_path, ROWS, tiny.create_model(dropout=0.2))
    assert torch.equal(gradients[0], gradients[1]) and torch.equal(gradients[0], gradients[2])


def test_single_text_rows_have_two_dropout_views_with_gradients(tmp_path):
    trainer = runs.create_trainer(
        tmp_path, [{"text": row["anchor"]} for row in tiny.create_triplets(8)], tiny.create_model(dropout=0.2)
    )
    inputs = next(iter(trainer.get_train_dataloader()))
    batch, texts = trainer.compute_embeddings(trainer.model.train(), inputs), inputs["step_inputs"].texts
    batch.pooled.retain_grad()
    trainer.loss(batch).backward()

    pairs = batch.pair_indices
    anchors, targets = pairs.anchor_indices.tolist(), (len(pairs.anchor_rows) + pairs.target_indices).tolist()
    assert all((texts[anchor] == texts[target]).all() for anchor, target in zip(anchors, targets, strict=True))
    assert ((batch.anchor * batch.positive).sum(1) < 0.9999).all()
    assert (batch.pooled.grad.norm(dim=1) > 0).all()
