"""Proves from its bytecode that a function reads only a few values from outside, and watches them.

Those values are immutable, or are functions that pass the same proof. Any other object may only
stand at the start of a dotted name, such as `config.scale`. Whatever is not understood fails it.
"""

import builtins
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from inspect import getattr_static
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..arrays.library import is_array
from ..spec.dtypes import ELEMENTS
from ..system.bytecode import instructions
from . import functions
from .values import Value

_BUILTINS = "abs bool enumerate float int len list max min pow range reversed round sum tuple zip"
_PURE = {
    *(id(getattr(builtins, name)) for name in _BUILTINS.split()),
    *(id(x) for x in vars(math).values() if callable(x)),
    *(id(x) for x in vars(functions).values() if getattr(x, "__globals__", 0) is vars(functions)),
}
_METHODS = {name for name in vars(Value) if not name.startswith("_")} | {"append"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
# With these a function could reach further, or could notice that an attribute is missing.
_UNPROVABLE = ("IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_SUPER_ATTR", "MATCH_CLASS", "PUSH_EXC_INFO")
_MISSING = object()


class _Read(NamedTuple):
    is_global: bool  # or else it is a variable of the closure
    names: tuple[str, ...]  # its own, and those of the attributes that follow
    is_operand_once: bool  # it goes straight into an operator, and no loop repeats that


def _reads_in(code: CodeType, outer: CodeType) -> Iterator[_Read | None]:
    """None stands for what cannot be followed."""
    steps = instructions(code)
    runs_once = code is outer and not any("BACKWARD" in step.opname for step in steps)
    end = 0
    for at, step in enumerate(steps):
        is_free = step.opname == "LOAD_DEREF" and step.argval in outer.co_freevars
        if is_free or step.opname == "LOAD_GLOBAL":
            dotted = [step, *takewhile(lambda x: x.opname in _ATTRIBUTES, steps[at + 1 :])]
            end = at + len(dotted)
            is_operand = steps[end].opname == "BINARY_OP" and steps[end].argrepr != "[]"
            yield _Read(not is_free, tuple(x.argval for x in dotted), runs_once and is_operand)
        elif step.opname in _UNPROVABLE or (
            step.opname in _ATTRIBUTES and at >= end and step.argval not in _METHODS
        ):
            yield None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reads_in(constant, outer)


@lru_cache(maxsize=256)
def _reads(code: CodeType) -> tuple[_Read | None, ...]:
    return tuple(_reads_in(code, code))


def _is_immutable(value: Any) -> bool:
    """A plain number or string, a dtype, one of NumPy's numbers, or a tuple of such."""
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    kind = value if isinstance(value, type) else type(value)
    if str(kind.__module__).partition(".")[0] in ("torch", "numpy", "jax", "ml_dtypes"):
        return kind.__name__ in ELEMENTS or kind.__name__.lower().endswith("dtype")
    return value is None or type(value) in (bool, int, float, str)


class Surroundings:
    """`is_proved` if the function does the same for as long as `are_unchanged()`.

    That also takes each of `arrays` to be an operand, for then nothing else can have read it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.arrays: list[Any] = []
        self._helpers: set[FunctionType] = set()
        self._terms: list[str] = []
        self._objects: dict[str, Any] = {}
        self.is_proved = id(function) in _PURE or self._proves(function, takes_arrays=True)
        # One expression, since a loop would cost every warm call.
        text = f"lambda: {' and '.join(self._terms) or True}"
        self.are_unchanged: Callable[[], bool] = eval(_compiled(text), self._objects)

    def _watch(self, form: str, value: Any, *parts: Any) -> Any:
        names = [f"x{len(self._objects) + at}" for at in range(len(parts) + 1)]
        self._objects.update(zip(names, (*parts, value), strict=True))
        self._terms.append(f"{form.format(*names)} is {names[-1]}")
        return value

    def _is_fixed(self, value: Any) -> bool:
        if id(value) in _PURE or _is_immutable(value):
            return True
        if type(value) is not FunctionType or vars(value):
            return False
        is_known = value in self._helpers
        self._helpers.add(value)
        return is_known or self._proves(value, takes_arrays=False)

    def _proves(self, function: Any, takes_arrays: bool) -> bool:
        if type(function) is not FunctionType:
            return False
        code = self._watch("{}.__code__", function.__code__, function)
        defaults = list(function.__defaults__ or ())
        if defaults:
            self._watch("{}.__defaults__", function.__defaults__, function)
        for name, value in (function.__kwdefaults__ or {}).items():
            defaults.append(self._watch("{}.__kwdefaults__[{}]", value, function, name))
        return all(map(self._is_fixed, defaults)) and all(
            read and self._proves_read(function, read, takes_arrays) for read in _reads(code)
        )

    def _variable(self, function: FunctionType, name: str, is_global: bool) -> Any:
        if not is_global:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            return self._watch("{}.cell_contents", cell.cell_contents, cell)
        for space in (function.__globals__, vars(builtins)):
            if name in space:
                return self._watch("{}[{}]", space[name], space, name)
            self._watch("({1} in {0})", False, space, name)
        return _MISSING

    def _proves_read(self, function: FunctionType, read: _Read, takes_arrays: bool) -> bool:
        try:
            value = self._variable(function, read.names[0], read.is_global)
        except ValueError:  # a variable that has no value yet
            return False
        for name in read.names[1:]:
            if type(value) is list and name == read.names[-1] == "append":  # which reads nothing
                return True
            # Looking runs no code: a property is found as itself, and is not fixed.
            owner, value = value, getattr_static(value, name, _MISSING)
            is_bound = hasattr(type(value), "__get__") and not isinstance(owner, ModuleType | type)
            if value is _MISSING and isinstance(owner, ModuleType):  # it may yet be imported
                self._watch("({1} in {0})", False, vars(owner), name)
            if value is _MISSING or is_bound or not name.isidentifier():
                return False
            self._watch(f"{{}}.{name}", value, owner)
        if takes_arrays and read.is_operand_once and is_array(value):
            self.arrays.append(value)
            return sum(value is other for other in self.arrays) == 1
        return self._is_fixed(value)

    def explain(self, captured: Sequence[Any]) -> bool:
        """Whether a trace with these operands may be kept."""
        return self.is_proved and {*map(id, self.arrays)} <= {*map(id, captured)}


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<surroundings>", "eval")
