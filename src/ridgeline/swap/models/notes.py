"""What the report adds where a swapped layer will, as things stand, fuse less than it can."""

from typing import Any

import torch

from ..guards import is_plain_linear
from ..recipe import Recipe
from .head import Head
from .projections import is_tuned

_PROJECTIONS = ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "dense")


def note_on(module: Any, recipe: Recipe, device: torch.device) -> str | None:
    if isinstance(head := recipe.forward, Head):
        names = [".".join(head.projection)]
    elif recipe.activation:
        names = [name for name in _PROJECTIONS if hasattr(module, name)]
    else:
        return None
    for name, member in module.named_modules():
        if name in names and not is_plain_linear(member):
            return f"{name} is wrapped, hooked or quantised, so it is called as it is"
    return None if is_tuned(device) else "the products stay PyTorch's on this device"
