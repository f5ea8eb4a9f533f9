"""`@rl.epilogue`: a function whose trace is kept for as long as it cannot be stale."""

import dis
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, update_wrapper
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from ..errors import ArgumentTypeError

_LIBRARIES = ("ridgeline", "math", "numpy", "torch", "jax")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_library(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    if isinstance(value, ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, FunctionType):
        return _is_library(value.__module__)
    return isinstance(value, Number | str | BuiltinFunctionType | None)


class Surroundings:
    """The closure variables and globals that a function reads, and those that it calls do."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._known: list[Any] = []  # the watched values, and the literals
        self._reads_objects = False
        self._visit(function)

    def _visit(self, value: Any) -> None:
        if any(value is known for known in self._known):
            return
        self._known.append(value)
        if isinstance(value, Epilogue):
            self._visit(value.function)
        elif isinstance(value, FunctionType) and not _is_library(value.__module__):
            self._visit_function(value)
        elif not _is_immutable(value):
            self._reads_objects = True

    def _visit_function(self, function: FunctionType) -> None:
        readers = [partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ()]
        for code in _codes(function.__code__):
            self._known += code.co_consts
            names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
            present = names & function.__globals__.keys()
            readers += [partial(function.__globals__.get, name) for name in present]
        for read in readers:
            with suppress(ValueError):  # a variable that has no value yet
                self._watched.append((read, read()))
                self._visit(read())
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default)

    def explain(self, captured: Sequence[Any]) -> bool:
        """Whether watching them suffices. It does not for what came out of an object."""
        return not self._reads_objects or all(
            any(value is known for known in self._known) for value in captured
        )

    def are_unchanged(self) -> bool:
        for read, value in self._watched:  # noqa: SIM110 (a generator costs more on each call)
            if read() is not value:
                return False
        return True


class Epilogue:
    """What `@rl.epilogue` returns. Calling it calls the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.traces: dict[Any, tuple[Surroundings, Any]] = {}

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """A method can read anything from its instance, so it is traced on each call."""
        return self if instance is None else partial(self.function, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        return name if getattr(module, name, None) is self else (Epilogue, (self.function,))


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Traces `function` once instead of on each call. It should take what varies in `args`."""
    if not callable(function):
        raise ArgumentTypeError(f"epilogue: expected a function, got {type(function).__name__}")
    return function if isinstance(function, Epilogue) else Epilogue(function)
