"""Refuses an epilogue that asks a stand-in for its type, and would so take the wrong branch."""

import sys
from collections.abc import Callable, Sequence
from dis import Instruction
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from ..arrays import dynamo_is_tracing
from ..arrays.opaque import constant
from ..errors import ArgumentTypeError
from ..system.bytecode import instructions, running
from ..system.modules import imported
from . import tracing
from .reach import LIBRARIES, OURS, code_reached, constant_parts
from .values import OUTSIDE, Value

_QUESTIONS = ("isinstance", "is_tensor", "isscalar", "hasattr", "type")
_ANSWERING = ("abc", "dataclasses", "functools", "inspect", "numpy", "torch", "jax")
_ADVICE = (
    "asks about a stand-in, which is neither an array nor a number. Branch on None, a bool or a "
    "string in args"
)


def _asks_class(step: Instruction) -> bool:
    return step.opname == "MATCH_CLASS" or (step.opname, step.argval) == ("LOAD_ATTR", "__class__")


def _refuse_a_question(frame: FrameType) -> None:
    """Operators and our own functions look at types too, and those know a stand-in."""
    is_dispatch = frame.f_globals.get("__name__") == "functools"  # `singledispatch`
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _ANSWERING:
        if frame.f_globals["__name__"].startswith("torch._dynamo"):  # after a graph break
            return
        frame = frame.f_back
    code = frame.f_code
    if frame.f_globals.get("__name__", "").startswith(OURS):
        return
    step, has_question = running(frame), not {*_QUESTIONS, "getattr"}.isdisjoint(code.co_names)
    if is_dispatch or _asks_class(step) or (has_question and "CALL" in step.opname):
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
def _questions_in(code: CodeType) -> tuple[tuple[str, str, Any], ...]:
    """Each question, the variable that it is about, and its line."""
    found = []
    for callee, load in pairwise(x for x in instructions(code) if x.opname != "PUSH_NULL"):
        name = load.argval[0] if type(load.argval) is tuple and load.argval else load.argval
        is_named = callee.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
        is_variable = load.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        if is_named and callee.argval in _QUESTIONS and is_variable:
            found.append((callee.argval, name, callee.positions and callee.positions.lineno))
    return tuple(found)


def _stands_in(x: Any) -> bool:
    parts = x.values() if type(x) is dict else x if type(x) in (tuple, list) else [x]
    return WatchedValue in map(type, parts)


def _refuse_type(frame: FrameType, event: str, _: Any) -> Any:
    """`type(x)` does not ask `x`, so this function of `sys.settrace` looks before each line."""
    if frame.f_globals.get("__name__", "").startswith(LIBRARIES):
        return None
    for question, name, line in _questions_in(frame.f_code):
        is_next = (event, question, line) == ("line", "type", frame.f_lineno)
        if is_next and _stands_in(frame.f_locals.get(name)):
            raise ArgumentTypeError(f"`type({name}...)` {_ADVICE}")
    return _refuse_type


def _run_watched(op: str, epilogue: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if not any("type" in code.co_names for code in code_reached(epilogue)):
        return tracing.run(op, epilogue, arguments)
    debugger = sys.gettrace()
    sys.settrace(_refuse_type)
    try:
        return tracing.run(op, epilogue, arguments)
    finally:
        sys.settrace(debugger)


@constant
def _questions(code: CodeType) -> Any:
    """The place of each parameter that it asks about, and the question's start."""
    names = code.co_varnames[: code.co_argcount]
    return tuple((names.index(x), f"{ask}({x}") for ask, x, _ in _questions_in(code) if x in names)


@constant
def _question_behind(helper: Any) -> Any:
    """Of the epilogue's own code, `_questions` has those about parameters."""
    for code in code_reached(helper):
        if any(map(_asks_class, instructions(code))):
            return "match "
        for ask, name, _ in _questions_in(code):
            is_parameter = name in code.co_varnames[: code.co_argcount]
            if code is not helper if is_parameter else ask == "type":
                return f"{ask}({name}"
    return None


def _check_helpers(op: str, function: Any) -> None:
    """Under torch.compile nothing can watch. This error has it run the call eagerly."""
    for helper in constant_parts(function):
        if question := _question_behind(helper):
            raise ArgumentTypeError(f"{op}: epilogue: `{question}...)` {_ADVICE}")


def _check_unasked(op: str, epilogue: Any, arguments: Sequence[Any]) -> None:
    function = getattr(epilogue, "function", epilogue)
    if dynamo_is_tracing() and any(isinstance(x, Value) and not x.stage for x in arguments):
        _check_helpers(op, function)
    if (code := getattr(function, "__code__", None)) is None:
        return
    for place, question in _questions(code):
        given = [None, *arguments] if hasattr(function, "__self__") else arguments
        if place < len(given) and isinstance(given[place], Value) and given[place].stage == OUTSIDE:
            raise ArgumentTypeError(f"{op}: epilogue: `{question}...)` {_ADVICE}")


@cache
def _uncompiled() -> Any:
    return imported("torch").compiler.disable(_run_watched)


def run_unasked(op: str, epilogue: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """After a graph break, torch.compile would compile the epilogue, and answer for a stand-in."""
    _check_unasked(op, epilogue, arguments)
    if dynamo_is_tracing():
        return tracing.run(op, epilogue, arguments)
    return (_uncompiled() if "torch._dynamo" in sys.modules else _run_watched)(
        op, epilogue, arguments
    )
