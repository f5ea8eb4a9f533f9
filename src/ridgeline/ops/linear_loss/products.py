"""Runs one epilogue on a product of matrices: in our GEMM, or after the framework's.

An epilogue here takes its inputs by name, and returns every result that it can make by name. A call
picks some, and the graph keeps only what those need. "stored" is the one that is no reduction.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ...arrays.plan import Array, Kind, Layout, Plan
from ...fusion.evaluation import evaluate
from ...fusion.graph import Graph, extract
from ...fusion.tracing import graph_of
from ..matmul.config import GemmConfig
from ..matmul.planning.signature import K_LIMIT, ROW_LIMIT
from ..matmul.routines.gemm import Options, gemm_of
from .gemms import record_product

Epilogue = Callable[..., Mapping[str, Any]]
Wanted = Sequence[str] | Mapping[str, Array | None]  # reductions, or each with an array to fill

_CACHED_ELEMENTS = 2**18


def column(plan: Plan, vector: Array | None) -> Any:
    return vector and plan.view(vector, slice(None), None)


@cache
def _graph(
    epilogue: Epilogue, names: tuple[str, ...], wanted: tuple[str, ...], is_pass: bool
) -> Graph:
    """It is traced with the first name as the accumulator. A pass reads that as an input."""

    def by_position(*values: Any) -> list[Any]:
        named = zip(names, values, strict=True)
        results = epilogue(**{x: y for x, y in named if x not in (ROW_LIMIT, K_LIMIT)})
        return [results[name] for name in wanted]

    nodes, results = graph_of(by_position, 1, names[1:])
    limits = [at for at, name in enumerate(names) if name in (ROW_LIMIT, K_LIMIT)]
    return extract(nodes, results, {0: names[0]} if is_pass else None, keep=limits)


def _by_slices(graph: Graph, shape: Sequence[int], limit: Any, *args: Any) -> Sequence[Any]:
    """A CPU takes a few rows at a time, so that the values on the way stay in its cache."""
    inputs, outs = args[: len(graph.inputs)], args[len(graph.inputs) :]
    count, step = shape[0] if limit is None else int(limit), _CACHED_ELEMENTS // (shape[1] + 1) + 1
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        own = [x[rows] if getattr(x, "ndim", 0) == 2 else x for x in inputs]
        values = evaluate(graph, own, "float32", (rows.stop - start, shape[1]))
        for out, value in zip(outs, values, strict=True):
            out[rows] = value
    return outs


def _call(
    plan: Plan,
    epilogue: Epilogue,
    operands: Sequence[Any],
    shape: tuple[int, ...],
    inputs: Mapping[str, Any],
    wanted: Wanted,
    stored: Array | None,
    config: GemmConfig | None = None,
    limit: Array | None = None,
) -> dict[str, Array]:
    outs = {"stored": stored} if stored else {}
    places = wanted if isinstance(wanted, Mapping) else dict.fromkeys(wanted)
    outs |= {name: x or plan.allocate(Layout(shape[:1], "float32")) for name, x in places.items()}
    names = tuple(name for name, value in inputs.items() if value is not None)
    graph = _graph(epilogue, ("product", *names) if operands else names, tuple(outs), not operands)
    args = *(inputs[name] for name in graph.inputs), *outs.values()
    if not operands and plan.device.type == "cpu" and plan.kind is Kind.MUTABLE:
        plan.compute(_by_slices, (graph, shape, limit, *args), *outs.values())
    else:
        options = Options(out_dtype=stored.dtype if stored else "float32", config=config)
        plan.call(gemm_of(graph, options).routine, *(operands or [shape]), *args)
    return outs


def record_pass(
    plan: Plan,
    epilogue: Epilogue,
    inputs: Mapping[str, Any],
    wanted: Wanted = (),
    stored: Array | None = None,
    limit: Array | None = None,
) -> dict[str, Array]:
    """An epilogue alone, in the shape of its first input. It may skip the rows past `limit`."""
    shape = next(iter(inputs.values())).shape
    return _call(plan, epilogue, (), shape, inputs, wanted, stored, limit=limit)


class Product:
    """`a @ b`. With a `config` each epilogue runs in a GEMM of ours, and else on one stored result.

    `limits` says whether `limit` cuts the rows or K short.
    """

    def __init__(
        self,
        plan: Plan,
        a: Array,
        b: Array,
        config: GemmConfig | None,
        limit: Array | None,
        limits: str = ROW_LIMIT,
    ) -> None:
        self._plan, self._operands, self._config = plan, (a, b), config
        self._shape, self._limit, self._limits = (a.shape[0], b.shape[1]), limit, limits
        if not config:
            self._sums = plan.allocate(Layout(self._shape, "float32"))
            record_product(plan, a, b, None, self._sums, None, limit, limits)

    def record(
        self,
        epilogue: Epilogue,
        inputs: Mapping[str, Any],
        wanted: Wanted = (),
        stored: Array | None = None,
        limit: Array | None = None,
    ) -> dict[str, Array]:
        """`limit` takes the place of the product's own."""
        plan, limit = self._plan, limit or self._limit
        if self._config:
            given = {self._limits: limit, **inputs}
            return _call(
                plan, epilogue, self._operands, self._shape, given, wanted, stored, self._config
            )
        rows = limit if self._limits == ROW_LIMIT else None
        return record_pass(plan, epilogue, {"product": self._sums, **inputs}, wanted, stored, rows)
