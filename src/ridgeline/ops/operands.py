"""Checks an op's arguments."""

import numbers
from collections.abc import Sequence
from typing import Any

from ..arrays.plan import Array, Layout, Number
from ..errors import ArgumentTypeError, ArgumentValueError
from ..kernel.binding import kind_of
from ..spec.dtypes import dtype_name

FLOATS = ("float16", "bfloat16", "float32")
INDICES = ("int32", "int64")


def _either(choices: Sequence[str]) -> str:
    return f"{', '.join(choices[:-1])} or {choices[-1]}".removeprefix(" or ")


def check_array(
    op: str,
    name: str,
    array: Any,
    shape: Sequence[int] | None = None,
    dtypes: Sequence[str] = FLOATS,
) -> None:
    if not isinstance(array, Array):
        raise ArgumentTypeError(
            f"{op}: {name}: expected a torch, NumPy or JAX array, got {kind_of(array)}. "
            "A CuPy array or an rl.DeviceArray will do too"
        )
    if array.dtype not in dtypes:
        raise ArgumentTypeError(
            f"{op}: {name}.dtype: expected {_either(dtypes)}, got {array.dtype}"
        )
    if shape is not None and array.shape != tuple(shape):
        raise ArgumentValueError(
            f"{op}: {name}.shape: expected {list(shape)}, got {list(array.shape)}"
        )


def check_rows(op: str, name: str, array: Any) -> None:
    check_array(op, name, array)
    if not array.shape:
        raise ArgumentValueError(f"{op}: {name}: expected at least one axis, got a scalar")


def check_number(op: str, name: str, value: Any) -> None:
    if type(value) is float:
        return
    # A tracer's symbolic numbers are no numbers.Real, but they have these methods.
    is_symbolic = hasattr(value, "is_integer") or hasattr(value, "bit_length")
    is_number = isinstance(value, Number | numbers.Real) or is_symbolic
    if not is_number or isinstance(value, bool):
        raise ArgumentTypeError(f"{op}: {name}: expected a Python float, got {kind_of(value)}")


def check_integer(op: str, name: str, value: Any) -> None:
    kind = value.type if isinstance(value, Number) else type(value)
    if kind is bool or not hasattr(kind, "__index__"):
        raise ArgumentTypeError(f"{op}: {name}: expected an int, got {kind_of(value)}")


def check_switch(op: str, name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{op}: {name}: expected True or False, got {kind_of(value)}")


def check_choice(op: str, name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        got = repr(value) if isinstance(value, str) else kind_of(value)
        raise ArgumentValueError(
            f"{op}: {name}: expected {_either([repr(choice) for choice in choices])}, got {got}"
        )


def check_out_dtype(op: str, out_dtype: Any, dtypes: Sequence[str] = FLOATS) -> None:
    if out_dtype is not None and (dtype := dtype_name(out_dtype)) not in dtypes:
        raise ArgumentTypeError(f"{op}: out_dtype: expected {_either(dtypes)}, got {dtype}")


def check_out(op: str, out: Any, layout: Layout, dtypes: Sequence[str] = FLOATS) -> None:
    """That `out`, if given, fits the result."""
    if out is not None:
        check_array(op, "out", out, layout.shape, dtypes)
        if out.dtype != layout.dtype:
            raise ArgumentTypeError(f"{op}: out.dtype: expected {layout.dtype}, got {out.dtype}")


def result_layout(op: str, shape: Sequence[int], dtype: str, out_dtype: Any, out: Any) -> Layout:
    """Also checks that `out`, if given, fits it."""
    check_out_dtype(op, out_dtype)
    layout = Layout(tuple(shape), dtype if out_dtype is None else dtype_name(out_dtype))
    check_out(op, out, layout)
    return layout
