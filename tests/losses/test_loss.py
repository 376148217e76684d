import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch.nn import functional as F
from torch.utils.data import DataLoader

from hf_contrastive import ContrastiveDataCollator, ContrastiveError, Embedder, info_nce_loss
from hf_contrastive.losses import info_nce
from hf_contrastive.losses.cosent import compute_cosent_loss


def compute_baseline_loss(loss_class, model_directory, columns, labels=None, **options):
    baseline = SentenceTransformer(model_directory, device="cpu").eval()
    return loss_class(baseline, **options)([baseline.preprocess(texts) for texts in columns], labels).item()


@pytest.mark.parametrize("columns", [("anchor", "positive"), ("anchor", "positive", "negative")])
def test_info_nce_matches_sentence_transformers(tmp_path, columns):
    model_directory = tiny.save_model(tmp_path / "base")
    rows = [{name: row[name] for name in columns} for row in tiny.create_triplets(16)]
    expected = compute_baseline_loss(
        losses.MultipleNegativesRankingLoss, model_directory, [[row[n] for row in rows] for n in columns]
    )
    assert runs.create_trainer(tmp_path, rows, model_directory).train().training_loss == pytest.approx(
        expected, rel=1e-5
    )


def test_cosent_matches_sentence_transformers(tmp_path):
    model_directory, rows, scores = (
        tiny.save_model(tmp_path / "base"),
        tiny.create_triplets(16),
        torch.arange(16) % 5 / 4,
    )
    columns = [[row[name] for row in rows] for name in ("anchor", "positive")]
    scored_rows = [{"s1": a, "s2": b, "score": s} for a, b, s in zip(*columns, scores.tolist(), strict=True)]
    expected = compute_baseline_loss(losses.CoSENTLoss, model_directory, columns, scores)
    assert runs.create_trainer(tmp_path, scored_rows, model_directory).train().training_loss == pytest.approx(
        expected, rel=1e-5
    )


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.floats(0.1, 100), st.floats(-50, 50))
def test_cosent_sums_over_ordered_pairs_at_any_score_scale(scores, factor, shift):
    cosines = torch.rand(len(scores), generator=torch.Generator().manual_seed(0)).double()
    pairs = [(i, j) for i, high in enumerate(scores) for j, low in enumerate(scores) if high > low]
    expected = np.log1p(sum(np.exp(float(cosines[j] - cosines[i]) / 0.05) for i, j in pairs))
    assert compute_cosent_loss(cosines / 0.05, torch.tensor(scores) * factor + shift).item() == pytest.approx(expected)


@given(st.integers(1, 6), st.integers(0, 3), st.booleans())
def test_info_nce_loss_is_cross_entropy_over_cosines(batch_size, negative_count, symmetric):
    torch.manual_seed(0)
    anchor, positive, negatives = (
        torch.randn(batch_size, 8),
        torch.randn(batch_size, 8),
        torch.randn(batch_size, negative_count, 8),
    )
    logits = F.cosine_similarity(anchor[:, None], torch.cat([positive, negatives.flatten(0, 1)]), dim=-1) / 0.1
    expected = F.cross_entropy(logits, torch.arange(batch_size))
    if symmetric:
        expected = (expected + F.cross_entropy(logits[:, :batch_size].T, torch.arange(batch_size))) / 2
    torch.testing.assert_close(
        info_nce_loss(anchor, positive, negatives, temperature=0.1, symmetric=symmetric), expected
    )


def test_disabling_in_batch_uses_only_row_negatives():
    anchor, positive, negatives = torch.randn(5, 8), torch.randn(5, 8), torch.randn(5, 3, 8)
    row_losses = [info_nce_loss(anchor[[i]], positive[[i]], negatives[[i]]) for i in range(5)]
    torch.testing.assert_close(
        info_nce_loss(anchor, positive, negatives, in_batch=False), torch.stack(row_losses).mean()
    )


def test_info_nce_computes_in_float32_under_autocast():
    anchor, positive = torch.randn(2, 6, 8).bfloat16()
    with torch.autocast("cpu"):
        actual = info_nce_loss(anchor, positive)
    assert torch.equal(actual, info_nce_loss(anchor.float(), positive.float()))


def test_tiled_loss_does_not_save_full_similarity_matrix(monkeypatch):
    monkeypatch.setattr(info_nce, "MAX_TILE_ELEMENTS", 4096)
    anchor, positive, sizes = torch.randn(512, 4, requires_grad=True), torch.randn(512, 4), {}

    def record_size(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        info_nce_loss(anchor, positive)
    assert sum(sizes.values()) < 512 * 512 * 4 / 8


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([(4, 8), (3, 8)], {}, r"\[B, D\]"),
        ([(4, 8), (4, 8), (4, 8)], {}, r"\[B, N, D\]"),
        ([(4, 8), (4, 8)], {"temperature": 0}, "temperature"),
        ([(4, 8), (4, 8)], {"in_batch": False}, "no negatives"),
        ([(4, 8), (4, 8), (4, 1, 8)], {"in_batch": False, "symmetric": True}, "needs in_batch"),
    ],
)
def test_invalid_argument_error_names_argument(arguments, options, message):
    with pytest.raises(ContrastiveError, match=message):
        info_nce_loss(*map(torch.randn, arguments), **options)


def compute_batch_loss(embed, batch, **options):
    anchor, positive = embed(batch["anchor"]), embed(batch["positive"])
    negatives = embed(batch["negative"]).unflatten(0, (len(anchor), -1)) if "negative" in batch else None
    return info_nce_loss(anchor, positive, negatives, pairing=batch["pairing"], **options)


def create_mean_pooling_encoder(model):
    def embed(inputs):
        mask = inputs["attention_mask"][..., None]
        return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    return embed


@given(st.integers(0, 10**6), st.integers(4, 10), st.booleans(), st.sampled_from(["", "ba "]))
def test_collator_masks_match_reference(tokenizer, seed, batch_size, symmetric, prompt):
    model, rows = tiny.create_model(num_hidden_layers=1), tiny.create_rows_with_duplicates(batch_size, seed)
    batch = ContrastiveDataCollator(tokenizer, query_prompt=prompt)(rows)
    expected = reference.compute_loss(model, tokenizer, rows, symmetric=symmetric, query_prompt=prompt)
    torch.testing.assert_close(
        compute_batch_loss(create_mean_pooling_encoder(model), batch, symmetric=symmetric),
        expected,
        atol=1e-5,
        rtol=1e-4,
    )


def test_row_negatives_exclude_padding_duplicates_and_known_positives(tokenizer):
    model, rows = tiny.create_model(), tiny.create_rows_with_duplicates(16)
    expected = torch.stack([reference.compute_loss(model, tokenizer, [row], rows) for row in rows]).mean()
    actual = compute_batch_loss(
        create_mean_pooling_encoder(model), ContrastiveDataCollator(tokenizer)(rows), in_batch=False
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("packed", [False, True])
def test_collator_and_loss_train_in_custom_loop(tokenizer, packed):
    model = tiny.create_model().train()
    embed = Embedder(model, tokenizer).embed if packed else create_mean_pooling_encoder(model)
    loader = DataLoader(tiny.create_translations(64), batch_size=16, collate_fn=ContrastiveDataCollator(tokenizer))
    optimizer, loss_history = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for batch in [*loader] * 6:
        (loss := compute_batch_loss(embed, batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss_history.append(loss.item())
    assert loss_history[-1] < loss_history[0] / 4
