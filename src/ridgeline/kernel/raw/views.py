"""The layouts of an array's views. Strides and offsets count elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from ...arrays.plan import dense_strides
from ...errors import ArgumentIndexError, ArgumentTypeError, ArgumentValueError

Extents = tuple[int, ...]
_MOST_AXES, _MOST_ELEMENTS = 64, 2**60 - 1  # NumPy's, which makes our capsules


def integers(values: Any, role: str) -> Extents:
    try:
        return tuple(map(operator.index, values if isinstance(values, Sequence) else [values]))
    except TypeError:
        raise ArgumentTypeError(f"{role}: expected a tuple of ints, got {values!r}") from None


def checked_shape(shape: object, title: str) -> Extents:
    extents = integers(shape, f"{title}: shape")
    if min(extents, default=0) < 0:
        raise ArgumentValueError(f"{title}: shape: expected no negative extent, got {shape}")
    if len(extents) > _MOST_AXES or math.prod(filter(None, extents)) > _MOST_ELEMENTS:
        raise ArgumentValueError(
            f"{title}: shape: expected at most {_MOST_AXES} axes and under 2**60 elements, "
            f"got {shape}"
        )
    return extents


def indexed(shape: Extents, strides: Extents, index: Any) -> tuple[int, Extents, Extents]:
    """The offset, shape and strides that NumPy's basic indexing gives."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        is_integer = hasattr(item, "__index__") and not hasattr(item, "__len__")
        if isinstance(item, bool) or not (
            is_integer or item is None or item is ... or isinstance(item, slice)
        ):
            raise ArgumentTypeError(
                f"DeviceArray: index: expected ints, slices, None or ..., got {type(item).__name__}"
            )
    items += [...] * (... not in items)
    skipped = len(shape) - sum(item is not None and item is not ... for item in items)
    if skipped < 0 or items.count(...) > 1:
        raise ArgumentIndexError(
            f"DeviceArray: index: expected at most {len(shape)} axes and one ..., got {index!r}"
        )
    items[items.index(...) : items.index(...) + 1] = [slice(None)] * skipped
    offset, kept, axes = 0, [], zip(shape, strides, strict=True)
    for item in items:
        extent, stride = (1, 0) if item is None else next(axes)
        try:
            picked = range(extent)[slice(None) if item is None else item]
        except (IndexError, TypeError, ValueError):
            raise ArgumentIndexError(
                f"DeviceArray: index: expected one into an axis of {extent}, got {item!r}"
            ) from None
        if isinstance(picked, range):
            kept.append((len(picked), stride * picked.step if len(picked) > 1 else stride))
        offset += stride * (picked.start if isinstance(picked, range) else picked)
    return offset, tuple(n for n, _ in kept), tuple(step for _, step in kept)


def filled_in(shape: Extents, size: int) -> Extents:
    """`shape`, with its -1 worked out so that it has `size` elements."""
    known = math.prod(extent for extent in shape if extent != -1)
    can_fill = shape.count(-1) == 1 and known > 0
    filled = tuple(size // known if extent == -1 and can_fill else extent for extent in shape)
    if math.prod(filled) != size or min(filled, default=0) < 0:
        raise ArgumentValueError(
            f"DeviceArray.reshape: expected a shape of {size} elements, got {list(shape)}"
        )
    return filled


def merged(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """An extent and each array's stride, for the fewest axes that walk the arrays alike."""
    axes: list[tuple[int, ...]] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if axes and list(axes[-1][1:]) == [extent * step for step in steps]:
            axes[-1] = (axes[-1][0] * extent, *steps)
        elif extent != 1:
            axes.append((extent, *steps))
    return axes


def reshaped(shape: Extents, strides: Extents, wanted: Extents) -> Extents | None:
    """The strides of a view with the shape `wanted`, if there is one."""
    if 0 in shape:
        return dense_strides(wanted)
    runs, found, left, step = merged(shape, strides), [], 1, 1
    for extent in reversed(wanted):
        if left == 1 and extent > 1:
            left, step = runs.pop()
        if left % extent:
            return None
        found.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(found))
