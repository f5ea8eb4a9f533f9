"""Python asks no object whether it `is None`. So recorded code runs as a copy that tells."""

import dis
import sys
from functools import lru_cache
from itertools import accumulate
from types import CodeType

_SAME_LINE = b"\xe8\x00"  # an entry of the line table, for one unit of code
_MEMBERSHIP = compile("a in b", "", "eval")


class _Listener:
    def __contains__(self, operands: tuple[object, object]) -> bool:
        sys._getframe(1).f_globals.note_test(*operands)  # type: ignore[attr-defined]
        return False


_LISTENER = _Listener()


def _encoded(name: str, argument: int = 0) -> bytes:
    """In three units whatever the argument, so that a jump's length is known before its reach."""
    high, middle, low = argument.to_bytes(3)
    return bytes((dis.EXTENDED_ARG, high, dis.EXTENDED_ARG, middle, dis.opmap[name], low))


def _units(code: CodeType) -> list[tuple[int, dis.Instruction, bytes]]:
    """Each instruction, between where its prefixes start and the caches that follow it."""
    steps, found, start = [*dis.get_instructions(code)], [], 0
    for step, end in zip(steps, [*(x.offset for x in steps[1:]), len(code.co_code)], strict=True):
        if step.opcode != dis.EXTENDED_ARG:
            found.append((start, step, code.co_code[step.offset + 2 : end]))
            start = end
    return found


def _report(step: dis.Instruction, constants: int) -> bytes:
    """`(value, singleton) in listener`, which leaves the stack as it was."""
    if step.opname == "IS_OP":
        operands = _encoded("COPY", 2) * 2
    elif step.opname.endswith("_NONE"):
        operands = _encoded("COPY", 1) + _encoded("LOAD_CONST", constants)
    else:
        return b""
    caches = next(x for _, one, x in _units(_MEMBERSHIP) if one.opname == "CONTAINS_OP")
    pair = operands + _encoded("BUILD_TUPLE", 2) + _encoded("LOAD_CONST", constants + 1)
    return pair + _encoded("CONTAINS_OP") + caches + bytes((dis.opmap["POP_TOP"], 0))


@lru_cache(1024)
def telling(code: CodeType) -> CodeType:
    """A copy that calls `note_test(value, singleton)` of its globals before each `is`.

    It needs no table of handlers, as code that catches anything is not recorded.
    """
    constants = [telling(x) if isinstance(x, CodeType) else x for x in code.co_consts]
    units = _units(code)
    reports = [_report(step, len(constants)) for _, step, _ in units]
    if not any(reports):
        return code.replace(co_consts=tuple(constants))
    bodies = [
        _encoded(x.opname) if x.opcode in dis.hasjrel else code.co_code[start : x.offset + 2]
        for start, x, _ in units
    ]
    sizes = (len(a + b + unit[2]) for a, b, unit in zip(reports, bodies, units, strict=True))
    starts = [0, *accumulate(sizes)]
    moved = {unit[0]: start for unit, start in zip(units, starts, strict=False)}
    written = b""
    for (_, step, caches), report, body, end in zip(
        units, reports, bodies, starts[1:], strict=True
    ):
        is_jump = step.opcode in dis.hasjrel
        jump = _encoded(step.opname, abs(moved[step.argval] - end) // 2) if is_jump else b""
        written += report + (jump or body) + caches
    return code.replace(
        co_code=written,
        co_consts=(*constants, None, _LISTENER),
        co_stacksize=code.co_stacksize + 2,
        co_linetable=_SAME_LINE * (len(written) // 2),
        co_exceptiontable=b"",
    )
