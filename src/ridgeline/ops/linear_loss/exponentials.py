"""A chunk's loss with no pass over its logits: the GEMM's epilogue stores their exponentials.

Those are the softmax but for a factor in each row, which the next two GEMMs apply to their small
operands. The target's entry is left out and added in float32, so a loss near zero keeps its digits.

bfloat16 has the range of float32, so the shift in the exponent need not be the row's maximum. It is
the target's logit, which a dot product gives beforehand. Where a loss is so large that this
overflows, the GEMM runs again with the maximum; otherwise that launch has no rows.
"""

from functools import cache
from typing import Any

from ...arrays.library import library_of
from ...arrays.plan import Array, Layout, Plan
from ...fusion import functions
from ...fusion.graph import Graph
from ...fusion.tracing import graph_of
from ..matmul.planning.signature import ROW_LIMIT
from ..matmul.routines.gemm import Options, gemm_of
from .gemms import LOGITS_CONFIG, room_for_logits
from .terms import IGNORED, Apart, Chunk, Gradient

_MOST_CLASSES = 2**24  # an epilogue compares them as float32
_LARGEST_SUM = 2.0**72  # a loss of 50. Its inverse still scales `x` without underflow
_HUGE = 3e38


def can_serve(chunk: Chunk) -> bool:
    is_plain = chunk.uses_own_gemm and not (chunk.label_smoothing or chunk.z_loss or chunk.group)
    return is_plain and chunk.x.dtype == "bfloat16" and chunk.linear_weight.shape[0] < _MOST_CLASSES


@cache
def _graph(has_bias: bool, caps: bool) -> Graph:
    def epilogue(logit: Any, _: Any, shift: Any, target: Any, column: Any, *rest: Any) -> Any:
        logit = logit + rest[0] if has_bias else logit
        if caps:
            share = functions.tanh(logit * rest[-1])
            logit = share * rest[-2]
        other = functions.where(column == target, 0, functions.exp(logit - shift))
        return other * (1 - share * share) if caps else other, other.sum(-1), logit.max(-1)

    names = [ROW_LIMIT, "shift", "target", "column", *["bias"] * has_bias]
    return graph_of(epilogue, 1, names + ["cap", "inverse"] * caps)


def _target_logits(chunk: Chunk) -> list[Any]:
    """The targets' rows of the weight, their logits, the first shift, and the classes' numbers."""
    library, classes, cap = library_of([chunk.x]), len(chunk.linear_weight), chunk.softcap
    columns = chunk.target.clip(0, classes - 1)
    rows = library.take(chunk.linear_weight, columns)
    logit = (library.cast(chunk.x, "float32") * rows).sum(-1)
    if chunk.bias is not None:
        logit = logit + library.take(chunk.bias, columns)
    logit = library.module.tanh(logit / cap) * cap if cap else logit
    logit = library.masked(logit, chunk.target < classes, float("nan"))
    shift = library.masked(logit.clip(-_HUGE), chunk.target != IGNORED, _HUGE)
    return [rows, logit, shift, library.cast(library.arange(classes, rows), "float32")]


def _retry(target: Any, limit: Any, shift: Any, others: Any, row_max: Any) -> list[Any]:
    overflows = (target != IGNORED) & (others > _LARGEST_SUM)
    where = library_of([shift]).module.where
    return [overflows, where(overflows, row_max, shift), limit * overflows.any()]


def _terms(chunk: Chunk, logit: Any, shift: Any, overflows: Any, again: Any, first: Any) -> Any:
    """The losses, and the first two fields of `Apart`."""
    library, counts = library_of([logit]), chunk.target != IGNORED
    others = library.module.where(overflows, again, first)
    total_less_one = others + library.module.expm1(logit - shift)
    losses = library.module.log1p(total_less_one) + (shift - logit)
    grad_scale = chunk.dloss / chunk.mean_weight
    if chunk.weight is not None:
        weights = library.take(chunk.weight, chunk.target.clip(0, len(chunk.weight) - 1))
        losses, grad_scale = losses * weights, grad_scale * weights
    if not any(chunk.wanted):
        return losses / chunk.mean_weight, None, None
    factors = library.masked(grad_scale / (1 + total_less_one), counts)
    derivative = 1 - (logit / chunk.softcap) ** 2 if chunk.softcap else 1
    at_target = library.masked(-others * factors * derivative, counts)
    return losses / chunk.mean_weight, factors, at_target


def record(plan: Plan, chunk: Chunk, limit: Array) -> Gradient | None:
    x, weight, floats = chunk.x, chunk.linear_weight, Layout(chunk.target.shape, "float32")
    layouts = Layout(x.shape, x.dtype), floats, floats, Layout(weight.shape[:1], "float32")
    rows, logit, shift, columns = plan.compute(_target_logits, [chunk], *layouts)
    graph = _graph(bool(chunk.bias), bool(chunk.softcap))
    routine = gemm_of(graph, Options("linear", x.dtype, config=LOGITS_CONFIG)).routine
    rest = [*filter(None, (chunk.bias, chunk.softcap, chunk.inverse_softcap))]
    stored = room_for_logits(plan, x.shape[0], weight.shape[0], x.dtype)

    def column(vector: Array) -> Array:
        return plan.view(vector, slice(None), None)

    def sums(limit: Array, shift: Array) -> Any:
        """Each row's sum over the other classes, and its maximum."""
        inputs = limit, column(shift), column(chunk.target), columns, *rest
        return plan.call(routine, x, weight, *inputs, stored)[1:]

    others, row_max = sums(limit, shift)
    args, flags = (chunk.target, limit, shift, others, row_max), floats._replace(dtype="bool")
    overflows, shift, limit = plan.compute(_retry, args, flags, floats, Layout((), "int32"))
    again, _ = sums(limit, shift)
    kept = [floats if any(chunk.wanted) else None] * 2
    terms = chunk, logit, shift, overflows, again, others
    _, factors, at_target = plan.compute(_terms, terms, chunk.losses, *kept)
    return Gradient(stored, Apart(column(factors), at_target, rows)) if factors else None
