"""Keys that are equal for the modules that one probe speaks for."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import nn

from .trials import settings_of
from .twins import state_of

_PLAIN = (bool, int, float, str, tuple, type(None))


def _spelled(attributes: Mapping[str, Any]) -> str:
    return repr([(name, x if isinstance(x, _PLAIN) else id(x)) for name, x in attributes.items()])


def kind_of(module: nn.Module) -> Hashable:
    """For a recipe, whose trials bring their own members."""
    settings = {name: x for name, x in settings_of(module).items() if name != "layer_idx"}
    weights = [(name, weight.shape) for name, weight in module.named_parameters(recurse=False)]
    return type(module), _spelled(settings), *weights, *map(type, module.children())


def kind_of_tree(module: nn.Module) -> Hashable:
    """For a package's layer, which is tried on a twin with all its members."""
    settings = [(type(part), _spelled(state_of(part))) for part in module.modules()]
    return *settings, *((t.shape, t.dtype) for t in (*module.parameters(), *module.buffers()))
