"""Refuses an epilogue that asks a stand-in what it is, and would so take the wrong branch."""

import sys
from collections.abc import Callable, Sequence
from numbers import Number
from types import CodeType, FrameType
from typing import Any

from ..arrays.library import is_array
from ..errors import ArgumentTypeError
from ..system.bytecode import instructions, running
from ..system.modules import imported
from . import inlined, tracing
from .questions import CALLS, Question, asks_class, encloses, harmless, questions_in
from .reach import LIBRARIES, OURS, code_reached
from .values import OWN_GRADIENT, Value

_ANSWERING = ("abc", "dataclasses", "functools", "inspect", "numpy", "torch", "jax")
_UNNOTICED = ("type", "id", "is")  # these do not ask the object itself
_DISABLED: list[Any] = []
_ADVICE = (
    "asks about a stand-in, which is neither an array nor a number. Branch on None, a bool or a "
    "string in args"
)


def _refuse_a_question(frame: FrameType) -> None:
    """Operators and our own functions look at types too, and those know a stand-in."""
    is_dispatch = frame.f_globals.get("__name__") == "functools"  # `singledispatch`
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _ANSWERING:
        if frame.f_globals["__name__"].startswith("torch._dynamo"):  # after a graph break
            return
        frame = frame.f_back
    if frame.f_globals.get("__name__", "").startswith(OURS):
        return
    code, step = frame.f_code, running(frame)
    is_call = "CALL" in step.opname and step.offset not in harmless(code)
    if is_dispatch or asks_class(step) or (is_call and not {*CALLS}.isdisjoint(code.co_names)):
        raise ArgumentTypeError(f"{code.co_name} {_ADVICE}")


def _is_printing(frame: FrameType) -> bool:
    steps, step = instructions(frame.f_code), running(frame)
    starts = [x.positions for x in steps if (x.opname, x.argval) == ("LOAD_GLOBAL", "print")]
    return any(
        (call.positions.lineno, call.positions.col_offset) == (at.lineno, at.col_offset)
        for call in steps
        for at in starts
        if at and call.positions and call.opname == "CALL" and encloses(call, step)
    )


class WatchedValue(Value):
    """It notices `isinstance` and `hasattr` in whatever function it is passed to."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        _refuse_a_question(sys._getframe(1))
        return WatchedValue

    def __getattr__(self, name: str) -> Any:
        _refuse_a_question(sys._getframe(1))
        raise AttributeError(f"'Value' object has no attribute {name!r}")

    def __repr__(self, *_: str) -> str:
        return "<stand-in>" if _is_printing(sys._getframe(1)) else Value.__repr__(self)

    __str__ = __format__ = __repr__


def _stand_ins(x: Any) -> list[Value]:
    parts = x.values() if type(x) is dict else x if type(x) in (tuple, list) else [x]
    return [part for part in parts if type(part) is WatchedValue]


def _misleads(question: Question, frame: FrameType) -> bool:
    found = _stand_ins(value := frame.f_locals.get(question.name))
    if not (found and question.other):
        return bool(found)
    # Two stand-ins, or one and an operand of the closure, may stand for one object.
    other = frame.f_locals.get(question.other, frame.f_globals.get(question.other))
    is_operand = not other.stage if isinstance(other, Value) else is_array(other)
    return other is not value and not found[0].stage and (is_operand or isinstance(other, Number))


def _refuse_unnoticed(frame: FrameType, event: str, _: Any) -> Any:
    """A function of `sys.settrace`, which looks before each line."""
    if frame.f_globals.get("__name__", "").startswith(LIBRARIES):
        return None
    for question in questions_in(frame.f_code):
        is_next = (event, question.line) == ("line", frame.f_lineno)
        if is_next and question.ask in _UNNOTICED and _misleads(question, frame):
            raise ArgumentTypeError(f"{question} {_ADVICE}")
    return _refuse_unnoticed


def _run_watched(op: str, epilogue: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if not any(x.ask in _UNNOTICED for code in code_reached(epilogue) for x in questions_in(code)):
        return tracing.run(op, epilogue, arguments)
    debugger = sys.gettrace()
    sys.settrace(_refuse_unnoticed)
    try:
        return tracing.run(op, epilogue, arguments)
    finally:
        sys.settrace(debugger)


def _uncompiled() -> Any:
    """After a graph break, torch.compile would compile the epilogue, and answer for a stand-in."""
    if not _DISABLED:  # it would warn of `functools.cache`
        _DISABLED.append(imported("torch").compiler.disable(_run_watched))
    return _DISABLED[0]


def run_unasked(op: str, epilogue: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Under torch.compile an error has the call run eagerly, where the doubt is settled."""
    if not callable(epilogue):
        raise ArgumentTypeError(
            f"{op}: epilogue: expected a function, got {type(epilogue).__name__}"
        )
    if type(arguments[0]) is WatchedValue:
        run = _uncompiled() if "torch._dynamo" in sys.modules else _run_watched
        return run(op, epilogue, arguments)
    function, start = getattr(epilogue, "function", epilogue), inlined.mark()
    returned = epilogue(*arguments)
    if imported("torch").is_grad_enabled() and inlined.ran_a_function(start):
        raise ArgumentTypeError(f"{op}: epilogue: {OWN_GRADIENT}")
    code: CodeType | None = getattr(function, "__code__", None)
    given = [None, *arguments] if hasattr(function, "__self__") else arguments
    plain = tuple([at for at, x in enumerate(given) if not isinstance(x, Value)])
    if question := inlined.question_asked(start, code, plain):
        raise ArgumentTypeError(f"{op}: epilogue: {question} {_ADVICE}")
    return returned
