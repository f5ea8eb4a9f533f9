"""The walks over a traced step, and over an operation's operands."""

import torch
from torch import nn

from ridgeline.generation.graph import in_order, tensors_in, with_tensors
from ridgeline.recording.graph import Node, Starred


def test_the_tensors_that_are_listed_are_those_that_are_changed():
    x = [torch.zeros(1) for _ in range(5)] + [nn.Parameter(torch.zeros(1))]
    pair = torch.return_types.max((x[3], x[4]))
    operands = x[0], [1, None, {"a": x[1]}], slice(None, x[2]), x[0].shape, pair, x[5], x[0]
    changed = []
    copy = with_tensors(operands, lambda y: changed.append(y) or y)
    assert [*map(id, tensors_in(operands))] == [*map(id, changed)] == [*map(id, [*x, x[0]])]
    assert (type(copy[1]), type(copy[3]), type(copy[4])) == (list, torch.Size, tuple)


def test_each_node_comes_once_and_after_its_inputs():
    a, b, callee = Node(None), Node(None), Node(None)
    c = Node(callee, (a, [slice(b, None)], Starred(a)), {"key": {"inner": b}})
    d = Node(max, (b, c, c))
    assert [*in_order(d).items()] == [
        (b, []),
        (callee, []),
        (a, []),
        (c, [callee, a, b, a, b]),
        (d, [b, c, c]),
    ]
