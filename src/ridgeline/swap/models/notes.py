"""What the report adds where a swapped layer will, as things stand, fuse less than it can."""

from typing import Any

import torch

from .. import small_steps
from ..guards import is_plain_linear
from ..layers import torch_layer_norm
from ..recipe import Recipe
from .block import bert_output
from .head import Head
from .projections import is_tuned

_PROJECTIONS = ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "dense")


def note_on(module: Any, recipe: Recipe, device: torch.device) -> str | None:
    forward = recipe.forward
    is_masked_head = isinstance(forward, Head) and not forward.is_causal
    if device.type == "cuda" and (is_masked_head or forward in (torch_layer_norm, bert_output)):
        return small_steps.NOTE
    if isinstance(forward, Head):
        names = [".".join(forward.projection)]
    elif recipe.activation:
        names = [name for name in _PROJECTIONS if hasattr(module, name)]
    else:
        return None
    for name, member in module.named_modules():
        if name in names and not is_plain_linear(member):
            return f"{name} is wrapped, hooked or quantised, so it is called as it is"
    return None if is_tuned(device) else "the products stay PyTorch's on this device"
