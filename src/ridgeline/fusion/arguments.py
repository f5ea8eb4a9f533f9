"""Refuses an epilogue that asks a stand-in for its type, and would so take the wrong branch."""

import dis
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

from ..arrays.opaque import constant
from ..errors import ArgumentTypeError
from .values import OUTSIDE, Value

_QUESTIONS = ("isinstance", "is_tensor", "isscalar", "hasattr", "type")
_IDLE = ("EXTENDED_ARG", "PUSH_NULL")


@lru_cache(maxsize=256)
def _questions_in(code: CodeType) -> tuple[tuple[int, str], ...]:
    """The place of each parameter that it asks about, and the question's start."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE]
    names, found = code.co_varnames[: code.co_argcount], []
    for callee, load in pairwise(steps):
        name = load.argval[0] if type(load.argval) is tuple and load.argval else load.argval
        is_named = callee.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
        is_variable = load.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        if is_named and callee.argval in _QUESTIONS and is_variable and name in names:
            found.append((names.index(name), f"{callee.argval}({name}"))
    return tuple(found)


@constant
def _questions(code: CodeType) -> Any:
    return _questions_in(code)


def check_unasked(op: str, epilogue: Any, arguments: Sequence[Any]) -> None:
    function = getattr(epilogue, "function", epilogue)
    if (code := getattr(function, "__code__", None)) is None:
        return
    for place, question in _questions(code):
        given = [None, *arguments] if hasattr(function, "__self__") else arguments
        if place < len(given) and isinstance(given[place], Value) and given[place].stage == OUTSIDE:
            raise ArgumentTypeError(
                f"{op}: epilogue: `{question}...)` asks about a stand-in, which is neither an "
                "array nor a number. Branch on None, a bool or a string in args"
            )
