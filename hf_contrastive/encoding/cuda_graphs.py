"""Replay of the encoder's forward and backward passes as CUDA graphs, one pair per static chunk shape."""

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import get_first_line
from ..kernels.dropout import fork_rng
from ..log import logger
from ..models.backbone import get_backbone, get_device
from .backends import Chunk
from .module_traversal import list_modules

# Each graph holds its kernels' arguments on the host, and capturing it costs several steps.
_MAX_GRAPH_COUNT = 64
EncodeChunk = Callable[[Callable[..., Any], Chunk], Tensor]


class CudaRecorder:
    """The calls into `torch.cuda`. All graphs share one memory pool, so only one may hold activations at a time."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise RuntimeError(f"the device is {device.type}")
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        """Run on the capture stream, so that the libraries create their workspaces for it before the capture."""
        self._stream.wait_stream(stream := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            stream.wait_stream(self._stream)

    @contextmanager
    def forbid_synchronization(self) -> Iterator[None]:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def capture_function[T](self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Return a function that replays the kernels of `function`, and the result that each replay overwrites."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA during the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = function()
        return graph.replay, result


class _GraphPair:
    """The graphs of one shape, with the tensors that they read and write."""

    def __init__(self, recorder: CudaRecorder, encode: Callable[[Chunk], Tensor], chunk: Chunk) -> None:
        self.chunk = copy.deepcopy(chunk)
        # An attention kernel that used the host's lengths would repeat them for every batch, so it must fail.
        self.chunk.model_inputs["packed_layout"].drop_host_lengths()
        with recorder.warm_up():
            cpu_state = torch.get_rng_state()
            with recorder.forbid_synchronization():
                encode(self.chunk)
            if not chunk.offsets.is_cpu and not torch.equal(cpu_state, torch.get_rng_state()):
                raise RuntimeError("the model draws random numbers on the CPU")
        self.replay_forward, self.output = recorder.capture_function(partial(encode, self.chunk))
        self.output_gradient = torch.zeros_like(self.output)
        self.replay_backward: Callable[[], None]

    def run_forward(self, chunk: Chunk) -> Tensor:
        for destination, source in zip(self.chunk.list_tensors(), chunk.list_tensors(), strict=True):
            destination.copy_(source)
        self.replay_forward()
        return self.output.clone()

    def run_backward(self, gradient: Tensor) -> None:
        self.output_gradient.copy_(gradient)
        self.replay_backward()


class GraphRunner:
    """Encodes static-shape chunks by replay where that is safe, and eagerly otherwise. Both give the same result."""

    def __init__(self, model: nn.Module, encode: EncodeChunk) -> None:
        self._model, self._encode, self._is_enabled = model, encode, True
        self._signature: list[Any] = []
        self._shape_counts: Counter[tuple[int, ...]] = Counter()
        self.release_graphs()

    def release_graphs(self) -> None:
        self._graphs: dict[tuple[int, ...], _GraphPair] = {}
        self._recorder: CudaRecorder | None = None
        self._gradients: dict[nn.Parameter, Tensor] = {}  # all graphs write here
        self._get_pending_node: Callable[[], Any] = lambda: None  # the forward replay that awaits its backward pass

    def disable_graphs(self, reason: str) -> None:
        logger.warning(f"Not using CUDA graphs: {reason}. Training continues eagerly, with the same results.")
        self._is_enabled = False
        self.release_graphs()

    def select_chunks_to_capture(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """Return the chunks whose shape has occurred before and has no graph. Call this once per step."""
        if not self._is_enabled or self._get_pending_node():
            return []
        modules = list_modules(self._model)
        if any(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks for module in modules):
            self.disable_graphs("the model has hooks, which a replay would not call")
            return []
        # A callback may freeze or replace weights, or change the mode or dropout rate of a module.
        slots = [slot for module in modules for slot in (module._parameters, module._buffers) if slot]
        tensors = [tensor for slot in slots for tensor in slot.values() if tensor is not None]
        signature: list[Any] = [(id(tensor), tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]
        signature += [(module.training, module.__dict__.get("p")) for module in modules]
        if signature != self._signature:
            self._signature = signature
            self._shape_counts.clear()
            self.release_graphs()
        self._shape_counts.update(shapes := [chunk.get_shape() for chunk in chunks])
        new_chunks = {shape: chunk for shape, chunk in zip(shapes, chunks, strict=True) if shape not in self._graphs}
        repeated_chunks = [chunk for shape, chunk in new_chunks.items() if self._shape_counts[shape] > 1]
        return repeated_chunks[: _MAX_GRAPH_COUNT - len(self._graphs)]

    def capture_chunk(self, chunk: Chunk) -> None:
        try:
            if self._is_enabled:
                with fork_rng(get_device(self._model)), torch.enable_grad():
                    self._graphs[chunk.get_shape()] = self._record_graphs(chunk)
        except Exception as error:  # A model can break a capture in many ways, and each has the same fallback.
            self.disable_graphs(get_first_line(error).rstrip("."))

    def _record_graphs(self, chunk: Chunk) -> _GraphPair:
        device = get_device(self._model)
        self._recorder = recorder = self._recorder or CudaRecorder(device)
        if get_backbone(self._model).is_activation_checkpointing:
            raise RuntimeError("activation checkpointing reads the generator's state during the backward pass")
        # New leaves, because the accumulators of the real parameters, which DDP keeps, belong to another stream.
        weights = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        leaves: dict[str, Tensor] = {name: nn.Parameter(weight.detach()) for name, weight in weights.items()}

        def call_model(**inputs: Any) -> Any:
            try:
                return torch.func.functional_call(self._model, leaves, (), inputs)
            finally:  # A graph that read a cached half-precision weight would never see that weight's updates.
                torch.clear_autocast_cache()

        encode = partial(self._encode, call_model)
        with recorder.warm_up(), fork_rng(device, seed=0):
            expected = encode(chunk)
            # As in a real step, the texts that end at the last filler token get no gradient.
            is_used = (chunk.offsets[1:] < chunk.get_shape()[0])[:, None]
            direction = torch.arange(expected.numel(), device=device).view_as(expected).sin() * is_used
            gradients = torch.autograd.grad(expected, list(leaves.values()), direction, allow_unused=True)
        expected_gradients = {name: value for name, value in zip(leaves, gradients, strict=True) if value is not None}
        if not self._gradients:
            self._gradients = {weights[name]: torch.empty_like(weights[name]) for name in expected_gradients}
        self._detach_gradients()
        buffers, used_leaves = list(self._gradients.values()), [leaves[name] for name in expected_gradients]
        graphs = _GraphPair(recorder, encode, chunk)

        def run_backward() -> None:
            torch._foreach_copy_(buffers, torch.autograd.grad(graphs.output, used_leaves, graphs.output_gradient))

        graphs.replay_backward, _ = recorder.capture_function(run_backward)
        graphs.output = graphs.output.detach()
        with fork_rng(device, seed=0):
            actual = graphs.run_forward(chunk)
            graphs.run_backward(direction)
        _check_replay([actual * is_used], [expected.detach() * is_used])
        _check_replay(buffers, list(expected_gradients.values()))
        return graphs

    def replay_chunk(self, chunk: Chunk) -> Tensor | None:
        """Return the chunk's embeddings, or None if it must run eagerly."""
        if (graphs := self._graphs.get(chunk.get_shape())) is None or self._get_pending_node():
            return None
        if torch.is_grad_enabled():
            return _Replay.apply(self, graphs, chunk, *self._gradients)
        return graphs.run_forward(chunk)

    def _detach_gradients(self) -> None:
        """Autograd adopts a buffer as `.grad` without copying it, so copy those that a replay would overwrite."""
        for weight, buffer in self._gradients.items():
            if weight.grad is not None and weight.grad.data_ptr() == buffer.data_ptr():
                weight.grad = buffer.clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runner: GraphRunner, graphs: _GraphPair, chunk: Chunk, *_: Tensor) -> Tensor:
        ctx.runner, ctx.graphs, runner._get_pending_node = runner, graphs, weakref.ref(ctx)
        return graphs.run_forward(chunk)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        runner: GraphRunner = ctx.runner
        if runner._get_pending_node() is not ctx:
            raise RuntimeError("With `cuda_graphs`, a step's embeddings support only one backward pass.")
        runner._get_pending_node = lambda: None
        runner._detach_gradients()
        ctx.graphs.run_backward(gradients[0])
        return None, None, None, *(buffer.detach() for buffer in runner._gradients.values())


def _check_replay(actual: list[Tensor], expected: list[Tensor]) -> None:
    """Atomic additions reorder sums, so half precision can differ in its last bit."""
    pairs = zip(actual, expected, strict=True)
    norms = torch.stack([torch.stack([torch.dist(*pair), pair[1].norm()]) for pair in pairs]).norm(dim=0)
    if not (error := float(norms[0] / norms[1])) < 2e-2:
        raise RuntimeError(f"the first replay differs from the eager pass by {error:.1e}")
