"""The plan: sort the tokens, call one routine for each chunk of them, and put the results back.

The tokens that count move to the front. On a GPU only the device knows how many there are, so each
chunk tells its GEMMs where to stop. The chunks are equal and padded, so that few are ever planned.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...arrays.library import Library, library_of
from ...arrays.plan import Array, Kind, Layout, Plan, dense_strides
from ...arrays.routine import Routine
from ...spec.dtypes import dtype_name
from ...system import cuda
from ..matmul.planning.heuristics import is_tuned_for
from ..matmul.planning.signature import HALVES
from ..rows import loss as cross_entropy
from . import exponentials, gemms, passes
from .shards import Shards
from .terms import IGNORED, Chunk, Request

# Each chunk reads and writes the weight's float32 gradient, which its arithmetic has to hide.
GPU_ROWS, CPU_ROWS = (1024, 4096), (128, 1024)
GPU_CHUNKS, CPU_CHUNKS = 2, 8  # while their rows stay between those bounds
GPU_ROW_MULTIPLE, CPU_ROW_MULTIPLE = 256, 16
UNSORTED_ROWS = 2048
_FLOAT16_LARGEST = 1024  # of the logits' gradient, whose other entries would otherwise underflow
_LARGE_LOG_SUM = 128


def chunk_rows(tokens: int, on_gpu: bool) -> int:
    (fewest, most), usual = (GPU_ROWS, GPU_CHUNKS) if on_gpu else (CPU_ROWS, CPU_CHUNKS)
    count = max(-(-tokens // most), min(usual, -(-tokens // fewest)))
    multiple = GPU_ROW_MULTIPLE if on_gpu else CPU_ROW_MULTIPLE
    return -(-tokens // (count * multiple)) * multiple


def other_batches(*args: Any) -> Iterator[Request]:
    """For packs: with two chunks, and with each kind of config for the input's gradient."""
    request = Request(*args)
    width, sizes = request.x.shape[-1], range(GPU_ROW_MULTIPLE, GPU_ROWS[1] + 1, GPU_ROW_MULTIPLE)

    def shaped(array: Any, *shape: int) -> Any:
        return array and replace(array, shape=shape, strides=dense_strides(shape))

    hoppers = [gpu.multiprocessors for gpu in cuda.MODELS.values() if gpu.capability == 90]
    kinds = {(n, gemms.input_config(x, width, n).split_k > 1): x for n in hoppers for x in sizes}
    for rows in dict.fromkeys(kinds.values()):
        target, dloss = shaped(request.target, 2 * rows), shaped(request.dloss, 2 * rows)
        x = shaped(request.x, 2 * rows, width)
        yield request._replace(x=x, target=target, dloss=dloss, loss=None, dx=None)


def _cast(array: Any, *dtypes: str) -> list[Any]:
    for dtype in dtypes:
        array = library_of([array]).cast(array, dtype)
    return [array]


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
    can_occur = dtype_name(given.dtype) == "int64" or -(2**31) <= request.ignore_index < 2**31
    counts = given != request.ignore_index if can_occur else given == given
    shards = Shards.agreed(request.group, len(request.linear_weight), given)
    given = shards.in_range(library, given, counts)
    order = library.argsort(library.module.where(counts, given, shards.classes + 1))
    places, count = library.arange(rows, counts), counts.sum()
    sources, is_filled = library.take(order, places % len(counts)), places < count

    def gathered(values: Any, rest: Any = 0) -> Any:
        return library.masked(library.take(values, sources), is_filled, rest)

    target = gathered(given, IGNORED)
    [x] = _cast(gathered(request.x.reshape(len(counts), request.x.shape[-1])), *dtypes)
    mean_weight = _mean_weight(request, library, shards, target, count)
    unit, dloss = library.like(1, x, "float32"), library.cast(is_filled, "float32")
    if request.dloss is not None:
        dloss = gathered(request.dloss.reshape(-1))
    if any(request.wanted) and dtypes[-1] == "float16":
        boost = _float16_boost(request, shards, dloss, mean_weight)
        dloss, unit = dloss * boost, unit / boost
    unit = unit / count.clip(1) if request.reduction == "mean" else unit
    return [x, target, dloss, library.argsort(order), counts, mean_weight, shards.bounds, unit]


def _restore(request: Request, places: Any, counts: Any, losses: Any, dx: Any, dbias: Any) -> Any:
    library, shape = library_of([losses]), tuple(request.x.shape)
    loss = library.masked(library.take(losses, places), counts)
    loss = loss.reshape(shape[:-1]) if request.reduction == "none" else loss.sum()
    if dx is not None:
        dx = library.masked(library.take(dx, places), counts)
        dx = Shards(request.group).sum(dx).reshape(shape)
    loss = loss / counts.sum() if request.reduction == "mean" else loss
    return loss, dx, None if dbias is None else dbias[:, 0]


def _limit(target: Any, is_first: bool) -> list[Any]:
    """How many rows count. The first chunk always has one, since it clears the sums."""
    return _cast((target != IGNORED).sum().clip(int(is_first)), "int32")


def _record_chunk(plan: Plan, chunk: Chunk) -> None:
    [limit] = plan.compute(_limit, (chunk.target, chunk.is_first), Layout((), "int32"))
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


def record_sorted(plan: Plan, request: Request, on_gpu: bool) -> None:
    tokens, (classes, width) = math.prod(request.target.shape), request.linear_weight.shape
    rows, dtype = chunk_rows(tokens, on_gpu), request.cast or request.x.dtype
    padded = tokens + -tokens % rows
    dtypes = (dtype,) if on_gpu else (dtype, "float32")  # as in `gemm`, a CPU multiplies in float32
    is_own = is_tuned_for(plan.device) and dtype in HALVES and plan.kind is Kind.MUTABLE

    def operand(array: Array) -> Any:
        if {*dtypes} == {array.dtype}:
            return array
        return plan.compute(_cast, (array, *dtypes), Layout(array.shape, dtypes[-1]))[0]

    def floats(*shape: int) -> Array:
        return plan.allocate(Layout(shape, "float32"))

    linear_weight = operand(request.linear_weight)
    bias = request.bias if is_own or not request.bias else operand(request.bias)
    x, target, dloss, places, counts, mean_weight, bounds, _ = plan.compute(
        _sort,
        (request, padded, *dtypes),
        Layout((padded, width), dtypes[-1]),
        Layout((padded,), "int64" if request.group else request.target.dtype),
        Layout((padded,), "float32"),
        Layout((tokens,), "int64"),
        Layout((tokens,), "bool"),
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
    tokens, (classes, width) = math.prod(request.target.shape), request.linear_weight.shape
    x, target = plan.reshape(request.x, tokens, width), plan.reshape(request.target, tokens)
    weight = gemms.converted(plan, request.linear_weight, x.dtype)
    buffer = plan.allocate(Layout((min(tokens, UNSORTED_ROWS), classes), "float32"))
    reduces, smoothing = request.reduction != "none", request.label_smoothing
    options = request.ignore_index, request.reduction, smoothing, request.z_loss or 0.0
    if reduces:
        terms = plan.allocate(Layout((tokens, cross_entropy.ROW_FLOATS), "float32"))
    else:
        terms = plan.reshape(request.loss, tokens)
    for start in range(0, tokens, UNSORTED_ROWS):
        own = [plan.view(a, slice(start, start + UNSORTED_ROWS)) for a in (x, target, terms)]
        logits = plan.view(buffer, slice(own[0].shape[0]))
        gemms.record_linear(plan, own[0], weight, request.bias, logits)
        args = cross_entropy.Forward(logits, own[1], request.weight, *options, request.softcap)
        cross_entropy.record_rows(plan, args, own[2])
    if reduces:
        flat = plan.reshape(terms, math.prod(terms.shape))
        cross_entropy.record_total(plan, flat, request.reduction, request.loss)
