from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import tiny
import torch
import transformers as tf

from hf_contrastive import ContrastiveError, Embedder
from hf_contrastive.attention import packed as attention
from hf_contrastive.encoding import free_memory

TEXTS = [row["anchor"] for row in tiny.create_triplets(20)] + ["", "ba [PAD] do", "ba " * 100]


def compute_reference_embeddings(model, tokenizer, texts, pooling="mean"):
    input_ids = tokenizer(texts, truncation=True, max_length=32)["input_ids"]
    return torch.stack([reference.compute_embedding(model, ids, pooling) for ids in input_ids]).detach().numpy()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_encode_matches_unbatched_reference(tokenizer, family, monkeypatch):
    monkeypatch.setattr("hf_contrastive.embedder._BATCH_SIZE", 9)
    model = tiny.create_model(family, dropout=0.3)
    expected = compute_reference_embeddings(model, tokenizer, TEXTS)
    actual = Embedder(model.train(), tokenizer, pooling="mean", max_length=32).encode(TEXTS)
    assert actual.dtype == np.float32 and model.training
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_backend_selection_uses_padding_when_packed_output_differs(tokenizer, monkeypatch):
    # Simulate a model that specifies its sliding window only through the attention mask.
    monkeypatch.setattr(attention.AttentionConfig, "build_mask", lambda *args: None)
    model = tiny.create_model("modernbert", local_attention=40)
    embedder = Embedder(model, tokenizer, max_length=32)
    np.testing.assert_allclose(embedder.encode(TEXTS), compute_reference_embeddings(model, tokenizer, TEXTS), atol=1e-5)
    assert embedder.encoder.backend.name == "padded"


def test_decoder_tokenizer_appends_end_token_after_truncation():
    original_tokenizer = tiny.create_tokenizer(decoder=True)
    embedder = Embedder(tiny.create_model("llama"), original_tokenizer, max_length=5)
    assert embedder.settings.pooling == "last"
    assert embedder.tokenize(["ba ba ba ba ba ba"])[0].tolist() == [0, 4, 4, 4, 2]
    assert original_tokenizer("ba")["input_ids"] == [0, 4] and original_tokenizer.pad_token is None


def test_encode_applies_role_prompts_and_validates_inputs(tokenizer):
    embedder = Embedder(tiny.create_model(), tokenizer, query_prompt="ba ")
    assert embedder.encode([], "query").shape == (0, 32)
    np.testing.assert_allclose(
        embedder.encode("do", "query"), embedder.encode(["ba do", "fa"], "document")[0], atol=1e-6
    )
    np.testing.assert_array_equal(embedder.encode("do", prompt="ba "), embedder.encode("do", "query"))
    for texts, role, message in [("a", None, "different prompts"), ("a", "doc", "role"), ([None], "query", "Text 0")]:
        with pytest.raises(ContrastiveError, match=message):
            embedder.encode(texts, role)
    with pytest.raises(ContrastiveError, match="limit"):
        embedder.encode("a" * 2_000_000, "query")


def test_encode_is_thread_safe(tokenizer):
    embedder = Embedder(tiny.create_model(), tokenizer)
    batches = [TEXTS[: 1 + index % 7] for index in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for actual in pool.map(embedder.encode, batches):
            np.testing.assert_allclose(actual, embedder.encode(TEXTS[:7])[: len(actual)], atol=1e-5)


@pytest.mark.parametrize(
    ("create_model", "options", "message"),
    [
        (lambda: tiny.create_model("llama"), {"pooling": "cls"}, "first token never sees"),
        (lambda: tiny.create_model("roberta"), {"max_length": 66}, "positions for 64"),
        (tiny.create_model, {"max_length": 2}, "more than the 2 special tokens"),
        (lambda: tf.T5Model(tf.T5Config(d_model=8, d_ff=8, num_layers=1)), {}, "AutoModelForTextEncoding"),
        (lambda: torch.nn.Sequential(tiny.create_model()), {}, "wraps"),
    ],
)
def test_embedder_rejects_unsupported_models_and_options(tokenizer, create_model, options, message):
    with pytest.raises(ContrastiveError, match=message):
        Embedder(create_model(), tokenizer, **options)


@pytest.mark.parametrize(
    ("cgroup_entry", "controller", "names"),
    [
        ("0::/jobs/one", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/jobs/one", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_cgroup_headroom_uses_ancestor_memory_limit(tmp_path, cgroup_entry, controller, names):
    (tmp_path / "cgroup").write_text(f"3:cpu:/elsewhere\n{cgroup_entry}\n")
    for group, limit in (("jobs/one", "max"), ("jobs", "1000")):
        (directory := tmp_path / controller / group).mkdir(parents=True, exist_ok=True)
        (directory / names[0]).write_text(limit)
        (directory / names[1]).write_text("700")
        (directory / "memory.stat").write_text(f"anon 500\n{names[2]} 200\n")
    assert list(free_memory.iterate_cgroup_headroom(tmp_path / "cgroup", tmp_path)) == [500]


def test_backend_selection_detects_leakage_between_texts_in_bfloat16(tokenizer):
    model = tiny.create_model().bfloat16()
    assert Embedder(model, tokenizer).encoder.backend.is_packed
    model.embeddings.register_forward_hook(lambda module, args, output: output + 0.01 * output.cumsum(1))
    assert Embedder(model, tokenizer).encoder.backend.name == "padded"
