"""Which arrays a row kernel can take as they are, and how wide its loads may be."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from ...arrays.plan import (
    VECTOR_BYTES,
    Array,
    Copy,
    Layout,
    Plan,
    dense_strides,
    has_distinct_elements,
)
from ...errors import ArgumentValueError
from ...spec.dtypes import ELEMENTS
from .config import Vectors

# A kernel takes a stride for each. Any further ones have to fold into the first.
LEADING_AXES = 3
# A shorter row would be mostly edges.
_FEWEST_RAGGED_VECTORS = 4


def _steps(array: Array, start: int | None, stop: int | None) -> list[tuple[int, int]]:
    """The extents and strides that matter."""
    pairs = zip(array.shape[start:stop], array.strides[start:stop], strict=True)
    return [] if 0 in array.shape else [(extent, stride) for extent, stride in pairs if extent > 1]


def is_dense(array: Array) -> bool:
    """A single row of a wider matrix is not, so that it takes the same kernel as several."""
    return array.addressable and array.strides == dense_strides(array.shape)


def _fits(array: Array, row_axes: int) -> bool:
    folded = _steps(array, None, 1 - LEADING_AXES - row_axes)
    return (
        array.addressable
        and all(outer == n * inner for (_, outer), (n, inner) in pairwise(folded))
        and not (row_axes and any(stride != 1 for _, stride in _steps(array, -1, None)))
    )


def as_rows(plan: Plan, array: Array, row_axes: int = 1) -> Array:
    """`array` or a dense copy. With no `row_axes`, it has one element for each row."""
    return array if _fits(array, row_axes) else plan.dense_copy(array)


@contextmanager
def rows_to_write(plan: Plan, array: Array, row_axes: int = 1, axis: int = -1) -> Iterator[Array]:
    """`array`, or a stand-in that is copied into it afterwards. Its last axis is `axis`."""
    if not has_distinct_elements(array.shape, array.strides):
        raise ArgumentValueError(f"out: expected distinct elements, got strides {array.strides}")
    if axis == -1 and _fits(array, row_axes):
        yield array
        return
    stand_in = plan.allocate(Layout(_swapped(array.shape, axis), array.dtype))
    yield stand_in
    plan.steps.append(Copy(array, stand_in, axis))


def _swapped(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    extents = list(shape)
    if axis != -1:
        extents[axis], extents[-1] = extents[-1], extents[axis]
    return tuple(extents)


def rows_along(plan: Plan, array: Array, axis: int) -> Array:
    """`array` with `axis` and its last axis swapped."""
    if axis == -1:
        return as_rows(plan, array)
    swapped = plan.allocate(Layout(_swapped(array.shape, axis), array.dtype))
    plan.steps.append(Copy(swapped, array, axis))
    return swapped


def full_length(*arrays: Array) -> int:
    """The elements in a vector of the widest dtype."""
    return VECTOR_BYTES // max(ELEMENTS[array.dtype].size for array in arrays)


def _leading_axes(array: Array, row_axes: int = 1) -> list[tuple[int, int] | None]:
    """Extents and strides. An axis with one row counts too, so that it takes the same kernel as
    with several, unless its stride could not serve for more.
    """
    rank, width = len(array.shape) - row_axes, math.prod(array.shape[-1:]) if row_axes else 1
    pairs = zip(array.shape[:rank], array.strides, strict=False)
    return [(n, stride) if n > 1 or abs(stride) >= width else None for n, stride in pairs]


def row_strides(array: Array) -> list[int]:
    return [axis[1] for axis in _leading_axes(array) if axis]


def _folds(array: Array, row_axes: int) -> bool:
    axes = [axis for axis in _leading_axes(array, row_axes) if axis]
    return all(outer == max(1, n) * inner for (_, outer), (n, inner) in pairwise(axes))


class Operands(NamedTuple):
    """What a kernel reads and writes, as far as that decides how. Absent ones are None."""

    rows: Sequence[Array | None]
    per_column: Sequence[Array | None] = ()
    per_row: Sequence[Array | None] = ()

    @property
    def full_length(self) -> int:
        return full_length(*(array for array in self.rows if array))

    def vectors(self, width: int, is_flat: bool = False) -> Vectors:
        arrays, length = [array for array in self.rows if array], self.full_length
        folds = all(_folds(array, 1) for array in arrays)
        folds &= all(_folds(array, 0) for array in self.per_row if array)
        phases = [
            {axis[1] % length for axis in axes if axis}
            for axes in zip(*map(_leading_axes, arrays), strict=True)
        ]
        aligned = all(array.aligned for array in (*arrays, *self.per_column) if array)
        if aligned and width % length == 0 and all(found <= {0} for found in phases):
            return Vectors(length, folds=folds)
        if width < _FEWEST_RAGGED_VECTORS * length and not is_flat:
            return Vectors(1, folds=folds)
        # The second half of a gated input starts one width in.
        are_alike = len({array.shape[-1:] for array in arrays}) == 1 or width % length == 0
        in_phase = aligned and are_alike and all(len(found) < 2 for found in phases)
        return Vectors(length, True, not in_phase, folds)
