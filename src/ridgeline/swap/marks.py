"""Marks give a class or a function the layer name that a mapping refers to."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from torch import nn

from ..errors import ArgumentTypeError
from .functions import as_module

Condition: TypeAlias = Callable[[Any], bool]

_DECORATED_CLASS = re.compile(
    r'^@use_kernel_forward_from_hub\("(\w+)"\)\n(?:@.*\n)*class (\w+)', re.MULTILINE
)


class Mark(NamedTuple):
    name: str
    base: type[nn.Module]  # the class that was marked: the module's own, or a base of it
    is_a_librarys: bool  # transformers marks many layers that a user never means to map


def _check_mark(layer_name: object, condition: object) -> None:
    if not isinstance(layer_name, str):
        raise ArgumentTypeError(
            f'layer_name: expected a name such as "RMSNorm", got {layer_name!r}'
        )
    if not (condition is None or callable(condition)):
        raise ArgumentTypeError(f"condition: expected a function of the module, got {condition!r}")


def replace_kernel_forward_from_hub(
    cls: type[nn.Module], layer_name: str, condition: Condition | None = None
) -> None:
    """Mark a class. With `condition`, only the instances for which it holds are swapped."""
    _check_mark(layer_name, condition)
    if not inspect.isclass(cls):
        raise ArgumentTypeError(f"cls: expected a class or a function to mark, got {cls!r}")
    # The attributes are those of `kernels`, so that either library honours the other's marks.
    marked: Any = cls
    marked.kernel_layer_name = layer_name
    marked.kernel_condition = staticmethod(condition or (lambda _: True))


def use_kernel_forward_from_hub(
    layer_name: str, condition: Condition | None = None
) -> Callable[[Any], Any]:
    """Decorate a class or a function with its layer name."""
    _check_mark(layer_name, condition)

    def decorate(target: Any) -> Any:
        if is_function := inspect.isfunction(target):
            target = as_module(target)
        replace_kernel_forward_from_hub(
            type(target) if is_function else target, layer_name, condition
        )
        return target

    return decorate


def use_kernel_func_from_hub(func_name: str) -> Callable[[Any], Any]:
    """The older name of `use_kernel_forward_from_hub`."""
    return use_kernel_forward_from_hub(func_name)


@cache
def _marks_in_source(module_name: str) -> dict[str, str]:
    """transformers applies its marks only beside one release of `kernels`, so we read them."""
    try:
        source = inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return {}
    return {kind: name for name, kind in _DECORATED_CLASS.findall(source)}


def mark_of(module: nn.Module) -> Mark | None:
    for base in type(module).__mro__:
        name = vars(base).get("kernel_layer_name")
        # The class of a function that `kernels` 0.16 marked tells nothing of where it is from.
        homes = (base.__module__, *_homes_of_function(base))
        is_a_librarys = any(home.startswith("transformers.") for home in homes)
        if not name and is_a_librarys:
            name = _marks_in_source(base.__module__).get(base.__name__)
        if name:
            return Mark(str(name), base, is_a_librarys)
    return None


def _homes_of_function(base: type[nn.Module]) -> list[str]:
    if not base.__module__.startswith("kernels."):
        return []
    wrapped = inspect.getclosurevars(base.forward).nonlocals.values()
    return [str(getattr(function, "__module__", "")) for function in wrapped]
