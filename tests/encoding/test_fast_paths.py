"""Optimized encoding paths, compared with the reference gradient."""

import pytest
import reference
import runs
import tiny
import torch
from peft import LoraConfig, get_peft_model

from hf_contrastive import Embedder
from hf_contrastive.attention import varlen
from hf_contrastive.attention.layout import PackedLayout
from hf_contrastive.encoding import backends
from hf_contrastive.encoding import memory_budget as budget
from hf_contrastive.kernels import lora, matmul, recompute
from hf_contrastive.kernels.dropout import apply_dropout

ROWS = tiny.create_rows_with_duplicates(16)


def compute_gradient_error(actual, model, tokenizer, **options):
    return reference.compute_relative_error(actual, reference.compute_gradient(model, tokenizer, ROWS, **options))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", tiny.PACKED_FAMILIES)
def test_last_layer_pruning_preserves_gradients(tmp_path, tokenizer, monkeypatch, family, checkpointing):
    monkeypatch.setattr(budget, "get_preferred_chunk_tokens", lambda device: 64)
    model, pooling = tiny.create_model(family), "last" if family in ("qwen2", "qwen3", "llama") else "cls"
    assert len(Embedder(model, tokenizer, pooling=pooling).encoder.backend.pruning.linear_names) in (3, 4)
    (actual,) = runs.record_gradients(tmp_path, ROWS, model, pooling=pooling, activation_checkpointing=checkpointing)
    assert compute_gradient_error(actual, model, tokenizer, pooling=pooling) < 1e-4
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_shared_input_casts_match_autocast_accuracy(tmp_path, tokenizer, monkeypatch, family, use_lora):
    monkeypatch.setattr(budget, "get_preferred_chunk_tokens", lambda device: 64)

    def create_model():
        model = tiny.create_model(family)
        if use_lora:
            return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        return model

    (actual,) = runs.record_gradients(tmp_path, ROWS, create_model(), pooling="last", bf16=True, temperature=1.0)
    with torch.autocast("cpu", torch.bfloat16):
        baseline = reference.compute_gradient(create_model(), tokenizer, ROWS, pooling="last", temperature=1.0)
    errors = [
        compute_gradient_error(gradient, create_model(), tokenizer, pooling="last", temperature=1.0)
        for gradient in (actual, baseline)
    ]
    assert errors[0] < 1.5 * errors[1] < 0.2


@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize("family", ["bert", "modernbert", "llama"])
def test_input_recomputation_saves_memory_and_preserves_gradients(tmp_path, monkeypatch, family, use_lora):
    def run_step():
        model = tiny.create_model(family)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
        if use_lora:
            model = get_peft_model(model, config)
        for name, weight in model.named_parameters():
            if "norm" in name.lower():
                weight.data.uniform_(0.5, 1.5)
        (actual,) = runs.record_gradients(tmp_path, ROWS, model, pooling="mean")
        encoder = Embedder(model, tiny.create_tokenizer()).encoder
        return actual, budget.MemoryCosts.measure_model(model, encoder.encode_probe, True, 8).token_bytes

    actual, actual_bytes = run_step()
    monkeypatch.setattr(recompute.RecomputedInput, "from_tensor", lambda states, dtype: None)
    expected, baseline_bytes = run_step()
    assert reference.compute_relative_error(actual, expected) < 1e-5
    assert actual_bytes < 0.95 * baseline_bytes


def test_input_recomputation_skips_modified_and_offloaded_tensors():
    def create_recomputed_input(edit):
        edit(states := torch.nn.functional.gelu(torch.randn(3, 4, requires_grad=True)))
        return recompute.RecomputedInput.from_tensor(states, torch.float32)

    assert create_recomputed_input(lambda states: None)
    assert not create_recomputed_input(lambda states: states.detach()[0].mul_(2))
    assert not create_recomputed_input(lambda states: states.data.mul_(2))
    with torch.autograd.graph.save_on_cpu():
        assert not create_recomputed_input(lambda states: None)


@pytest.mark.parametrize("hook_type", ["no_grad call", "in-place edit", "untracked edit"])
def test_hooks_on_layer_inputs_preserve_gradients(tmp_path, tokenizer, hook_type, monkeypatch):
    monkeypatch.setattr("hf_contrastive.trainer.check_savable", lambda embedder: None)  # Hooks cannot be saved.
    model = tiny.create_model()
    attention, intermediate = model.encoder.layer[0].attention.self, model.encoder.layer[0].intermediate

    def run_hook(module, args, *output):
        if hook_type == "no_grad call":
            with torch.no_grad():
                module.query(args[0])
        elif hook_type == "in-place edit":
            args[0].mul_(2)
        else:
            output[0].data.clamp_(max=1.0)

    if hook_type == "untracked edit":
        intermediate.register_forward_hook(run_hook)
    else:
        attention.query.requires_grad_(False)
        (attention if hook_type == "no_grad call" else attention.key).register_forward_pre_hook(run_hook)
    (actual,) = runs.record_gradients(tmp_path, ROWS, model, pooling="mean")
    assert compute_gradient_error(actual, model, tokenizer) < 1e-4


@pytest.mark.parametrize(("family", "pooling"), [("bert", "cls"), ("llama", "last")])
def test_training_works_after_encoding_in_inference_mode(tmp_path, tokenizer, family, pooling):
    embedder, texts = Embedder(tiny.create_model(family), tokenizer, pooling=pooling), [row["anchor"] for row in ROWS]
    with torch.inference_mode():
        actual = embedder.encode(texts)
    torch.testing.assert_close(actual, embedder.encode(texts))
    (gradient,) = runs.record_gradients(tmp_path, ROWS, embedder.model, pooling=pooling)
    assert compute_gradient_error(gradient, embedder.model, tokenizer, pooling=pooling) < 1e-4


@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("roberta", "cls"), ("llama", "last")])
def test_chunk_padding_preserves_gradients(tmp_path, tokenizer, family, pooling):
    rows, sizes, model = tiny.create_rows_with_duplicates(96), [], tiny.create_model(family)
    with model.register_forward_hook(lambda _, __, output: sizes.append(output[0].shape[1])):
        (actual,) = runs.record_gradients(tmp_path, rows, model, pooling=pooling, per_device_train_batch_size=96)
    assert max(sizes) > 1024 and max(sizes) % 64 == 0
    assert (
        reference.compute_relative_error(actual, reference.compute_gradient(model, tokenizer, rows, pooling=pooling))
        < 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_emulated_half_matmul_matches_torch(monkeypatch, dtype):
    def compute_outputs_and_gradients():
        torch.manual_seed(0)
        inputs = left, right, bias = [
            torch.randn(*size).to(dtype).requires_grad_() for size in ((9, 70), (70, 9), (9,))
        ]
        outputs = [
            torch.addmm(bias, left, right),
            (left @ right).addmm_(left, right, alpha=2),
            left[None] @ right[None],
        ]
        return outputs, [torch.autograd.grad(output.sum(), inputs[:2]) for output in outputs]

    expected = compute_outputs_and_gradients()
    monkeypatch.setattr(matmul, "is_emulated", lambda candidate: candidate == dtype)
    with matmul.emulate_half_matmul({dtype}), torch.profiler.profile(record_shapes=True) as profile:
        actual = compute_outputs_and_gradients()
    torch.testing.assert_close(actual, expected)
    assert any(event.name == "aten::addmm_" and event.input_dtypes[0] == "float" for event in profile.events())


def test_onednn_matmul_is_exact_and_restores_precision_flag(monkeypatch):
    backend, (left, right) = torch.backends.mkldnn.matmul, torch.randn(2, 300, 300)
    with matmul.accelerate_float32_matmul(True):
        torch.testing.assert_close(left @ right, (left.double() @ right.double()).float(), atol=1e-4, rtol=1e-5)
    monkeypatch.setattr(matmul, "_is_faster_and_exact", lambda: True)
    before = backend.fp32_precision
    with pytest.raises(KeyError), matmul.accelerate_float32_matmul(True):
        with matmul.accelerate_float32_matmul(False):
            assert backend.fp32_precision == before
        assert backend.fp32_precision == "bf16"
        raise KeyError
    assert backend.fp32_precision == before
    with torch.backends.flags(fp32_precision="tf32"), matmul.accelerate_float32_matmul(True):
        assert backend.fp32_precision == "bf16"
    assert backend.fp32_precision == before


@pytest.mark.parametrize("probability", [0.0, 0.3])
def test_fused_lora_matches_peft_with_same_dropout_mask(monkeypatch, probability):
    config = LoraConfig(target_modules=["query"], lora_alpha=20, lora_dropout=probability, init_lora_weights=False)
    layer = get_peft_model(tiny.create_model(), config).double().train().encoder.layer[0].attention.self.query
    states, grad_output = torch.randn(2, 9, 32, dtype=torch.double)
    inputs = [states.requires_grad_(), layer.lora_A.default.weight, layer.lora_B.default.weight]
    assert lora.is_plain_lora(layer)
    torch.manual_seed(0)
    actual = lora.apply_lora_linear(layer, states)
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Dropout, "forward", apply_dropout)
        expected = layer(states)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, inputs, grad_output)) for out in (actual, expected)))
    layer.lora_A.default.register_forward_hook(print)
    assert not lora.is_plain_lora(layer)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_lora_variants_are_not_fused(options):
    model = get_peft_model(tiny.create_model(), LoraConfig(target_modules=["query"], **options))
    assert not lora.is_plain_lora(model.encoder.layer[0].attention.self.query)


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen2"])
def test_varlen_attention_gradient_matches_reference(tmp_path, tokenizer, monkeypatch, cuda_operators, family):
    """In float32, sliding-window layers use the fallback implementation."""
    calls, efficient = [], varlen.VARLEN_KERNELS["efficient"]
    monkeypatch.setattr(backends, "PackedLayout", lambda lengths, device, *_: PackedLayout(lengths, device, False))

    def record_call(*arguments):
        calls.append(arguments[3].token_count)
        return efficient(*arguments)

    monkeypatch.setitem(varlen.VARLEN_KERNELS, "efficient", record_call)
    (actual,) = runs.record_gradients(
        tmp_path, ROWS, tiny.create_model(family), pooling="mean", max_tokens_per_chunk=100
    )
    assert compute_gradient_error(actual, tiny.create_model(family), tokenizer) < 1e-4
    assert max(calls) > 50  # more tokens than the kernel verification uses
