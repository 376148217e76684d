"""Traversals of a model without the name building of `nn.Module`'s, which Trainer would repeat in every step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


def list_modules(*roots: nn.Module) -> list[nn.Module]:
    """A module with several parents is listed once per parent."""
    modules: list[Any] = list(roots)
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def list_parameters(*roots: nn.Module) -> list[nn.Parameter]:
    weights = _list_parameter_uses(roots)
    return list(dict(zip(map(id, weights), weights, strict=True)).values())


def _list_parameter_uses(roots: Iterable[nn.Module]) -> list[nn.Parameter]:
    """A tied parameter is listed once per module."""
    slots = [module._parameters for module in list_modules(*roots)]
    return [weight for parameters in slots if parameters for weight in parameters.values() if weight is not None]


def _set_mode(model: nn.Module, mode: bool = True) -> nn.Module:
    is_unchanged = {module.training for module in list_modules(model)} == {mode}
    return model if is_unchanged else type(model).train(model, mode)


def _clear_gradients(model: nn.Module, set_to_none: bool = True) -> None:
    if not set_to_none:
        return type(model).zero_grad(model, set_to_none)
    for weight in _list_parameter_uses([model]):
        weight.grad = None


@contextmanager
def use_fast_traversals(model: nn.Module) -> Iterator[None]:
    """Replace `model.train` and `model.zero_grad` by faster equivalents."""
    methods = {"train": partial(_set_mode, model), "zero_grad": partial(_clear_gradients, model)}
    names = methods.keys() - vars(model).keys()
    vars(model).update({name: methods[name] for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(model)[name]
