"""Joins the two paths of a branch on whether a result is None.

No guard can tell that before the forward starts. So what only one path does stays in the recording,
as calls that have the test for their guard, and that no recipe looks into.
"""

import operator
from collections.abc import Hashable, Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from .graph import Graph, Node, Role, Starred, apply, key_of, map_nodes


class Side(NamedTuple):
    graph: Graph
    head: list[Node]  # all that was noted, used or not, up to and with the value that is tested

    @property
    def tail(self) -> list[Node]:
        head = {*self.head}
        return [x for x in self.graph.nodes if x not in head]


def only_if(test: bool, answer: bool, target: Any, args: Any, kwargs: Any) -> Any:
    return apply(target, args, kwargs) if test is answer else None


def either(test: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if test else if_false


def unguarded(call: Node) -> Node:
    """The call that it makes on its own path."""
    if call.target is not only_if:
        return call
    _, _, target, args, kwargs = call.args
    return Node(target, args, kwargs, call.role)


def _outline(node: Node) -> Hashable:
    """Two steps that agree in this can be one, whose arguments depend on the test."""
    if not node.is_dynamic:
        return key_of(node)
    target = key_of(node.target, lambda x: x.is_dynamic or key_of(x))
    name = key_of(node.args[1:], id) if node.target is getattr else None
    stars = [type(x) is Starred for x in (*node.args, *node.kwargs.values())]
    return target, name, node.role, node.kind, node.scopes, *stars, *node.kwargs


def _spreads(x: Any) -> bool:
    """Whether it holds `*value`, for a value that is None on the other path."""
    if type(x) is Starred:
        return x.node.is_dynamic
    parts = x.values() if type(x) is dict else x if type(x) in (tuple, list) else ()
    return any(map(_spreads, parts))


def _alike(ours: Iterable[Node], theirs: Iterable[Node]) -> list[tuple[Node, Node]]:
    pairs = zip(ours, theirs, strict=False)
    return [*takewhile(lambda pair: _outline(pair[0]) == _outline(pair[1]), pairs)]


class _Joiner:
    """Makes the graph of `other` serve the path of `same` too."""

    def __init__(self, other: Side, same: Side, singleton: Any) -> None:
        graph, second = other.graph, same.graph
        self._value, self._singleton = other.head[-1], singleton
        self._test = Node(operator.is_, (self._value, singleton), role=Role.PURE, kind=tuple)
        self._test.epoch = self._value.epoch
        inputs = zip(
            (second.module, second.args, second.kwargs, *same.head),
            (graph.module, graph.args, graph.kwargs, *other.head),
            strict=True,
        )
        self.twins = dict(inputs)
        used = {self._value, *graph.nodes, *map(self.twins.get, second.nodes)}
        self.nodes = [*(x for x in other.head if x in used), self._test]

    def moved(self, structure: Any) -> Any:
        return map_nodes(structure, lambda x: self.twins.get(x, x), expand=False)

    def chosen(self, ours: Any, theirs: Any) -> Any:
        if type(ours) is Starred:
            return Starred(self.chosen(ours.node, theirs.node))
        theirs = self.moved(theirs)
        is_tested = ours is self._value and theirs is self._singleton
        if is_tested or key_of(ours, id) == key_of(theirs, id):
            return ours
        epoch = self.nodes[-1].epoch
        self.nodes.append(Node(either, (self._test, theirs, ours), role=Role.PURE, epoch=epoch))
        return self.nodes[-1]

    def share(self, pairs: list[tuple[Node, Node]]) -> None:
        for ours, theirs in pairs:
            if ours.is_dynamic:
                if getattr(ours.target, "is_dynamic", False):
                    ours.target = self.chosen(ours.target, theirs.target)
                ours.args = tuple(map(self.chosen, ours.args, theirs.args))
                ours.kwargs = {k: self.chosen(x, theirs.kwargs[k]) for k, x in ours.kwargs.items()}
            ours.epoch = max(ours.epoch, theirs.epoch)
            self.twins[theirs] = ours
            self.nodes.append(ours)

    def guard(self, nodes: list[Node], answer: bool) -> None:
        for node in nodes:
            call = self.moved((node.target, node.args, node.kwargs))
            if node.is_dynamic:
                call = only_if, (self._test, answer, *call), {}
                node.role = Role.OPAQUE if node.role is Role.PURE else node.role
            node.target, node.args, node.kwargs = call
            self.nodes.append(node)


def joined(other: Side, same: Side, singleton: Any) -> Graph | None:
    """One graph of the paths on which the value is the `same` as the singleton, and is `other`.

    None if only one of them asks about the arguments, or has a `*`: either may raise on the other.
    """
    ours, theirs = other.tail, same.tail
    first = _alike(ours, theirs)
    last = _alike(ours[len(first) :][::-1], theirs[len(first) :][::-1])[::-1]
    ours, theirs = (x[len(first) : len(x) - len(last)] for x in (ours, theirs))
    if any(x.role is Role.EARLY or _spreads((x.args, x.kwargs)) for x in (*ours, *theirs)):
        return None
    joiner, graph, second = _Joiner(other, same, singleton), other.graph, same.graph
    joiner.share(first)
    joiner.guard(ours, False)
    joiner.guard(theirs, True)
    joiner.share(last)
    graph.result, graph.nodes = joiner.chosen(graph.result, second.result), joiner.nodes
    graph.guards |= {joiner.moved(node): value for node, value in second.guards.items()}
    graph.eager_guards |= {*map(joiner.moved, second.eager_guards)}
    graph.reads_mode |= second.reads_mode
    graph.functions += second.functions
    graph.closed += second.closed
    return graph
