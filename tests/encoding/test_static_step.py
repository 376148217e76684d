"""The static-shape step and its replay. On a CPU, the graphs are recorded by `fake_graphs`."""

from contextlib import nullcontext

import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from fake_graphs import FakeRecorder
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import TrainerCallback

from hf_contrastive import ContrastiveTrainer
from hf_contrastive.attention import packed
from hf_contrastive.encoding import cuda_graphs, encoder, memory_budget, patches
from hf_contrastive.encoding.chunking import get_max_unpadded_tokens, pad_to_bucket
from hf_contrastive.ragged import Ragged

ROWS = tiny.create_rows_with_duplicates(16)
TRIPLETS = tiny.create_triplets(64)
POOLINGS = {"bert": "cls", "roberta": "cls", "qwen3": "last", "llama": "last"}


def create_model(family, use_lora=False, dropout=0.0):
    model = tiny.create_model(family, dropout)
    if use_lora:
        return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    return model


@pytest.fixture
def fake_graphs(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "CudaRecorder", FakeRecorder)
    monkeypatch.setattr(FakeRecorder, "replay_count", 0)
    monkeypatch.setattr(patches, "MIN_HIDDEN_SIZE", 64)  # The CPU-only patches read tensor values.


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80), st.integers(16, 9000))
def test_bucket_padding_preserves_texts_and_limits(lengths, max_tokens):
    texts = Ragged.from_lengths(np.arange(sum(lengths)), np.array(lengths))
    padded = pad_to_bucket(texts)
    assert padded.lengths[: len(lengths)].tolist() == lengths and padded.lengths.max() == max(lengths)
    assert np.array_equal(padded.values[: sum(lengths)], texts.values)
    assert sum(lengths) < len(padded.values) == padded.lengths.sum()
    assert (len(padded.values) <= max_tokens) == (sum(lengths) <= get_max_unpadded_tokens(max_tokens))


@pytest.mark.parametrize("text_count", [64, 192, 384, 1000])
def test_run_needs_few_buckets_and_little_filler(text_count):
    batches = np.random.default_rng(0).gamma(3, 7, (300, text_count)).astype(int) + 3
    padded = [pad_to_bucket(Ragged.from_lengths(np.zeros(lengths.sum(), int), lengths)) for lengths in batches]
    assert sum(len(texts.values) for texts in padded) < 1.05 * batches.sum()
    assert len({(len(texts.values), len(texts)) for texts in padded}) <= 8


@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize("family", tiny.PACKED_FAMILIES)
def test_bucketed_step_gradient_matches_reference(tmp_path, tokenizer, caplog, family, use_lora):
    model, pooling, sizes = create_model(family, use_lora), POOLINGS.get(family, "mean"), []
    options = {"pooling": pooling, "max_tokens_per_chunk": 64 if use_lora else None}

    def record_size(module, args, output):
        if module.training:
            sizes.append(args[0].numel())

    with model.get_input_embeddings().register_forward_hook(record_size):
        (actual,) = runs.record_gradients(tmp_path, ROWS, model, cuda_graphs=True, **options)
    assert sizes[-1] % 8 == 0 and "Not using CUDA graphs" in caplog.text
    expected = reference.compute_gradient(model, tokenizer, ROWS, pooling=pooling)
    assert reference.compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "use_lora", "max_tokens"),
    [("bert", False, None), ("roberta", False, 64), ("modernbert", False, None), ("qwen3", True, 64)],
)
def test_replayed_trace_gives_reference_gradients_on_other_batches(
    tmp_path, tokenizer, caplog, fake_graphs, family, use_lora, max_tokens
):
    model, pooling = create_model(family, use_lora), POOLINGS.get(family, "mean")
    options = {"per_device_train_batch_size": 4, "max_tokens_per_chunk": max_tokens, "pooling": pooling}
    gradients = runs.record_gradients(tmp_path, TRIPLETS, model, cuda_graphs=True, **options)
    assert "Not using" not in caplog.text and FakeRecorder.replay_count > 20
    for step, actual in enumerate(gradients):
        expected = reference.compute_gradient(model, tokenizer, TRIPLETS[4 * step : 4 * step + 4], pooling=pooling)
        assert reference.compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"bf16": True}, {"fp16": True, "fp16_initial_scale": 64, "pooling": "cls"}, {"max_tokens_per_chunk": None}],
    ids=str,
)
def test_replay_with_dropout_equals_eager_step_and_resumes_exactly(tmp_path, monkeypatch, caplog, fake_graphs, options):
    monkeypatch.setattr(memory_budget, "get_preferred_chunk_tokens", lambda device: 64)  # Several chunks are retained.
    options = {"max_tokens_per_chunk": 64, "per_device_train_batch_size": 8, "learning_rate": 1e-3} | options

    def train_model(checkpoint=None, **saving):
        model = create_model("bert", dropout=0.2)
        runs.create_trainer(tmp_path, TRIPLETS[:40], model, cuda_graphs=True, **options, **saving).train(checkpoint)
        return runs.flatten_weights(model)

    replayed = train_model(save_strategy="steps", save_steps=3)
    assert "Not using" not in caplog.text and FakeRecorder.replay_count > 8
    assert torch.equal(train_model(tmp_path / "checkpoint-3"), replayed)
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 0)
    assert torch.equal(train_model(), replayed)


@pytest.mark.parametrize(("failure", "reason"), [("mismatch", "first replay differs"), ("error", "capture failed")])
def test_failed_capture_continues_eagerly_with_reason(
    tmp_path, tokenizer, monkeypatch, caplog, fake_graphs, failure, reason
):
    def replay_graph(self, calls):
        if failure == "error":
            raise RuntimeError("capture failed")

    monkeypatch.setattr(FakeRecorder, "replay_graph", replay_graph)
    gradients = runs.record_gradients(tmp_path, ROWS, cuda_graphs=True, max_tokens_per_chunk=64, num_train_epochs=2)
    assert caplog.text.count("Not using CUDA graphs") == 1 and reason in caplog.text
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS)
    assert all(reference.compute_relative_error(actual, expected) < 1e-4 for actual in gradients)


def test_unfreezing_weights_recaptures_graphs(tmp_path, tokenizer, fake_graphs):
    class Unfreezer(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.embeddings.requires_grad_(state.global_step >= 3)

    options = {"cuda_graphs": True, "num_train_epochs": 6, "trainer_kwargs": {"callbacks": [Unfreezer()]}}
    actual = runs.record_gradients(tmp_path, ROWS, **options)[-1]
    assert FakeRecorder.replay_count == 2 * (2 + 4)  # two first-replay checks, and two steps after each
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS)
    assert reference.compute_relative_error(actual, expected) < 1e-4


def test_replacing_weight_recaptures_graphs(tmp_path, tokenizer, fake_graphs):
    model = tiny.create_model()

    class Replacer(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                layer = model.encoder.layer[0].output.dense
                layer.weight = torch.nn.Parameter(layer.weight.detach() * 2)

    options = {"cuda_graphs": True, "num_train_epochs": 6, "trainer_kwargs": {"callbacks": [Replacer()]}}
    actual = runs.record_gradients(tmp_path, ROWS, model, **options)[-1]
    assert reference.compute_relative_error(actual, reference.compute_gradient(model, tokenizer, ROWS)) < 1e-4


def test_two_encodings_before_one_backward_pass_stay_correct(tmp_path, tokenizer, monkeypatch, fake_graphs):
    def compute_loss(self, model, inputs, **kwargs):
        return sum(weight * self.loss(self.compute_embeddings(model, inputs)) for weight in (0.25, 0.75))

    monkeypatch.setattr(ContrastiveTrainer, "compute_loss", compute_loss)
    actual = runs.record_gradients(tmp_path, ROWS, cuda_graphs=True, num_train_epochs=3)[-1]
    expected = reference.compute_gradient(tiny.create_model(), tokenizer, ROWS)
    assert FakeRecorder.replay_count and reference.compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
@pytest.mark.parametrize("device", [torch.device("cuda:0"), torch.device("meta")], ids=str)
def test_step_on_fake_tensors_reads_nothing_from_device(tmp_path, monkeypatch, family, device):
    """These tensors have no values, so any read or data-dependent shape raises.

    Autograd's engine needs a driver even for fake CUDA tensors, so the backward pass runs on the meta device.
    """
    options = {"symmetric": True, "same_side_negatives": True, "matryoshka_dims": [8], "distillation_weight": 1.0}
    model, pooling = create_model(family, dropout=0.1), POOLINGS.get(family, "mean")
    trainer = runs.create_trainer(tmp_path, tiny.add_teacher_scores(ROWS), model, pooling=pooling, **options)
    loader, step_encoder = trainer.get_train_dataloader(), trainer.embedder.encoder
    texts, pair_indices = next(iter(torch.utils.data.DataLoader.__iter__(loader)))[1:]
    step_encoder.planner.max_tokens = 64
    step_encoder.planner.plan_chunks(texts, step_encoder.backend)
    budget = step_encoder.planner.budget
    # These need a driver, or do not support the meta device.
    monkeypatch.setattr(packed, "select_varlen_kernel", lambda *arguments: "flash")
    monkeypatch.setattr(encoder, "fork_rng", lambda *arguments: torch.random.fork_rng([]))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(encoder, "draw_seed", lambda: 0)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda device_type: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device_type=None: False)
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 0)
    with FakeTensorMode(allow_non_fake_inputs=True) if device.type == "cuda" else nullcontext():
        for module in model.train().modules():
            for tensors in (module._parameters, module._buffers):
                for name, value in tensors.items():
                    if value is not None:
                        dtype = torch.bfloat16 if value.is_floating_point() else value.dtype
                        tensors[name] = torch.empty(
                            value.shape, dtype=dtype, device=device, requires_grad=value.requires_grad
                        )
        with step_encoder.prepare_run(cuda_graphs=True):
            step_encoder.planner.budget = budget
            inputs = {"step_inputs": step_encoder.prepare_step(texts), "pair_indices": pair_indices.to(device)}
            loss = trainer.compute_loss(model, inputs | {"dataset_name": ""})
            if device.type == "meta":
                loss.backward()
                assert model.get_input_embeddings().weight.grad.is_meta
    assert len(inputs["step_inputs"].chunks) > 1 and loss.device == device and loss.requires_grad
