"""`encode` overlaps tokenization, the model and the copy to the host."""

import numpy as np
import pytest
import tiny

from hf_contrastive import ContrastiveError, Embedder, embedder


def test_pipelined_batches_match_single_text_calls(monkeypatch, tokenizer):
    monkeypatch.setattr(embedder, "_BATCH_SIZE", 3)
    model, texts = Embedder(tiny.create_model(), tokenizer), [row["anchor"] for row in tiny.create_triplets(11)]
    np.testing.assert_allclose(model.encode(texts), [model.encode(text) for text in texts], atol=1e-5)
    with pytest.raises(ContrastiveError, match="characters"):
        model.encode([*texts, "a" * 1_000_001])
