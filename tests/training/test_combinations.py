"""Pairwise option coverage: each combination trains, saves and reloads to the same embeddings, or is rejected."""

import random
from itertools import combinations

import numpy as np
import pytest
import runs
import tiny
from datasets import Dataset

from hf_contrastive import ContrastiveError, Embedder, load_data

TRIPLETS = tiny.create_triplets(16)
PAIRS = [{"sentence1": row["anchor"], "sentence2": row["positive"]} for row in TRIPLETS]
LAYOUTS = {
    "pairs": PAIRS,
    "triplets": TRIPLETS,
    "lists": tiny.create_rows_with_duplicates(16),
    "teacher-scores": tiny.add_teacher_scores(
        [row | {column: [row[column]] for column in ("positive", "negative")} for row in TRIPLETS]
    ),
    "single-texts": [{"text": row["anchor"]} for row in TRIPLETS],
    "classes": [{"text": row["anchor"], "label": "abcd"[index % 4]} for index, row in enumerate(TRIPLETS)],
    "scored": [pair | {"score": index % 5} for index, pair in enumerate(PAIRS)],
    "binary": [pair | {"label": index % 2} for index, pair in enumerate(PAIRS)],
}
OPTIONS = {
    "pooling": {name: {"pooling": name} for name in ("cls", "mean", "last")},
    "objective": {
        "infonce": {},
        "symmetric": {"symmetric": True},
        "same-side": {"same_side_negatives": True},
        "matryoshka": {"matryoshka_dims": [8]},
        "distilled": {"distillation_weight": 1.0},
        "head": {"mlp_head": True},
    },
    "negatives": {
        "in-batch": {},
        "sampled": {"negatives_per_anchor": 1},
        "mined": {"mine_negatives": 1},
        "bank": {"memory_bank_size": 16, "memory_bank_max_drift": 100.0},
        "clustered": {"cluster_batches": True},
    },
    "lora": {"full": {}, "lora": {"use_peft": True}},
    "chunking": {"unchunked": {}, "chunked": {"max_tokens_per_chunk": 48}},
    "accumulation": {"unaccumulated": {}, "accumulated": {"gradient_accumulation_steps": 2}},
    "precision": {"float32": {}, "bf16": {"bf16": True}, "fp16": {"fp16": True, "fp16_initial_scale": 16}},
    "streaming": {"loaded": {}, "streamed": {}},
}
FACTORS = [list(LAYOUTS), *map(list, OPTIONS.values())]
EXPECTED_ERRORS = {
    **{("scored", name): "Scored pairs have no negatives" for name in ("sampled", "mined", "bank", "same-side")},
    **{(layout, "distilled"): "needs teacher scores" for layout in LAYOUTS if layout != "teacher-scores"},
    **{(name, "streamed"): "Load the data with load_data" for name in ("mined", "bank", "clustered")},
    **{
        (layout, "sampled", "streamed"): "no corpus to sample more"
        for layout in LAYOUTS
        if layout not in ("triplets", "teacher-scores", "scored")
    },
}


def get_expected_errors(combination):
    return [message for names, message in EXPECTED_ERRORS.items() if set(names) <= set(combination)]


def select_covering_combinations():
    """Greedily select valid combinations that cover all valid option pairs, plus one for each expected error."""
    rng = random.Random(0)
    candidates = [tuple(map(rng.choice, FACTORS)) for _ in range(3000)]
    pairs = {
        combination: set(combinations(combination, 2))
        for combination in candidates
        if not get_expected_errors(combination)
    }
    selected, uncovered = [], set().union(*pairs.values())
    while uncovered:
        selected.append(max(pairs, key=lambda combination: len(pairs[combination] & uncovered)))
        uncovered -= pairs[selected[-1]]
    return selected + [
        next(c for c in candidates if set(names) <= set(c) and len(get_expected_errors(c)) == 1)
        for names in EXPECTED_ERRORS
    ]


COMBINATIONS = select_covering_combinations()


def test_combinations_cover_every_option_pair():
    covered = {pair for combination in COMBINATIONS for pair in combinations(combination, 2)}
    assert covered == {(a, b) for first, second in combinations(FACTORS, 2) for a in first for b in second}


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    return {name: tiny.save_model(tmp_path_factory.mktemp(name), name, dropout=0.1) for name in ("bert", "llama")}


@pytest.mark.parametrize("combination", COMBINATIONS, ids=" ".join)
def test_combination_trains_and_reloads_or_is_rejected(tmp_path, model_directories, combination):
    layout, *names = combination
    options = {"per_device_train_batch_size": 4, "max_steps": 2, "learning_rate": 1e-2}
    for levels, name in zip(OPTIONS.values(), names, strict=True):
        options |= levels[name]
    model_directory, rows = model_directories["llama" if "last" in names else "bert"], LAYOUTS[layout]
    data = Dataset.from_list(rows).to_iterable_dataset() if "streamed" in names else load_data(rows)
    if errors := get_expected_errors(combination):
        with pytest.raises(ContrastiveError, match=errors[0]):
            runs.create_trainer(tmp_path, data, model_directory, **options)
        return

    trainer, texts = (
        runs.create_trainer(tmp_path, data, model_directory, **options),
        [row["negative"] for row in TRIPLETS],
    )
    before = trainer.embedder.encode(texts)
    trainer.train()
    trainer.save_model()
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)  # Compare in float32.
    after = trainer.embedder.encode(texts)
    assert abs(after - before).max() > 1e-2
    np.testing.assert_allclose(Embedder.from_pretrained(tmp_path, device="cpu").encode(texts), after, atol=1e-5)
