"""The kinds of step on a tape: views, and launches."""

import operator
from typing import Any

import torch
from torch import Tensor

from ..recording.graph import Node, Role, nodes_in

reinterpreted = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def alias(x: Tensor, shape: Any, strides: Any, shift: int) -> Tensor:
    """Autograd counts the writes to either as writes to both."""
    return x.as_strided(shape, strides, x.storage_offset() + shift).detach()


def is_view(node: Node) -> bool:
    """Of the buffer that is its first argument."""
    return node.target in (reinterpreted, alias, Tensor.detach)


def base_of(node: Node) -> Node:
    return node.args[0] if is_view(node) else node


def is_launch(node: Node) -> bool:
    return not (is_view(node) or node.target is operator.getitem)


def needed(steps: list[Node], results: Any) -> list[Node]:
    """Those that write, draw or check, and those that they or the results need."""
    wanted, kept = {*nodes_in(results)}, []
    for step in reversed(steps):
        if step in wanted or step.role is not Role.PURE:
            kept.append(step)
            wanted.update(step.inputs)
    return kept[::-1]
