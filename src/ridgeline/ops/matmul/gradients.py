"""A product's gradients: its epilogue's derivative, and then a product for each factor."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ...arrays.adapter import Context
from ...arrays.library import is_array, may_need_gradient
from ...errors import UnsupportedError
from ...fusion.derivative import Derivative, differentiate, saved_values
from ...fusion.graph import REDUCTIONS, Graph, Node, Result, extract
from ...kernel import Op
from ...spec.dtypes import dtype_name
from .arithmetic import BYTES, wide_dtype
from .factor_gradients import factor_gradients
from .product import Options, Product, run
from .shapes import Shape, Shapes, broadcast_axes, reduced_axes, reduced_shape


def _pointwise(graph: Graph, shape: Shape, values: Mapping[str, Any]) -> tuple[Any, ...]:
    return run(graph, Options(), shape, *(values[name] for name in graph.inputs))


class _Described(NamedTuple):
    """An argument, without keeping it alive."""

    shape: Shape
    dtype: str


class _Kept(NamedTuple):
    """What the backward is told, besides the arrays."""

    shapes: Shapes
    args: tuple[_Described | None, ...]
    names: tuple[str, ...]
    stand_ins: tuple[tuple[int, str], ...]  # the nodes that were saved, and their names


class ProductOp(Op):
    """Takes the factors and the inputs of `product.routine`."""

    takes_none = True

    def __init__(self, plain: Product) -> None:
        super().__init__(
            plain.options.op, lambda *args: plain.routine(*args, *plain.no_outputs), self._backward
        )
        self._plain, self._graph = plain, plain.graph
        self._factors, self._inputs = plain.factors, plain.inputs.start

    def _leaves(self, wanted: Sequence[bool]) -> frozenset[int]:
        sums = zip(self._graph.positions("accumulator"), wanted[1:], strict=False)
        inputs = zip(self._graph.positions("input"), wanted[self._inputs :], strict=True)
        return frozenset(
            [at for at, flag in sums if flag or wanted[0]] + [at for at, flag in inputs if flag]
        )

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        graph, count = self._graph, len(self._graph.results)
        wanted = [may_need_gradient(arg) for arg in args]
        leaves, dtype = self._leaves(wanted), dtype_name(getattr(args[0], "dtype", None))
        saved = saved_values(graph, leaves)
        is_wide = self._plain.options.out_dtype == "float32" or dtype in BYTES
        extra = [(at, wide_dtype(dtype) if exact or is_wide else dtype) for at, exact in saved]
        results = run(graph._replace(results=(*graph.results, *extra)), self._plain.options, *args)

        stand_ins = tuple((at, f"saved {at}") for at, _ in saved)
        values = {
            **dict(zip(graph.inputs, args[self._inputs :], strict=True)),
            **{f"result {index}": result for index, result in enumerate(results[:count])},
            **{name: value for (_, name), value in zip(stand_ins, results[count:], strict=True)},
        }
        names = _names_read(graph, leaves, stand_ins)
        # Each factor's gradient needs only the other factor.
        factors = [args[0] if any(wanted[1 : self._factors]) else None]
        factors += [factor if wanted[0] else None for factor in args[1 : self._factors]]
        described = tuple(
            _Described(tuple(arg.shape), dtype_name(arg.dtype)) if is_array(arg) else None
            for arg in args
        )
        kept = _Kept(self._plain.shapes(args), described, names, stand_ins)
        outputs = results[:count] if count > 1 else results[0]
        return outputs, (kept, *factors, *(values[name] for name in names))

    def _incoming(self, index: int, gradient: Any, shape: Shape, values: dict[str, Any]) -> None:
        """Adds what the derivative reads for one result, in shapes that broadcast to `shape`."""
        operation, operands, detail = self._graph.nodes[self._graph.results[index][0]]
        if operation in REDUCTIONS:
            axes = reduced_axes(self.name, detail[0], len(shape))
            gradient = gradient.reshape(reduced_shape(shape, axes, True))
            values[f"count {index}"] = math.prod(shape[axis] for axis in axes)
        if operation in ("max", "min") and f"result {index}" in values:
            peak = values[f"result {index}"] = values[f"result {index}"].reshape(gradient.shape)
            pair = {"value": values[f"saved {operands[0]}"], "peak": peak}
            (values[f"count {index}"],) = _pointwise(_count_of_ties(axes), shape, pair)
        values[f"gradient {index}"] = gradient

    def _backward(self, ctx: Context, *incoming: Any) -> list[Any]:
        graph, (kept, *saved) = self._graph, ctx.saved
        if kept.args[0].dtype in BYTES and any(ctx.needs_grad[: self._inputs]):
            name = self._plain.routine.names[ctx.needs_grad.index(True)]
            raise UnsupportedError(
                f"{self.name}: {name}: 8-bit factors and their scales have no gradient. Detach it, "
                "and make the backward's products from operands that are scaled for them"
            )
        factors, shape = saved[: self._factors], kept.shapes.result
        values = dict(zip(kept.names, saved[self._factors :], strict=True))
        given = [
            i for i, x in enumerate(incoming) if x is not None and graph.results[i][1] != "bool"
        ]
        for index in given:
            self._incoming(index, incoming[index], shape, values)
        derivative = differentiate(graph, self._leaves(ctx.needs_grad), frozenset(given))

        sums = graph.positions("accumulator")
        targets = {at: _Described(shape, kept.args[0].dtype) for at in sums}
        targets |= zip(graph.positions("input"), kept.args[self._inputs :], strict=True)
        found, alphas = {}, dict.fromkeys(sums, 1.0)
        for leaf, position in derivative.gradients.items():
            # What an incoming gradient already is, up to a number, needs no pass of its own.
            direct, alpha = _as_scaled_input(derivative.nodes, position, values)
            if direct is None or (alpha is not None and leaf not in sums):
                continue
            if (
                (tuple(direct.shape), dtype_name(direct.dtype))
                == (shape, targets[leaf].dtype)
                == targets[leaf]
            ):
                found[leaf], alphas[leaf] = direct, 1.0 if alpha is None else alpha
        if rest := {at: targets[at] for at in derivative.gradients if at not in found}:
            results = _pointwise(_summed(derivative, rest, shape, kept.stand_ins), shape, values)
            found |= {at: x.reshape(rest[at].shape) for at, x in zip(rest, results, strict=True)}
        scaled = [(found.get(at), alphas[at]) for at in sums]
        a_shape, b_shape = (described.shape for described in kept.args[:2])
        form = kept.shapes, a_shape, b_shape, self._plain.options
        return [
            *factor_gradients(*form, factors, scaled, ctx.needs_grad),
            *[None] * (self._inputs - self._factors),
            *map(found.get, graph.positions("input")),
        ]


@cache
def _names_read(
    graph: Graph, leaves: frozenset[int], stand_ins: tuple[tuple[int, str], ...]
) -> tuple[str, ...]:
    """What any derivative of the graph takes from the forward."""
    nodes, gradients = differentiate(graph, leaves, frozenset(range(len(graph.results))))
    inputs = extract(nodes, [(at, None) for at in gradients.values()], dict(stand_ins)).inputs
    return tuple(name for name in inputs if not name.startswith(("gradient", "count")))


def _count_of_ties(axes: Shape) -> Graph:
    nodes: tuple[Node, ...] = (
        ("input", (), "value"),
        ("input", (), "peak"),
        ("equal", (0, 1), None),
        ("sum", (2,), (axes, True)),
    )
    return Graph(nodes, ((3, "float32"),))


def _as_scaled_input(
    nodes: Sequence[Node], position: int, values: Mapping[str, Any]
) -> tuple[Any, Any]:
    """An input and None, an input and a Python number that multiplies it, or twice None."""
    operation, operands, _ = nodes[position]
    parts = [nodes[at] for at in (operands if operation == "multiply" else [position])]
    if any(node[0] != "input" for node in parts):
        return None, None
    array, *numbers = (values.get(node[2]) for node in parts)
    if not parts[0][2].startswith("gradient") or any(x is None or is_array(x) for x in numbers):
        return None, None
    return array, next(iter(numbers), None)


def _summed(
    derivative: Derivative,
    targets: Mapping[int, _Described],
    shape: Shape,
    stand_ins: Sequence[tuple[int, str]],
) -> Graph:
    """The leaves' gradients, each summed over the axes along which its leaf was broadcast."""
    nodes, results = list(derivative.nodes), list[Result]()
    for leaf, target in targets.items():
        position = derivative.gradients[leaf]
        if axes := broadcast_axes(target.shape, shape):
            nodes.append(("sum", (position,), (axes, False)))
            position = len(nodes) - 1
        results.append((position, target.dtype))
    return extract(nodes, results, dict(stand_ins))
