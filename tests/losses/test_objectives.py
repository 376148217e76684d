"""Loss options and the memory bank, compared with the reference loss and sentence-transformers."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from safetensors import safe_open
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

from hf_contrastive import ContrastiveError, Embedder, EmbeddingBatch
from hf_contrastive.losses import info_nce
from hf_contrastive.losses.memory_bank import MemoryBank
from hf_contrastive.losses.mlp_head import MLPHead

ROWS = tiny.add_teacher_scores(tiny.create_rows_with_duplicates(37))
LOSS_OPTIONS = [
    {"same_side_negatives": True},
    {"matryoshka_dims": [16, 4]},
    {"distillation_weight": 0.7, "teacher_temperature": 2.0},
    {"mlp_head": True},
    {"memory_bank_size": 500, "hard_ratio": 0.2},
]
COMBINED_OPTIONS = {"symmetric": True, "query_prompt": "ba: "} | {
    name: value for options in LOSS_OPTIONS for name, value in options.items()
}
SPLITS = [
    {"per_device_train_batch_size": 16},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_tokens_per_chunk": 40},
]


@pytest.mark.parametrize("split", SPLITS, ids=["unchunked", "chunked"])
@pytest.mark.parametrize(
    "options",
    [*LOSS_OPTIONS, COMBINED_OPTIONS],
    ids=lambda options: "all" if options is COMBINED_OPTIONS else next(iter(options)),
)
def test_loss_option_gradient_matches_reference(tmp_path, tokenizer, monkeypatch, options, split):
    if "max_tokens_per_chunk" in split:
        monkeypatch.setattr(info_nce, "MAX_TILE_ELEMENTS", 200)
    gradients = runs.record_gradients(tmp_path, ROWS, **options, **split)
    reference_options = {name: value for name, value in options.items() if name not in ("mlp_head", "memory_bank_size")}
    for actual, start in zip(gradients, (0, 16, 32), strict=True):
        reference_options["head"] = MLPHead(32, 42) if "mlp_head" in options else None
        reference_options["bank"] = reference.list_candidates(ROWS[:start]) if "memory_bank_size" in options else ()
        expected = reference.compute_gradient(
            tiny.create_model(), tokenizer, ROWS[start : start + 16], ROWS, **reference_options
        )
        assert reference.compute_relative_error(actual, expected) < 1e-4


def test_loss_options_match_sentence_transformers(tmp_path):
    rows = tiny.add_teacher_scores(
        [{k: v if k == "anchor" else [v] for k, v in row.items()} for row in tiny.create_triplets(12)]
    )
    model_directory = tiny.save_model(tmp_path / "base")
    baseline = SentenceTransformer(model_directory).eval()
    ranking_loss = losses.MultipleNegativesRankingLoss(baseline)

    def compute_expected(loss):
        columns = [[row["anchor"] for row in rows], *([row[s][0] for row in rows] for s in ("positive", "negative"))]
        labels = torch.tensor([row["pos_scores"] + row["neg_scores"] for row in rows])
        return loss([baseline.preprocess(texts) for texts in columns], labels).item()

    def compute_actual(**options):
        return runs.create_trainer(tmp_path, rows, model_directory, learning_rate=0.0, **options).train().training_loss

    directions = ("query_to_doc", "query_to_query", "doc_to_doc")
    joint_loss = losses.MultipleNegativesRankingLoss(baseline, directions=directions)
    assert compute_actual(same_side_negatives=True) == pytest.approx(compute_expected(joint_loss), rel=1e-4)
    assert compute_actual(matryoshka_dims=[32, 8]) == pytest.approx(
        compute_expected(losses.MatryoshkaLoss(baseline, ranking_loss, [32, 8])), rel=1e-4
    )
    distillation_loss = losses.DistillKLDivLoss(baseline, lambda a, b: torch.cosine_similarity(a, b) / 0.05)
    assert compute_actual(distillation_weight=1.0) == pytest.approx(
        compute_expected(ranking_loss) + compute_expected(distillation_loss), rel=1e-4
    )


def test_mlp_head_is_trained_but_excluded_from_saved_model(tmp_path):
    trainer = runs.create_trainer(tmp_path, ROWS, mlp_head=True, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    assert trainer.loss.head.bias.abs().min() > 0 and trainer.loss.head.weight.grad is None
    with safe_open(tmp_path / "model.safetensors", "pt") as saved:
        assert set(saved.keys()) == set(tiny.create_model().state_dict())
    expected = reference.compute_embedding(
        trainer.model.eval(), tiny.create_tokenizer()("ba do")["input_ids"], "mean"
    ).detach()
    np.testing.assert_allclose(Embedder.from_pretrained(tmp_path).encode("ba do"), expected, atol=1e-5)


def test_gradient_clipping_includes_mlp_head(tmp_path):
    trainer = runs.create_trainer(tmp_path, ROWS[:8], mlp_head=True, optim="sgd", learning_rate=1.0, max_grad_norm=0.1)
    trainer.train()
    before = torch.cat([runs.flatten_weights(tiny.create_model()), runs.flatten_weights(MLPHead(32, 42))])
    update = torch.cat([runs.flatten_weights(trainer.model), runs.flatten_weights(trainer.loss.head)]) - before
    assert float(update.norm()) == pytest.approx(0.1, rel=1e-3)


def test_matryoshka_dims_apply_to_loading_encoding_and_evaluation(tmp_path, cli):
    trainer = runs.create_trainer(
        tmp_path / "out", ROWS, trainer_kwargs={"eval_dataset": tiny.create_triplets(30)}, matryoshka_dims=[8]
    )
    trainer.train()
    trainer.save_model()
    full_embeddings = Embedder.from_pretrained(tmp_path / "out").encode(["ba do", "fi"])
    expected = full_embeddings[:, :8] / np.linalg.norm(full_embeddings[:, :8], axis=1, keepdims=True)
    truncated_embedder = Embedder.from_pretrained(tmp_path / "out", truncate_dim=8)
    np.testing.assert_allclose(truncated_embedder.encode(["ba do", "fi"]), expected, atol=1e-6)
    np.testing.assert_allclose(trainer.embedder.encode(["ba do", "fi"], truncate_dim=8), expected, atol=1e-6)

    command = [
        "evaluate",
        "--model",
        tmp_path / "out",
        "--data",
        runs.write_jsonl(tmp_path / "d.jsonl", tiny.create_triplets(30)),
    ]
    score = f"{trainer.evaluate()['eval_ndcg@10_dim8']:.4f}"
    assert f"ndcg@10_dim8 {score}" in " ".join(cli(*command)[1].split())
    assert f"ndcg@10 {score}" in " ".join(cli(*command, "--truncate_dim", 8)[1].split())
    with pytest.raises(ContrastiveError, match="have 8 dimensions"):
        truncated_embedder.encode("ba", truncate_dim=9)


def test_memory_bank_is_fifo_queue_of_finite_embeddings():
    probe = torch.eye(3)
    unmasked = SimpleNamespace(to=lambda device: unmasked, get_mask=lambda rows, documents: False)
    bank = MemoryBank(torch.zeros(4, 3), 0.5, 0.1, 0, probe.clone, lambda rows, text_ids: unmasked)

    def run_step(bank, step, text_ids, dataset_index=0):
        """Return the (text ID, step) of each entry that the step is scored against."""
        pairs = SimpleNamespace(scores=None, anchor_rows=[], row_indices=[], dataset_index=dataset_index)
        pairs.candidate_ids = np.array(text_ids)
        pooled = torch.tensor([[text_id, step, torch.nan if text_id == 6 else 0.0] for text_id in text_ids])
        negatives = bank(EmbeddingBatch(pooled, pairs, step=step)).bank_negatives
        return dict(negatives.embeddings[~negatives.get_mask(slice(None)), :2].tolist()) if negatives else {}

    assert run_step(bank, 0, [1, 2]) == {}  # Empty slots are never scored.
    assert run_step(bank, 1, [3]) == {1: 0, 2: 0}
    assert run_step(bank, 2, [1, 4, 5]) == {2: 0, 3: 1}
    assert run_step(deepcopy(bank), 3, [99]) == {3: 1, 1: 2, 4: 2, 5: 2}
    assert run_step(deepcopy(bank), 3, [1, 3]) == {4: 2, 5: 2}
    assert run_step(deepcopy(bank), 3, [99], dataset_index=1) == {}
    probe.copy_(probe.flip(0))
    assert run_step(bank, 3, [6, 7]) == {}
    assert run_step(bank, 4, [99]) == {7: 3}


@pytest.mark.parametrize(("learning_rate", "expected_count"), [(1e-6, 16), (1e-2, 0)])
def test_memory_bank_supplies_negatives_only_at_low_drift(tmp_path, learning_rate, expected_count):
    options = {"per_device_train_batch_size": 8, "logging_steps": 1, "lr_scheduler_type": "constant"}
    trainer = runs.create_trainer(
        tmp_path, tiny.create_triplets(24), memory_bank_size=65536, learning_rate=learning_rate, **options
    )
    trainer.train()
    counts = [entry["bank_negatives_per_anchor"] for entry in trainer.state.log_history[:3]]
    assert counts == [0, expected_count, expected_count]


def test_memory_bank_is_unused_during_warmup(tmp_path):
    options = {"per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-7, "warmup_steps": 3}
    trainer = runs.create_trainer(tmp_path, tiny.create_triplets(16), memory_bank_size=99, **options)
    trainer.train()
    assert [entry["bank_negatives_per_anchor"] for entry in trainer.state.log_history[:4]] == [0, 0, 0, 8]


def test_memory_bank_excludes_anchor_class(tmp_path):
    rows = [
        {"text": row["anchor"], "label": "a" if index < 14 else "b"}
        for index, row in enumerate(tiny.create_triplets(16))
    ]
    options = {"per_device_train_batch_size": 4, "logging_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = runs.create_trainer(tmp_path, rows, memory_bank_size=99, learning_rate=0.0, **options)
    trainer.train()
    counts = [entry["bank_negatives_per_anchor"] for entry in trainer.state.log_history[:4]]
    assert counts[:3] == [0, 0, 0] and counts[3] > 0


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"hard_ratio": 1.0, "memory_bank_size": 9}, ROWS, "below 1"),
        ({"hard_ratio": 0.3}, ROWS, "no effect without memory_bank_size"),
        ({"cross_encoder": "x"}, ROWS, "no effect without mine_negatives"),
        ({"matryoshka_dims": [64]}, ROWS, "have 32 dimensions"),
        ({"distillation_weight": 1.0}, tiny.create_triplets(9), "needs teacher scores"),
        (
            {"distillation_weight": 1.0},
            [{"s1": "ba", "s2": w, "label": i % 2} for i, w in enumerate(tiny.WORDS)],
            "teacher",
        ),
        ({"memory_bank_size": 9}, [{"s1": "ba", "s2": w, "score": i / 7} for i, w in enumerate(tiny.WORDS)], "Scored"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inapplicable_option_is_rejected(tmp_path, options, rows, message):
    with pytest.raises(ContrastiveError, match=message):
        runs.create_trainer(tmp_path, rows, **options)
