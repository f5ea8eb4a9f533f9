"""The user's code that a function may call, found by the names that it uses."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ..system.bytecode import with_nested

OURS = __name__.rsplit(".", 2)[0] + "."
LIBRARIES = (OURS, "abc.", "builtins.", "inspect.", "math.", "numpy.", "torch.", "jax.")
_IMPLIED = ("__call__", "__wrapped__", "forward", "_modules")
_MAX_ITEMS = 64  # a longer container is a table of numbers


@lru_cache(256)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for inner in with_nested(code) for name in inner.co_names)


def _is_librarys(x: Any) -> bool:
    return f"{x.__name__ if isinstance(x, ModuleType) else x.__module__}.".startswith(LIBRARIES)


def _held_by(function: FunctionType) -> list[Any]:
    held = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    return held


def code_reached(start: Any) -> Iterator[CodeType]:
    """Looking runs no code."""
    waiting, seen, used, tables = [start], {id(None): None}, {*_IMPLIED}, list[Any]()
    while waiting:
        for x in waiting:
            if id(x) in seen:
                continue
            seen[id(x)] = x
            if type(x) is FunctionType:
                if not _is_librarys(x):
                    yield from with_nested(x.__code__)
                    used |= (names := _names_in(x.__code__))
                    waiting += (*_held_by(x), *map(x.__globals__.get, names))
            elif type(x) in (MethodType, BuiltinMethodType):
                waiting += (getattr(x, "__func__", None), x.__self__)
            elif type(x) is partial:
                waiting += (x.func, x.args, x.keywords)
            elif type(x) in (staticmethod, classmethod):
                waiting.append(x.__func__)
            elif isinstance(x, tuple | list | dict):
                waiting += islice(x.values() if isinstance(x, dict) else x, _MAX_ITEMS)
            elif not (isinstance(x, type | ModuleType) and _is_librarys(x)):
                waiting += x.__bases__ if isinstance(x, type) else [type(x)]
                tables += [vars(x)] if type(x).__dictoffset__ else []
        members = (table[name] for table in tables for name in used if name in table)
        waiting = [x for x in members if id(x) not in seen]
