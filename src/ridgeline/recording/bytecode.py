"""The few things that code can do without asking a symbol, found by reading its instructions."""

from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from ..system.bytecode import instructions, running, with_nested

_UNSEEN = {
    "PUSH_EXC_INFO": "has a `try` or `with` block",
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "matches patterns"),
}
_OF_SYMBOLS = {"__class__", "__doc__", "__module__", "__slots__"}
_SPREADS = ("LIST_EXTEND", "CALL_FUNCTION_EX")


@lru_cache(1024)
def obstacle_in(function: CodeType) -> str | None:
    """Why it cannot be recorded."""
    for code in with_nested(function):
        if name := min(_OF_SYMBOLS & {*code.co_names}, default=None):
            return f"reads {name}"
        for before, step in pairwise(instructions(code)):
            if step.opname in _UNSEEN:
                return _UNSEEN[step.opname]
            if (
                step.opname in ("STORE_DEREF", "DELETE_DEREF")
                and step.argval in function.co_freevars
            ):
                return f"sets the nonlocal {step.argval}"
            if step.opname == "IS_OP" and (before.opname != "LOAD_CONST" or step.is_jump_target):
                return "compares two objects by `is`"
    return None


def unpacking(frame: FrameType) -> tuple[int, int | None] | None:
    """How many names the running instruction fills before a star, and after it if it has one."""
    step = running(frame)
    if step.opname == "UNPACK_SEQUENCE":
        return step.argval, None
    if step.opname == "UNPACK_EX":
        return step.argval & 0xFF, step.argval >> 8
    return (0, 0) if step.opname in _SPREADS else None


def is_merging(frame: FrameType) -> bool:
    """Whether the running instruction is the `**` of a call."""
    return running(frame).opname == "DICT_MERGE"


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
