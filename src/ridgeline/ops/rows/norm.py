"""RMS norm."""

from functools import cache
from typing import Any, TypeVar

from ...arrays.adapter import Context
from ...arrays.plan import Array, Layout, Plan
from ...arrays.routine import Routine
from ...kernel import Kernel, Op
from ...spec import Tensor, Var
from ...spec.dtypes import dtype_name
from ...spec.interface import Arg
from .column_sum import sum_columns, team_count
from .config import RowConfig, backward_config, forward_config
from .operands import (
    as_rows,
    check_array,
    check_number,
    check_rows,
    result_layout,
    rows_to_write,
    vector_length,
)
from .skeleton import RowSignature, has_clusters, launch

ArrayT = TypeVar("ArrayT")

_EPS, _OFFSET = Var("eps", "float32"), Var("weight_offset", "float32")


def rms_norm(
    x: ArrayT,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: Any = None,
    out: Any = None,
) -> ArrayT:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset) + bias`, over the last axis.

    It computes in float32 and rounds once, to `out_dtype` or the dtype of `x`.
    """
    args = (x, weight, bias, eps, weight_offset, out_dtype, out)
    y: ArrayT = _forward.call(args, _differentiable if out is None else _forward)
    return y


@cache
def forward_kernel(config: RowConfig | None, has_weight: bool, has_bias: bool) -> Kernel:
    row = RowSignature(config)
    x, x_stride = row.matrix("x", "X")
    y, y_stride = row.matrix("out", "Y", "write")
    weight = row.tensor("weight", [row.width], "W") if has_weight else None
    bias = row.tensor("bias", [row.width], "B") if has_bias else None
    return row.kernel(
        "rms_norm_forward",
        "norm",
        params=[x, weight, bias, _EPS, _OFFSET, y],
        args=[x, x_stride, weight, bias, y, y_stride, _EPS, _OFFSET, row.rows, row.width],
        teams=row.groups(row.rows),
        constants={"BACKWARD": False, "HAS_WEIGHT": has_weight, "HAS_BIAS": has_bias},
    )


@cache
def backward_kernel(
    config: RowConfig | None, has_weight: bool, weight_grad: bool, bias_grad: bool
) -> Kernel:
    row = RowSignature(config)
    dy, dy_stride = row.matrix("dy", "Y")
    x, x_stride = row.matrix("x", "X")
    weight = row.tensor("weight", [row.width], "W") if has_weight else None
    dx = row.tensor("dx", [row.rows, row.width], "X", "write")
    teams = Var("teams", "int64")
    columns = row.width * (weight_grad + bias_grad)
    partials = Tensor("partials", [teams, columns], "float32", access="write")
    args: list[Arg] = [
        dy,
        dy_stride,
        x,
        x_stride,
        weight,
        dx,
        partials,
        _EPS,
        _OFFSET,
        row.rows,
        row.width,
    ]
    return row.kernel(
        "rms_norm_backward",
        "norm",
        params=[dy, x, weight, _EPS, _OFFSET, dx, partials],
        args=args if config else [*args, teams],
        teams=teams,
        constants={
            "BACKWARD": True,
            "HAS_WEIGHT": has_weight,
            "WEIGHT_GRAD": weight_grad,
            "BIAS_GRAD": bias_grad,
        },
    )


def _forward_outputs(
    x: Any, weight: Any, bias: Any, eps: Any, offset: Any, out_dtype: Any, out: Any
) -> dict[int, Layout]:
    check_rows("rms_norm", "x", x)
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is not None:
            check_array("rms_norm", name, operand, x.shape[-1:])
    check_number("rms_norm", "eps", eps)
    check_number("rms_norm", "weight_offset", offset)
    return {6: result_layout("rms_norm", x.shape, x.dtype, out_dtype, out)}


def _record_forward(
    plan: Plan, x: Array, weight: Any, bias: Any, eps: Any, offset: Any, _: Any, out: Array
) -> None:
    x, weight, bias = (operand and as_rows(plan, operand) for operand in (x, weight, bias))
    with rows_to_write(plan, out) as y:
        config = None
        if plan.device.type == "cuda":
            vec = vector_length(x.shape[-1], x, weight, bias, y)
            config = forward_config(x.shape[-1], vec, has_clusters(plan))
        kernel = forward_kernel(config, bool(weight), bool(bias))
        launch(plan, kernel, x, weight, bias, eps, offset, y)


def _backward_outputs(
    dy: Array,
    x: Array,
    weight: Any,
    eps: Any,
    offset: Any,
    dweight_dtype: Any,
    dbias_dtype: Any,
    *_: Any,
) -> dict[int, Layout]:
    sums = {
        position: Layout(x.shape[-1:], dtype_name(dtype))
        for position, dtype in ((8, dweight_dtype), (9, dbias_dtype))
        if dtype is not None
    }
    return {7: Layout(x.shape, x.dtype), **sums}


def _record_backward(
    plan: Plan, dy: Array, x: Array, weight: Any, eps: Any, offset: Any, *wanted: Any
) -> None:
    dx, dweight, dbias = wanted[2:]
    dy, x, weight = (operand and as_rows(plan, operand) for operand in (dy, x, weight))
    width, totals = x.shape[-1], [total for total in (dweight, dbias) if total]
    config = None
    if plan.device.type == "cuda":
        is_heavy = bool(dbias) or (dy.dtype == "float32") > (x.dtype == "float32")
        vec = vector_length(width, x, dy, weight, dx)
        config = backward_config(width, vec, has_clusters(plan), is_heavy)
    teams = team_count(plan, config, x.shape)
    partials = plan.allocate(Layout((teams, len(totals) * width), "float32"))
    kernel = backward_kernel(config, bool(weight), bool(dweight), bool(dbias))
    launch(plan, kernel, dy, x, weight, eps, offset, dx, partials)
    sum_columns(plan, partials, totals)


_forward = Routine(
    "rms_norm",
    ["x", "weight", "bias", "eps", "weight_offset", "out_dtype", "out"],
    _forward_outputs,
    _record_forward,
    results=[6],
)
_backward = Routine(
    "rms_norm_backward",
    [
        "dy",
        "x",
        "weight",
        "eps",
        "weight_offset",
        "dweight_dtype",
        "dbias_dtype",
        "dx",
        "dweight",
        "dbias",
    ],
    _backward_outputs,
    _record_backward,
    results=[7, 8, 9],
)


def _gradients(ctx: Context, dy: Any) -> Any:
    x, weight, bias, eps, offset = ctx.saved[:5]
    dweight_dtype = weight.dtype if ctx.needs_grad[1] else None
    dbias_dtype = bias.dtype if ctx.needs_grad[2] else None
    return _backward(dy, x, weight, eps, offset, dweight_dtype, dbias_dtype, None, None, None)


_differentiable = Op("rms_norm", _forward, _gradients)
