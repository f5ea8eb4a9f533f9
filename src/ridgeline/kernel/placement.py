"""`device=`: where a call on NumPy arrays runs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, TypeVar

from ..arrays import adapter_named, adapter_of
from ..errors import ArgumentTypeError

OpT = TypeVar("OpT", bound=Callable[..., Any])

# Written out for each op, since passing on *args and **kwargs would slow every call.
_FRONT = """
def bind(body, call_on, partial):
    def {name}({positional}, *, {keywords}):
        if device is None:
            return body({all})
        return call_on(device, "{name}", partial(body, {all}), [{all}])
    return {name}
"""


def takes_device(op: OpT) -> OpT:
    """Serves the `device` keyword that `op` declares, and that its body leaves alone."""
    assert isinstance(op, FunctionType)
    code = op.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    by_position = code.replace(co_argcount=len(names), co_kwonlyargcount=0)
    source = _FRONT.format(
        name=op.__name__,
        positional=", ".join(names[: code.co_argcount]),
        keywords=", ".join(names[code.co_argcount :]),
        all=", ".join(names),
    )
    defined: dict[str, Any] = {}
    exec(compile(source, f"<{op.__name__}>", "exec"), op.__globals__, defined)
    front = defined["bind"](FunctionType(by_position, op.__globals__), call_on, partial)
    front.__defaults__, front.__kwdefaults__ = op.__defaults__, op.__kwdefaults__
    update_wrapper(front, op)
    return front  # type: ignore[no-any-return]


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple | list) else (value,)


def call_on(device: object, title: str, call: Callable[[], Any], args: Iterable[Any]) -> Any:
    """Makes `call`, whose arguments are `args`, with its kernels on `device`."""
    from ..arrays.numpy_adapter import DETOUR
    from .raw.staging import detour_to

    for adapter in map(adapter_of, _leaves(args)):
        if adapter and adapter is not adapter_named("numpy"):
            raise ArgumentTypeError(
                f"{title}: device: expected None beside a {adapter.name} array, got {device!r}. "
                "Only NumPy arrays are moved; the others are computed where they are"
            )
    token = DETOUR.set(detour_to(device, title))
    try:
        return call()
    finally:
        DETOUR.reset(token)
