"""The start-up comparison that selects the fastest backend whose output is correct for a model."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ContrastiveError, get_first_line
from ..log import logger
from ..models.backbone import get_backbone
from ..models.pooling import pool_tokens
from ..ragged import Ragged
from .backends import EQUAL_LENGTHS, PACKED, PADDED, Chunk, EncodingBackend, create_probe_texts
from .patches import LastLayerPruning, ModelPatches, iterate_linear_layers, set_training_mode


@torch.no_grad()
def select_backend(model: nn.Module, max_length: int, pooling: str) -> EncodingBackend:
    """Return the fastest backend whose hidden states match those of unpadded single-text calls."""
    config = get_backbone(model).config
    # A model may apply a sliding window only through its mask, which is detectable only on a longer text.
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size"))
    longest = max([9] + [2 * window for window in windows if isinstance(window, int) and window < max_length])
    texts = create_probe_texts(model, [min(length, max_length) for length in (3, 5, longest)])
    with set_training_mode(model, training=False):
        expected, tolerance = _compute_reference(model, texts)
        for backend in (PACKED, PADDED):
            if problem := _find_mismatch(backend, model, texts, expected, tolerance):
                name = type(get_backbone(model)).__name__
                logger.info(f"{name} cannot run {backend.name} ({problem}); using a slower backend.")
            elif backend.is_packed and pooling in ("cls", "last"):
                return _try_pruning(model, texts, pooling, min(tolerance, 1e-2))
            else:
                return backend
    return EQUAL_LENGTHS


def _run_backend(backend: EncodingBackend, model: nn.Module, chunk: Chunk) -> Tensor:
    with ModelPatches(model, backend.pruning, training=False) as patches, patches.enable_patches(backend.is_packed):
        return chunk.compute_hidden_states(model).float()


def _compute_reference(model: nn.Module, texts: Ragged) -> tuple[list[Tensor], float]:
    """Return each text's hidden states, and the relative tolerance for the precision in use."""
    chunks = [EQUAL_LENGTHS.create_chunk(model, texts.take(np.array([index]))) for index in range(len(texts))]
    dtypes = {parameter.dtype for parameter in model.parameters()}
    # Accelerate enters autocast inside `forward`, so the compute dtype is visible only in a layer's output.
    linear = next((module for module in model.modules() if isinstance(module, nn.Linear)), model)
    try:
        with linear.register_forward_hook(lambda _, __, output: dtypes.add(getattr(output, "dtype", torch.float32))):
            expected = [chunk.compute_hidden_states(model).float() for chunk in chunks]
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        cause = f"{type(model).__name__} cannot encode text from input_ids alone ({get_first_line(error)})"
        raise ContrastiveError(f"{cause}. Use a text encoder or decoder, loaded with AutoModel.") from error
    uses_tf32 = expected[0].is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return expected, 5e-2 if torch.bfloat16 in dtypes else 1e-2 if torch.float16 in dtypes or uses_tf32 else 2e-5


def _find_mismatch(
    backend: EncodingBackend, model: nn.Module, texts: Ragged, expected: list[Tensor], tolerance: float
) -> str | None:
    chunk, attention_calls = backend.create_chunk(model, texts), list[nn.Module]()
    if backend.is_packed:
        chunk.model_inputs["packed_layout"].attention_calls = attention_calls
    try:
        actual = _run_backend(backend, model, chunk)
    except Exception as exception:  # Models raise many exception types on unexpected arguments.
        return get_first_line(exception)
    if backend.is_packed and not attention_calls:
        return "it does not use AttentionInterface"
    if backend.is_packed and tolerance > 1e-3:
        # The tolerance could hide a small leak. Equal shapes round equally, so only the edited text may change.
        length = len(texts[0])
        chunk.model_inputs["input_ids"][0, :length] += 1
        if not torch.allclose(_run_backend(backend, model, chunk)[length:], actual[length:], rtol=0, atol=1e-4):
            return "adjacent texts change a text's output"
    # The error is per text, so that a correct long text cannot hide an incorrect short one.
    pairs = zip(actual.split(texts.lengths.tolist()), expected, strict=True)
    error = max(float((states - reference).norm() / reference.norm()) for states, reference in pairs)
    return f"relative error {error:.1e}" if error > tolerance else None


def _try_pruning(model: nn.Module, texts: Ragged, pooling: str, tolerance: float) -> EncodingBackend:
    """Return the packed backend, with last-layer pruning if that leaves the pooled states unchanged."""
    backbone, chunk, first_calls = get_backbone(model), PACKED.create_chunk(model, texts), dict[str, int]()
    chunk.model_inputs["packed_layout"].attention_calls = attention_calls = list[nn.Module]()
    with ExitStack() as hooks:
        for name, layer in iterate_linear_layers(backbone):

            def record_call(*_: object, name: str = name) -> None:
                first_calls.setdefault(name, len(attention_calls))

            hooks.enter_context(layer.register_forward_pre_hook(record_call))
        expected = pool_tokens(_run_backend(PACKED, model, chunk), chunk.offsets, pooling)
    linear_names = frozenset(name for name, count in first_calls.items() if count == len(attention_calls))
    attention_name = next((name for name, module in backbone.named_modules() if module is attention_calls[-1]), None)
    if not (attention_name and linear_names):
        return PACKED
    backend = replace(PACKED, pruning=LastLayerPruning(attention_name, linear_names, pooling))
    actual = pool_tokens(_run_backend(backend, model, chunk), chunk.offsets, pooling)
    return backend if (actual - expected).norm() < tolerance * expected.norm() else PACKED
