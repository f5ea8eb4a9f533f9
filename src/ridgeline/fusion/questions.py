"""Finds where code asks what a variable is: a stand-in would give another answer than an array."""

from dis import Instruction
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import Any, NamedTuple

from ..system.bytecode import instructions

CALLS = ("isinstance", "is_tensor", "isscalar", "hasattr", "getattr", "type", "id")
_NAMED = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")
_NEVER_AN_OPERAND = ("tuple", "list", "dict", "str", "bool")


class Question(NamedTuple):
    ask: str  # one of `CALLS`, or "is"
    name: str
    line: int | None
    other: str | None = None  # in `name is other`

    def __str__(self) -> str:
        return f"`{self.name} is ...`" if self.ask == "is" else f"`{self.ask}({self.name}...)`"


def asks_class(step: Instruction) -> bool:
    return step.opname == "MATCH_CLASS" or (step.opname, step.argval) == ("LOAD_ATTR", "__class__")


def _loaded(step: Instruction, kinds: tuple[str, ...] = _VARIABLES) -> tuple[str, ...]:
    """Python 3.13 may load two at once."""
    if not step.opname.startswith(kinds):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def encloses(outer: Instruction, inner: Instruction) -> bool:
    """In the source. Where Python keeps no columns, the lines decide."""

    def span(at: Any) -> Any:
        return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)

    (start, end), (first, last) = span(outer.positions), span(inner.positions)
    return bool(start <= first and last <= end)


def _steps(code: CodeType) -> list[Instruction]:
    return [x for x in instructions(code) if x.opname not in ("PUSH_NULL", "PRECALL")]


def _names_a_container(step: Instruction) -> bool:
    is_named = step.opname == "LOAD_GLOBAL" and step.argval in _NEVER_AN_OPERAND
    return is_named or step.opname in ("BUILD_TUPLE", "BINARY_OP")


@lru_cache(maxsize=256)
def harmless(code: CodeType) -> frozenset[int]:
    """The offsets in each call like `isinstance(x, tuple)`, which a stand-in answers rightly."""
    steps, found = _steps(code), set[int]()
    for at, step in enumerate(steps):
        if _loaded(step, _NAMED) == ("isinstance",) and len(_loaded(steps[at + 1])) == 1:
            call = steps[at + 2 + len([*takewhile(_names_a_container, steps[at + 2 :])])]
            if call.opname == "CALL" and call.arg == 2:
                found.update(range(step.offset, call.offset + 1))
    return frozenset(found)


def _identities(steps: list[Instruction], at: int) -> list[Question]:
    operands = [*takewhile(lambda x: encloses(steps[at], x), reversed(steps[:at]))]
    if not operands or "LOAD_CONST" in (operands[0].opname, operands[-1].opname):
        return []
    line = getattr(steps[at].positions, "lineno", None)
    loads = [_loaded(x, (*_VARIABLES, "LOAD_GLOBAL")) for x in reversed(operands)]
    if all(loads) and len(pair := sum(loads, ())) == 2:
        return [Question("is", name, line, other) for name, other in (pair, pair[::-1])]
    return [Question("is", name, line) for x in operands for name in _loaded(x)]


@lru_cache(maxsize=256)
def questions_in(code: CodeType) -> tuple[Question, ...]:
    steps, found = _steps(code), []
    for at, step in enumerate(steps):
        if step.opname == "IS_OP":
            found += _identities(steps, at)
        elif step.opname in _NAMED and step.argval in CALLS and step.offset not in harmless(code):
            line = getattr(step.positions, "lineno", None)
            found += [Question(step.argval, name, line) for name in _loaded(steps[at + 1])[:1]]
    return tuple(found)
