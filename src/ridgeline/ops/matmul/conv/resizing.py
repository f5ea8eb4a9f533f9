"""The calls that a pack is planned for, besides the one that was seen: other batch sizes.

A few small images can make a thin tile, a single row, or too few pixels to split.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ..resizing import resized
from .geometry import RESULTS, Role

_BATCHES = (1, 2, 4, 8, 16, 32, 128)


def other_convolutions(op: str, extras: Sequence[str], *args: Any) -> Iterator[Sequence[Any]]:
    result, leading = RESULTS[op], 2 + len(extras)
    images = [at for at, role in enumerate(result.others) if role is not Role.FILTER]
    shape = args[images[0]].shape
    for new in _BATCHES if len(shape) == 4 else ():
        call = list(args[:leading])
        for at in images:
            call[at] = resized(call[at], -4, shape[0], new)
        if result is Role.INPUT:
            at = 2 + extras.index("size")
            call[at] = ((new, *call[at][0][1:]),)
        yield [*call, *args[leading:]]  # a batch of 1 may have been a broadcast
        if result is not Role.FILTER:
            yield [*call, *(resized(arg, -4, shape[0], new) for arg in args[leading:])]


def other_epilogues(shape: Sequence[int], *args: Any) -> Iterator[Sequence[Any]]:
    for new in (1, 8) if len(shape) == 4 else ():
        yield [(new, *shape[1:]), *(resized(arg, -4, shape[0], new) for arg in args)]
