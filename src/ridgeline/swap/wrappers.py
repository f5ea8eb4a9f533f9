"""A forward's decorators stay as they are. Only the function inside them is swapped."""

from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any

from ..integrations.experts import is_dispatcher
from ..recording.callees import COPIES, home_of
from .access import access


def _holds(cell: CellType, function: Any) -> bool:
    with suppress(ValueError):  # an empty cell
        return cell.cell_contents is function
    return False


def wrapped_by(wrapper: Any) -> Any:
    """The function that it decorates and holds in its closure, if there is one."""
    inner, cells = getattr(wrapper, "__wrapped__", None), getattr(wrapper, "__closure__", None)
    is_plain = isinstance(wrapper, FunctionType) and isinstance(inner, FunctionType)
    if is_dispatcher(wrapper):  # it may never call what it wraps
        return None
    return inner if is_plain and any(_holds(cell, inner) for cell in cells or ()) else None


def innermost(forward: Any) -> Any:
    return innermost(inner) if (inner := wrapped_by(forward)) else forward


def rewrapped(forward: Any, core: Callable[..., Any]) -> Callable[..., Any]:
    """`core`, inside copies of the decorators of `forward`."""
    if not (inner := wrapped_by(forward)):
        return core
    new = CellType(within := rewrapped(inner, core))
    cells = tuple(new if _holds(cell, inner) else cell for cell in forward.__closure__)
    twin = FunctionType(forward.__code__, forward.__globals__, None, forward.__defaults__, cells)
    twin.__kwdefaults__ = forward.__kwdefaults__
    is_routing = home_of(forward).startswith("kernels.")
    return update_wrapper(_routing_if_swapped(twin, within) if is_routing else twin, forward)


def _routing_if_swapped(routing: Any, direct: Any) -> Callable[..., Any]:
    """`kernels` routes marked functions to a layer's copies. A compiled checkpoint refuses that."""

    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        for copy in module.__dict__.get(COPIES, {}).values():
            if access(copy) != ():
                return routing(module, *args, **kwargs)
        return direct(module, *args, **kwargs)

    return forward
