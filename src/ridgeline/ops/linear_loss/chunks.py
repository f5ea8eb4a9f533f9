"""The plan: sort the tokens, call one routine for each chunk of them, and put the results back."""

import math
from typing import Any

from ...arrays.library import Library, library_of
from ...arrays.plan import Array, Layout, Plan
from ...arrays.routine import Routine
from ...spec.dtypes import ELEMENTS
from ..rows import loss as cross_entropy
from . import exponentials, gemms, heads, passes, tokens
from .shards import Shards
from .terms import IGNORED, Chunk, Request

_FLOAT16_LARGEST = 1024  # of the logits' gradient, whose other entries would otherwise underflow
_LARGE_LOG_SUM = 128
_ROWS_IN_A_GROUP = 4096


def _mean_weight(
    request: Request, library: Library, shards: Shards, target: Any, count: Any
) -> Any:
    if request.weight is None or request.reduction != "mean":
        return library.like(1, target, "float32")
    columns, is_ours = shards.columns(target)
    weights = library.cast(library.take(request.weight, columns), "float32")
    total = shards.sum(library.masked(weights, is_ours).sum())
    return library.module.where(count > 0, total / count.clip(1), 1)


def _float16_boost(request: Request, shards: Shards, dloss: Any, mean_weight: Any) -> Any:
    """The gradient is stored before the loss's scale is known, so it gets a scale of its own."""
    library = library_of([dloss])
    largest = abs(dloss).max() * (1 + 2 * (request.z_loss or 0) * _LARGE_LOG_SUM)
    if request.weight is not None:
        heaviest = shards.max(library.cast(abs(request.weight).max(), "float32"))
        largest = largest * (heaviest / abs(mean_weight)).clip(1)
    return _FLOAT16_LARGEST / library.module.where(largest > 1e-30, largest, 1)


def _sort(request: Request, rows: int, *dtypes: str) -> list[Any]:
    """`rows` of x, target and dloss; how to undo that; and what all chunks share."""
    library, given = library_of([request.x]), request.target.reshape(-1)
    counts = tokens.is_counted(given, request.ignore_index)
    shards = Shards.agreed(request.group, len(request.linear_weight), given)
    given = shards.in_range(library, given, counts)
    order = tokens.Order(counts, rows, library.module.where(counts, given, shards.classes + 1))
    target, count = order.sorted(given, IGNORED), order.count
    [x] = heads.cast(order.rows(request.x), *dtypes)
    mean_weight = _mean_weight(request, library, shards, target, count)
    unit, dloss = library.like(1, x, "float32"), library.cast(order.is_filled, "float32")
    if request.dloss is not None:
        dloss = order.sorted(request.dloss.reshape(-1))
    if any(request.wanted) and dtypes[-1] == "float16":
        boost = _float16_boost(request, shards, dloss, mean_weight)
        dloss, unit = dloss * boost, unit / boost
    unit = unit / count.clip(1) if request.reduction == "mean" else unit
    return [x, target, dloss, order.places(), counts, mean_weight, shards.bounds, unit]


def _restore(request: Request, places: Any, counts: Any, losses: Any, dx: Any, dbias: Any) -> Any:
    shape, loss = tuple(request.x.shape), tokens.unsorted(losses, places, counts)
    loss = loss.reshape(shape[:-1]) if request.reduction == "none" else loss.sum()
    if dx is not None:
        dx = tokens.unsorted(dx, places, counts)
        dx = Shards(request.group).sum(dx).reshape(shape)
    loss = loss / counts.sum() if request.reduction == "mean" else loss
    return loss, dx, None if dbias is None else dbias[:, 0]


def _record_chunk(plan: Plan, chunk: Chunk) -> None:
    limit = tokens.record_limit(plan, chunk.target, chunk.is_first)
    way = exponentials if exponentials.can_serve(chunk) else passes
    if gradient := way.record(plan, chunk, limit):
        gemms.record_gradients(plan, chunk, gradient, limit)


_chunk = Routine(
    "linear_cross_entropy",
    Chunk,
    lambda _: {},
    _record_chunk,
    results=(),
    also_written=("losses", "dx", "dlinear_weight", "dbias"),
)


def record_sorted(plan: Plan, request: Request) -> None:
    count, (classes, width) = tokens.count_of(request.x), request.linear_weight.shape
    dtype = request.cast or request.x.dtype
    dtypes = heads.operand_dtypes(plan.device, dtype)
    # The ranks of a group have to take equal chunks, whatever their shares of the classes.
    row_bytes = ELEMENTS[dtypes[-1]].size * classes
    room = _ROWS_IN_A_GROUP if request.group else request.budget[0] // row_bytes
    rows = tokens.chunk_rows(count, heads.is_on_gpu(plan.device), room)
    padded, is_own = count + -count % rows, heads.uses_own_gemm(plan.device, plan.kind, dtype)

    def floats(*shape: int) -> Array:
        return plan.allocate(Layout(shape, "float32"))

    linear_weight = heads.operand(plan, request.linear_weight, dtypes)
    bias = request.bias if is_own or not request.bias else heads.operand(plan, request.bias, dtypes)
    x, target, dloss, places, counts, mean_weight, bounds, _ = plan.compute(
        _sort,
        (request, padded, *dtypes),
        Layout((padded, width), dtypes[-1]),
        Layout((padded,), "int64" if request.group else request.target.dtype),
        Layout((padded,), "float32"),
        Layout((count,), "int64"),
        Layout((count,), "bool"),
        Layout((), "float32"),
        Layout((2,), "int64") if request.group else None,
        request.unit,
    )
    losses, dx = floats(padded), request.dx and floats(padded, width)
    dbias = request.dbias and floats(classes, gemms.BIAS_COLUMNS)
    shared = {name: getattr(request, name) for name in Chunk._fields if name in Request._fields}
    shared |= {"linear_weight": linear_weight, "bias": bias, "dbias": dbias, "bounds": bounds}
    shared |= {"mean_weight": mean_weight, "uses_own_gemm": is_own}
    by_token = {"x": x, "target": target, "dloss": dloss, "losses": losses, "dx": dx}
    for start in range(0, padded, rows):
        own = {name: a and plan.view(a, slice(start, start + rows)) for name, a in by_token.items()}
        plan.call(_chunk, **shared | own, is_first=not start)
    results = request.loss, request.dx, request.dbias
    plan.compute(_restore, (request, places, counts, losses, dx, dbias), *results)


def record_unsorted(plan: Plan, request: Request) -> None:
    """`linear` and `cross_entropy` in turn, for arrays that have no framework to sort them."""
    count, (classes, width) = tokens.count_of(request.x), request.linear_weight.shape
    x, target = plan.reshape(request.x, count, width), plan.reshape(request.target, count)
    weight = gemms.converted(plan, request.linear_weight, x.dtype)
    buffer = plan.allocate(Layout((min(count, tokens.UNSORTED_ROWS), classes), "float32"))
    reduces, smoothing = request.reduction != "none", request.label_smoothing
    options = request.ignore_index, request.reduction, smoothing, request.z_loss or 0.0
    if reduces:
        terms = plan.allocate(Layout((count, cross_entropy.ROW_FLOATS), "float32"))
    else:
        terms = plan.reshape(request.loss, count)
    for start in range(0, count, tokens.UNSORTED_ROWS):
        own = [plan.view(a, slice(start, start + tokens.UNSORTED_ROWS)) for a in (x, target, terms)]
        logits = plan.view(buffer, slice(own[0].shape[0]))
        gemms.record_linear(plan, own[0], weight, request.bias, logits)
        args = cross_entropy.Forward(logits, own[1], request.weight, *options, request.softcap)
        cross_entropy.record_rows(plan, args, own[2])
    if reduces:
        flat = plan.reshape(terms, math.prod(terms.shape))
        cross_entropy.record_total(plan, flat, request.reduction, request.loss)
