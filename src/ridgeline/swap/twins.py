"""Copies of a whole layer, on which to try a package's forward without touching the model."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .trials import MODULE_INTERNALS, Forward


def state_of(module: nn.Module) -> dict[str, Any]:
    """Unlike `settings_of`, with the private attributes, since unknown code may read any."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in MODULE_INTERNALS
        and name != "forward"
        and not name.startswith(("_ridgeline", "_replicate", "_compiled"))
    }


def twin_of(
    module: nn.Module, weight_for: Callable[[Tensor], Tensor], convert: Forward
) -> nn.Module:
    """With none of the module's hooks, and in evaluation mode so that it repeats itself."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    for name, value in state_of(module).items():
        is_container = isinstance(value, list | dict | set)
        vars(twin)[name] = copy.copy(value) if is_container else convert(value)
    for name, weight in module._parameters.items():
        if weight is not None:
            is_trained = weight.is_floating_point() and weight.itemsize > 1
            weight = nn.Parameter((weight_for if is_trained else convert)(weight), is_trained)
        twin._parameters[name] = weight
    twin._buffers.update({name: convert(buffer) for name, buffer in module._buffers.items()})
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else twin_of(child, weight_for, convert)
    twin.training = False
    return twin


def converter(device: torch.device, dtype: torch.dtype | None = None) -> Forward:
    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)

    return convert
