"""A traced epilogue. It is made of plain tuples, so it can be a key, and a constant of a trace."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

# An operation, its operands' positions, and a detail:
#   "accumulator": which one      "input": its name      "constant": a float
#   "cast": a dtype               a reduction: (axes or None, keepdims)
# The other operations are those of primitives.cuh. Operands come before their users.
Node: TypeAlias = tuple[str, tuple[int, ...], Any]
# A node's position, and the dtype to store it in, or None for the usual one.
Result: TypeAlias = tuple[int, str | None]

REDUCTIONS = ("sum", "mean", "max", "min")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
MASK = "mask"  # the detail of a comparison that only reads a truth value


class Graph(NamedTuple):
    """A call passes its accumulators, and then its inputs, in the order of their nodes."""

    nodes: tuple[Node, ...]
    results: tuple[Result, ...]

    def positions(self, *operations: str) -> list[int]:
        return [position for position, node in enumerate(self.nodes) if node[0] in operations]

    @property
    def accumulators(self) -> int:
        return len(self.positions("accumulator"))

    @property
    def inputs(self) -> list[str]:
        return [self.nodes[position][2] for position in self.positions("input")]

    @property
    def masks(self) -> set[str]:
        """The inputs that &, |, ^ or ~ reads, which have to be bool."""
        truths = (self.nodes[operands[0]] for _, operands, detail in self.nodes if detail == MASK)
        return {name for operation, _, name in truths if operation == "input"}


def ancestors(nodes: Sequence[Node], roots: Iterable[int], cuts: Iterable[int] = ()) -> set[int]:
    """The roots and all that they are computed from, not looking past `cuts`."""
    found, stops = set(roots), set(cuts)
    for position in reversed(range(len(nodes))):
        if position in found and position not in stops:
            found.update(nodes[position][1])
    return found


def descendants(nodes: Sequence[Node], sources: Iterable[int]) -> set[int]:
    found = set(sources)
    for position, (_, operands, _) in enumerate(nodes):
        if found.intersection(operands):
            found.add(position)
    return found


def extract(
    nodes: Sequence[Node],
    results: Sequence[Result],
    given: Mapping[int, str] | None = None,
    keep: Iterable[int] = (),
) -> Graph:
    """What `results` need. The nodes in `given` become inputs of those names."""
    given = given or {}
    kept = sorted(ancestors(nodes, [*keep, *(position for position, _ in results)], given))
    moved = {old: new for new, old in enumerate(kept)}

    def rewritten(position: int) -> Node:
        if position in given:
            return "input", (), given[position]
        operation, operands, detail = nodes[position]
        if detail == MASK and operands[0] in given:  # a computed truth value is kept as a float
            detail = None
        return operation, tuple(moved[operand] for operand in operands), detail

    return Graph(tuple(map(rewritten, kept)), tuple((moved[at], dtype) for at, dtype in results))


def split_at_reductions(graph: Graph) -> tuple[Graph, Graph | None]:
    """What a kernel can do, and what is left to do with its finished reductions, if anything.

    The second takes the first's result number i as the input "result i".
    """
    nodes, accumulators = graph.nodes, graph.positions("accumulator")
    reduced = descendants(nodes, graph.positions(*REDUCTIONS))
    later = {at for at, node in enumerate(nodes) if reduced.intersection(node[1])}
    if not later.intersection(position for position, _ in graph.results):
        return extract(nodes, graph.results, keep=accumulators), None
    needed = ancestors(nodes, (position for position, _ in graph.results))
    fused = [(position, None) for position in sorted((reduced - later) & needed)]
    names = {position: f"result {index}" for index, (position, _) in enumerate(fused)}
    tiles = [result for result in graph.results if result[0] not in reduced]
    # A tile's result passes through as an input of its own, in the dtype that it was stored in.
    passed: list[Node] = [("input", (), f"result {len(fused) + i}") for i in range(len(tiles))]
    results = [
        (len(nodes) + tiles.index(result), None) if result in tiles else result
        for result in graph.results
    ]
    return (
        extract(nodes, [*fused, *tiles], keep=accumulators),
        extract([*nodes, *passed], results, names),
    )
