"""Checks a row op's arguments, and puts arrays of any layout into rows."""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from ...arrays.plan import VECTOR_BYTES, Array, Copy, Layout, Number, Plan, dense_strides
from ...errors import ArgumentTypeError, ArgumentValueError
from ...kernel.binding import kind_of
from ...spec.dtypes import ELEMENTS, dtype_name

FLOATS = ("float16", "bfloat16", "float32")
_FLOATS_TEXT = "float16, bfloat16 or float32"


def check_array(op: str, name: str, array: Any, shape: Sequence[int] | None = None) -> None:
    if not isinstance(array, Array):
        raise ArgumentTypeError(
            f"{op}: {name}: expected a torch, NumPy or JAX array, got {kind_of(array)}"
        )
    if array.dtype not in FLOATS:
        raise ArgumentTypeError(f"{op}: {name}.dtype: expected {_FLOATS_TEXT}, got {array.dtype}")
    if shape is not None and array.shape != tuple(shape):
        raise ArgumentValueError(
            f"{op}: {name}.shape: expected {list(shape)}, got {list(array.shape)}"
        )


def check_rows(op: str, name: str, array: Any) -> None:
    check_array(op, name, array)
    if not array.shape:
        raise ArgumentValueError(f"{op}: {name}: expected at least one axis, got a scalar")


def check_number(op: str, name: str, value: Any) -> None:
    # A tracer's symbolic float is no numbers.Real, but it has this method as floats do.
    is_number = isinstance(value, Number | numbers.Real) or hasattr(value, "is_integer")
    if not is_number or isinstance(value, bool):
        raise ArgumentTypeError(f"{op}: {name}: expected a Python float, got {kind_of(value)}")


def result_layout(op: str, shape: Sequence[int], dtype: str, out_dtype: Any, out: Any) -> Layout:
    """Also checks that `out`, if given, fits it."""
    if out_dtype is not None and (dtype := dtype_name(out_dtype)) not in FLOATS:
        raise ArgumentTypeError(f"{op}: out_dtype: expected {_FLOATS_TEXT}, got {dtype}")
    if out is not None:
        _check_out(op, out, shape, dtype)
    return Layout(tuple(shape), dtype)


def _check_out(op: str, out: Any, shape: Sequence[int], dtype: str) -> None:
    check_array(op, "out", out, shape)
    if out.dtype != dtype:
        raise ArgumentTypeError(f"{op}: out.dtype: expected {dtype}, got {out.dtype}")


def _axes(array: Array, stop: int | None = None) -> list[tuple[int, int]]:
    """The extents and strides that matter."""
    pairs = zip(array.shape[:stop], array.strides[:stop], strict=True)
    return [] if 0 in array.shape else [(extent, stride) for extent, stride in pairs if extent > 1]


def is_dense(array: Array) -> bool:
    axes = _axes(array)
    return array.addressable and tuple(s for _, s in axes) == dense_strides([n for n, _ in axes])


def _is_rows(array: Array) -> bool:
    """Whether it is runs of adjacent elements, one fixed stride apart."""
    leading = _axes(array, -1)
    last = _axes(array)[len(leading) :]
    return (
        array.addressable
        and all(stride == 1 for _, stride in last)
        and all(outer == n * inner for (_, outer), (n, inner) in pairwise(leading))
    )


def as_rows(plan: Plan, array: Array) -> Array:
    return array if _is_rows(array) else plan.dense_copy(array)


@contextmanager
def rows_to_write(plan: Plan, array: Array) -> Iterator[Array]:
    """`array`, or a stand-in that is copied into it afterwards."""
    reach = 0
    for extent, stride in sorted(_axes(array), key=lambda axis: abs(axis[1])):
        if abs(stride) <= reach:
            raise ArgumentValueError(
                f"out: expected distinct elements, got strides {array.strides}"
            )
        reach += (extent - 1) * abs(stride)
    if _is_rows(array):
        yield array
        return
    stand_in = plan.allocate(Layout(array.shape, array.dtype))
    yield stand_in
    plan.steps.append(Copy(array, stand_in))


def vector_length(width: int, lead: Array, *others: Array | None) -> int:
    """How many elements a GPU thread loads at once: 16 bytes of `lead`, or one element."""
    vec = VECTOR_BYTES // ELEMENTS[lead.dtype].size
    arrays = [array for array in (lead, *others) if array]
    row_strides = [s for array in arrays if not is_dense(array) for _, s in _axes(array, -1)]
    whole = all(size % vec == 0 for size in (width, *row_strides))
    return vec if whole and all(array.aligned for array in arrays) else 1
