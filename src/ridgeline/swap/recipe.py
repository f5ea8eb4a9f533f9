"""A recipe: a forward to swap in, and how to tell whether it fits a layer."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from .models.helpers import Helpers
from .trials import Forward, Trial
from .wrappers import KNOWN_WRAPPERS, wrappers_of

RMS_NORM, SWIGLU_MLP, LINEAR_LOSS = "RMSNorm", "SwiGLUMLP", "LinearLoss"
LAYER_NORM, GEGLU_MLP, GELU_MLP = "LayerNorm", "GeGLUMLP", "GeluMLP"
ATTENTION, RESIDUAL = "Attention", "Residual"
LAYER_NAMES = (
    *(RMS_NORM, LAYER_NORM, SWIGLU_MLP, GEGLU_MLP, GELU_MLP),
    *(ATTENTION, RESIDUAL, LINEAR_LOSS),
)


class Recipe(NamedTuple):
    layer_name: str
    forward: Forward
    # Takes the layer, the class that the recipe is for, its forward, and a `Draw`.
    trials: Callable[..., Iterator[Trial]]
    activation: tuple[str, tuple[str, ...]] | None = None  # the member, and what it may be
    # All the names and strings that the original may use. A trial cannot take a branch that it
    # does not know of, but that branch will have a word of its own.
    words: frozenset[str] | None = None
    # Whether a layer that the user has customised is worth a warning, or only a line in the report.
    insists: bool = False


def words_of(base: type[nn.Module]) -> set[str]:
    function: Any = inspect.unwrap(base.forward)
    code = function.__code__
    # Longer strings are prose.
    strings = (x for c in code.co_consts for x in (c if isinstance(c, tuple) else [c]))
    names = (x for x in strings if isinstance(x, str) and x.isidentifier())
    return {
        *code.co_names,
        *code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount],
        *names,
    }


def unknown_code(recipe: Recipe, base: type[nn.Module]) -> str | None:
    """How the original differs from what the recipe was written for, as far as its code shows."""
    if not recipe.words:
        return None
    if patched := getattr(recipe.forward, "helpers", Helpers()).patched(base.forward):
        return f"its {patched} has been replaced or wrapped"
    if wrapper := min({*wrappers_of(base.forward)} - KNOWN_WRAPPERS, default=None):
        return f"its forward has changed, and is wrapped by {wrapper!r}"
    word = min(words_of(base) - recipe.words, default=None)
    return word and f"its forward has changed, and uses {word!r}"
