"""The attention and dropout kernels, compared with reference implementations."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_contrastive.attention import cpu as attention_cpu
from hf_contrastive.attention import packed as attention
from hf_contrastive.attention import varlen as attention_varlen
from hf_contrastive.attention.config import AttentionConfig
from hf_contrastive.attention.layout import PackedLayout
from hf_contrastive.encoding.chunking import pad_for_onednn, split_into_chunks
from hf_contrastive.kernels import dropout
from hf_contrastive.ragged import Ragged

LENGTHS = st.lists(st.integers(1, 9) | st.integers(45, 70), min_size=1, max_size=6).map(np.array)
CPU = torch.device("cpu")


def compute_reference_probabilities(query, key, lengths, causal, window):
    text_ids, positions = torch.repeat_interleave(torch.tensor(lengths)), torch.arange(lengths.sum())
    distance = positions[:, None] - positions
    allowed = text_ids[:, None] == text_ids
    if window:
        allowed &= distance.abs() < window
    if causal:
        allowed &= distance >= 0
    return (query @ key.repeat_interleave(2, 1).mT * 0.3).masked_fill(~allowed, -torch.inf).softmax(-1)


def run_packed_attention(states, lengths, causal, window, use_cpu_kernels=True, probability=0.0):
    options = {
        "packed_layout": PackedLayout(lengths, CPU, use_cpu_kernels),
        "scaling": 0.3,
        "sliding_window": window,
        "dropout": probability,
    }
    return attention.compute_packed_attention(SimpleNamespace(is_causal=causal), *states, None, **options)[0].transpose(
        1, 2
    )


def create_random_states(token_count, head_dim):
    torch.manual_seed(0)
    return [
        torch.randn(1, head_count, token_count, head_dim, dtype=torch.double, requires_grad=True)
        for head_count in (4, 2, 2)
    ]


def assert_outputs_and_gradients_close(actual, expected, states):
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(result, states, grad_output) for result in (actual, expected)))


@given(LENGTHS, st.booleans(), st.sampled_from([None, 1, 3]), st.booleans())
def test_packed_attention_isolates_texts(lengths, causal, window, use_cpu_kernels):
    query, key, value = states = create_random_states(lengths.sum(), 4)
    expected = compute_reference_probabilities(query, key, lengths, causal, window) @ value.repeat_interleave(2, 1)
    assert_outputs_and_gradients_close(
        run_packed_attention(states, lengths, causal, window, use_cpu_kernels), expected, states
    )


@given(LENGTHS, st.booleans(), st.sampled_from([None, 3]), st.sampled_from([20, 200, 2**19]))
def test_attention_dropout_matches_reference_with_same_mask(lengths, causal, window, block_elements):
    token_count = lengths.sum()
    query, key, value = states = create_random_states(token_count, token_count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_cpu, "_BLOCK_ELEMENTS", block_elements)
        # With identity values, the output is the attention matrix, whose zeros give the dropout mask.
        torch.manual_seed(1)
        keep_mask = (
            run_packed_attention(
                [query, key, torch.eye(token_count).expand_as(value).double()],
                lengths,
                causal,
                window,
                probability=0.25,
            )
            > 0
        )
        torch.manual_seed(1)
        actual = run_packed_attention(states, lengths, causal, window, probability=0.25)
        weights = compute_reference_probabilities(query, key, lengths, causal, window) * keep_mask / 0.75
        assert_outputs_and_gradients_close(actual, weights @ value.repeat_interleave(2, 1), states)


@given(LENGTHS, st.booleans(), st.sampled_from([None, 3]))
def test_half_precision_attention_matches_reference(lengths, causal, window):
    query, key, value = states = [part.bfloat16() for part in create_random_states(lengths.sum(), 4)]
    expected = compute_reference_probabilities(
        query.float(), key.float(), lengths, causal, window
    ) @ value.float().repeat_interleave(2, 1)
    torch.testing.assert_close(
        run_packed_attention(states, lengths, causal, window), expected.bfloat16(), atol=1e-2, rtol=2e-2
    )


def test_attention_dropout_masks_have_expected_rate_and_are_independent():
    """Use two texts long enough for separate blocks, with uniform attention weights and identity values."""
    torch.manual_seed(0)
    zeros, values = torch.zeros(1, 2, 800, 400), torch.eye(400).repeat(1, 2, 2, 1)
    first, second = (
        400 * run_packed_attention([zeros, zeros, values], np.array([400, 400]), False, None, probability=0.1)
    ).split(400, 2)
    assert first.mean().item() == pytest.approx(1, abs=3e-3)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=2e-3)
    for left, right in ((first, second), (first[:, 0], first[:, 1])):
        assert ((left == 0) & (right == 0)).float().mean().item() == pytest.approx(0.01, abs=1e-3)


def test_dropout_mask_depends_only_on_seed_and_can_exceed_default_table_size():
    mask = dropout.DropoutMask.from_probability(0.1, 2**40 + 12345)
    small, large = (mask.get_tensor(torch.empty(size, dtype=torch.bfloat16)) for size in (1000, 9_000_000))
    assert torch.equal(small, large[:1000])
    assert large.mean(dtype=torch.float32).item() == pytest.approx(0.9, abs=5e-4)
    assert not dropout.DropoutMask.from_probability(1.0, 0).apply_to(torch.ones(100)).any()


def find_kernel(dtype, probability=0.0, causal=False, window=None):
    config = AttentionConfig(0.3, probability, causal, window)
    return attention_varlen.find_correct_kernel.__wrapped__(config, (4, 2, 8, 8), dtype, CPU)[0]


def test_varlen_kernel_selection_follows_dtype_dropout_and_window(cuda_operators):
    assert find_kernel(torch.float32) == find_kernel(torch.float32, 0.2) == "efficient"
    assert find_kernel(torch.float32, window=128) == ""
    for causal, window in itertools.product([False, True], [None, 128]):
        assert find_kernel(torch.bfloat16, 0.0, causal, window) == "varlen_attn"
        assert find_kernel(torch.bfloat16, 0.2, causal, window) == "flash"


def test_varlen_kernel_selection_skips_unsupported_and_incorrect_kernels(monkeypatch, cuda_operators):
    def reject_gpu(*arguments):
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")

    kernels, efficient = attention_varlen.VARLEN_KERNELS, attention_varlen.VARLEN_KERNELS["efficient"]
    monkeypatch.setitem(kernels, "varlen_attn", reject_gpu)
    monkeypatch.setitem(kernels, "flash", reject_gpu)
    assert find_kernel(torch.float16) == find_kernel(torch.float16, 0.1) == "efficient"
    # This kernel has a correct output and an incorrect gradient.
    monkeypatch.setitem(kernels, "efficient", lambda q, k, *rest: efficient(q, 2 * k - k.detach(), *rest))
    assert find_kernel(torch.float16) == ""


@pytest.mark.parametrize("name", attention_varlen.VARLEN_KERNELS)
def test_varlen_operators_accept_arguments_and_support_backward(name):
    """The meta device runs an operator's shape checks and backward formula without computing values."""
    states = [torch.empty(9, heads, 8, dtype=torch.half, device="meta", requires_grad=True) for heads in (4, 2, 2)]
    layout = PackedLayout(np.array([4, 5]), torch.device("meta"), use_cpu_kernels=False)
    result = attention_varlen.VARLEN_KERNELS[name](*states, layout, AttentionConfig(0.3, 0.1, True, None))
    assert result.shape == (9, 4, 8) and result.requires_grad
    if name != "efficient":  # torch's meta function for that backward operator lacks an argument.
        gradients = torch.autograd.grad(result.sum(), states)
        assert [gradient.shape for gradient in gradients] == [part.shape for part in states]


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_has_expected_rate_and_scale_and_is_seeded(probability):
    module, values = torch.nn.Dropout(probability), torch.ones(1000, 1001, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout.apply_dropout(module, values), dropout.apply_dropout(module, values)
    torch.manual_seed(0)
    assert torch.equal(dropout.apply_dropout(module, values), first)
    assert (first == 0).float().mean().item() == pytest.approx(probability, abs=2e-3)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(probability**2, abs=2e-3)
    assert first.max().item() == pytest.approx(1 / (1 - probability), rel=1e-4)
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first)
    assert dropout.apply_dropout(module.eval(), values) is values


@given(st.lists(st.integers(1, 40), min_size=1).map(np.array), st.integers(1, 100), st.sampled_from([1, 1.25, np.inf]))
def test_chunks_contain_every_text_once_and_respect_limits(lengths, limit, ratio):
    chunks = split_into_chunks(lengths, limit, ratio)
    assert sorted(np.concatenate(chunks)) == list(range(len(lengths)))
    for sizes in (lengths[chunk] for chunk in chunks):
        assert len(sizes) == 1 or (sizes.sum() if np.isinf(ratio) else sizes.max() * len(sizes)) <= limit
        assert sizes.max() <= sizes.min() * ratio


@given(st.lists(st.integers(1, 90), min_size=25, max_size=60).map(np.array), st.sampled_from([None, 1300]))
def test_chunk_padding_is_appended_and_respects_limits(lengths, limit):
    texts = Ragged.from_lengths(np.arange(token_count := lengths.sum()), lengths)
    padded = pad_for_onednn(texts, limit)
    assert np.array_equal(padded.values[:token_count], texts.values)
    assert np.array_equal(padded.lengths[: len(lengths)], lengths)
    assert 0 < padded.lengths.min() <= padded.lengths.max() == lengths.max()
    assert len(padded.values) == padded.lengths.sum() <= max(token_count, limit or token_count + 63)
    assert limit or token_count <= 1024 or len(padded.values) % 64 == 0
