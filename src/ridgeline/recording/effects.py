"""What the calls that a recording could not follow may change, from the code that they can reach.

A program's guards run before it starts, and it cannot turn back once it has made such a call. So
nothing that it takes for granted after one may be among these changes.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..system.bytecode import instructions, with_nested
from .branches import unguarded
from .callees import LASTING, QUESTIONS, UNFOLLOWED, home_of, is_named
from .graph import UNKNOWN, Graph, Node, Role, ancestors, is_plain

_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_STORES_ANY = frozenset(("setattr", "delattr", "__setattr__", "__dict__", "vars", "globals"))
# Python and PyTorch use these members of an object without the code's naming them.
_IMPLIED = """__call__ __enter__ __exit__ __getattr__ __getitem__ __setitem__ __iadd__ __next__
    forward _modules _forward_hooks _forward_pre_hooks""".split()  # noqa: SIM905
_COLLECTIONS = (tuple, list, set, deque, dict)
_LIBRARIES = {*UNFOLLOWED, "transformers", "peft", "bitsandbytes"}


class _Names(NamedTuple):
    used: set[str]
    stored: set[str]  # as attributes or globals
    nonlocals: set[str]  # that it sets


@lru_cache(1024)
def _names_in(function: CodeType) -> _Names:
    codes = [*with_nested(function)]
    steps = [step for code in codes for step in instructions(code)]
    used = {name for code in codes for name in code.co_names}
    stored = {x.argval for x in steps if x.opname in _STORES}
    return _Names(used, stored, {x.argval for x in steps if x.opname == "STORE_DEREF"})


def _is_librarys(x: Any) -> bool:
    """Its code changes no setting of a model in a forward, and there is much of it."""
    home = x.__name__ if isinstance(x, ModuleType) else home_of(x) if is_named(x) else ""
    return home.partition(".")[0] in _LIBRARIES


def _members(owners: list[Any], names: set[str]) -> list[Any]:
    tables = (getattr(x, "__dict__", {}) for x in owners if names and type(x).__dictoffset__)
    return [table[name] for table in tables for name in names.intersection(table)]


class _Effects:
    def __init__(self, calls: list[Node]) -> None:
        given = [x for call in calls for x in call.inputs]
        given += [x.args[0] for x in given if x.target is getattr and x.value is UNKNOWN]
        # A function that comes as an argument could do anything.
        self._is_unbounded = any(getattr(x.target, "role", None) is Role.EARLY for x in calls)
        self._used, self._stored, self._cells = (
            {*_IMPLIED, *(x.name for x in calls)},
            set[str](),
            set[int](),
        )
        self._reached: dict[int, Any] = {}
        waiting, owners = [x.value for x in given if x.value is not UNKNOWN], list[Any]()
        asked = set[str]()  # of all the owners
        while waiting:
            newcomers = self._reach(waiting)
            # More code uses more names, of the objects so far too.
            waiting = _members(owners, self._used - asked) + _members(newcomers, self._used)
            owners += newcomers
            asked |= self._used
        self._stored |= {"training"} if self._used & {"train", "eval"} else set()

    def _reach(self, waiting: list[Any]) -> list[Any]:
        """These, and their parts. It gives the new ones whose members count too."""
        owners = []
        while waiting:
            if not (
                id(x := waiting.pop()) in self._reached or is_plain(x) or isinstance(x, Tensor)
            ):
                self._reached[id(x)] = x
                waiting += self._parts(x)
                owners += [] if _is_librarys(x) else [x]
        return owners

    def _parts(self, x: Any) -> Iterator[Any]:
        yield from x.__bases__ if isinstance(x, type) else [type(x)]
        if isinstance(x, FunctionType):
            yield from self._parts_of_function(x)
        elif isinstance(x, _COLLECTIONS):
            yield from x.values() if isinstance(x, dict) else x
        elif isinstance(x, MethodType):
            yield from (x.__func__, x.__self__)
        elif isinstance(x, partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, property):
            yield from (x.fget, x.fset)
        elif isinstance(x, staticmethod | classmethod):
            yield x.__func__

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        """A library's code is not read, but it may wrap a model's."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        held = []
        for cell in cells.values():
            with suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
        if _is_librarys(function):
            yield from (x for x in held if isinstance(x, FunctionType))
            return
        used, stored, nonlocals = _names_in(code)
        self._used |= used
        self._stored |= stored
        self._cells |= {id(cell) for name, cell in cells.items() if name in nonlocals}
        yield from (*held, function.__defaults__, function.__kwdefaults__)
        yield from (function.__globals__.get(name) for name in used)
        yield from [function.__globals__] * ("globals" in used)

    def may_change(self, read: Node) -> bool:
        owner, *key = [getattr(x, "value", x) for x in read.args] or [None]
        if type(owner) is CellType:  # which is read when its function starts
            return id(owner) in self._cells
        if not read.epoch:
            return False
        if self._is_unbounded:
            return True
        if any(read.target is question for question in QUESTIONS):
            return not self._used.isdisjoint(("set_grad_enabled", "set_autocast_enabled"))
        is_global = type(owner) is dict and read.args[0].target is None
        is_named = (read.target in (getattr, hasattr) or is_global) and key
        if is_named and type(key[0]) is str and key[0] in self._stored:
            return True
        if read.target in (getattr, hasattr):
            return id(owner) in self._reached and not self._used.isdisjoint(_STORES_ANY)
        has_items = read.target not in LASTING and not isinstance(owner, tuple | nn.Module)
        return has_items and id(owner) in self._reached and hasattr(type(owner), "__len__")


def endangered(graph: Graph) -> str | None:
    """The name of something that it takes for granted, and that one of its calls may change."""
    if not (calls := [unguarded(x) for x in graph.nodes if x.role is Role.OPAQUE]):
        return None
    effects, granted = _Effects(calls), ancestors([*graph.guards])
    read = next((x for x in graph.nodes if x in granted and effects.may_change(x)), None)
    return next((x for x in read.args if type(x) is str), read.name) if read else None
