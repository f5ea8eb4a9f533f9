"""Puts one call in the place of some of a recording's operations."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .callees import PRODUCTS, may_be_random
from .graph import Graph, Node, Role, ancestors, nodes_in

_CHEAP = ("to", "float", "type", "type_as", "unsqueeze")


class Replacement(NamedTuple):
    """`function(*operands)` gives the values of `outputs`, or None to have `nodes` run instead."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    outputs: tuple[Node, ...]
    nodes: list[Node]
    removed: set[Node]  # the others of `nodes` are also needed outside

    @property
    def inputs(self) -> list[Node]:
        inner = {*self.nodes}
        outer = (x for node in self.nodes for x in node.inputs if x not in inner)
        return [*nodes_in(self.operands), *outer]


def replacement(
    graph: Graph, function: Callable[..., Any], operands: tuple[Any, ...], *outputs: Node
) -> Replacement | None:
    """None if something else needs a value on the way, or could tell when they run."""
    given = {*nodes_in(operands)}
    inner = ancestors(outputs, lambda node: node in given or not node.is_dynamic)
    if not inner.issuperset(outputs) or not ancestors(operands).isdisjoint(outputs):
        return None
    read_outside = [x for node in graph.nodes if node not in inner for x in node.inputs]
    wanted = [*inner.intersection(read_outside + nodes_in(graph.result))]
    shared = ancestors(wanted, lambda node: node not in inner or node in outputs)
    if not all(node.kind is tuple or node.name in _CHEAP for node in shared):
        return None
    nodes = [node for node in graph.nodes if node in inner]
    first, last = (graph.nodes.index(node) for node in (nodes[0], nodes[-1]))
    read: set[Node] = set()  # by those that now run later than they did
    delayed = inner - shared  # and with them, all that needs their results
    for node in graph.nodes[first : last + 1]:
        read.update(node.inputs if node in inner else ())
        if node not in inner and not delayed.isdisjoint(node.inputs):
            delayed.add(node)
            if node.role is Role.OPAQUE or may_be_random(node):
                return None
        if node.role is Role.OPAQUE and (node in inner or _may_change(node, read)):
            return None
        if node.role is Role.IN_PLACE:
            written: Any = node.args[0] if node.args else None
            is_own = node in inner and written in inner - {*outputs}
            if not (is_own and graph.users()[written] == [node]):
                return None
    return Replacement(function, operands, outputs, nodes, inner - shared)


def _may_change(call: Node, read: set[Node]) -> bool:
    """A layer may write to its inputs and to the state. A function may also switch a mode."""
    is_layer = call.target is getattr or isinstance(getattr(call.target, "value", None), nn.Module)
    if not is_layer or any(isinstance(x.value, Tensor | nn.Module) for x in read):
        return True
    return not _memory(call.inputs).isdisjoint(_memory([*read]))


def _memory(nodes: list[Node]) -> set[Node]:
    """The tensors that these may be views of."""
    found: set[Node] = set()
    while nodes:
        node = nodes.pop()
        if node not in found and node.role is not Role.STATE and node.kind is not tuple:
            found.add(node)
            is_new = node.role in (Role.EARLY, Role.OPAQUE) or node.name in PRODUCTS
            nodes += [] if is_new else node.inputs
    return found


def scheduled(graph: Graph, replacements: Sequence[Replacement]) -> Iterator[Node | Replacement]:
    """Each replacement runs where its last node did, and what needs it sooner waits for it."""
    ending = {x.nodes[-1]: x for x in replacements}
    removed = {node for x in replacements for node in x.removed}
    missing = {*graph.nodes}
    waiting: list[Node | Replacement] = []
    for node in graph.nodes:
        waiting += [ending[node]] if node in ending else []
        waiting += [] if node in removed else [node]
        while step := next((x for x in waiting if missing.isdisjoint(x.inputs)), None):
            waiting = [x for x in waiting if x is not step]
            missing -= {*step.outputs} if isinstance(step, Replacement) else {step}
            yield step
    if waiting:
        raise RecursionError("two replacements need each other")
