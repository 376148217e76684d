"""Faster `forward` methods for a model's modules. They are installed once per run, and enabled by a flag."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..attention.packed import IMPLEMENTATION_NAME
from ..kernels.dropout import apply_dropout
from ..kernels.lora import apply_lora_linear, is_plain_lora
from ..kernels.recompute import RecomputedInput, apply_linear
from ..models.backbone import get_backbone, get_device
from ..models.pooling import get_pooled_token_indices
from .compilation import compile_layers
from .module_traversal import list_modules

# Below this hidden size, the Python overhead of the training patches exceeds the work that they save.
MIN_HIDDEN_SIZE = 64
_LOCKS: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


def get_model_lock(model: nn.Module) -> threading.RLock:
    """Return the lock that serializes threads, since the mode and the patches are state of the shared model."""
    backbone = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    return _LOCKS.setdefault(backbone, threading.RLock())


@contextmanager
def set_training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Set the mode of all modules, and restore each module's previous mode on exit."""
    with get_model_lock(model):
        changed_modules = [module for module in list_modules(model) if module.training != training]
        for module in changed_modules:
            module.training = training
        try:
            yield
        finally:
            for module in changed_modules:
                module.training = not training


def iterate_linear_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the linear layers by name. A layer with an adapter counts as one."""
    for name, child in module.named_children():
        if type(getattr(child, "base_layer", child)) is nn.Linear:
            yield prefix + name, child
        else:
            yield from iterate_linear_layers(child, f"{prefix}{name}.")


@dataclass(frozen=True)
class LastLayerPruning:
    """The last attention module and the linear layers after it, which only the pooled token of each text needs."""

    attention_name: str
    linear_names: frozenset[str]
    pooling: str


class _SharedInput(NamedTuple):
    states: Tensor
    version: tuple[bool, int]
    matrix: Tensor  # `states` in two dimensions and in the compute dtype
    recomputed: RecomputedInput | None


class ModelPatches:
    """A context manager that installs the patches. Outside `enable_patches`, the model computes what it did unpatched.

    The patches reference this object, so it holds nothing that would prevent a deep copy or a pickle of the model.
    """

    def __init__(
        self, model: nn.Module, pruning: LastLayerPruning | None, training: bool, compile_options: Any = None
    ) -> None:
        """With `compile_options`, compiled layers replace the other patches, whose work the compiler fuses itself."""
        if compile_options is not None:
            pruning, training = None, False
        self._backbone = backbone = get_backbone(model)
        self._pruning, self._is_active, self._layout = pruning, False, None
        self._shared_input: _SharedInput | None = None
        self.use_compiled = False
        self._training = training and backbone.config.get_text_config().hidden_size >= MIN_HIDDEN_SIZE
        self._submodules = list(backbone.modules()) if self._training else []
        self._is_checkpointed = self._training and backbone.is_activation_checkpointing
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._compiled_forwards = {} if compile_options is None else compile_layers(backbone, compile_options)
        self._forwards |= dict.fromkeys(self._compiled_forwards, self._forward_compiled)
        if self._training:
            layers = [layer for _, layer in iterate_linear_layers(backbone)]
            self._forwards = dict.fromkeys(layers, self._forward_linear)
            if get_device(backbone).type == "cpu":
                fused = {module for layer in layers if is_plain_lora(layer) for module in layer.modules()}
                dropouts = [module for module in self._submodules if type(module) is nn.Dropout and module not in fused]
                self._forwards |= dict.fromkeys(dropouts, apply_dropout)
        if pruning:
            self._forwards |= dict.fromkeys(map(backbone.get_submodule, pruning.linear_names), self._forward_pruned)
            self._forwards[backbone.get_submodule(pruning.attention_name)] = self._forward_last_attention

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled_forwards": {}}  # A compiled function cannot be pickled.

    def __enter__(self) -> Self:
        for module in self._forwards:
            vars(module).setdefault("forward", partial(self._dispatch_forward, module))
        return self

    def __exit__(self, *_: object) -> None:
        for module in self._forwards:
            if getattr(module.forward, "func", None) == self._dispatch_forward:
                del module.forward

    @contextmanager
    def enable_patches(self, packed_attention: bool) -> Iterator[None]:
        config = self._backbone.config
        implementation, was_active = config._attn_implementation, self._is_active
        # A hook may edit a tensor without autograd's knowledge, which would make recomputation incorrect.
        self._has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in self._submodules)
        if packed_attention:
            config._attn_implementation = IMPLEMENTATION_NAME
        self._is_active = True
        try:
            yield
        finally:
            self._is_active, self._layout, self._shared_input = was_active, None, None
            if packed_attention:
                config._attn_implementation = implementation

    def _dispatch_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (self._forwards[module] if self._is_active else type(module).forward)(module, *args, **kwargs)

    def _forward_compiled(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Evaluation and probe passes run eagerly: compiling for them would cost more time than it saves.
        use_compiled = self.use_compiled and layer.training and torch.is_grad_enabled()
        return (self._compiled_forwards[layer] if use_compiled else type(layer).forward)(layer, *args, **kwargs)

    def _forward_last_attention(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Recorded per call, because activation checkpointing reruns the layers of several chunks.
        self._layout = kwargs.get("packed_layout")
        return type(module).forward(module, *args, **kwargs)

    def _forward_pruned(self, layer: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layout = self._layout
        if layout is None or self._pruning is None or states.shape[:-1] != (1, layout.token_count):
            return self._forward_linear(layer, states, *args, **kwargs)
        indices = get_pooled_token_indices(layout.offsets, self._pruning.pooling).long()
        output = self._forward_linear(layer, states.index_select(1, indices), *args, **kwargs)
        return output.new_zeros(*states.shape[:-1], output.shape[-1]).index_copy_(1, indices, output)

    def _forward_linear(self, layer: Any, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Cast and save an input once. Autocast would do so for each of query, key, value and their adapters."""
        device_type, is_linear = states.device.type, type(layer) is nn.Linear
        is_autocast = torch.is_autocast_enabled(device_type) and states.dtype != torch.float64
        has_gain = is_autocast or (states.is_cpu and states.dtype == torch.float32 == layer.weight.dtype)
        is_training = self._training and layer.training
        if args or kwargs or not (is_training and has_gain and (is_linear or is_plain_lora(layer))):
            return type(layer).forward(layer, states, *args, **kwargs)
        shared, version = self._shared_input, (torch.is_grad_enabled(), 0 if states.is_inference() else states._version)
        if shared is None or shared.states is not states or shared.version != version:
            dtype = torch.get_autocast_dtype(device_type) if is_autocast else states.dtype
            # An accelerator would idle during the Python calls of recomputation.
            can_recompute = states.is_cpu and not (self._is_checkpointed or self._has_hooks)
            recomputed = RecomputedInput.from_tensor(states, dtype) if can_recompute else None
            matrix = states.to(dtype).reshape(-1, states.shape[-1])
            shared = self._shared_input = _SharedInput(states, version, matrix, recomputed)
        if is_linear:
            output = apply_linear(shared.matrix, layer.weight.to(shared.matrix.dtype), layer.bias, shared.recomputed)
        else:
            output = apply_lora_linear(layer, shared.matrix, shared.recomputed, inplace=not self._is_checkpointed)
        return output.view(*states.shape[:-1], output.shape[-1])
