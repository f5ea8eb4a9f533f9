"""A traced step as a graph of `Node`s. Each holds the value that it had, which shows its layout."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arrays.routine import Routine
from ..recording.graph import UNKNOWN, Node

# Of these, only a result that is not the input's own memory has to be named.
_COPIES = ("clone", "contiguous", "reshape")
_SEQUENCES = (tuple, list)
# Most operands are these, and `isinstance` is slow to say that one is no tensor.
_LEAVES = frozenset((int, float, bool, str, type(None), torch.dtype, torch.Size))


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "") or getattr(function, "title", ""))


def with_tensors(structure: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """A copy in which each tensor, or each of another kind, is changed."""
    if (own := type(structure)) in _LEAVES:
        return structure
    if isinstance(structure, _SEQUENCES):
        parts = [with_tensors(x, change, kind) for x in structure]
        return parts if own is list else tuple(parts)
    if own is dict:
        return {name: with_tensors(x, change, kind) for name, x in structure.items()}
    if own is slice:
        return slice(*with_tensors((structure.start, structure.stop, structure.step), change, kind))
    return change(structure) if isinstance(structure, kind) else structure


def tensors_in(*parts: Any) -> list[Tensor]:
    """Those that `with_tensors` would change, in order."""
    found: list[Tensor] = []
    for x in parts:
        if (own := type(x)) in _LEAVES:
            continue
        if own is dict:
            found += tensors_in(*x.values())
        elif isinstance(x, _SEQUENCES):
            found += tensors_in(*x)
        elif isinstance(x, Tensor):
            found.append(x)
        elif own is slice:
            found += tensors_in(x.start, x.stop, x.step)
    return found


def written(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An operation in place, on a copy."""
    function(x := x.clone(), *args, **kwargs)
    return x


def operation_of(node: Node) -> tuple[str, tuple[Any, ...]]:
    """Its name, however it is spelled, and its operands."""
    function, *args = node.args if node.target is written else (node.target, *node.args)
    name = name_of(function)
    name = name[3:] if node.target is written and name.startswith("__i") else name
    is_pytorchs = not isinstance(function, Routine) and not hasattr(function, "_schema")
    return name.strip("_") * is_pytorchs, tuple(args)


def result_of(results: Any, at: int, shape: tuple[int, ...]) -> Any:
    """One of a fused step's results."""
    return results[at].reshape(shape)


def in_order(last: Node) -> dict[Node, list[Node]]:
    """It and all that it comes from, each with its inputs and after them."""
    found: dict[Node, list[Node]] = {}
    waiting = [(last, inputs := last.inputs, iter(inputs))]
    while waiting:
        for earlier in waiting[-1][2]:
            if earlier not in found:
                if inputs := earlier.inputs:
                    waiting.append((earlier, inputs, iter(inputs)))
                    break
                found[earlier] = inputs
        else:
            node, found[node], _ = waiting.pop()
    return found


def viewed(node: Node) -> Node | None:
    """The input whose memory it shares."""
    first = node.args[0] if node.args else None
    if type(first) is not Node or not isinstance(node.value, Tensor):
        return None
    if isinstance(first.value, _SEQUENCES):  # one of the pieces of a split
        first = first.args[0] if first.args and type(first.args[0]) is Node else first
    if not isinstance(first.value, Tensor) or node.target is written:
        return None
    is_shared = node.value.untyped_storage().data_ptr() == first.value.untyped_storage().data_ptr()
    return first if is_shared else None


def passed_on(node: Node) -> Node | None:
    """The input whose elements it has, in the same order. With one token, most views do."""
    if not node.args or node.value is UNKNOWN or node.target is result_of:  # a step, or its result
        return None
    is_copy = name_of(node.target) in _COPIES
    first = node.args[0] if is_copy else viewed(node)
    if type(first) is not Node:
        return None
    x, y = first.value, node.value
    if x.numel() != y.numel() or x.dtype != y.dtype:
        return None
    is_same = is_copy or (x.is_contiguous() and y.is_contiguous() and x.data_ptr() == y.data_ptr())
    return first if is_same else None


def source_of(node: Node) -> Node:
    while earlier := passed_on(node):
        node = earlier
    return node


def users_in(nodes: dict[Node, list[Node]]) -> dict[Node, list[Node | None]]:
    """Of each source, once for each use. None stands for whoever reads the last node."""
    sources: dict[Node, Node] = {}
    users: dict[Node, list[Node | None]] = defaultdict(list)
    for node, inputs in nodes.items():
        if inputs and (earlier := passed_on(node)):
            sources[node] = sources[earlier]
            continue
        sources[node] = node
        for x in inputs:
            users[sources[x]].append(node)
    users[sources[node]].append(None)
    return users
