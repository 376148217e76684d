import subprocess
import sys

import numpy as np
import pytest
import reference
import runs
import tiny
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import TrainerCallback

from hf_contrastive import Embedder
from hf_contrastive.attention import varlen
from hf_contrastive.attention.config import AttentionConfig
from hf_contrastive.encoding import cuda_graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ROWS = tiny.create_rows_with_duplicates(32)


@pytest.fixture(autouse=True)
def gpu_count(monkeypatch):
    count = torch.cuda.device_count()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return count


@pytest.mark.parametrize("family", [*tiny.PACKED_FAMILIES, "mpnet"])
def test_gpu_gradient_matches_reference(tmp_path, tokenizer, family):
    model = tiny.create_model(family)
    (actual,) = runs.record_gradients(tmp_path, ROWS, model, use_cpu=False, pooling="mean", max_tokens_per_chunk=80)
    assert model.device.type == "cuda"
    assert Embedder(model, tokenizer).encoder.backend.is_packed == (family != "mpnet")
    assert (
        reference.compute_relative_error(actual, reference.compute_gradient(tiny.create_model(family), tokenizer, ROWS))
        < 1e-4
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-2), ("bf16", 0.15)])
def test_gpu_half_precision_gradient_matches_reference(tmp_path, tokenizer, precision, tolerance):
    options = {precision: True, "use_cpu": False, "max_tokens_per_chunk": 80, "fp16_initial_scale": 256}
    (actual,) = runs.record_gradients(tmp_path, ROWS, **options)
    assert (
        reference.compute_relative_error(actual, reference.compute_gradient(tiny.create_model(), tokenizer, ROWS))
        < tolerance
    )


def test_gpu_gradient_cache_reproduces_dropout(tmp_path):
    passes = runs.record_forward_passes(
        tmp_path, ROWS, tiny.create_model(dropout=0.3), use_cpu=False, max_tokens_per_chunk=50
    )
    first_pass = [states for grad_enabled, states in passes if not grad_enabled]
    torch.testing.assert_close(
        first_pass, [states for grad_enabled, states in passes if grad_enabled][:0:-1], rtol=0, atol=1e-5
    )
    assert first_pass


def test_gpu_encoding_matches_cpu(bert_directory):
    texts = [row["anchor"] for row in ROWS]
    on_gpu, on_cpu = (Embedder.from_pretrained(bert_directory, device=name).encode(texts) for name in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)


def test_two_gpus_match_single_gpu_weights(tmp_path, cli, gpu_count):
    if gpu_count < 2:
        pytest.skip("needs two CUDA GPUs")
    train_command = runs.create_sgd_command(tmp_path, ROWS)
    cli(*train_command, "--output_dir", tmp_path / "single", "--per_device_train_batch_size", 16)
    address = ["--master_addr", "127.0.0.1", "--master_port", str(runs.find_free_port())]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", *address, "-m", "hf_contrastive"]
    subprocess.run(
        [*launch, *train_command, "--output_dir", tmp_path / "distributed", "--per_device_train_batch_size", "8"],
        check=True,
    )
    assert runs.compute_distributed_update_error(tmp_path) < 1e-4


class SynchronizationGuard(TrainerCallback):
    """Makes any host synchronization an error from the end of `first_step` to the end of the next step's backward."""

    def __init__(self, first_step):
        self.first_step = first_step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.first_step:
            torch.cuda.set_sync_debug_mode("error")

    def on_pre_optimizer_step(self, *args, **kwargs):
        torch.cuda.set_sync_debug_mode("default")


def create_model(family, use_lora=False, dropout=0.0, attention_dropout=True):
    model = tiny.create_model(family, dropout)
    if family == "bert" and not attention_dropout:  # The float32 kernel's dropout is not reproducible.
        for layer in model.encoder.layer:
            layer.attention.self.dropout.p = 0.0
    if use_lora:
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=dropout)
        return get_peft_model(model, config)
    return model


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["bert", "modernbert", "llama"])
def test_gpu_uses_varlen_kernel_without_host_synchronization(tmp_path, caplog, family, precision):
    options = {precision: True, "use_cpu": False, "max_steps": 3, "memory_bank_size": 50, "cuda_graphs": False}
    trainer = runs.create_trainer(tmp_path, tiny.create_triplets(96), create_model(family, dropout=0.1), **options)
    trainer.add_callback(SynchronizationGuard(2))
    try:
        assert trainer.train().global_step == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "Not using a variable-length" not in caplog.text


@pytest.mark.parametrize("name", varlen.VARLEN_KERNELS)
@pytest.mark.parametrize("causal", [False, True])
def test_gpu_varlen_kernels_match_reference_in_fp16(name, causal):
    config = AttentionConfig(0.125, 0.1 if name == "flash" else 0.0, causal, None)
    kernel, device = varlen.VARLEN_KERNELS[name], torch.device("cuda")
    assert varlen._measure_error(kernel, config, (4, 2, 64, 64), torch.float16, device) < 1e-2


@pytest.mark.parametrize(
    ("family", "use_lora", "options"),
    [
        ("bert", False, {"pooling": "cls"}),
        ("bert", False, {"bf16": True, "max_tokens_per_chunk": 64}),
        ("bert", False, {"fp16": True, "fp16_initial_scale": 64}),
        ("bert", False, {"bf16": True, "torch_compile": True, "max_tokens_per_chunk": 64}),
        ("modernbert", False, {"bf16": True}),
        ("qwen3", True, {"bf16": True, "max_tokens_per_chunk": 64}),
    ],
    ids=str,
)
def test_cuda_graphs_match_eager_steps_with_dropout(tmp_path, monkeypatch, caplog, family, use_lora, options):
    """The weights change in every step, so a graph that had captured stale weights or inputs would differ."""
    replays, run_backward = [], cuda_graphs._GraphPair.run_backward
    monkeypatch.setattr(cuda_graphs._GraphPair, "run_backward", lambda *args: replays.append(run_backward(*args)))

    class WeightScaler(TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            for weight in model.parameters():
                weight.data.mul_(1.01)

    def record_gradients():
        model, trainer_kwargs = (
            create_model(family, use_lora, 0.1, "pooling" not in options),
            {"callbacks": [WeightScaler()]},
        )
        common = {"use_cpu": False, "cuda_graphs": True, "per_device_train_batch_size": 8}
        return runs.record_gradients(
            tmp_path, tiny.create_triplets(128), model, None, trainer_kwargs, **common, **options
        )

    replayed = record_gradients()
    assert "Not using" not in caplog.text and len(replays) > 8
    monkeypatch.setattr(cuda_graphs, "_MAX_GRAPH_COUNT", 0)
    for actual, expected in zip(replayed, record_gradients(), strict=True):
        assert reference.compute_relative_error(actual, expected) < (2e-2 if options.keys() - {"pooling"} else 1e-4)


def test_cuda_graphs_resume_to_same_weights(tmp_path, caplog):
    options = {"use_cpu": False, "cuda_graphs": True, "per_device_train_batch_size": 8, "optim": "sgd"}
    options |= {"learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 7}
    updates = []
    for checkpoint in (None, tmp_path / "checkpoint-7"):
        model = create_model("bert", dropout=0.2, attention_dropout=False)
        runs.create_trainer(tmp_path, tiny.create_triplets(96), model, **options).train(checkpoint)
        updates.append(runs.flatten_weights(model) - runs.flatten_weights(create_model("bert")))
    assert "Not using" not in caplog.text
    assert reference.compute_relative_error(*updates) < 1e-4


def test_cuda_graphs_work_under_ddp(tmp_path, caplog):
    """One process is enough for DDP's reducer, whose hooks must fire after a replay."""
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = tiny.create_model().cuda().train()
        model.pooler.requires_grad_(False)
        embedder, reductions = Embedder(model, tiny.create_tokenizer()), []
        wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        wrapped.register_comm_hook(None, lambda state, bucket: reductions.append(1) or allreduce_hook(state, bucket))
        texts, gradients = embedder.tokenize([row["anchor"] for row in ROWS]), []
        with embedder.encoder.prepare_run(cuda_graphs=True):
            for _ in range(4):
                model.zero_grad()
                embedder.encoder.embed(wrapped, texts)[:, 0].sum().backward()
                gradients.append(reference.flatten_gradients(model))
    finally:
        torch.distributed.destroy_process_group()
    assert "Not using" not in caplog.text and len(reductions) == 4
    assert reference.compute_relative_error(gradients[-1], gradients[0]) < 1e-4
