"""RMS norm and layer norm, each with or without a residual."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from ...arrays.adapter import Context
from ...arrays.batching import Batch, Batched
from ...arrays.plan import Layout, Plan
from ...arrays.routine import Routine
from ...arrays.shards import by_rows
from ...kernel import BuiltinOp, Kernel
from ...kernel.placement import takes_device
from ...spec import Var
from ...spec.dtypes import dtype_name
from ..operands import check_array, check_number, check_rows, result_layout
from . import formulas
from .column_sum import sum_columns
from .config import RowConfig, Walk, Work
from .launches import launch_reduction, launch_walk, reducing_config, walk_groups
from .layouts import Operands, as_rows, rows_to_write
from .resizing import other_layouts
from .signature import RowSignature, constants_of, dense, scalar

ArrayT = TypeVar("ArrayT")


@takes_device
def rms_norm(
    x: ArrayT,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> ArrayT:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset) + bias`, over the last axis.

    It computes in float32 and rounds once, to `out_dtype` or the dtype of `x`.

    Args:
        x: (..., width), in float32, bfloat16 or float16.
        weight, bias: (width,), or None.
        eps: Added under the root.
        weight_offset: Added to the weight, as Gemma adds 1.
        out_dtype: That of the result, if not the input's.
        out: An array to write the result to.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        An array of the shape of `x`.
    """
    args = (x, None, weight, bias, eps, weight_offset, out_dtype, out, None, None)
    y: ArrayT = _rms.routine.call(args, _rms if out is None else _rms.routine)
    return y


@takes_device
def layer_norm(
    x: ArrayT,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    out_dtype: Any = None,
    out: Any = None,
    device: str | None = None,
) -> ArrayT:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last axis.

    Args:
        x: (..., width), in float32, bfloat16 or float16.
        weight, bias: (width,), or None.
        eps: Added under the root.
        out_dtype: That of the result, if not the input's.
        out: An array to write the result to.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        An array of the shape of `x`.
    """
    args = (x, None, weight, bias, eps, 0.0, out_dtype, out, None, None)
    y: ArrayT = _layer.routine.call(args, _layer if out is None else _layer.routine)
    return y


@takes_device
def add_rms_norm(
    x: ArrayT,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: Any = None,
    device: str | None = None,
) -> tuple[ArrayT, ArrayT]:
    """`rms_norm(total)` and `total`, which is `x + residual` in the dtype of `residual`.

    Args:
        x: (..., width), in float32, bfloat16 or float16.
        residual: Of the shape of `x`.
        weight, bias: (width,), or None.
        eps: Added under the root.
        weight_offset: Added to the weight, as Gemma adds 1.
        out_dtype: That of the normalised sum.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        The normalised sum, and the sum. Both have the shape of `x`.
    """
    args = (x, residual, weight, bias, eps, weight_offset, out_dtype, None, None, None)
    results: tuple[ArrayT, ArrayT] = _add_rms.routine.call(args, _add_rms)
    return results


@takes_device
def add_layer_norm(
    x: ArrayT,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    out_dtype: Any = None,
    device: str | None = None,
) -> tuple[ArrayT, ArrayT]:
    """`layer_norm(total)` and `total`, which is `x + residual` in the dtype of `residual`.

    Args:
        x: (..., width), in float32, bfloat16 or float16.
        residual: Of the shape of `x`.
        weight, bias: (width,), or None.
        eps: Added under the root.
        out_dtype: That of the normalised sum.
        device: "cuda" runs NumPy arrays on the GPU.

    Returns:
        The normalised sum, and the sum. Both have the shape of `x`.
    """
    args = (x, residual, weight, bias, eps, 0.0, out_dtype, None, None, None)
    results: tuple[ArrayT, ArrayT] = _add_layer.routine.call(args, _add_layer)
    return results


class Forward(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    bias: Any
    eps: Any
    weight_offset: Any
    out_dtype: Any
    out: Any
    total: Any
    saved: Any  # two statistics of each row, for a layer norm


class Backward(NamedTuple):
    """An output whose dtype is None is not wanted. `copy` is `dx` in another dtype."""

    dy: Any
    dtotal: Any
    x: Any
    weight: Any
    saved: Any
    eps: Any
    weight_offset: Any
    copy_dtype: Any
    dweight_dtype: Any
    dbias_dtype: Any
    dx: Any
    copy: Any
    dweight: Any
    dbias: Any


class Form(NamedTuple):
    """The constants of norm.cuh and norm.c. A backward has a bias if that needs its gradient."""

    centers: bool
    adds: bool
    has_weight: bool
    has_bias: bool
    saves: bool = False
    weight_grad: bool = False
    copies: bool = False


@cache
def forward_kernel(config: RowConfig | None, form: Form) -> Kernel:
    row = RowSignature(config)
    operands = [
        row.rows("x", "X"),
        row.rows("residual", "R", present=form.adds),
        row.per_column("weight", "W", form.has_weight),
        row.per_column("bias", "B", form.has_bias),
        row.rows("out", "Y", "write"),
        row.rows("total", "R", "write", form.adds),
        dense("saved", [row.count, 2], "float32", "write", form.saves),
        scalar("eps"),
        scalar("weight_offset"),
    ]
    return row.reducing_kernel("norm_forward", "norm", operands, constants_of(form, backward=False))


@cache
def backward_kernel(config: RowConfig | None, form: Form) -> Kernel:
    row = RowSignature(config)
    sums = [Var("groups", "int64"), row.width * (form.weight_grad + form.has_bias)]
    if config and config.streams:
        sums[0] = Var("partial_rows", "int64")  # the first of two launches has other groups
    operands = [
        row.rows("dy", "Y"),
        row.rows("dtotal", "R", present=form.adds),
        row.rows("x", "X"),
        row.per_column("weight", "W", form.has_weight),
        dense("saved", [row.count, 2], "float32", present=form.centers),
        dense("dx", [row.count, row.width], "X", "write"),
        dense("copy", [row.count, row.width], "D", "write", form.copies),
        dense("partials", sums, "float32", "write"),
        dense("dweight", [row.width], "W", "write", form.weight_grad),
        dense("dbias", [row.width], "B", "write", form.has_bias),
        scalar("eps"),
        scalar("weight_offset"),
    ]
    constants = constants_of(form, backward=True)
    return row.reducing_kernel("norm_backward", "norm", operands, constants, walks=True)


def _forward_routine(name: str, centers: bool, adds: bool, saves: bool) -> Routine:
    def outputs(args: Forward) -> dict[str, Layout]:
        check_rows(name, "x", x := args.x)
        if adds:
            check_array(name, "residual", args.residual, x.shape)
        for role, operand in (("weight", args.weight), ("bias", args.bias)):
            if operand is not None:
                check_array(name, role, operand, x.shape[-1:])
        check_number(name, "eps", args.eps)
        check_number(name, "weight_offset", args.weight_offset)
        layouts = {"out": result_layout(name, x.shape, x.dtype, args.out_dtype, args.out)}
        if adds:
            layouts["total"] = Layout(x.shape, args.residual.dtype)
        if saves:
            layouts["saved"] = Layout((*x.shape[:-1], 2), "float32")
        return layouts

    def record(plan: Plan, args: Forward) -> None:
        read = args.x, args.residual, args.weight, args.bias
        x, residual, weight, bias = (operand and as_rows(plan, operand) for operand in read)
        with rows_to_write(plan, args.out) as y:
            work = Work.TWO if adds else Work.MOMENTS if centers else Work.WEIGHTED
            operands = Operands((x, residual, y, args.total), (weight, bias))
            config = reducing_config(plan, work, x.shape, operands)
            kernel = forward_kernel(config, Form(centers, adds, bool(weight), bool(bias), saves))
            arrays = (x, residual, weight, bias, y, args.total, args.saved)
            passed = (*arrays, args.eps, args.weight_offset)
            launch_reduction(plan, kernel, config, x.shape, 3 if centers else 1, *passed)

    return Routine(
        name,
        Forward,
        outputs,
        record,
        results=["out", *["total"] * adds, *["saved"] * saves],
        resized=other_layouts,
        batched=lambda batch, args: batch.stacking(args, (args.x, args.residual)),
        shards=lambda args: by_rows([args.x, args.residual, args.out, args.total, args.saved]),
        formula=None if saves else partial(formulas.norm, centers),
    )


def _backward_outputs(args: Backward) -> dict[str, Layout]:
    shape = args.x.shape
    every = [
        ("dx", shape, args.x.dtype),
        ("copy", shape, args.copy_dtype),
        ("dweight", shape[-1:], args.dweight_dtype),
        ("dbias", shape[-1:], args.dbias_dtype),
    ]
    return {name: Layout(own, dtype_name(dtype)) for name, own, dtype in every if dtype is not None}


def _record_backward(plan: Plan, args: Backward) -> None:
    read = args.dy, args.dtotal, args.x, args.weight
    dy, dtotal, x, weight = (operand and as_rows(plan, operand) for operand in read)
    saved, dx, copy, dweight, dbias = args.saved, args.dx, args.copy, args.dweight, args.dbias
    work = Walk(operands=3 if dtotal else 2, sums=2 if dbias else 1)
    config = reducing_config(plan, work, x.shape, Operands((x, dy, dtotal, dx, copy), [weight]))
    groups = walk_groups(plan, config, x.shape)
    totals = [total for total in (dweight, dbias) if total]
    partials = plan.allocate(Layout((groups, len(totals) * x.shape[-1]), "float32"))
    switches = bool(saved), bool(dtotal), bool(weight), bool(dbias)
    form = Form(*switches, weight_grad=bool(dweight), copies=bool(copy))
    arrays = (dy, dtotal, x, weight, saved, dx, copy, partials, dweight, dbias)
    passed = (*arrays, args.eps, args.weight_offset)
    launch_walk(plan, backward_kernel(config, form), config, x.shape, 2, groups, *passed)
    sum_columns(plan, partials, totals)


def _batched_backward(batch: Batch, args: Backward) -> Batched | None:
    sums_rows = args.dweight_dtype is not None or args.dbias_dtype is not None
    return None if sums_rows else batch.stacking(args, (args.dy, args.dtotal, args.x, args.saved))


backward = Routine(
    "norm_backward",
    Backward,
    _backward_outputs,
    _record_backward,
    results=["dx", "copy", "dweight", "dbias"],
    resized=other_layouts,
    batched=_batched_backward,
    shards=lambda a: by_rows([a.dy, a.dtotal, a.x, a.saved, a.dx, a.copy], sums=True),
    formula=formulas.norm_backward,
)


class Norm(BuiltinOp):
    takes_none = True

    def __init__(self, name: str, centers: bool, adds: bool) -> None:
        self.routine = _forward_routine(name, centers, adds, saves=False)
        self.saving = _forward_routine(name, centers, adds, saves=True) if centers else None
        super().__init__(name, self.routine, _gradients)

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        x, residual, weight, bias, eps, offset = args[:6]
        if self.saving is None:
            outputs, saved = self.routine(*args), None
        else:
            *results, saved = self.saving(*args)
            outputs = results[0] if residual is None else tuple(results)
        normalised = x if residual is None else outputs[1]
        bias_dtype = None if bias is None else bias.dtype
        return outputs, (normalised, weight, saved, eps, offset, x.dtype, bias_dtype)


def _gradients(ctx: Context, dy: Any, dtotal: Any = None) -> Any:
    if dy is None:
        return dtotal, dtotal, None, None
    x, weight, saved, eps, offset, x_dtype, bias_dtype = ctx.saved
    dtypes = (
        x_dtype if ctx.needs_grad[0] and x_dtype != x.dtype else None,
        weight.dtype if ctx.needs_grad[2] else None,
        bias_dtype if ctx.needs_grad[3] else None,
    )
    dx, copy, *sums = backward(dy, dtotal, x, weight, saved, eps, offset, *dtypes, *[None] * 4)
    return dx if copy is None else copy, dx, *sums


def rms_norm_gradients(
    dy: Any, dtotal: Any, x: Any, weight: Any, eps: float, offset: float, wants_weight: bool
) -> tuple[Any, Any]:
    """Of `x`, with `dtotal` added if there is one, and of the weight. For a larger backward."""
    dtypes = None, weight.dtype if wants_weight else None, None
    found = backward(dy, dtotal, x, weight, None, eps, offset, *dtypes, None, None, None, None)
    return found[0], found[2]


_rms = Norm("rms_norm", centers=False, adds=False)
_layer = Norm("layer_norm", centers=True, adds=False)
_add_rms = Norm("add_rms_norm", centers=False, adds=True)
_add_layer = Norm("add_layer_norm", centers=True, adds=True)
FORWARDS = {x for op in (_rms, _layer, _add_rms, _add_layer) for x in (op.routine, op.saving) if x}
