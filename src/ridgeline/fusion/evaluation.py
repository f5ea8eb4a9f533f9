"""Runs a graph by a framework's own ops, as the CPU does, and as finished reductions need."""

from collections.abc import Sequence
from typing import Any

from ..arrays.library import Library, is_array, library_of
from .graph import COMPARISONS, REDUCTIONS, Graph


def evaluate(
    graph: Graph,
    given: Sequence[Any],
    dtype: str,
    shape: Sequence[int] | None = None,
    library: Library | None = None,
) -> list[Any]:
    """Computes in `dtype`. `given` are the accumulators and the inputs.

    With `shape`, each value counts as broadcast to it, as it does in a kernel. An input that is a
    result and names no dtype is returned as it came.
    """
    library, example = library or library_of(given), next(filter(is_array, given))
    leaves = dict(zip(graph.positions("accumulator", "input"), given, strict=True))
    last_use = {operand: at for at, node in enumerate(graph.nodes) for operand in node[1]}
    wanted = {position for position, _ in graph.results}
    values: dict[int, Any] = {}

    def whole(value: Any) -> Any:
        return value if shape is None else library.module.broadcast_to(value, tuple(shape))

    for position, (operation, operands, detail) in enumerate(graph.nodes):
        args = [values[operand] for operand in operands]
        if not operands:
            is_used = position in last_use
            value = library.like(leaves.get(position, detail), example, dtype) if is_used else None
        elif operation in REDUCTIONS:
            value = library.reduce(operation, whole(args[0]), *detail)
        elif operation == "cast":
            value = library.cast(library.cast(args[0], detail), dtype)
        else:
            value = library.apply(operation, *args)
        values[position] = library.cast(value, dtype) if operation in COMPARISONS else value
        for operand in set(operands) - wanted:
            if last_use[operand] == position:
                del values[operand]

    results = []
    for position, stored_as in graph.results:
        value = leaves.get(position, values[position])
        value = value if graph.nodes[position][0] in REDUCTIONS else whole(value)
        results.append(value if stored_as is None else library.cast(value, stored_as))
    return results
