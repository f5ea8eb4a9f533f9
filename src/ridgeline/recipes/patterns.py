"""Reads recorded operations, in whichever way the code spelled them."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..recording.graph import UNKNOWN, Graph, Node, Role, Starred, key_of, nodes_in
from ..recording.steps import as_shape, unpacked

_SYNONYMS = {
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "reshape": "view",
    "iadd": "add",
    "imul": "mul",
}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_FIXED_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS = {*_FIXED_CASTS, "type_as", "dropout", "to", "type"}
_OPERATING = (Role.PURE, Role.IN_PLACE)
VIEWS = ("view", "transpose", "permute", "contiguous", "flatten", "chunk", "split", "getitem")


def operation(node: Any) -> str | None:
    if type(node) is not Node or node.role not in _OPERATING:
        return None
    name = node.name.removesuffix("_")
    return _SYNONYMS.get(name, name)


def bound(node: Any, name: str, *required: str, **optional: Any) -> list[Any] | None:
    """Its arguments in this order, if it is that operation and has no others."""
    if operation(node) != name or len(node.args) > len(names := [*required, *optional]):
        return None
    named = {_NUMPY_NAMES.get(key, key): x for key, x in node.kwargs.items()}
    given = optional | dict(zip(names, node.args, strict=False)) | named
    return [given[x] for x in names] if given.keys() == {*names} else None


def is_state_tensor(x: Any) -> bool:
    return type(x) is Node and isinstance(x.value, torch.Tensor)


def is_same(first: Any, second: Any) -> bool:
    """Whether they are one computation, though the code may have run it twice."""

    def name(node: Node) -> Any:
        is_cheap = node.kind is tuple or operation(node) in ("unsqueeze", "getitem", "to", "float")
        return key_of((node.target, node.args, node.kwargs), name) if is_cheap else id(node)

    return key_of(first, name) == key_of(second, name)


class Halves(NamedTuple):
    whole: Node
    is_interleaved: bool
    width: Any = None  # of the first, where only the shapes will tell that this is half


class Reader:
    """Each constant that it looks at gets a guard."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.users = graph, graph.users()

    def value(self, x: Any) -> Any:
        return self.graph.pinned(x)

    def are(self, given: Any, *expected: Any) -> bool:
        return bool(given is not None and self.value(tuple(given)) == expected)

    def find(self, *names: str) -> Iterator[Node]:
        return (node for node in [*self.graph.nodes] if operation(node) in names)

    def is_handed_its_module(self, call: Node) -> bool:
        """Whether the first argument is the module whose own code makes that call."""
        owner = call.scopes[-1] if call.scopes else self.graph.module.value
        return any(type(x) is Node and x.value is owner for x in call.args[:1])

    def tensor_users(self, node: Node) -> list[Node | None]:
        return [x for x in self.users[node] if x is None or x.kind is not tuple]

    def cast(self, node: Any) -> tuple[Node, Any] | None:
        """The tensor, and the dtype that it gets or the tensor that has that dtype."""
        if (name := operation(node)) not in _CASTS:
            return None
        if name in _FIXED_CASTS and len(node.args) == 1 and not node.kwargs:
            return node.args[0], _FIXED_CASTS[name]
        if given := bound(node, "type_as", "input", "other"):
            return given[0], given[1]
        if given := bound(node, "dropout", "input", p=0.5, training=True, inplace=False):
            is_idle = self.value(given[2]) is False or self.value(given[1]) == 0
            return (given[0], given[0]) if is_idle else None
        given = bound(node, "to", "input", "dtype") or bound(node, "type", "input", "dtype")
        if not given or type(dtype := given[1]) is not Node:
            return None
        if dtype.role is Role.EARLY and dtype.kind is torch.Tensor:
            return given[0], dtype
        if dtype.target is getattr and dtype.args[1:] == ("dtype",):
            owner = dtype.args[0]
            if owner.role is not Role.STATE or is_state_tensor(owner):
                return given[0], owner
        is_known = self.value(dtype) in _FIXED_CASTS.values()
        return (given[0], dtype.value) if is_known else None

    def uncast(self, node: Any) -> Any:
        """The tensor behind casts that lose nothing."""
        found = self.cast(node)
        is_exact = found and (found[1] is torch.float32 or found[1] is found[0])
        return self.uncast(found[0]) if found and is_exact else node

    def is_width(self, size: Any, x: Node) -> bool:
        """Whether it is `x.shape[-1]`."""
        if type(size) is not Node or size.target is None:
            return False
        owner, rest = size.args[0], size.args[1:]
        if size.target is operator.getitem and rest == (-1,) and type(owner) is Node:
            is_shape = owner.target == "size" or owner.target is getattr
            owner, rest = (owner.args[0], owner.args[1:]) if is_shape else (None, ())
            return rest in ((), ("shape",)) and self.uncast(owner) is self.uncast(x)
        return size.target == "size" and rest == (-1,) and self.uncast(owner) is self.uncast(x)

    def columns(self, node: Any) -> tuple[Node, slice] | None:
        """`x[..., columns]`"""
        given = bound(node, "getitem", "input", "index")
        index = given[1] if given else None
        if given and type(index) is tuple and len(index) == 2 and index[0] is ...:
            return (given[0], index[1]) if type(index[1]) is slice else None
        return None

    def paired(self, node: Any) -> Node | None:
        """`x`, from `x.view(*x.shape[:-1], -1, 2)` or `x.unflatten(-1, (-1, 2))`."""
        if given := bound(node, "unflatten", "input", "dim", "sizes"):
            return given[0] if self.are(given[1:], -1, (-1, 2)) else None
        if operation(node) != "view" or len(node.args) != 4 or type(node.args[1]) is not Starred:
            return None
        x, (leading,), *last = node.args
        shape, part = leading.args if leading.target is operator.getitem else (None, None)
        owner, *name = shape.args if type(shape) is Node and shape.target is getattr else (None,)
        is_own = name == ["shape"] and self.uncast(owner) is self.uncast(x)
        return x if is_own and part == slice(None, -1) and self.are(last, -1, 2) else None

    def halves(self, first: Any, second: Any) -> Halves | None:
        """The tensor whose last axis these two share out equally."""
        left, right = self.columns(first), self.columns(second)
        if left and right and left[0] is right[0]:
            x, (start, stop, step), rest = left[0], _parts(left[1]), _parts(right[1])
            if self.are((start or 0, stop, step, *rest), 0, None, 2, 1, None, 2):
                return Halves(x, True)
            if not start and step is rest[1] is rest[2] is None and is_same(stop, rest[0]):
                return self._halved(x, stop)
        parts = [bound(x, "getitem", "input", "index") or [None, None] for x in (first, second)]
        if parts[0][0] is not parts[1][0] or not self.are((parts[0][1], parts[1][1]), 0, 1):
            return None
        pieces = parts[0][0].args[0] if parts[0][0].target is unpacked else parts[0][0]
        if (given := bound(pieces, "chunk", "input", "chunks", dim=0)) and self.are(
            given[1:], 2, -1
        ):
            return Halves(given[0], False)
        if (given := bound(pieces, "split", "input", "size", dim=0)) and self.are(given[2:], -1):
            return self._halved(
                given[0], given[1][0] if type(given[1]) in (list, tuple) else given[1]
            )
        return None

    def _halved(self, x: Node, width: Any) -> Halves | None:
        is_quotient = type(width) is Node and width.target is operator.floordiv
        if is_quotient and self.is_width(width.args[0], x) and self.are(width.args[1:], 2):
            return Halves(x, False)
        known = self.value(width)
        return Halves(x, False, known) if type(known) is int else None

    def shape_of(self, view: Any) -> Node | None:
        """A view's new shape as one node, so that the probe can give it another."""
        if operation(view) != "view" or view.kwargs or len(view.args) < 2:
            return None
        shape = view.args[1] if len(view.args) == 2 else view.args[1:]
        if type(shape) is Node and self.value(shape) is UNKNOWN:
            return shape
        role = Role.PURE if any(x.is_dynamic for x in nodes_in(shape)) else Role.EARLY
        node = Node(as_shape, (shape,), {}, role, kind=tuple, scopes=view.scopes, epoch=view.epoch)
        self.insert(node, before=view)
        view.args = view.args[0], node
        self.users = self.graph.users()
        return node

    def insert(self, node: Node, *, before: Node) -> None:
        self.graph.nodes.insert(self.graph.nodes.index(before), node)


def _parts(part: slice) -> tuple[Any, Any, Any]:
    return part.start, part.stop, part.step
