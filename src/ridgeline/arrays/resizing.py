"""For a routine's `resized`: the arguments of a call at another batch size or prompt length."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from .plan import Array


def with_extents(array: Array, extents: Mapping[int, int]) -> Array:
    """Like `array`, with other extents on some axes.

    Their order in memory stays, and so does the gap that a slice leaves after each.
    """
    shape = tuple(extents.get(axis, extent) for axis, extent in enumerate(array.shape))
    strides = list(array.strides)
    stepping = (axis for axis, stride in enumerate(strides) if stride)
    for inner, outer in pairwise(sorted(stepping, key=lambda axis: (abs(strides[axis]), -axis))):
        room, rest = divmod(array.strides[outer], array.strides[inner])
        strides[outer] = (room + shape[inner] - max(1, array.shape[inner])) * strides[inner] + rest
    return replace(array, shape=shape, strides=tuple(strides))


def with_arrays(args: Sequence[Any], **changes: Any) -> list[Any]:
    """`args`, with those fields changed in each array."""
    return [replace(arg, **changes) if isinstance(arg, Array) else arg for arg in args]
