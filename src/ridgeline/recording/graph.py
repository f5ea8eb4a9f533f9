"""A recording: the operations that one path through a forward runs, and its guards."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

UNKNOWN: Any = object()


class Role(Enum):
    STATE = auto()  # read from the module or its surroundings, so its value is known
    EARLY = auto()  # an argument, or worked out from their shapes and types alone
    PURE = auto()  # an operation on tensors
    IN_PLACE = auto()
    OPAQUE = auto()  # a call that may do anything


_STATIC = (Role.STATE, Role.EARLY)


@dataclass(eq=False, repr=False)
class Node:
    """`target(*args, **kwargs)`. A string names a method; with no target, it is an input."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    role: Role = Role.STATE
    value: Any = UNKNOWN
    kind: type | None = None  # what is known of its type; `tuple` for shapes and other metadata
    scopes: tuple[nn.Module, ...] = ()  # the members that it ran in, outermost first
    epoch: int = 0  # how many opaque calls came before it

    @property
    def name(self) -> str:
        """As a person would call the operation."""
        if isinstance(self.target, Node):
            callee = self.target
            return str(callee.args[1]) if callee.target is getattr else callee.name
        named = self.value if self.target is None else self.target
        return named if isinstance(named, str) else getattr(named, "__name__", type(named).__name__)

    @property
    def inputs(self) -> list["Node"]:
        found = [self.target] if type(self.target) is Node else []
        _collect(self.args, found)
        if self.kwargs:
            _collect(self.kwargs.values(), found)
        return found

    @property
    def is_dynamic(self) -> bool:
        return self.role not in _STATIC


class Starred(NamedTuple):
    """`*node`, in a call or a tuple; or `**node`, as the value of the key `MORE`."""

    node: Node


MORE = "**"


def constant(value: Any) -> Node:
    return Node(None, value=value)


@dataclass
class Graph:
    module: Node
    args: Node = field(default_factory=lambda: Node(None, role=Role.EARLY))
    kwargs: Node = field(default_factory=lambda: Node(None, role=Role.EARLY))
    nodes: list[Node] = field(default_factory=list)
    guards: dict[Node, Any] = field(default_factory=dict)  # the value that each must have
    eager_guards: set[Node] = field(default_factory=set)  # those that torch.compile cannot read
    result: Any = None
    refusal: str | None = None  # why the rest could not be recorded
    reads_mode: bool = False  # whether it asks a module if it is training
    functions: list[Any] = field(default_factory=list)  # whose code it followed
    closed: list[nn.Module] = field(default_factory=list)  # members that it could not look into

    def pinned(self, structure: Any) -> Any:
        """Its value if that is known, which is then guarded; otherwise `UNKNOWN`."""
        nodes = nodes_in(structure)
        if not all(node.role is Role.STATE and is_plain(node.value) for node in nodes):
            return UNKNOWN
        self.guards.update({node: node.value for node in nodes if node.target is not None})
        return map_nodes(structure, lambda node: node.value)

    def users(self) -> dict[Node, list[Node | None]]:
        """None stands for the result."""
        found: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for user in (*self.nodes, None):
            for node in user.inputs if user else nodes_in(self.result):
                if not (own := found.get(node)):
                    found[node] = [user]
                elif own[-1] is not user:
                    own.append(user)
        return found


def is_plain(value: Any) -> bool:
    """Whether it cannot change, and is compared by its value."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return True
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return kind.__name__ == "dtype" and kind.__module__ == "torch"


def map_nodes(structure: Any, change: Callable[[Node], Any], *, expand: bool = True) -> Any:
    """With `expand`, `change` gives values, and what is starred is spread out."""
    kind = type(structure)
    if kind is Node:
        return change(structure)
    if kind is tuple or kind is list:
        parts: list[Any] = []
        for x in structure:
            part = change(x) if type(x) is Node else map_nodes(x, change, expand=expand)
            if expand and type(part) is Starred:
                parts += part.node  # type: ignore[arg-type]
            else:
                parts.append(part)
        return parts if kind is list else tuple(parts)
    if kind is dict:
        return {name: map_nodes(x, change, expand=expand) for name, x in structure.items()}
    if kind is Starred:
        return Starred(change(structure.node))
    if kind is slice:
        ends = structure.start, structure.stop, structure.step
        return slice(*(map_nodes(x, change, expand=expand) for x in ends))
    return structure


def nodes_in(structure: Any) -> list[Node]:
    """In order, and once for each place."""
    found: list[Node] = []
    _collect((structure,), found)
    return found


def _collect(parts: Iterable[Any], found: list[Node]) -> None:
    for x in parts:
        if (kind := type(x)) is Node:
            found.append(x)
        elif kind is tuple or kind is list or kind is Starred:
            _collect(x, found)
        elif kind is dict:
            _collect(x.values(), found)
        elif kind is slice:
            _collect((x.start, x.stop, x.step), found)


def ancestors(structure: Any, stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The nodes in it and all that they come from, short of those to `stop` at."""
    found: set[Node] = set()
    waiting = nodes_in(structure)
    while waiting:
        if (node := waiting.pop()) not in found and not stop(node):
            found.add(node)
            waiting += node.inputs
    return found


def apply(target: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def evaluate(structure: Any, values: dict[Node, Any], run: Callable[..., Any] = apply) -> Any:
    """Runs the nodes that it needs, from those that have `values`, and adds theirs."""

    def value_of(node: Node) -> Any:
        if node not in values:
            call = (node.target, node.args, node.kwargs)
            values[node] = node.value if node.target is None else run(*map_nodes(call, value_of))
        return values[node]

    return map_nodes(structure, value_of)


def key_of(structure: Any, name: Callable[[Node], Hashable] | None = None) -> Hashable:
    """Equal for equal computations, also across runs unless `name` stands for the nodes."""
    kind: Any = type(structure)
    if kind is Node and structure.target is None:
        return "input" if structure.value is UNKNOWN else id(structure.value)
    if kind is Node:
        parts = structure.target, structure.args, structure.kwargs
        return name(structure) if name else key_of(parts)
    if kind is slice:
        return key_of((slice, structure.start, structure.stop, structure.step), name)
    if kind in (tuple, list, dict, Starred):
        items = structure.items() if kind is dict else structure
        return kind, *[key_of(item, name) for item in items]
    return kind, structure
