"""Refuses an epilogue that asks a stand-in for its type, and would so take the wrong branch."""

import dis
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

from ..arrays import dynamo_is_tracing
from ..arrays.opaque import constant
from ..errors import ArgumentTypeError
from ..system.modules import imported
from . import tracing
from .values import OUTSIDE, Value

_QUESTIONS = ("isinstance", "is_tensor", "isscalar", "hasattr", "type")
_IDLE = ("EXTENDED_ARG", "PUSH_NULL")
_ANSWERING = ("abc", "inspect", "numpy", "torch", "jax")
_OURS = __name__.rsplit(".", 2)[0] + "."
_LIBRARIES = (_OURS, *(f"{name}." for name in _ANSWERING))
_ADVICE = (
    "asks about a stand-in, which is neither an array nor a number. Branch on None, a bool or a "
    "string in args"
)


def _refuse_a_question(frame: FrameType) -> None:
    """Operators and our own functions look at types too, and those know a stand-in."""
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _ANSWERING:
        frame = frame.f_back
    code = frame.f_code
    if frame.f_globals.get("__name__", "").startswith(_OURS):
        return
    if not {*_QUESTIONS, "getattr"}.isdisjoint(code.co_names):
        *_, step = (x for x in dis.get_instructions(code) if x.offset <= frame.f_lasti)
        if "CALL" in step.opname:
            raise ArgumentTypeError(f"{code.co_name} {_ADVICE}")


class WatchedValue(Value):
    """It notices `isinstance` and `hasattr` in whatever function it is passed to."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        _refuse_a_question(sys._getframe(1))
        return WatchedValue

    def __getattr__(self, name: str) -> Any:
        _refuse_a_question(sys._getframe(1))
        raise AttributeError(f"'Value' object has no attribute {name!r}")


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


@constant
def _names(code: CodeType) -> Any:
    return code.co_names


def _check_helpers(op: str, function: Any, seen: list[Any]) -> None:
    """Under torch.compile nothing can watch. This error has it run the call eagerly."""
    spaces = function.__globals__
    for helper in [spaces[name] for name in _names(function.__code__) if name in spaces]:
        is_function = isinstance(helper, FunctionType) and helper not in seen
        if is_function and not f"{helper.__module__}.".startswith(_LIBRARIES):
            for _, question in _questions(helper.__code__):
                raise ArgumentTypeError(f"{op}: epilogue: `{question}...)` {_ADVICE}")
            seen.append(helper)
            _check_helpers(op, helper, seen)


def _check_unasked(op: str, epilogue: Any, arguments: Sequence[Any]) -> None:
    function = getattr(epilogue, "function", epilogue)
    if (code := getattr(function, "__code__", None)) is None:
        return
    if dynamo_is_tracing() and any(isinstance(x, Value) and not x.stage for x in arguments):
        _check_helpers(op, function, [])
    for place, question in _questions(code):
        given = [None, *arguments] if hasattr(function, "__self__") else arguments
        if place < len(given) and isinstance(given[place], Value) and given[place].stage == OUTSIDE:
            raise ArgumentTypeError(f"{op}: epilogue: `{question}...)` {_ADVICE}")


@cache
def _uncompiled() -> Any:
    return imported("torch").compiler.disable(tracing.run)


def run_unasked(op: str, epilogue: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """After a graph break, torch.compile would compile the epilogue, and answer for a stand-in."""
    _check_unasked(op, epilogue, arguments)
    may_be_compiled = not dynamo_is_tracing() and "torch._dynamo" in sys.modules
    return (_uncompiled() if may_be_compiled else tracing.run)(op, epilogue, arguments)
