"""The backward, as a routine for each projection, so that the first one's temporaries are freed.

A weight's gradient sums over rows, which its GEMM cannot gather. So they are copied first.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from ...arrays.library import library_of
from ...arrays.plan import Array, Kind, Layout, Plan
from ...arrays.routine import Routine
from ...fusion.functions import where
from ...fusion.tracing import graph_of
from ..matmul.routines.gemm import Options, gemm_of
from .forward import ALL, NAME, other_tokens, record_gemm, sums_plus, with_lengths
from .gate import Gate, backward_graph
from .interleaved import is_apart, record_pairs
from .routing import Routing, record_spread, record_sum

_SHARES = graph_of(lambda share: [share], 0, ["share"])
# A result has to depend on an input.
_ONES = graph_of(lambda share: [where(share == 0, 1, 1)], 0, ["share"])


class Backward(NamedTuple):
    """`rows` and `halves` are dy and the gate's argument, or else x and that one's gradient."""

    rows: Any
    halves: Any
    weight: Any
    bias: Any
    ends: Any
    tokens: Any
    shares: Any
    places: Any
    gate: tuple[Any, ...]
    precision: str | None
    is_transposed: bool  # the weight, and so `dweight` has its last two axes swapped
    wanted: tuple[bool, ...]  # of the first three results
    shares_dtype: str | None = None  # if their gradient is wanted
    dinput: Any = None
    dweight: Any = None
    dbias: Any = None
    dshares: Any = None

    @property
    def routing(self) -> Routing:
        return Routing(self.ends, self.tokens, self.shares, self.places)

    def offsets(self, plan: Plan, of_weights: bool = False) -> Array:
        experts = self.weight.shape[0]
        return plan.view(self.ends, slice(experts, None) if of_weights else slice(experts))


_RESULTS = Backward._fields[-4:]


def _outputs(call: Backward, like: Array) -> dict[str, Layout]:
    experts, outputs, inputs = call.weight.shape
    matrices = (experts, inputs, outputs) if call.is_transposed else (experts, outputs, inputs)
    shapes = zip(_RESULTS, (like.shape, matrices, (experts, outputs)), call.wanted, strict=False)
    found = {name: Layout(shape, like.dtype) for name, shape, is_wanted in shapes if is_wanted}
    if call.shares_dtype:
        found["dshares"] = Layout(call.places.shape, call.shares_dtype)
    return found


def _other_batches(*args: Any) -> Iterator[Backward]:
    call = Backward(*args[: -len(_RESULTS)])
    for tokens in other_tokens(call.weight):
        counts = dict.fromkeys(("halves", "tokens", "shares"), tokens * call.places.shape[1])
        yield with_lengths(call, counts | {"rows": tokens, "places": tokens})


def _products_in_place(a: Any, b: Any, ends: Any, out: Any) -> list[Any]:
    """The grouped GEMM would stack and then copy them, which takes a CPU as long again."""
    for own, (start, end) in zip(out, pairwise([0, *ends.tolist()]), strict=True):
        library_of([a]).addmm(a[:, start:end], b[start:end], None, own, "float32")
    return [out]


def _record_parameters(plan: Plan, call: Backward, dy: Array, x: Any, factors: Any) -> None:
    """The bias is a weight whose inputs are what the graph `factors` makes of the shares."""
    options, ends = Options(precision=call.precision), call.offsets(plan, of_weights=True)
    if call.dweight:
        left, right = (x, dy) if call.is_transposed else (dy, x)
        operands = plan.transpose(left), right
        if (plan.device.type, plan.kind, dy.dtype) == ("cpu", Kind.MUTABLE, "float32"):
            plan.compute(_products_in_place, (*operands, ends, call.dweight), call.dweight)
        else:
            record_gemm(plan, sums_plus(), options, operands, ends, call.dweight)
    if call.dbias:
        shares = plan.view(call.shares, None)
        routine = gemm_of(factors, Options(out_dtype=dy.dtype)).routine
        row, (experts, width) = plan.call(routine, shares.shape, shares), call.dbias.shape
        sums = plan.reshape(call.dbias, experts, 1, width)
        record_gemm(plan, sums_plus(), options, (row, dy), ends, sums)


def _record_gate(plan: Plan, call: Backward, dy: Array) -> tuple[Any, Any]:
    """Fills `dinput`. It gives the weighted results of the gate, and the shares' gradients."""
    gate, options = Gate(*call.gate), Options(precision=call.precision)
    operands, ends, count = (dy, call.weight), call.offsets(plan), dy.shape[0]
    is_pass = is_apart(plan, gate)  # which writes all its results
    layouts = Layout((count, call.weight.shape[2]), dy.dtype), Layout((count, 1), "float32")
    weighted, dshares = (
        plan.allocate(layout) if wanted or is_pass else None
        for layout, wanted in zip(layouts, (call.dweight, call.dshares), strict=True)
    )
    if is_pass and weighted and dshares:
        dhalves = call.dinput or plan.allocate(Layout(call.halves.shape, dy.dtype))
        record_gemm(plan, sums_plus(), options, operands, ends, weighted)
        record_pairs(plan, gate, call.halves, weighted, call.shares, dhalves, dshares)
    else:
        halves = gate.halves(plan, call.dinput) if call.dinput else [None, None]
        results = *halves, weighted, dshares
        graph = backward_graph(gate, tuple(map(bool, results)))
        given = *gate.halves(plan, call.halves), plan.view(call.shares, ALL, None)
        record_gemm(plan, graph, options, operands, ends, *given, *filter(None, results))
    return weighted, call.dshares and dshares


def _record_down(plan: Plan, call: Backward) -> None:
    count, ends = call.tokens.shape[0], call.offsets(plan)
    dy = plan.allocate(Layout((count, call.rows.shape[1]), call.rows.dtype))
    record_spread(plan, call.rows, call.routing, dy)
    needs_gate = call.dinput or call.dweight or call.dshares
    weighted, dshares = _record_gate(plan, call, dy) if needs_gate else (None, None)
    _record_parameters(plan, call, dy, weighted, _SHARES)
    if dshares and call.bias:
        rest, dshares = dshares, plan.allocate(Layout((count, 1), "float32"))
        options = Options("linear", "float32", precision=call.precision)
        operands = dy, plan.view(call.bias, ALL, None)
        record_gemm(plan, sums_plus("rest"), options, operands, ends, rest, dshares)
    if dshares:
        places, out = (plan.reshape(x, count, 1) for x in (call.places, call.dshares))
        record_sum(plan, dshares, places, None, out)


def _record_up(plan: Plan, call: Backward) -> None:
    # It holds the rows of x, and then their gradients.
    rows = plan.allocate(Layout((call.tokens.shape[0], call.rows.shape[1]), call.rows.dtype))
    if call.dweight:
        record_spread(plan, call.rows, call.routing, rows)
    _record_parameters(plan, call, call.halves, rows, _ONES)
    if call.dinput:
        options, operands = Options(precision=call.precision), (call.halves, call.weight)
        record_gemm(plan, sums_plus(), options, operands, call.offsets(plan), rows)
        record_sum(plan, rows, call.places, None, call.dinput)


down_backward, up_backward = (
    Routine(NAME, Backward, outputs, record, results=_RESULTS, resized=_other_batches)
    for outputs, record in (
        (lambda call: _outputs(call, call.halves), _record_down),
        (lambda call: _outputs(call, call.rows), _record_up),
    )
)
