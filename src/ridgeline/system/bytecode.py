"""The instructions of Python code."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType


@lru_cache(1024)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")


def running(frame: FrameType) -> dis.Instruction:
    return [x for x in instructions(frame.f_code) if x.offset <= frame.f_lasti][-1]


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from with_nested(inner)
