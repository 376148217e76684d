import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hf_contrastive.training.gradient_clipping import clip_gradients

DTYPES = st.lists(st.sampled_from([torch.float32, torch.bfloat16, torch.float64, None]), min_size=1, max_size=5)


@given(DTYPES, st.floats(0.01, 10))
def test_clipping_equals_that_of_torch(dtypes, max_norm):
    """A dtype of None stands for a parameter without a gradient."""
    generator = torch.Generator().manual_seed(0)
    actual = [nn.Parameter(torch.zeros(index + 1, 3, dtype=dtype)) for index, dtype in enumerate(dtypes)]
    expected = copy.deepcopy(actual)
    for first, second, dtype in zip(actual, expected, dtypes, strict=True):
        if dtype:
            first.grad = torch.randn(first.shape, dtype=dtype, generator=generator)
            second.grad = first.grad.clone()
    torch.testing.assert_close(clip_gradients(actual, max_norm), nn.utils.clip_grad_norm_(expected, max_norm))
    torch.testing.assert_close([weight.grad for weight in actual], [weight.grad for weight in expected])
