"""The arguments that a call would have at another batch size or prompt length."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

from .plan import Array

# One row may fold where several do not, and the others start rows at different alignments.
_ROW_COUNTS = (1, 2, 3, 8)
_MOST_AXES = 3


def with_extents(array: Array, extents: Mapping[int, int]) -> Array:
    """Like `array`, with other extents on some axes. Their order in memory stays, and so does the
    gap that a slice leaves after each.
    """
    shape = tuple(extents.get(axis, extent) for axis, extent in enumerate(array.shape))
    strides = list(array.strides)
    order = sorted(
        (a for a in range(len(shape)) if strides[a]), key=lambda a: (abs(strides[a]), -a)
    )
    for inner, outer in pairwise(order):
        room, rest = divmod(array.strides[outer], array.strides[inner])
        strides[outer] = (room + shape[inner] - max(1, array.shape[inner])) * strides[inner] + rest
    return replace(array, shape=shape, strides=tuple(strides))


def resized(args: Sequence[Any], positions: Sequence[int], extents: Mapping[int, int]) -> list[Any]:
    """`args`, with those extents for the arrays at `positions`."""
    return [
        with_extents(arg, extents) if position in positions and isinstance(arg, Array) else arg
        for position, arg in enumerate(args)
    ]


def other_row_counts(*positions: int) -> Callable[..., Iterator[list[Any]]]:
    """A routine's `resized`, where the arrays at `positions` share the first one's leading axes."""

    def calls(*args: Any) -> Iterator[list[Any]]:
        axes = min(_MOST_AXES, max(0, len(args[positions[0]].shape) - 1))
        for extents in product(_ROW_COUNTS, repeat=axes):
            yield resized(args, positions, dict(enumerate(extents)))

    return calls
