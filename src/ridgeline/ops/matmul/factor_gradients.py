"""The gradients of a product's factors, from those of its accumulators."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from ...fusion.graph import Graph, Node
from ...spec.dtypes import dtype_name
from .product import Options, run
from .shapes import Shape, Shapes, broadcast_axes, shapes_of_product


@cache
def _scaled_sum(adds: bool, axes: Shape, dtype: str) -> Graph:
    """`(alpha * acc).sum(axes)`, or with `adds`, `alpha * acc + c`."""
    nodes: list[Node] = [("accumulator", (), 0), ("input", (), "alpha"), ("multiply", (0, 1), None)]
    nodes += [("input", (), "c"), ("add", (2, 3), None)] * adds
    nodes += [("sum", (2,), (axes, False))] * bool(axes)
    return Graph(tuple(nodes), ((len(nodes) - 1, dtype),))


def _multiply(
    options: Options, left: Any, right: Any, alpha: Any, shape: Shape, earlier: Any = None
) -> Any:
    """`earlier + alpha * left @ right`, summed over the batch axes that `shape` does not have."""
    if math.prod(shape[:-2]) == 1 and left.ndim > 2 and left.shape[:-2] == right.shape[:-2]:
        # The batch joins K, so its sum costs nothing.
        terms = math.prod(right.shape[:-1])
        left = left.swapaxes(-1, -2).reshape(terms, left.shape[-2]).swapaxes(0, 1)
        right = right.reshape(terms, right.shape[-1])
    full = shapes_of_product("gemm", "ab", tuple(left.shape), tuple(right.shape), False).result
    axes = broadcast_axes(shape[-len(full) : -2], full[:-2])
    adds = earlier is not None and not axes
    graph = _scaled_sum(adds, axes, dtype_name(left.dtype))
    given = [earlier.reshape(full)] if adds else []
    result = run(graph, options, left, right, alpha, *given)[0].reshape(shape)
    return result if adds or earlier is None else result + earlier


def _as_matrix(shape: Shape, vector_is_column: bool = False) -> Shape:
    return shape if len(shape) > 1 else (*shape, 1) if vector_is_column else (1, *shape)


def factor_gradients(
    shapes: Shapes,
    a_shape: Shape,
    b_shape: Shape,
    forward: Options,
    factors: Sequence[Any],
    gradients: Sequence[tuple[Any, Any]],
    wanted: Sequence[bool],
) -> list[Any]:
    """`gradients` has one for each accumulator, or None, and a number to scale it by."""
    is_linear, options = forward.op == "linear", Options(precision=forward.precision)
    a_matrix, b_matrix = _as_matrix(a_shape), _as_matrix(b_shape, not is_linear)
    whole = shapes.batch + (shapes.rows or (1,)) + (shapes.columns or (1,))
    found: list[Any] = [None] * len(factors)
    for source, (given, alpha) in enumerate(gradients, 1):
        if given is None:
            continue
        gradient = given.reshape(whole)
        if wanted[0]:
            b = factors[source].reshape(b_matrix)
            right = b if is_linear else b.swapaxes(-1, -2)
            found[0] = _multiply(options, gradient, right, alpha, a_matrix, found[0])
        if wanted[source]:
            a = factors[0].reshape(a_matrix)
            left, right = (gradient, a) if is_linear else (a, gradient)
            found[source] = _multiply(options, left.swapaxes(-1, -2), right, alpha, b_matrix)
    pairs = zip(found, (a_shape, b_shape, b_shape), strict=False)
    return [None if gradient is None else gradient.reshape(shape) for gradient, shape in pairs]
