"""Under torch.compile nothing can watch an epilogue, so this reads the code that Dynamo ran."""

from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..arrays.opaque import constant
from ..system.bytecode import instructions
from ..system.modules import imported
from .questions import asks_class, questions_in
from .reach import LIBRARIES


def _traced() -> Any:
    return imported("torch")._guards.TracingContext.get_traced_code()


@constant
def mark() -> int:
    """Where the code that runs from now on will be listed."""
    return len(_traced())


def _users_code(start: int) -> list[CodeType]:
    files = [getattr(imported(name[:-1]), "__file__", None) for name in LIBRARIES]
    places = tuple(x.removesuffix("__init__.py") for x in files if x)
    return [code for code in _traced()[start:] if not code.co_filename.startswith(places)]


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield from (child, *_descendants(child))


@constant
def ran_a_function(start: int) -> bool:
    """Whether an autograd.Function was among it, whose backward Dynamo leaves out."""
    ran, kinds = set(_traced()[start:]), _descendants(imported("torch").autograd.Function)
    return any(getattr(x.forward, "__code__", None) in ran for x in kinds)


@constant
def question_asked(start: int, own: CodeType | None, plain: tuple[int, ...]) -> str | None:
    """One that may be about a stand-in. The parameters of `own` in the places `plain` are none."""
    ran = _users_code(start)
    shared = {name for code in ran for name in code.co_cellvars}
    for code in ran:
        steps, parameters = instructions(code), code.co_varnames[: code.co_argcount]
        if any(map(asks_class, steps)):
            return "`match` or `__class__`"
        known = {x for at, x in enumerate(parameters) if code is own and at in plain}
        known -= {x.argval for x in steps if x.opname in ("STORE_FAST", "STORE_DEREF")}
        suspects = {*code.co_varnames, *shared} - known - {"self", "cls"}
        for question in questions_in(code):
            if question.name in suspects:
                return str(question)
    return None
