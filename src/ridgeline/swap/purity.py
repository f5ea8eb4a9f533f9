"""The rules for a package's layer, whose forward runs with another module as `self`."""

import inspect
from typing import Any

from torch import nn

from ..errors import LayerError
from .mode import Mode

_ALLOWED_MEMBERS = {"can_torch_compile", "has_backward"}


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def check_layer(layer: Any, host: type[nn.Module], origin: object) -> None:
    if not (inspect.isclass(layer) and issubclass(layer, nn.Module)):
        raise LayerError(f"{origin}: expected a subclass of torch.nn.Module, got {layer!r}")
    if layer.__init__ is not nn.Module.__init__:
        raise LayerError(f"{origin}: a layer may have no constructor, since it would never run")
    members = set(dir(layer)) - set(dir(nn.Module)) - _ALLOWED_MEMBERS
    if extra := sorted(name for name in members if not _is_dunder(name)):
        raise LayerError(
            f"{origin}: a layer may have no additional members, since {host.__name__} would "
            f"lack them, and it has {', '.join(extra)}"
        )
    ours, theirs = inspect.signature(layer.forward), inspect.signature(host.forward)
    kinds = [[p.kind for p in signature.parameters.values()] for signature in (ours, theirs)]
    if kinds[0] != kinds[1]:
        raise LayerError(
            f"{origin}: expected a forward with the number and kinds of arguments of "
            f"{host.__name__}.forward{theirs}, got the signature {ours}"
        )


def unmet_need(layer: type[nn.Module], needs: Mode) -> str | None:
    if Mode.TRAINING in needs and not getattr(layer, "has_backward", True):
        return "backward"
    if Mode.TORCH_COMPILE in needs and not getattr(layer, "can_torch_compile", False):
        return "torch.compile"
    return None
