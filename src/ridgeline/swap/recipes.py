"""Which classes have a kernel. The table is our own, so the `kernels` package plays no part."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from . import layers
from .marks import Mark


class Recipe(NamedTuple):
    layer_name: str
    forward: Callable[..., Any]
    width: Callable[[Any], int]  # of the rows that the kernel gets


RMS_NORM, SWIGLU_MLP = "RMSNorm", "SwiGLUMLP"

_LLAMA_NORM = Recipe(RMS_NORM, layers.llama_rms_norm, lambda norm: norm.weight.shape[-1])
_CENTERED_NORM = Recipe(RMS_NORM, layers.zero_centered_rms_norm, _LLAMA_NORM.width)
_TORCH_NORM = Recipe(RMS_NORM, layers.torch_rms_norm, lambda norm: math.prod(norm.normalized_shape))
_MLP = Recipe(SWIGLU_MLP, layers.swiglu_mlp, lambda mlp: mlp.intermediate_size)

# Class-name prefixes in transformers.models, and the recipe of each one's norm.
_FAMILIES = {
    **dict.fromkeys(("Llama", "Mistral", "Mistral3", "Mistral4", "Mixtral"), _LLAMA_NORM),
    **dict.fromkeys(("Ministral", "Ministral3"), _LLAMA_NORM),
    **dict.fromkeys(("Qwen2", "Qwen2Moe", "Qwen2VL", "Qwen2_5_VL"), _LLAMA_NORM),
    **dict.fromkeys(("Qwen3", "Qwen3Moe", "Qwen3VLText", "Qwen3VLMoeText"), _LLAMA_NORM),
    **dict.fromkeys(("Qwen3Next", "Qwen3_5", "Qwen3_5Moe"), _CENTERED_NORM),
}
_TRANSFORMERS = {
    **{f"{family}RMSNorm": norm for family, norm in _FAMILIES.items()},
    **{f"{family}MLP": _MLP for family in _FAMILIES},
}


def recipe_for(module: nn.Module) -> tuple[Recipe, type[nn.Module]] | None:
    """The recipe, and the class that it was written for: the module's own, or a base of it."""
    for base in type(module).__mro__:
        if base is nn.RMSNorm:
            return _TORCH_NORM, base
        if base.__module__.startswith("transformers.models.") and base.__name__ in _TRANSFORMERS:
            return _TRANSFORMERS[base.__name__], base
    return None


# What a layer of each name holds by convention: a setting, and these members and no others.
_CONVENTIONS = {
    RMS_NORM: (_LLAMA_NORM, "variance_epsilon", {"weight"}),
    SWIGLU_MLP: (_MLP, "intermediate_size", {"gate_proj", "up_proj", "down_proj", "act_fn"}),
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
