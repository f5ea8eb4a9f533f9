"""What a function reads from outside, watched so that its trace can be kept."""

import dis
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..arrays.library import is_array

_LIBRARIES = ("ridgeline", "math", "builtins", "numpy", "torch", "jax")
# The state of these is global, or in C.
_RANDOM = frozenset(("random", "rand", "randn", "randint", "getrandbits"))
_MOST_WATCHED = 64  # past that, tracing again is as quick
# Through these, a callable leads to other functions and objects.
_LINKS = ("__self__", "__func__", "__call__", "func", "args", "keywords", "fget", "function")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_inert(value: Any) -> bool:
    if isinstance(value, ModuleType | FunctionType | type):
        home = value.__name__ if isinstance(value, ModuleType) else value.__module__
        return (home or "").partition(".")[0] in _LIBRARIES
    return isinstance(value, Number | str | None)


def _is_opaque(value: Any) -> bool:
    """Whether it can change while all that we see of it stays: an array, an iterator, a set."""
    if isinstance(value, list | tuple | dict | property) or callable(value):
        return False
    is_dtype = type(value).__name__.lower().endswith("dtype")
    return is_array(value) or not (hasattr(value, "__dict__") or is_dtype)


class Surroundings:
    """Closure variables and globals, and the items and attributes that can be reached from them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._watched: list[tuple[Callable[[], Any], Any]] = []
        self._known: dict[int, Any] = {}  # all that was met, and the literals
        self._objects: list[Any] = []
        self._names: set[str] = set()
        self._visit(function)
        self._visit_attributes()

    def _watch(self, read: Callable[[], Any]) -> None:
        if len(self._watched) <= _MOST_WATCHED:
            with suppress(ValueError):  # a variable that has no value yet
                self._watched.append((read, value := read()))
                self._visit(value)

    def _visit(self, value: Any) -> None:
        if id(value) in self._known:
            return
        self._known[id(value)] = value
        if _is_inert(value) or _is_inert(getattr(value, "__self__", self)):
            return
        self._objects.append(value)
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, list | tuple | dict):
            self._watch(value.__len__)
            for key in value if isinstance(value, dict) else range(len(value)):
                self._watch(partial(value.__getitem__, key))
        elif callable(value) or isinstance(value, property | classmethod):
            for name in _LINKS:
                self._visit(getattr(type(value) if name == "__call__" else value, name, None))

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._watch(partial(getattr, cell, "cell_contents"))
        for code in _codes(function.__code__):
            self._known |= {id(constant): constant for constant in code.co_consts}
            self._names.update(code.co_names)
            names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
            for name in names & function.__globals__.keys():
                self._watch(partial(function.__globals__.get, name))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default)

    def _visit_attributes(self) -> None:
        """Any name in the code may be read from any object. Both sets grow on the way."""
        done: set[tuple[int, str]] = set()
        while pending := [
            (owner, name)
            for owner in self._objects
            for name in self._names
            if (id(owner), name) not in done
        ]:
            for owner, name in pending:
                done.add((id(owner), name))
                homes = (owner, *(owner if isinstance(owner, type) else type(owner)).__mro__)
                spaces = [getattr(home, "__dict__", {}) for home in homes if not _is_inert(home)]
                if any(name in space for space in spaces):
                    for space in spaces:
                        self._watch(partial(space.get, name))

    def explain(self, captured: Sequence[Any]) -> bool:
        """Whether watching suffices. An object may hide state, so what it computed is not kept."""
        if len(self._watched) > _MOST_WATCHED or self._names & _RANDOM:
            return False
        # An opaque object that is no operand may have picked a branch, or given a small int,
        # which is the same object as any literal of that value.
        operands = set(map(id, captured))
        if any(_is_opaque(value) and id(value) not in operands for value in self._objects):
            return False
        computed = [value for value in captured if id(value) not in self._known]
        is_plain = all(isinstance(value, FunctionType | tuple) for value in self._objects)
        return not computed or (is_plain and not any(map(is_array, computed)))

    def are_unchanged(self) -> bool:
        try:
            for read, value in self._watched:
                if read() is not value:
                    return False
        except (LookupError, ValueError):
            return False
        return True
