"""The calls that a pack is planned for, besides the one that was seen.

No config depends on the number of rows, but their layout may: a slice or a transpose that is dense
for one sequence is not for two, and where an odd row starts follows the prompt's length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ...arrays.plan import VECTOR_BYTES, Array, dense_strides
from ...arrays.resizing import with_arrays, with_extents
from ...spec.dtypes import ELEMENTS

_GAP = VECTOR_BYTES  # in elements, so it keeps each row's alignment
# A config changes only at a power of two, at seven eighths of one, and with the alignment.
_WIDTHS = sorted(
    {(base << shift) - odd for base in (2, 3) for shift in range(21) for odd in (0, 1)}
)


def _dense(arg: Any) -> Any:
    return replace(arg, strides=dense_strides(arg.shape)) if isinstance(arg, Array) else arg


def _with_gaps(array: Array) -> Iterator[Array]:
    """None; after each row; and after each run of rows, which then no longer fold."""
    yield _dense(array)
    for axis in range(max(1, len(array.shape) - 2), len(array.shape)):
        padded = [extent + _GAP * (other == axis) for other, extent in enumerate(array.shape)]
        yield replace(array, strides=dense_strides(padded))


def other_layouts(rows: Array, *others: Any) -> Iterator[Sequence[Any]]:
    steps = (*rows.shape[-1:], *rows.strides[:-1])
    is_odd = any(step * ELEMENTS[rows.dtype].size % VECTOR_BYTES for step in steps)
    for array in _with_gaps(rows):
        yield (call := [array, *map(_dense, others)])
        yield from (with_arrays(call, aligned=aligned) for aligned in (True, False) if is_odd)


def other_widths(axis: int, args: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """For arrays of one shape. Over attention scores, the width too follows the prompt."""
    rank = len(args[0].shape)
    for width in _WIDTHS if rank else ():
        # With the same extents for every call, each is planned once.
        extents = {**dict.fromkeys(range(rank), 2), axis % rank: width}
        call = [with_extents(arg, extents) if isinstance(arg, Array) else arg for arg in args]
        yield from other_layouts(*call)
