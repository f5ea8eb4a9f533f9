"""The forward: a sort, two grouped GEMMs, and each token's weighted sum."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ...arrays.plan import Array, Inspect, Layout, Plan
from ...arrays.resizing import with_extents
from ...errors import ArgumentIndexError, ArgumentValueError
from ...fusion.graph import Graph
from ...fusion.tracing import graph_of
from ..matmul.config import GemmConfig
from ..matmul.planning.heuristics import is_tuned_for
from ..matmul.routines.gemm import Options, gemm_of
from ..matmul.shapes import check_extents
from ..operands import INDICES, check_array
from .gate import Gate, forward_graph
from .interleaved import is_apart, record_pairs
from .routing import MOST_EXPERTS, Routing, record_routing, record_sum, routing_layouts

NAME = "moe"
ALL = slice(None)

# This one was the fastest for each GEMM, or within 4% of that. Pinned, it also lets all batch sizes
# share their kernels. Where a row is no whole number of tiles, as in gpt-oss, two blocks that share
# the weights' loads took 13% to 38% less.
_TILE = GemmConfig(tile_m=128, tile_n=256)
_PAIRED_TILES = replace(_TILE, cluster=(2, 1))
_FEWEST_ROWS = 32  # for each expert, on average


class Forward(NamedTuple):
    x: Any
    gate_up_weight: Any
    down_weight: Any
    expert_ids: Any
    expert_weights: Any
    gate_up_bias: Any
    down_bias: Any
    gate: tuple[Any, ...]
    precision: str | None
    saves: bool  # the results after the first
    out: Any = None
    halves: Any = None  # the gate's argument, for each row
    ends: Any = None
    tokens: Any = None
    shares: Any = None
    places: Any = None


RESULTS = Forward._fields[Forward._fields.index("out") :]


def _wrong_shape(name: str, array: Any, expected: str) -> Exception:
    return ArgumentValueError(f"{NAME}: {name}.shape: expected {expected}, got {list(array.shape)}")


def outputs(call: Forward) -> dict[str, Layout]:
    x, first, ids = call.x, call.gate_up_weight, call.expert_ids
    check_array(NAME, "x", x)
    if len(x.shape) != 2:
        raise _wrong_shape("x", x, "[tokens, hidden]")
    (tokens, hidden), dtypes = x.shape, [x.dtype]
    check_array(NAME, "gate_up_weight", first, dtypes=dtypes)
    if len(first.shape) != 3 or first.shape[1] % 2 or first.shape[2] != hidden:
        raise _wrong_shape("gate_up_weight", first, f"[experts, 2 * inner, {hidden}]")
    experts, both, _ = first.shape
    if not 0 < experts <= MOST_EXPERTS:
        raise _wrong_shape("gate_up_weight", first, f"1 to {MOST_EXPERTS} experts")
    check_array(NAME, "down_weight", call.down_weight, (experts, hidden, both // 2), dtypes)
    for name, width in (("gate_up_bias", both), ("down_bias", hidden)):
        if (bias := getattr(call, name)) is not None:
            check_array(NAME, name, bias, (experts, width), dtypes)
    check_array(NAME, "expert_ids", ids, dtypes=INDICES)
    if len(ids.shape) != 2 or ids.shape[0] != tokens:
        raise _wrong_shape("expert_ids", ids, f"[{tokens}, k]")
    check_array(NAME, "expert_weights", call.expert_weights, ids.shape)
    rows = tokens * ids.shape[1]
    check_extents(NAME, {"expert_ids": rows})
    saved = Layout((rows, both), x.dtype), *routing_layouts(experts, *ids.shape)
    return dict(zip(RESULTS, (Layout(x.shape, x.dtype), *saved * call.saves), strict=False))


def other_tokens(weight: Array) -> tuple[int, ...]:
    return 1, 3, _FEWEST_ROWS * weight.shape[0]


def with_lengths(call: Any, lengths: dict[str, int]) -> Any:
    return call._replace(**{x: with_extents(getattr(call, x), {0: n}) for x, n in lengths.items()})


def other_batches(*args: Any) -> Iterator[Forward]:
    """For packs: with a single row, with few, and with enough for the pinned configs."""
    call = Forward(*args[: -len(RESULTS)])
    names = "x", "expert_ids", "expert_weights"
    for tokens in other_tokens(call.down_weight):
        yield with_lengths(call, dict.fromkeys(names, tokens))


@cache
def sums_plus(*names: str) -> Graph:
    return graph_of(lambda sums, *added: [sum(added, sums)], 1, names)


def _config(
    plan: Plan, graph: Graph, operands: Any, ends: Array, out: Array, gather: Any
) -> GemmConfig | None:
    """None leaves it to the heuristics: for few rows, which only stream the weights, and a bias."""
    a, b = operands[:2]
    is_of_rows = len(b.shape) == 3
    rows = gather.shape[0] if gather else a.shape[0 if is_of_rows else 1]
    is_full = rows >= _FEWEST_ROWS * ends.shape[0] and 1 not in out.shape[-2:]
    if not (is_full and a.dtype != "float32" and is_tuned_for(plan.device)):
        return None
    is_ragged = (
        is_of_rows and not gather and len(graph.results) == 1 and out.shape[1] % _TILE.tile_n
    )
    return _PAIRED_TILES if is_ragged else _TILE


def record_gemm(
    plan: Plan,
    graph: Graph,
    options: Options,
    operands: tuple[Array, ...],
    ends: Array,
    *rest: Array,
    gather: Array | None = None,
) -> None:
    """A grouped one. `rest` are the graph's inputs, and then its results."""
    indices = (ends, gather) if gather else (ends,)
    config = _config(plan, graph, operands, ends, rest[len(graph.inputs)], gather)
    options = options._replace(extras=("offsets", "gather_a")[: len(indices)], config=config)
    plan.call(gemm_of(graph, options).routine, *operands, *indices, *rest)


def check_ids(rows: list[list[int]]) -> None:
    if (least := min(map(min, rows))) < 0:
        raise ArgumentIndexError(f"{NAME}: expert_ids: expected 0 or more, got {least}")


def _record_linear(
    plan: Plan, call: Forward, operands: Any, bias: Any, ends: Array, out: Array, gather: Any = None
) -> None:
    added = [plan.view(bias, ALL, None)] if bias else []
    graph, options = sums_plus(*["bias"] * len(added)), Options("linear", precision=call.precision)
    record_gemm(plan, graph, options, operands, ends, *added, out, gather=gather)


def _record_gated(plan: Plan, call: Forward, ends: Array, tokens: Array, gated: Array) -> None:
    gate, x, weight, bias = Gate(*call.gate), call.x, call.gate_up_weight, call.gate_up_bias
    if is_apart(plan, gate):
        halves = call.halves or plan.allocate(Layout((tokens.shape[0], weight.shape[1]), x.dtype))
        _record_linear(plan, call, (x, weight), bias, ends, halves, tokens)
        record_pairs(plan, gate, halves, gated)
        return
    biases = gate.halves(plan, bias, None) if bias else []
    saved = gate.halves(plan, call.halves) if call.saves else []
    graph, operands = forward_graph(gate, 2, bool(bias), call.saves), gate.halves(plan, weight)
    options = Options("linear", precision=call.precision)
    record_gemm(plan, graph, options, (x, *operands), ends, *biases, gated, *saved, gather=tokens)


def record(plan: Plan, call: Forward) -> None:
    ids, (experts, hidden, inner) = call.expert_ids, call.down_weight.shape
    if plan.device.type == "cpu" and 0 not in ids.shape:
        plan.steps.append(Inspect(ids, check_ids))
    layouts = routing_layouts(experts, *ids.shape)
    routing = Routing._make(call[-len(layouts) :] if call.saves else map(plan.allocate, layouts))
    record_routing(plan, ids, call.expert_weights, routing)
    ends, rows = plan.view(routing.ends, slice(experts)), routing.tokens.shape[0]
    gated, results = (plan.allocate(Layout((rows, n), call.x.dtype)) for n in (inner, hidden))
    _record_gated(plan, call, ends, routing.tokens, gated)
    _record_linear(plan, call, (gated, call.down_weight), call.down_bias, ends, results)
    record_sum(plan, results, routing.places, routing.shares, call.out)
