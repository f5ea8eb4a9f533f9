"""Gated activations: on two arrays, or on the two halves of one."""

import math
from functools import cache
from typing import Any, Literal, TypeAlias, TypeVar

from ...arrays.adapter import Context
from ...arrays.plan import Array, Layout, Plan
from ...arrays.routine import Routine
from ...errors import ArgumentValueError
from ...kernel import Kernel, Op
from ...spec import Tensor, Var
from ...spec.expr import IntLike
from ...spec.interface import Arg
from ...spec.params import Access
from .config import RowConfig, tile_config
from .operands import (
    as_rows,
    check_array,
    check_rows,
    is_dense,
    result_layout,
    rows_to_write,
    vector_length,
)
from .skeleton import RowSignature, launch

ArrayT = TypeVar("ArrayT")

# Two dense arrays are "flat": one long row, so that their width matters to neither speed nor code.
Form: TypeAlias = Literal["flat", "rows", "halves"]


def swiglu(gate: ArrayT, up: Any, *, out_dtype: Any = None, out: Any = None) -> ArrayT:
    """`silu(gate) * up`, for two arrays of one shape. It computes in float32 and rounds once."""
    y: ArrayT = _swiglu.call((gate, up, out_dtype, out), _swiglu_op if out is None else _swiglu)
    return y


def silu_and_mul(x: ArrayT, *, out_dtype: Any = None, out: Any = None) -> ArrayT:
    """`swiglu` of the two halves of the last axis. The gate is the first half."""
    otherwise = _silu_and_mul_op if out is None else _silu_and_mul
    y: ArrayT = _silu_and_mul.call((x, out_dtype, out), otherwise)
    return y


@cache
def gated_kernel(config: RowConfig | None, form: Form, backward: bool) -> Kernel:
    row = RowSignature(config)
    halves, width = form == "halves", row.width
    rows: IntLike = 1 if form == "flat" else row.rows

    def operand(
        name: str, dtype: str, access: Access, columns: IntLike
    ) -> tuple[Tensor, Var | int]:
        if form == "flat":
            return row.tensor(name, [columns], dtype, access), 0
        return row.matrix(name, dtype, access, columns)

    columns = width * 2 if halves else width
    gate, gate_stride = operand("x" if halves else "gate", "G", "read", columns)
    up, up_stride = (gate, gate_stride) if halves else operand("up", "U", "read", width)
    y, y_stride = (
        operand("dy", "Y", "read", width) if backward else operand("out", "Y", "write", width)
    )
    params = [gate, None if halves else up, y]
    args: list[Arg] = [gate, gate_stride, up, up_stride, width if halves else 0, y, y_stride]
    if backward:
        dgate = row.tensor("dgate", gate.shape, "G", "write")
        dup = dgate if halves else row.tensor("dup", gate.shape, "U", "write")
        params += [dgate, None if halves else dup]
        args += [dgate, dup, columns]
    return row.kernel(
        "swiglu_backward" if backward else "swiglu_forward",
        "gated",
        params,
        [*args, rows, width],
        teams=row.tiles(rows, width),
        constants={"BACKWARD": backward, "HALVES": halves},
    )


def _record(plan: Plan, gate: Array, up: Array | None, y: Array, *grads: Array) -> None:
    """`y` is the output or, with `grads` to fill, its incoming gradient."""
    gate, up = as_rows(plan, gate), up and as_rows(plan, up)
    form: Form = "halves" if not up else "flat" if all(map(is_dense, (gate, up, y))) else "rows"
    config = None
    if plan.device.type == "cuda":
        width = math.prod(y.shape) if form == "flat" else y.shape[-1]
        vec = vector_length(width, gate, up, y, *grads)
        config = tile_config(None if form == "flat" else width, vec)
    launch(plan, gated_kernel(config, form, bool(grads)), gate, up, y, *grads)


def _record_forward(plan: Plan, gate: Array, up: Array | None, out: Array) -> None:
    with rows_to_write(plan, out) as y:
        _record(plan, gate, up, y)


def _swiglu_outputs(gate: Any, up: Any, out_dtype: Any, out: Any) -> dict[int, Layout]:
    check_array("swiglu", "gate", gate)
    check_array("swiglu", "up", up, gate.shape)
    return {3: result_layout("swiglu", gate.shape, gate.dtype, out_dtype, out)}


def _silu_and_mul_outputs(x: Any, out_dtype: Any, out: Any) -> dict[int, Layout]:
    check_rows("silu_and_mul", "x", x)
    *leading, columns = x.shape
    if columns % 2:
        raise ArgumentValueError(f"silu_and_mul: x: expected an even last axis, got {columns}")
    return {2: result_layout("silu_and_mul", (*leading, columns // 2), x.dtype, out_dtype, out)}


_swiglu = Routine(
    "swiglu",
    ["gate", "up", "out_dtype", "out"],
    _swiglu_outputs,
    lambda plan, gate, up, _, out: _record_forward(plan, gate, up, out),
    results=[3],
)
_swiglu_backward = Routine(
    "swiglu_backward",
    ["dy", "gate", "up", "dgate", "dup"],
    lambda dy, gate, up, *_: {3: Layout(gate.shape, gate.dtype), 4: Layout(up.shape, up.dtype)},
    lambda plan, dy, gate, up, *grads: _record(plan, gate, up, as_rows(plan, dy), *grads),
    results=[3, 4],
)
_silu_and_mul = Routine(
    "silu_and_mul",
    ["x", "out_dtype", "out"],
    _silu_and_mul_outputs,
    lambda plan, x, _, out: _record_forward(plan, x, None, out),
    results=[2],
)
_silu_and_mul_backward = Routine(
    "silu_and_mul_backward",
    ["dy", "x", "dx"],
    lambda dy, x, _: {2: Layout(x.shape, x.dtype)},
    lambda plan, dy, x, dx: _record(plan, x, None, as_rows(plan, dy), dx),
    results=[2],
)


def _swiglu_gradients(ctx: Context, dy: Any) -> Any:
    return _swiglu_backward(dy, ctx.saved[0], ctx.saved[1], None, None)


def _silu_and_mul_gradients(ctx: Context, dy: Any) -> Any:
    return _silu_and_mul_backward(dy, ctx.saved[0], None)


_swiglu_op = Op("swiglu", _swiglu, _swiglu_gradients)
_silu_and_mul_op = Op("silu_and_mul", _silu_and_mul, _silu_and_mul_gradients)
