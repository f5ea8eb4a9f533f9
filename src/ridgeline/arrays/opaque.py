"""Functions that torch.compile runs on fake tensors, without reading their Python."""

from collections.abc import Callable
from typing import Any

from ..system.modules import imported
from . import dynamo_is_tracing

BY_NAME: dict[str, Callable[..., Any]] = {}


def _named(function: Callable[..., Any]) -> str:
    name = f"{function.__module__}.{function.__name__}"
    BY_NAME[name] = function
    return name


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo puts a call of it in its graph. It takes tensors, constants and tuples."""
    name = _named(function)

    def call(*args: Any) -> Any:
        if not dynamo_is_tracing():
            return function(*args)
        from .torch_dynamo import call_by_name

        return call_by_name(name, *args)

    return call


def constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo runs it once, on constants, and keeps the result."""
    name = _named(function)

    def call(*args: Any) -> Any:
        if not dynamo_is_tracing():
            return function(*args)
        from .torch_dynamo import constant_by_name

        return constant_by_name(name, *args)

    return call


@constant
def is_exporting() -> bool:
    """In PyTorch 2.11, code that torch.compile traces is always told that it is being exported."""
    return bool(imported("torch").compiler.is_exporting())


def specialized(value: Any) -> Any:
    """With each symbolic number in these nested tuples fixed at its present value."""
    if isinstance(value, tuple):
        return tuple(map(specialized, value))
    torch = imported("torch")
    if isinstance(value, torch.SymFloat):
        return float(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def without_symbolic_floats(values: tuple[Any, ...], example: Any) -> tuple[Any, ...]:
    """torch.compile would compile again for each value of such a float, but not for a tensor."""
    torch = imported("torch")
    dtype = torch.float64 if getattr(example, "dtype", None) is torch.float64 else torch.float32
    return tuple(
        example.new_ones((), dtype=dtype) * x if isinstance(x, torch.SymFloat) else x
        for x in values
    )
