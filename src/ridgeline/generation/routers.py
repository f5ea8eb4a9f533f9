"""Reads, in a trace, how a router turns its logits into experts and their shares."""

from typing import Any

from ..recording.graph import Node
from .graph import operation_of, source_of


def _given(node: Any, *names: str) -> tuple[Any, ...] | None:
    """Its operands, if it is one of these operations."""
    name, args = operation_of(source_of(node)) if type(node) is Node else ("", ())
    return args if name in names else None


def _is_over_last_axis(node: Node, at: int) -> bool:
    """`at` is the place of its `dim`."""
    axis = node.kwargs.get("dim", node.args[at] if len(node.args) > at else None)
    return axis in (-1, node.args[0].value.ndim - 1)


def top_k_of(node: Node, at: int) -> Node | None:
    """The call of which it is the values, or the indices."""
    call: Any
    call, place = _given(node, "getitem") or (None, None)
    if type(place) is not int or place != at or operation_of(call)[0] != "topk":
        return None
    is_plain = len(call.args) == 2 and call.kwargs.keys() <= {"dim", "sorted"}
    return call if is_plain and ("dim" not in call.kwargs or _is_over_last_axis(call, 2)) else None


def _uncast(node: Node) -> Node:
    given = _given(node, "to", "float", "type_as")
    is_float = given and node.value.is_floating_point() and node.value.itemsize > 1
    return _uncast(given[0]) if given and is_float else source_of(node)


def routing_of(chooser: Node, shares: Node) -> tuple[Node, bool] | None:
    """The logits, if the shares are their softmax's top; and whether those are renormalised."""
    shares, total = _given(_uncast(shares), "div", "truediv") or (_uncast(shares), None)
    if total is not None:
        summed = _given(total, "sum")
        is_sum = (
            summed and source_of(summed[0]) is source_of(shares) and total.value.shape[1:] == (1,)
        )
        if not (is_sum and _is_over_last_axis(source_of(total), 1)):
            return None
    softmax = source_of(chooser.args[0])
    if (
        top_k_of(shares, 0) is not chooser
        or not _given(softmax, "softmax")
        or not _is_over_last_axis(softmax, 1)
    ):
        return None
    logits = softmax.args[0]
    widened = _given(logits, "float")
    return widened[0] if widened else logits, total is not None
