"""The few things that code can do without asking a symbol, found by reading its instructions."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

_UNSEEN = {
    "PUSH_EXC_INFO": "has a `try` or `with` block",
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "matches patterns"),
}
_OF_SYMBOLS = {"__class__", "__doc__", "__module__", "__slots__"}
_SPREADS = ("LIST_EXTEND", "CALL_FUNCTION_EX")


class Survey(NamedTuple):
    obstacle: str | None  # to recording it
    singletons: tuple[Any, ...]  # what it compares with by `is`


@lru_cache(1024)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from with_nested(inner)


@lru_cache(1024)
def survey(function: CodeType) -> Survey:
    singletons = []
    for code in with_nested(function):
        if name := min(_OF_SYMBOLS & {*code.co_names}, default=None):
            return Survey(f"reads {name}", ())
        for before, step in pairwise(instructions(code)):
            if step.opname in _UNSEEN:
                return Survey(_UNSEEN[step.opname], ())
            if (
                step.opname in ("STORE_DEREF", "DELETE_DEREF")
                and step.argval in function.co_freevars
            ):
                return Survey(f"sets the nonlocal {step.argval}", ())
            if step.opname == "IS_OP":
                if before.opname != "LOAD_CONST" or step.is_jump_target:
                    return Survey("compares two objects by `is`", ())
                singletons.append(before.argval)
            elif step.opname.endswith("_NONE"):
                singletons.append(None)
    return Survey(None, tuple(dict.fromkeys(singletons)))


@lru_cache(1024)
def last_identity_test(code: CodeType) -> int:
    """The offset past which it never again asks whether something `is` a singleton."""
    steps = instructions(code)
    nested = (inner for inner in code.co_consts if isinstance(inner, CodeType))
    if code.co_flags & inspect.CO_GENERATOR or any(survey(inner).singletons for inner in nested):
        return sys.maxsize
    tests = (x.offset for x in steps if x.opname == "IS_OP" or x.opname.endswith("_NONE"))
    last = max(tests, default=-1)
    for step in steps:
        if "BACKWARD" in step.opname and step.argval <= last:
            last = max(last, step.offset)
    return last


def unpacking(frame: FrameType) -> tuple[int, int | None] | None:
    """How many names the running instruction fills before a star, and after it if it has one."""
    *_, step = (x for x in instructions(frame.f_code) if x.offset <= frame.f_lasti)
    if step.opname == "UNPACK_SEQUENCE":
        return step.argval, None
    if step.opname == "UNPACK_EX":
        return step.argval & 0xFF, step.argval >> 8
    return (0, 0) if step.opname in _SPREADS else None


def is_only_passed_on(frame: FrameType, name: str) -> bool:
    """Whether all that the rest of the frame does with this variable is `f(**name)`."""
    steps = instructions(frame.f_code)
    loops = any("JUMP_BACKWARD" in x.opname or x.opname == "FOR_ITER" for x in steps)
    return name not in (*frame.f_code.co_cellvars, *frame.f_code.co_freevars) and all(
        following.opname == "DICT_MERGE"
        for step, following in pairwise(steps)
        if "LOAD_FAST" in step.opname
        and (loops or step.offset > frame.f_lasti)
        and name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    )
