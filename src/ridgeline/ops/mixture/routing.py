"""Sorts the (token, expert) pairs by expert, and moves rows between the two orders."""

import math
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ...arrays.library import library_of
from ...arrays.plan import VECTOR_BYTES, Array, Layout, Plan, dense_strides
from ...kernel import Cuda, Kernel
from ...spec import DType, Tensor, Var, ceil_div
from ...spec.dtypes import ELEMENTS
from ..operands import FLOATS, INDICES

MOST_EXPERTS = 1024  # each warp's counts have to fit in shared memory
PAIRS_A_BLOCK = 1024
_BLOCK, _MOST_BLOCKS = 256, 64
# The places of a pair whose expert is another rank's, and of one with a negative id.
_ELSEWHERE, _INVALID = -1, -2
_CONSTANTS = {"BLOCK": _BLOCK, "ELSEWHERE": _ELSEWHERE, "INVALID": _INVALID}
DEVICE_FOLDER = Path(__file__).parent / "device"


class Routing(NamedTuple):
    """A row is a pair's place in the sorted order. Those of no expert here come last."""

    # Where each expert's rows end, twice. A negative id makes the second half bad offsets, and so
    # the weights' gradients NaN: it might have been meant for any expert.
    ends: Any
    tokens: Any  # of each row
    shares: Any  # each row's weight, in float32
    places: Any  # the row of each pair, in the shape of the ids


def routing_layouts(experts: int, tokens: int, chosen: int) -> Routing:
    rows = (tokens * chosen,)
    return Routing(
        Layout((2 * experts,), "int32"),
        Layout(rows, "int32"),
        Layout(rows, "float32"),
        Layout((tokens, chosen), "int32"),
    )


@cache
def route_kernel(only_counts: bool) -> Kernel:
    count, chosen, blocks, bins = (Var(x, "int64") for x in ("count", "chosen", "blocks", "bins"))
    pairs = count * chosen
    params = [
        Tensor("ids", [count, chosen], DType("I", INDICES)),
        Tensor("weights", [count, chosen], DType("W", FLOATS)),
        Tensor("counts", [blocks, bins], "int32", access="write" if only_counts else "read"),
    ]
    results = [
        Tensor("ends", [2 * (bins - 2)], "int32", access="write"),
        Tensor("tokens", [pairs], "int32", access="write"),
        Tensor("shares", [pairs], "float32", access="write"),
        Tensor("places", [count, chosen], "int32", access="write"),
    ]
    shared = 4 * (_BLOCK // 32 + 1) * bins
    return Kernel(
        "route",
        params if only_counts else params + results,
        [*params, *([None] * len(results) if only_counts else results), pairs, chosen, bins],
        cuda=Cuda(
            DEVICE_FOLDER / "routing.cuh",
            grid=blocks,
            block=_BLOCK,
            shared_memory=shared,
            pdl=True,
        ),
        constants=_CONSTANTS | {"ONLY_COUNTS": only_counts},
    )


@cache
def move_kernel(length: int, sums: bool, is_weighted: bool) -> Kernel:
    tokens, chosen, rows, width = (Var(x, "int64") for x in ("tokens", "chosen", "rows", "width"))
    counts = (rows, tokens) if sums else (tokens, rows)
    source = Tensor("source", [counts[0], width], DType("T", FLOATS))
    places = Tensor("places", [tokens, chosen], "int32")
    shares = Tensor("shares", [rows], "float32") if is_weighted else None
    target = Tensor("target", [counts[1], width], DType("R", FLOATS), access="write")
    vectors = width // length
    return Kernel(
        "move_pairs",
        [source, places, *filter(None, [shares]), target],
        [source, places, shares, target, tokens, chosen, vectors],
        cuda=Cuda(
            DEVICE_FOLDER / "moving.cuh",
            grid=ceil_div(tokens * vectors, _BLOCK),
            block=_BLOCK,
            pdl=True,
        ),
        constants=_CONSTANTS | {"LENGTH": length, "SUMS": sums, "IS_WEIGHTED": is_weighted},
    )


def _dense(plan: Plan, x: Array) -> Array:
    return x if x.strides == dense_strides(x.shape) and x.addressable else plan.dense_copy(x)


def as_vectors(plan: Plan, x: Array) -> Array:
    return _dense(plan, x) if x.aligned else plan.dense_copy(x)


def vector_length(x: Array) -> int:
    return math.gcd(x.shape[1], VECTOR_BYTES // ELEMENTS[x.dtype].size)


def _route_on_cpu(experts: int, ids: Any, weights: Any) -> list[Any]:
    library = library_of([ids])
    module, flat = library.module, ids.reshape(-1)
    is_here = (flat >= 0) & (flat < experts)
    order = library.argsort(bins := module.where(is_here, flat, experts))
    ends = module.searchsorted(bins[order], library.arange(experts, ids), side="right")
    places = module.where(
        flat < 0, _INVALID, module.where(is_here, library.argsort(order), _ELSEWHERE)
    )
    return [
        library.cast(module.concatenate([ends, module.where((flat < 0).any(), -1, ends)]), "int32"),
        library.cast(order // max(1, ids.shape[1]), "int32"),
        library.cast(weights.reshape(-1), "float32")[order],
        library.cast(places.reshape(ids.shape), "int32"),
    ]


def record_routing(plan: Plan, ids: Array, weights: Array, routing: Routing) -> None:
    experts = routing.ends.shape[0] // 2
    if plan.device.type != "cuda":
        plan.compute(partial(_route_on_cpu, experts), (ids, weights), *routing)
        return
    ids, weights = _dense(plan, ids), _dense(plan, weights)
    blocks = max(1, min(-(-math.prod(ids.shape) // PAIRS_A_BLOCK), _MOST_BLOCKS))
    counts = plan.allocate(Layout((blocks, experts + 2), "int32"))
    if blocks > 1 or plan.is_listing:
        route_kernel(True).code.record(plan, ids, weights, counts)
    route_kernel(False).code.record(plan, ids, weights, counts, *routing)


def _move(plan: Plan, sums: bool, source: Array, places: Array, shares: Any, target: Array) -> None:
    kernel = move_kernel(vector_length(source), sums, bool(shares))
    kernel.code.record(plan, as_vectors(plan, source), places, *filter(None, [shares]), target)


def _spread_on_cpu(x: Any, tokens: Any) -> list[Any]:
    return [library_of([x]).take(x, tokens)]


def record_spread(plan: Plan, x: Array, routing: Routing, rows: Array) -> None:
    """Copies each token's row to its places. The rows of no expert here may be left as they are."""
    if plan.device.type == "cuda":
        _move(plan, False, x, routing.places, None, rows)
    else:
        plan.compute(_spread_on_cpu, (x, routing.tokens), rows)


def _sum_on_cpu(dtype: str, rows: Any, places: Any, shares: Any) -> list[Any]:
    library = library_of([rows])
    total = library.zeros((len(places), rows.shape[1]), rows)
    for column in range(places.shape[1]):
        own = places[:, column]
        at = library.module.clip(own, 0, None)
        term = library.cast(library.take(rows, at), "float32")
        term = term if shares is None else term * library.take(shares, at)[:, None]
        total = total + library.masked(term, own >= 0)
    return [library.cast(library.masked(total, (places != _INVALID).all(1), math.nan), dtype)]


def record_sum(plan: Plan, rows: Array, places: Array, shares: Array | None, out: Array) -> None:
    """Each row of `out` sums those at its places, times their shares if there are any."""
    if plan.device.type == "cuda":
        _move(plan, True, rows, places, shares, out)
    else:
        plan.compute(partial(_sum_on_cpu, out.dtype), (rows, places, shares), out)
