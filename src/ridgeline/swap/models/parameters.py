"""The parameters of a forward that a recipe passes on without knowing them."""

import inspect
from typing import Any, TypeAlias

from torch import nn

Parameters: TypeAlias = tuple[tuple[str, Any], ...]  # each name, and its default or None

# transformers 5.24 renamed the cache, and still takes the old name.
OLD_CACHE, NEW_CACHE = "past_key_values", "cache"


def parameters_of(base: type[nn.Module]) -> Parameters:
    _, *parameters = inspect.signature(base.forward).parameters.values()
    named = (x for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
    return tuple((x.name, None if x.default is x.empty else x.default) for x in named)


def has_renamed_cache(parameters: Parameters) -> bool:
    return NEW_CACHE in dict(parameters)


def by_name(parameters: Parameters, args: tuple[Any, ...], named: Any) -> dict[str, Any] | None:
    """Every argument, defaults included. None for a call that the original would refuse."""
    if OLD_CACHE in named and has_renamed_cache(parameters):
        named = {**named}
        named.setdefault(NEW_CACHE, named.pop(OLD_CACHE))
    positional = {name: value for (name, _), value in zip(parameters, args, strict=False)}
    if len(positional) < len(args) or any(name in named for name in positional):
        return None
    return {**dict(parameters), **positional, **named}
