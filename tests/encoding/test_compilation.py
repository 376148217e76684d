"""`torch_compile` compiles each kind of layer once, without a graph break."""

from functools import partial

import pytest
import reference
import runs
import tiny
import torch
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback

from hf_contrastive import ContrastiveError, Embedder
from hf_contrastive.attention import varlen
from hf_contrastive.encoding.backends import create_probe_texts

ROWS = tiny.create_triplets(80)
COMPILED = {"torch_compile": True, "torch_compile_backend": "aot_eager", "per_device_train_batch_size": 4}


@pytest.fixture
def graph_counts(monkeypatch):
    """Compile with `fullgraph=True`, and record the number of compiled graphs after each step."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True))
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()

    class GraphCounter(list, TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            self.append(counters["stats"]["unique_graphs"])

    return GraphCounter()


# ModernBERT's first layer has no norm, and it alternates global and sliding-window attention.
@pytest.mark.parametrize(
    ("family", "pooling", "layer_kinds"), [("bert", "cls", 1), ("modernbert", "mean", 2), ("qwen3", "last", 1)]
)
def test_layers_compile_once_over_twenty_batches(tmp_path, tokenizer, graph_counts, family, pooling, layer_kinds):
    model = tiny.create_model(family)
    if family == "qwen3":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    options = {"pooling": pooling, "trainer_kwargs": {"callbacks": [graph_counts], "eval_dataset": ROWS[:12]}}
    gradients = runs.record_gradients(
        tmp_path, ROWS, model, eval_strategy="steps", eval_steps=10, **options, **COMPILED
    )
    assert graph_counts == [layer_kinds] * 20
    expected = reference.compute_gradient(model, tokenizer, ROWS[76:], pooling=pooling)
    assert reference.compute_relative_error(gradients[-1], expected) < 1e-4


def test_compiled_gradient_cache_reproduces_dropout(tmp_path, graph_counts):
    model = tiny.create_model(dropout=0.3)
    options = {"max_tokens_per_chunk": 40, "cuda_graphs": True, "trainer_kwargs": {"callbacks": [graph_counts]}}
    outputs = [states for _, states in runs.record_forward_passes(tmp_path, ROWS[:4], model, **options, **COMPILED)]
    recomputed_count = len(outputs) // 2
    assert recomputed_count > 1 and graph_counts == [1]
    torch.testing.assert_close(outputs[:recomputed_count], outputs[:recomputed_count:-1], rtol=0, atol=0)


def test_compile_mode_that_records_graphs_is_rejected(tmp_path):
    with pytest.raises(ContrastiveError, match="torch_compile_mode"):
        runs.create_trainer(tmp_path, ROWS, cuda_graphs=True, torch_compile_mode="reduce-overhead")


@pytest.mark.parametrize(("family", "dropout", "kernel"), [("bert", 0.1, "flash"), ("qwen3", 0.0, "varlen_attn")])
def test_gpu_attention_compiles_once_for_all_lengths(monkeypatch, graph_counts, family, dropout, kernel):
    """The meta device takes the accelerator's code path, and checks shapes without computing values."""
    model = tiny.create_model(family, dropout, max_position_embeddings=600, num_hidden_layers=1)
    step_encoder = Embedder(model, tiny.create_tokenizer(), pooling="mean").encoder
    backend = step_encoder.backend
    monkeypatch.setattr(varlen, "find_correct_kernel", lambda *arguments: (kernel, ""))
    model.to("meta", torch.bfloat16).train()
    with step_encoder.prepare_run({"backend": "aot_eager"}), step_encoder.activate_model(backend, 1):
        for lengths in ([5, 9, 130], [7] * 8 + [140], [300, 4, 200]):
            chunk = backend.create_chunk(model, create_probe_texts(model, lengths))
            chunk.compute_hidden_states(model).sum().backward()
            graph_counts.on_step_end()
    assert graph_counts == [1, 1, 1]


def test_precompiled_model_is_not_patched(tmp_path, tokenizer):
    model, patched = tiny.create_model(), []
    model.pooler.compile(backend="eager")

    class Inspector(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            patched.append(any("forward" in vars(module) for module in model.modules()))

    (actual,) = runs.record_gradients(tmp_path, ROWS[:8], model, trainer_kwargs={"callbacks": [Inspector()]})
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS[:8])
    assert patched == [False] and reference.compute_relative_error(actual, expected) < 1e-4
