"""Everything that knows an array framework. An adapter is imported when its arrays first come."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import ArgumentTypeError
from ..system.modules import imported

if TYPE_CHECKING:
    from .adapter import Adapter

# A framework's module, and the name of its array type.
_FRAMEWORKS = {"torch": "Tensor", "numpy": "ndarray", "jax": "Array", "cupy": "ndarray"}

MAX_TYPES = 256  # later ones are looked up each time
_ADAPTER_BY_TYPE: dict[type, "Adapter"] = {}


def dynamo_is_tracing() -> bool:
    """Whether torch.compile is reading this code rather than running it."""
    torch = imported("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


@cache
def adapter_named(framework: str) -> "Adapter":
    adapter: Adapter = import_module(f".{framework}_adapter", __name__).ADAPTER
    return adapter


def adapter_of(value: object) -> "Adapter | None":
    if adapter := _ADAPTER_BY_TYPE.get(type(value)):
        return adapter
    if value is None or isinstance(value, int | float | str):
        return None
    for framework, array_type in _FRAMEWORKS.items():
        if isinstance(value, getattr(imported(framework), array_type, ())):
            adapter = adapter_named(framework)
            if len(_ADAPTER_BY_TYPE) < MAX_TYPES:
                register(type(value), adapter)
            return adapter
    return None


def register(array_type: type, adapter: "Adapter") -> None:
    """A higher floor calls it for an array type of its own."""
    _ADAPTER_BY_TYPE[array_type] = adapter


def has_no_framework(value: object) -> bool:
    """Whether it is an array that only our own kernels can compute with."""
    adapter = adapter_of(value)
    return adapter is not None and not adapter.has_functions


def common_adapter(title: str, names: Sequence[str], args: Sequence[Any]) -> "Adapter | None":
    """The adapter of the arrays among `args`, which have to come from one framework."""
    common, first = None, ""
    for name, arg in zip(names, args, strict=True):
        adapter = adapter_of(arg)
        if adapter and not common:
            common, first = adapter, name
        elif adapter and common and adapter is not common:
            raise ArgumentTypeError(
                f"{title}: {name}: expected a {common.name} array, like {first}, "
                f"got a {adapter.name} array"
            )
    return common


def reusable(array: Any) -> Any:
    """An alias of an input, to save for the backward to overwrite. None if that is not safe."""
    adapter = None if dynamo_is_tracing() else adapter_of(array)
    return adapter and adapter.reusable(array)
