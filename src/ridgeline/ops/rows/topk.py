"""The largest elements of each row. topk.cuh says how a GPU finds them."""

import math
from collections.abc import Sequence
from functools import cache
from numbers import Integral
from typing import Any, TypeVar

from ...arrays.adapter import Context
from ...arrays.plan import Array, Layout, Plan
from ...arrays.routine import GENERAL, Routine
from ...arrays.shards import by_rows
from ...errors import ArgumentValueError
from ...kernel import BuiltinOp, Cuda, Kernel
from ...kernel.placement import takes_device
from ...spec import DType, Var, ceil_div
from ...spec.params import FoldedTensor
from ...system.modules import imported
from ..operands import FLOATS, INDICES, check_integer, check_rows
from . import formulas
from .config import MAXIMA_CONFIG, NARROW_WIDTH, SELECT_CONFIGS, RowConfig, narrow_topk_config
from .launches import launch
from .layouts import Operands, as_rows, full_length, is_dense
from .resizing import other_widths
from .signature import FOLDER, Operand, RowSignature, dense, scalar

ArrayT = TypeVar("ArrayT")

_NAME, _WIDEST, _BLOCK = "topk", 2**31, 256
_MOST_ROUNDS = 64  # of a narrow row's search; for more, to sort it takes less
_SHORT_ROW, _FEW = 16384, 256  # up to that width and k, more and smaller blocks take less time
_STEPS = {"NARROW": 0, "MAXIMA": 1, "SELECT": 2}


@takes_device
def topk(x: ArrayT, k: int, *, device: str | None = None) -> tuple[ArrayT, ArrayT]:
    """The `k` largest along the last axis, the largest first. A tie goes to the lowest index.

    Args:
        x: (..., width), in float32, bfloat16 or float16. NaN counts as the largest.
        k: From 0 to the width.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        The values and their indices, each (..., k). Those are int64, or int32 under JAX.
    """
    index_dtype = "int32" if isinstance(x, getattr(imported("jax"), "Array", ())) else "int64"
    found: tuple[ArrayT, ArrayT] = _forward.call((x, k, index_dtype, None, None), _differentiable)
    return found


@cache
def topk_kernel(config: RowConfig | None, step: str) -> Kernel:
    row, (k, groups, lanes) = (
        RowSignature(config),
        (Var(x, "int64") for x in ("k", "groups", "lanes")),
    )
    operands, teams = [Operand(None, row.grid()), row.rows("x", "X")], row.teams()
    if step != "NARROW":
        maxima = dense(
            "maxima", [row.count, groups], "int32", "read" if step == "SELECT" else "write"
        )
        operands += [maxima, Operand(None, groups), scalar("lanes", "int64")]
    if step == "MAXIMA":
        teams = row.count * ceil_div(groups * lanes, MAXIMA_CONFIG.threads * MAXIMA_CONFIG.vecs)
    else:
        results = (("values", "X"), ("indices", "T"))
        operands += [
            *(dense(x, [row.count, k], dtype, "write") for x, dtype in results),
            Operand(None, k),
        ]
    constants = _STEPS | {"STEP": _STEPS[step]}
    return row.kernel(_NAME, "topk", operands, constants, teams)


@cache
def topk_backward_kernel() -> Kernel:
    rows, k, width = (Var(name, "int64") for name in ("rows", "k", "width"))
    params = [
        FoldedTensor("dvalues", [rows, k], DType("X", FLOATS)),
        FoldedTensor("indices", [rows, k], DType("T", INDICES)),
        FoldedTensor("dx", [rows, width], DType("X", FLOATS), access="write", zeroed=True),
    ]
    return Kernel(
        "topk_backward",
        params,
        [*params, rows * k, k, width],
        cuda=Cuda(
            FOLDER / "device/topk_backward.cuh", grid=ceil_div(rows * k, _BLOCK), block=_BLOCK
        ),
        cpu=FOLDER / "cpu/topk_backward.c",
    )


def _outputs(x: Any, k: Any, index_dtype: str, *_: Any) -> dict[str, Layout]:
    check_rows(_NAME, "x", x)
    check_integer(_NAME, "k", k)
    *leading, width = x.shape
    if not 0 <= k <= width:
        raise ArgumentValueError(f"{_NAME}: k: expected 0 to {width}, the width of x, got {k}")
    if type(width) is int and width > _WIDEST:
        raise ArgumentValueError(f"{_NAME}: x.shape: expected rows of up to {_WIDEST}, got {width}")
    shape = *leading, int(k) if isinstance(k, Integral) else k  # or it is symbolic
    return {"values": Layout(shape, x.dtype), "indices": Layout(shape, index_dtype)}


def _groups(width: int, k: int, length: int, kept: int) -> tuple[int, int]:
    """How many a row has, or 0 if they would not pay; and the vectors of each.

    A row's block sorts all the maxima, and only filters the k groups' elements.
    """
    lanes = min(32, 1 << (math.isqrt(4 * width // k) // length).bit_length())
    columns = lanes * length
    pays = k <= kept < width and 2 * k * columns <= width
    return -(-(width + length - 1) // columns) * pays, lanes


def _record(plan: Plan, x: Array, _: Any, __: str, values: Array, indices: Array) -> None:
    if 0 in values.shape:
        return None
    x, width, k = as_rows(plan, x), x.shape[-1], values.shape[-1]
    if plan.device.type != "cuda":
        return launch(plan, topk_kernel(None, "NARROW"), x, values, indices)
    if width <= NARROW_WIDTH and k <= _MOST_ROUNDS and not GENERAL.get():
        config = narrow_topk_config(width, Operands((x,)).vectors(width))
        return launch(plan, topk_kernel(config, "NARROW"), x, values, indices)
    config = SELECT_CONFIGS[width > _SHORT_ROW or k > _FEW or GENERAL.get()]
    groups, lanes = _groups(width, k, full_length(x), config.span)
    maxima = plan.allocate(Layout((math.prod(x.shape[:-1]), groups), "int32"))
    if groups or plan.is_listing:
        launch(plan, topk_kernel(MAXIMA_CONFIG, "MAXIMA"), x, maxima, lanes)
    return launch(plan, topk_kernel(config, "SELECT"), x, maxima, lanes, values, indices)


def _record_backward(plan: Plan, dvalues: Array, indices: Array, _: Any, dx: Array) -> None:
    given = (x if is_dense(x) else plan.dense_copy(x) for x in (dvalues, indices))
    topk_backward_kernel().code.record(plan, *given, dx)


_forward = Routine(
    _NAME,
    ["x", "k", "index_dtype", "values", "indices"],
    _outputs,
    _record,
    results=["values", "indices"],
    resized=lambda *args: other_widths(-1, (*args[:3], None, None)),
    batched=lambda batch, *args: batch.stacking(args, args[:1]),
    shards=lambda x, *args: by_rows([x, *args[2:]]),
    formula=formulas.topk,
    unkeyed=(),
)
_backward = Routine(
    f"{_NAME}_backward",
    ["dvalues", "indices", "width", "dx"],
    lambda dvalues, _, width, __: {"dx": Layout((*dvalues.shape[:-1], width), dvalues.dtype)},
    _record_backward,
    results=["dx"],
    batched=lambda batch, *args: batch.stacking(args, args[:2]),
    shards=lambda dvalues, indices, _, dx: by_rows([dvalues, indices, dx]),
    formula=formulas.topk_backward,
    unkeyed=(),
)


def _gradients(ctx: Context, dvalues: Any, *_: Any) -> Any:
    return None if dvalues is None else _backward(dvalues, *ctx.saved, None)


def _save(args: Sequence[Any], results: Any) -> tuple[Any, int]:
    return results[1], args[0].shape[-1]


_differentiable = BuiltinOp(_NAME, _forward, _gradients, save=_save)
_differentiable.takes_none = True
