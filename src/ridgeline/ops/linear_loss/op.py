"""The op: its arguments, its routine and its derivative.

For a mean or a sum the forward also takes the gradients, while it has each chunk's logits, and
keeps them in float32. The backward only scales and rounds them. Losses that are not reduced each
get a gradient of their own, so there the backward makes the logits again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ...arrays.adapter import Context
from ...arrays.library import autocast_dtype, may_need_gradient, needs_formula, vjp
from ...arrays.plan import Call, Kind, Layout, Plan
from ...arrays.resizing import with_extents
from ...arrays.routine import Routine
from ...arrays.shards import by_rows
from ...errors import UnsupportedError
from ...kernel import BuiltinOp
from ...kernel.placement import takes_device
from ..operands import INDICES, check_array, check_choice, check_integer
from ..rows.bounds import record_check
from ..rows.loss import check_loss_options
from . import tokens
from .budget import budget_for
from .chunks import record_sorted, record_unsorted
from .gemms import dtypes_of, rounded
from .heads import check_head, uses_own_gemm
from .shards import name_of_group
from .terms import Request

ArrayT = TypeVar("ArrayT")

_NAME = "linear_cross_entropy"
_WIDE = 2048  # enough for the input's gradient to reach each of its configs


@takes_device
def linear_cross_entropy(
    x: ArrayT,
    linear_weight: Any,
    target: Any,
    *,
    bias: Any = None,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    group: Any = None,
    device: str | None = None,
) -> ArrayT:
    """`cross_entropy(x @ linear_weight.T + bias, target, ...)`, a chunk of tokens at a time.

    Args:
        x: The hidden states, (..., width).
        linear_weight: (classes, width), in the dtype of `x` or in float32.
        target: The class of each token, (...), in int32 or int64.
        bias: Added to the logits, (classes,).
        weight: Of each class in the loss, (classes,).
        ignore_index: Tokens with this target add nothing.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each target that is spread over all classes.
        z_loss: Each token that counts adds `z_loss * logsumexp(logits)**2`.
        softcap: Turns the logits into `softcap * tanh(logits / softcap)` first.
        group: A `torch.distributed` group, for a vocabulary-parallel loss. Each rank then holds
            consecutive classes of `linear_weight`, `bias` and `weight`.
        device: Where NumPy arrays are computed.

    Returns:
        The loss in float32: a scalar, or with `reduction="none"` in the shape of `target`.
    """
    check_loss_options(label_smoothing, z_loss, softcap, _NAME)
    options = ignore_index, reduction, label_smoothing, z_loss, softcap
    settings = autocast_dtype(x), name_of_group(_NAME, group, x)
    loss: ArrayT = _differentiable(x, linear_weight, bias, weight, target, *options, *settings)
    return loss


def _outputs(request: Request) -> dict[str, Layout]:
    x, matrix = request.x, request.linear_weight
    check_head(_NAME, ("x", "linear_weight", "bias"), request[:3], request.cast)
    if request.weight is not None:
        check_array(_NAME, "weight", request.weight, matrix.shape[:1])
    check_array(_NAME, "target", request.target, x.shape[:-1], INDICES)
    check_integer(_NAME, "ignore_index", request.ignore_index)
    check_choice(_NAME, "reduction", request.reduction, ("mean", "sum", "none"))
    loss = x.shape[:-1] if request.reduction == "none" else ()
    shapes = loss, (), x.shape, matrix.shape, matrix.shape[:1]
    wanted = zip(_RESULTS, shapes, (True, any(request.wanted), *request.wanted), strict=True)
    return {name: Layout(shape, "float32") for name, shape, is_wanted in wanted if is_wanted}


def _record(plan: Plan, request: Request) -> None:
    if plan.device.type == "cpu" and not request.group:
        classes = request.linear_weight.shape[0]
        record_check(plan, f"{_NAME}: target", request.target, classes, request.ignore_index)
    if plan.kind is Kind.BARE:
        record_unsorted(plan, request)
    elif 0 not in request.target.shape:
        record_sorted(plan, request)
    else:
        for result in filter(None, (getattr(request, name) for name in _RESULTS)):
            value = math.nan if result is request.loss and request.reduction == "mean" else 0
            tokens.record_fill(plan, request.x, result, value)


def _formula(*args: Any) -> Any:
    from .formula import loss

    return loss(*args)


def _other_batches(request: Request) -> Iterator[Request]:
    return tokens.other_batches(request, ("x", "target", "dloss"), _RESULTS)


def _likely_batches(plan: Plan, _: Any) -> list[Call]:
    """They add few GEMMs, whose configs are pinned. A probe is too narrow to reach them all."""
    request = Request(*plan.args)
    x, matrix = request.x, request.linear_weight
    if not uses_own_gemm(plan.device, plan.kind, request.cast or x.dtype):
        return []
    width = max(x.shape[-1], _WIDE)
    x, matrix = (with_extents(each, {len(each.shape) - 1: width}) for each in (x, matrix))
    batches = _other_batches(request._replace(x=x, linear_weight=matrix))
    return [Call(_routine, batch, ()) for batch in batches]


_REDUCTION = Request._fields.index("reduction")
_RESULTS = ("loss", "unit", "dx", "dlinear_weight", "dbias")
_routine = Routine(
    _NAME,
    Request,
    _outputs,
    _record,
    results=_RESULTS,
    resized=lambda *args: _other_batches(Request(*args)),
    in_training=_likely_batches,
    # Its plan is made of calls and the framework's ops, so a mean still covers every shard.
    shards=lambda args: by_rows([args.x, args.dx], [args.target, args.dloss, args.loss]),
    formula=lambda *args: [_formula(*args), *[None] * (len(_RESULTS) - 1)],
)


def _run(args: Sequence[Any], wanted: Sequence[bool] = (False,) * 3, dloss: Any = None) -> Any:
    given = Request._make((*args, dloss, tuple(wanted), *[None] * (2 + len(_RESULTS))))
    # A plan never sees the value of a float, and the first two decide which kernels run.
    request = given._replace(
        label_smoothing=given.label_smoothing or None,
        z_loss=given.z_loss or None,
        inverse_softcap=given.softcap and 1 / given.softcap,
        budget=budget_for(given.x, given.linear_weight),
    )
    return _routine(*request)


class LinearCrossEntropy(BuiltinOp):
    takes_none = True

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        if args[_REDUCTION] == "none":
            return self.forward(*args), args
        wanted = [bool(may_need_gradient(arg)) for arg in args[:3]]
        loss, unit, *totals = _run(args, wanted)
        return loss, (*args, unit, *totals, *dtypes_of(args, wanted))


def _gradients(ctx: Context, dloss: Any) -> Any:
    if ctx.needs_grad[3]:
        raise UnsupportedError(f"{_NAME}: weight has no gradient; pass one that needs none")
    args, saved = ctx.saved[: len(ctx.needs_grad)], ctx.saved[len(ctx.needs_grad) :]
    if needs_formula(dloss):
        return vjp(_formula, args, [dloss])
    if saved:
        factor, totals, dtypes = saved[0] * dloss, saved[1:4], list(saved[4:])
    else:
        _, factor, *totals = _run(args, ctx.needs_grad[:3], dloss)
        dtypes = dtypes_of(args, ctx.needs_grad[:3])
    return rounded(totals, factor, dtypes)


_differentiable = LinearCrossEntropy(_NAME, lambda *args: _run(args)[0], _gradients)
