"""Which classes have a kernel. The table is our own, so the `kernels` package plays no part."""

import inspect

from torch import nn

from . import layers
from .marks import Mark
from .models.families import LLAMA_NORM, SWIGLU, recipe_of
from .recipe import LAYER_NORM, RMS_NORM, SWIGLU_MLP, Recipe
from .trials import norm_trials

_TORCH = {
    nn.RMSNorm: LLAMA_NORM._replace(forward=layers.torch_rms_norm),
    nn.LayerNorm: Recipe(LAYER_NORM, layers.torch_layer_norm, norm_trials),
}


def recipe_for(module: nn.Module) -> tuple[Recipe, type[nn.Module]] | None:
    """The recipe, and the class that it was written for: the module's own, or a base of it."""
    for base in type(module).__mro__:
        if recipe := _TORCH.get(base) or recipe_of(base):
            return recipe, base
    return None


# What a layer of each name holds by convention: a setting, and these members and no others.
_CONVENTIONS = {
    RMS_NORM: (LLAMA_NORM, "variance_epsilon", {"weight"}),
    SWIGLU_MLP: (SWIGLU, "intermediate_size", {"gate_proj", "up_proj", "down_proj", "act_fn"}),
}


def recipe_for_mark(module: nn.Module, mark: Mark) -> tuple[Recipe, type[nn.Module]] | None:
    """For a class that is in no table."""
    if mark.is_a_librarys or mark.name not in _CONVENTIONS:
        return None
    recipe, setting, expected = _CONVENTIONS[mark.name]
    members = {*module._parameters, *module._buffers, *module._modules}
    takes_one_input = len(inspect.signature(mark.base.forward).parameters) == 2
    fits = members == expected and hasattr(module, setting) and takes_one_input
    return (recipe, mark.base) if fits else None
