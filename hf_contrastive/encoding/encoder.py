"""Tokens to pooled embeddings: the one code path of training, evaluation, mining and `encode`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..distributed import SINGLE_PROCESS, DistributedContext
from ..embedding_config import EmbeddingConfig
from ..kernels.dropout import draw_seed, fork_rng
from ..kernels.matmul import accelerate_float32_matmul, emulate_half_matmul
from ..models.backbone import get_compute_dtypes, get_device, is_compiled
from ..models.pooling import pool_tokens
from ..ragged import Ragged
from ..transfer import copy_to_device
from .backend_selection import select_backend
from .backends import EQUAL_LENGTHS, Chunk, EncodingBackend, create_probe_texts
from .chunk_planner import ChunkPlanner
from .chunking import (
    pad_for_onednn,
    pad_to_bucket,
    split_into_chunks,
)
from .cuda_graphs import GraphRunner
from .gradient_cache import GradientCache
from .module_traversal import use_fast_traversals
from .patches import ModelPatches, get_model_lock, set_training_mode

# Below this token count, building oneDNN kernels or float32 copies of weights costs more than it saves.
_MIN_FAST_MATMUL_TOKENS = 128
# A larger chunk keeps a GPU busy for longer than the host needs to launch its kernels, so a graph gains nothing.
_MAX_STATIC_TOKENS = 32768


@dataclass(frozen=True)
class StepInputs:
    """This rank's chunks of a training step, on the device."""

    chunks: list[Chunk]
    text_counts: list[int]  # per chunk, without filler texts
    retained_count: int
    text_indices: Tensor  # the index in the step of each text of the chunks
    texts: Ragged  # of all ranks
    distributed: DistributedContext


class Encoder:
    def __init__(self, model: nn.Module, settings: EmbeddingConfig, head: nn.Sequential | None = None) -> None:
        self.model, self.settings, self.head = model, settings, head
        self.planner = ChunkPlanner(model, settings.max_length, self.encode_probe)
        self._patches: ModelPatches | None = None
        self._graph_runner: GraphRunner | None = None
        self._is_compiled = False

    @cached_property
    def backend(self) -> EncodingBackend:
        return select_backend(self.model, self.settings.max_length, self.settings.pooling)

    @contextmanager
    def prepare_run(
        self, compile_options: Any = None, cuda_graphs: bool = False, resumed_chunk_tokens: int | None = None
    ) -> Iterator[None]:
        """Patch the model for a training run. A resumed run keeps its chunk size, which determines dropout masks."""
        self.planner.budget, self.planner.resumed_chunk_tokens = None, resumed_chunk_tokens
        self._graph_runner = GraphRunner(self.model, self._encode_chunk) if cuda_graphs else None
        if self._graph_runner and not self.backend.is_packed:
            self._graph_runner.disable_graphs("the model cannot run packed")
            self._graph_runner = None
        with (
            self._create_patches(self.backend, True, compile_options) as self._patches,
            use_fast_traversals(self.model),
        ):
            try:
                yield
            finally:
                self._patches = self._graph_runner = None

    def _create_patches(self, backend: EncodingBackend, training: bool, compile_options: Any = None) -> ModelPatches:
        # A model that the user has compiled would recompile whenever a `forward` is replaced.
        is_precompiled = backend is not EQUAL_LENGTHS and is_compiled(self.model)
        self._is_compiled = is_precompiled or compile_options is not None
        if is_precompiled:
            return ModelPatches(self.model, None, training=False)
        return ModelPatches(self.model, backend.pruning, training, compile_options)

    @contextmanager
    def activate_model(self, backend: EncodingBackend, token_count: int) -> Iterator[None]:
        """Enable packed attention and the fast paths, for passes over `token_count` tokens in total; 0 for a probe."""
        with get_model_lock(self.model), ExitStack() as stack:
            patches = self._patches or stack.enter_context(self._create_patches(backend, self.model.training))
            stack.enter_context(patches.enable_patches(backend.is_packed))
            patches.use_compiled, is_cpu = token_count > 0, get_device(self.model).type == "cpu"
            # Not under torch.compile: fp32_precision="bf16" lets it run float32 matmuls in bfloat16.
            if token_count >= _MIN_FAST_MATMUL_TOKENS and is_cpu and not self._is_compiled:
                stack.enter_context(accelerate_float32_matmul(True))
                stack.enter_context(emulate_half_matmul(get_compute_dtypes(self.model)))
            yield

    def embed(self, model: nn.Module, texts: Ragged, report_progress: Callable[[int], object] = int) -> Tensor:
        """Return unnormalized float32 embeddings of `texts`, in order, with gradient if autograd is enabled.

        `model` is this encoder's model or a DDP wrapper of it. `report_progress` receives each chunk's text count.
        """
        if torch.is_grad_enabled():
            return self.encode_step(model, self.prepare_step(texts))
        # One text needs neither packing nor padding, so a single query skips the start-up comparison.
        backend, device = self.backend if len(texts) > 1 else EQUAL_LENGTHS, get_device(model)
        chunks = split_into_chunks(texts.lengths, self.planner.get_inference_chunk_tokens(), backend.max_length_ratio)
        outputs = []
        with self.activate_model(backend, len(texts.values)):
            for indices in chunks:
                chunk = self._create_chunk(backend, texts.take(indices))
                outputs.append(self._encode_chunk(model, chunk)[: len(indices)])
                report_progress(len(indices))
        return torch.cat(outputs).index_select(0, copy_to_device(np.argsort(np.concatenate(chunks)), device))

    def encode_probe(self, lengths: list[int]) -> Tensor:
        """Run the model on random texts as a training step would, without consuming random numbers."""
        chunk = self.backend.create_chunk(self.model, create_probe_texts(self.model, lengths))
        activation = self.activate_model(self.backend, 0)
        with torch.enable_grad(), set_training_mode(self.model, True), fork_rng(get_device(self.model)), activation:
            return chunk.compute_hidden_states(self.model)

    def prepare_step(self, texts: Ragged, distributed: DistributedContext = SINGLE_PROCESS) -> StepInputs:
        is_static = self._graph_runner is not None
        plan, retained_count = self.planner.plan_chunks(texts, self.backend, distributed, is_static)
        # An empty chunk runs the shortest text as filler; its output is discarded.
        filler = texts.lengths.argmin(keepdims=True)
        create_chunk = partial(self._create_chunk, self.backend, static=is_static)
        chunks = [create_chunk(texts.take(indices if len(indices) else filler)) for indices in plan]
        text_indices = copy_to_device(np.concatenate(plan), get_device(self.model))
        return StepInputs(chunks, list(map(len, plan)), retained_count, text_indices, texts, distributed)

    def encode_step(self, model: nn.Module, inputs: StepInputs) -> Tensor:
        """Return the embeddings of all ranks' texts, with gradient."""
        device, distributed = get_device(model), inputs.distributed
        # All ranks draw the same seed. Without the rank, two views of one text could get the same dropout masks.
        seed = draw_seed() + (distributed.rank << 32) if model.training else None
        # The backward pass runs outside the caller's autocast context.
        autocast_state = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        autocast = partial(torch.autocast, device.type, *autocast_state, cache_enabled=False)
        activate_model = partial(self.activate_model, self.backend, len(inputs.texts.values))
        if runner := self._graph_runner:
            for chunk in runner.select_chunks_to_capture([chunk for chunk in inputs.chunks if chunk.is_static]):
                if self.planner.has_graph_memory(chunk.get_shape()[0]):
                    with activate_model(), autocast():
                        runner.capture_chunk(chunk)

        def encode_chunk(index: int) -> Tensor:
            chunk, needs_gradient = inputs.chunks[index], torch.is_grad_enabled()
            with nullcontext() if seed is None else fork_rng(device, seed + index), autocast():
                if not (runner and chunk.is_static and (output := runner.replay_chunk(chunk)) is not None):
                    # Compiled graphs with and without gradient could draw different dropout masks, so use only one.
                    with torch.set_grad_enabled(needs_gradient or self._is_compiled):
                        output = self._encode_chunk(model, chunk)
            return (output if needs_gradient else output.detach())[: inputs.text_counts[index]]

        cache = GradientCache(model, encode_chunk, len(inputs.chunks), inputs.retained_count, activate_model)
        return distributed.gather_rows(cache.encode_chunks(), inputs.text_indices, len(inputs.texts))

    def release_graphs(self) -> None:
        if self._graph_runner:
            self._graph_runner.release_graphs()

    def _create_chunk(self, backend: EncodingBackend, texts: Ragged, static: bool = False) -> Chunk:
        if static and len(texts.values) <= _MAX_STATIC_TOKENS:
            return backend.create_chunk(self.model, pad_to_bucket(texts), static=True)
        if backend.is_packed and get_device(self.model).type == "cpu":
            texts = pad_for_onednn(texts, self.planner.max_tokens)
        return backend.create_chunk(self.model, texts)

    def _encode_chunk(self, model: Callable[..., Any], chunk: Chunk) -> Tensor:
        """Return the embeddings of the chunk's texts, followed by those of any filler."""
        embeddings = pool_tokens(chunk.compute_hidden_states(model), chunk.offsets, self.settings.pooling)
        if not self.head:
            return embeddings
        with torch.inference_mode(False):  # Weights that were moved in inference mode could not be used in training.
            self.head.to(embeddings.device)
        return self.head(embeddings).float()
