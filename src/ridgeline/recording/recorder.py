"""Runs one path through a forward on symbols, and notes each thing that it does."""

import operator
from abc import ABCMeta
from collections.abc import Hashable
from functools import partial
from types import (
    CellType,
    FrameType,
    FunctionType,
    MethodType,
)
from typing import Any

import torch
from torch import Tensor, nn

from . import bytecode, callees
from .choices import Choices, Retry, Test
from .frames import check_unread
from .graph import (
    MORE,
    UNKNOWN,
    Graph,
    Node,
    Role,
    Starred,
    apply,
    constant,
    is_plain,
    key_of,
    map_nodes,
    nodes_in,
)
from .identity import telling
from .kinds import descriptor_of, identity, is_container, is_number, is_tensor, origin
from .namespace import Namespace
from .steps import forward_of, unpacked
from .symbols import IN_PLACE, Refusal, Symbol, node_of

_LITERALS = (type(None), bool, int, float, str, bytes, type, type(...), range)
_MOST_NODES = 5000
_FILLER = Starred(constant(()))


class Recorder:
    def __init__(self, module: nn.Module, choices: Choices) -> None:
        self.graph, self._choices = Graph(constant(module)), choices
        self.answers: dict[Hashable, bool] = {}
        self.unknowns: list[Node] = []  # that may be a singleton, such as None
        self.tests: list[Test] = []  # of those, in the order that the code made them
        self.noted: list[Node] = []  # every node, once it has finished, with those that it drops
        self.has_stars = False
        self.mattered: list[bool] = []
        self.comparison: Node | None = None  # of a result's dtype, with an answer that was made up
        self._reads: dict[Hashable, Node] = {}
        self._scopes: tuple[nn.Module, ...] = ()
        self._members = {*map(id, module.modules())}
        self._epoch = 0
        self._exposed: set[int] = set()  # objects that opaque calls have had
        self._changed: set[Hashable] = set()  # those of them whose items can change
        self._spreads: list[Node] = []  # `**result`, for a call that has yet to be made
        self._passed: dict[int, tuple[Any, Node]] = {}  # containers that they have had

    # Nodes

    def _unwrapped(self, x: Any) -> Any:
        kind = type(x)
        if kind is Symbol:
            return node_of(x)
        if kind is Node or kind is Starred or kind in _LITERALS:
            return x
        if id(x) in self._passed:
            return self._passed[id(x)][1]
        if kind is tuple or kind is list:
            return kind([self._unwrapped(item) for item in x if item is not _FILLER])
        if kind is dict and all(type(name) in _LITERALS for name in x):
            return {name: self._unwrapped(item) for name, item in x.items()}
        if kind is slice:
            return slice(*map(self._unwrapped, (x.start, x.stop, x.step)))
        if issubclass(kind, type):
            return x
        raise Refusal(f"passes on a {kind.__name__} that it made")

    def _node(self, target: Any, args: Any, kwargs: Any, role: Role) -> Node:
        args, kwargs = self._unwrapped(tuple(args)), self._unwrapped(dict(kwargs)) if kwargs else {}
        node = Node(target, args, kwargs, role, scopes=self._scopes, epoch=self._epoch)
        if not node.is_dynamic:
            reads_items = self._changed and target not in callees.LASTING
            if reads_items and not self._changed.isdisjoint(map(identity, node.inputs)):
                raise Refusal("reads a container after it may have changed it")
            key = self._epoch, key_of((target, args, kwargs), id)
            if self._reads.setdefault(key, node) is not node:
                return self._reads[key]
        if role is Role.STATE:
            try:
                node.value = apply(*map_nodes((target, args, kwargs), lambda x: x.value))
            except Exception:
                del self._reads[key]
                raise
        self.graph.nodes.append(node)
        if len(self.graph.nodes) > _MOST_NODES:
            raise Refusal(f"runs more than {_MOST_NODES} operations")
        return node

    def _guard(self, target: Any, *args: Any, is_eager: bool = False) -> Any:
        node = self._node(target, args, {}, Role.STATE)
        self.graph.guards[node] = node.value
        if is_eager:
            self.graph.eager_guards.add(node)
        return node.value

    def _known(self, node: Node) -> Any:
        """Python looks at singletons and strings without asking, so those stay what they are."""
        value = node.value
        if value is None or type(value) in (bool, str):
            self.graph.guards[node] = value
            return value
        if isinstance(value, torch.dtype) and getattr(node.args[0], "value", None) is torch:
            return Symbol(self, constant(value))
        if callees.is_named(value):
            self.graph.guards[node] = value
            return Symbol(self, constant(value))
        self._guard(type, node)
        return Symbol(self, node)

    def read(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        node = self._node(target, args, kwargs, Role.STATE)
        if self._epoch and type(node.value) in (list, dict, set) and not node.value:
            return self.add(target, args, kwargs, Role.PURE)  # it waits to be filled
        return self._known(node)

    def add(self, target: Any, args: Any, kwargs: Any, role: Role, kind: type | None = None) -> Any:
        """A node whose value is not known."""
        if role is Role.OPAQUE:
            self._expose([*args, *kwargs.values()])
        node = self._node(target, args, kwargs, role)
        node.kind = kind
        if role is Role.OPAQUE:
            self._epoch += 1
            for known in () if self._choices.only_reads(target) else node.inputs:
                parts = known.value.modules() if isinstance(known.value, nn.Module) else ()
                self._exposed |= {id(known.value), *map(id, parts)}
                is_method = known is target and known.target is getattr
                if is_container(owner := known.args[0] if is_method else known):
                    self._changed.add(identity(owner))
        if kind is None and node.is_dynamic:
            self.unknowns.append(node)
            return self._choices.replaced.get(len(self.unknowns) - 1, Symbol(self, node))
        return Symbol(self, node)

    def _expose(self, given: list[Any]) -> None:
        """The callee may change a list or dict, so the code must not look into it afterwards."""
        for x in given:
            if type(x) in (tuple, list, dict) and id(x) not in self._passed:
                self._expose([*x.values()] if type(x) is dict else [*x])
                if type(x) is not tuple:
                    check_unread(x)
                    self._passed[id(x)] = x, self._node(type(x), (x,), {}, Role.PURE)
                if type(x) is dict:
                    x.clear()
                    x[MORE] = Starred(self._passed[id(x)][1])

    # What symbols ask for

    def operate(self, function: Any, *operands: Any) -> Any:
        nodes = nodes_in(self._unwrapped(operands))
        first = node_of(operands[0]) if type(operands[0]) is Symbol else constant(operands[0])
        if function is operator.getitem and operands[1] is MORE:
            self._spreads.append(first)
            return Starred(first)
        is_question = function in (isinstance, type, callable, len)
        if function is operator.setitem or (function in IN_PLACE and is_container(first)):
            role = Role.IN_PLACE if is_tensor(first) else Role.OPAQUE
            return self.add(function, operands, {}, role, object)
        if function in IN_PLACE and not is_number(first):
            return self.add(function, operands, {}, Role.IN_PLACE, object)
        if function in (operator.add, operator.mul) and list in map(type, operands):
            return self.add(function, operands, {}, Role.PURE, tuple)  # a new list each time
        if all(x.role is Role.STATE and (is_question or not is_tensor(x)) for x in nodes):
            return self.read(function, *operands)
        if all(not x.is_dynamic and (is_question or is_number(x)) for x in nodes):
            return self.add(function, operands, {}, Role.EARLY, tuple)
        if function is operator.getitem and not (is_tensor(first) or is_number(first)):
            return self.add(function, operands, {}, Role.PURE)
        if any(map(is_tensor, nodes)) or not all(map(is_number, nodes)):
            name = f"__{function.__name__.rstrip('_')}__"
            if not is_question and hasattr(Tensor, name):
                return self._method(name, operands, {}, function)
        return self.add(function, operands, {}, Role.PURE, tuple)

    def decide(self, node: Node) -> bool:
        if node.role is Role.STATE and not is_tensor(node):
            return bool(self._guard(bool, node))
        if node.role is Role.EARLY and is_number(node):
            question = self._node(bool, (node,), {}, Role.EARLY)
            key = key_of(question)
            answer = self.answers.setdefault(key, self._choices.answers.get(key, True))
            self.graph.guards[question] = answer
            return answer
        if not self.comparison and node.target in (operator.eq, operator.ne):
            left = node.args[0]
            if type(left) is Node and left.target is getattr and left.args[1:] == ("dtype",):
                self.comparison = node
                return self._choices.dtypes_differ == (node.target is operator.ne)
        self.try_following(node)
        raise Refusal(f"branches on the result of `{origin(node).name}`")

    def note_test(self, node: Node, singleton: Any) -> None:
        """The code is about to find that its symbol is not the singleton, which may be untrue."""
        if node in self.unknowns:
            self.tests.append(Test(self.unknowns.index(node), singleton))
        elif node.kind is tuple:  # such as `n > 1`, or a device's index
            is_field = node.target is getattr and node.args[1] not in callees.METADATA
            if is_field or singleton is not None:
                raise Refusal(f"branches on whether `{origin(node).name}` is {singleton}")

    def force(self, node: Node) -> Any:
        """Its value, where Python needs a real one."""
        if node.target is None and node.role is Role.STATE:
            return node.value
        if (value := self.graph.pinned(node)) is UNKNOWN:
            self.try_following(node)
            raise Refusal(f"needs the value of `{origin(node).name}`")
        return value

    def try_following(self, node: Node) -> None:
        """Has the run start again, if the value comes from a call that could be followed."""
        function = getattr(origin(node).target, "value", None)
        if callees.is_followed(function) and function not in self._choices.followed:
            raise Retry(function, True)

    def items(self, node: Node, frame: FrameType) -> list[Any]:
        symbol: Any = Symbol(self, node)
        if node.role is Role.STATE and not is_tensor(node):
            if not hasattr(node.value, "__len__"):
                raise Refusal(f"uses up a {type(node.value).__name__}")
            symbol = self.read(tuple, node)
            return [symbol[index] for index in range(len(symbol))]
        if (names := bytecode.unpacking(frame)) is None:
            raise Refusal(f"loops over the result of `{origin(node).name}`")
        before, after = names
        role = Role.EARLY if node.role is Role.EARLY else Role.PURE
        kind: type | None = tuple
        if not is_number(node):
            role, kind = Role.PURE, (Tensor if is_tensor(node) else None)
        if after is None:
            whole = self._node(unpacked, (node, before), {}, role)
            return [self.add(operator.getitem, (whole, i), {}, role, kind) for i in range(before)]
        self.has_stars = True
        middle = node_of(symbol[before : -after or None]) if before or after else node
        return [
            *(symbol[index] for index in range(before)),
            *(Starred(middle), *[_FILLER] * self._choices.fillers),
            *(symbol[index] for index in range(-after, 0)),
        ]

    def knows(self, node: Node, name: str) -> bool:
        """Whether that attribute is now what it will be when the forward reads it."""
        if node.role is not Role.STATE or is_tensor(node):
            return False
        if id(node.value) not in self._exposed or name == "training":
            return True
        if descriptor_of(node.value, name):
            return True
        found = getattr(node.value, name, None)
        return not (is_plain(found) or isinstance(found, (Tensor, *callees.CONTAINERS)))

    def keys(self, node: Node, frame: FrameType) -> Any:
        """In `**result`, one name stands for all. So only a class, never followed, may take it."""
        if not (node.role is Role.OPAQUE and bytecode.is_merging(frame)):
            return self.attribute(node, "keys")
        return lambda: [MORE]

    def has(self, node: Node, name: str) -> bool:
        if not self.knows(node, name):
            role = Role.PURE if node.is_dynamic or self._epoch else Role.EARLY
            return bool(self.add(hasattr, (node, name), {}, role, tuple))
        owner = self.operate(type, node) if descriptor_of(node.value, name) else node
        return bool(self.read(hasattr, owner, name))

    def attribute(self, node: Node, name: str) -> Any:
        owner = node.value
        if name in callees.METADATA and is_tensor(node) and not callable(getattr(Tensor, name)):
            return self._metadata(getattr, node, name)
        if node.role is Role.EARLY and is_number(node):
            return self.add(getattr, (node, name), {}, Role.EARLY, tuple)
        if not self.knows(node, name):
            is_metadata = name in callees.METADATA or is_number(node)
            kind = tuple if is_metadata else Tensor if name in ("T", "mT", "data") else None
            is_method = callable(getattr(Tensor, name, None)) and is_tensor(node)
            return self.add(getattr, (node, name), {}, Role.PURE, object if is_method else kind)
        if name == "training" and self._choices.training is not None:
            self.graph.reads_mode = True
            return self._choices.training
        if type(owner) in callees.CONTAINERS and name in callees.READING_METHODS:
            # Its owner's type is guard enough, and torch.compile cannot ask for a method's.
            return Symbol(self, self._node(getattr, (node, name), {}, Role.STATE))
        descriptor = descriptor_of(owner, name)
        if descriptor is None or any(node.target is x for x in self._choices.calculations):
            return self.read(getattr, node, name)
        getter = descriptor.fget if isinstance(descriptor, property) else None
        if not (callees.is_followed(getter) and self._choices.followed.get(getter, True)):
            return self.add(getattr, (node, name), {}, Role.OPAQUE)
        self._guard(getattr, self.operate(type, node), name, is_eager=True)
        return self._follow(getter, getter, (Symbol(self, node),), {})

    def _metadata(self, target: Any, node: Node, *args: Any, **kwargs: Any) -> Any:
        given = nodes_in(self._unwrapped((node, args, kwargs)))
        if all(x.role is Role.STATE for x in given):
            return self.read(target, node, *args, **kwargs)
        role = Role.PURE if any(x.is_dynamic for x in given) else Role.EARLY
        found = self.add(target, (node, *args), kwargs, role, tuple)
        name = args[0] if target is getattr else target
        return bool(found) if name.startswith(("is_", "requires_")) else found

    # Calls

    def call(self, callee: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        function = callee.value
        if callee.target is getattr and len(callee.args) == 2:
            owner, name = callee.args
            if callee.role is not Role.STATE and callee.role is not Role.OPAQUE:
                return self._method(name, (Symbol(self, owner), *args), kwargs)
            holds_items = isinstance(owner.value, (*callees.CONTAINERS, nn.ModuleDict))
            if holds_items and name in callees.READING_METHODS and self._are_known(args):
                return self.read(name, owner, *args, **kwargs)
        if callees.is_message(callee):
            return self.add(callee, args, kwargs, Role.PURE, object)
        made = object if type(function) in (type, ABCMeta) else None  # an instance is never None
        is_spread = self._spreads and kwargs.get(MORE) == Starred(self._spreads[-1])
        if is_spread and isinstance(function, type):
            self._spreads.pop()
        if any(function is known for known in self._choices.pure):
            return self.add(callee, args, kwargs, Role.PURE, made)
        if isinstance(function, nn.Module):
            return self._call_module(callee, args, kwargs)
        if type(function) is partial:
            held = Symbol(self, callee)
            return held.func(*held.args, *args, **{**held.keywords, **kwargs})
        if type(function) is MethodType and callees.is_followed(function.__func__):
            instance = Symbol(self, callee).__self__
            if node_of(instance).value is self.graph.module.value:
                self._guard(operator.is_, instance, self.graph.module)
                instance = Symbol(self, self.graph.module)
            return Symbol(self, callee).__func__(instance, *args, **kwargs)
        if function is torch.is_tensor:
            return Namespace(self, {})["isinstance"](*args, Symbol(self, constant(Tensor)))
        if any(function is question for question in callees.QUESTIONS):
            return bool(self.add(function, args, kwargs, Role.EARLY, tuple))
        if self._is_calculation(function) and self._are_known((args, kwargs)):
            return self.read(function, *args, **kwargs)
        if callees.is_followed(function):
            # With no tensor and no module, it has nothing to fuse.
            earlier = self._choices.mattered[len(self.mattered) :]
            matters = earlier[0] if earlier else not self._are_known((args, kwargs), nn.Module)
            self.mattered.append(matters)
            if self._choices.followed.get(function, matters):
                return self._follow(function, function, args, kwargs)
        role = callees.role_of_function(function, args, kwargs)
        if role is Role.OPAQUE:
            return self.add(callee, args, kwargs, role, made if function is not bool else None)
        return self.add(function, args, kwargs, role, Tensor)

    def _is_calculation(self, function: Any) -> bool:
        is_chosen = any(function is x for x in self._choices.calculations)
        return is_chosen or callees.is_calculation(function)

    def _are_known(self, given: Any, but: type = Tensor) -> bool:
        return all(
            x.role is Role.STATE and not isinstance(x.value, (Tensor, but))
            for x in nodes_in(self._unwrapped(given))
        )

    def _method(self, name: str, args: Any, kwargs: Any, function: Any = None) -> Any:
        """Of what is a tensor or may be one. `function` is the operator that calls it."""
        if name in callees.METADATA:
            return self._metadata(name, node_of(args[0]), *args[1:], **kwargs)
        role = callees.role_of_method(name)
        writes_input = role is Role.IN_PLACE and not node_of(args[0]).is_dynamic
        if writes_input and callees.changes_metadata(name):  # which the guards have read by then
            raise Refusal(f"calls `{name}` on a tensor that it did not make")
        if role is not Role.OPAQUE:
            self._guard(getattr, constant(Tensor), name, is_eager=True)
        kind = None if role is Role.OPAQUE else Tensor
        return self.add(function or name, args, kwargs, role, kind)

    def _call_module(self, callee: Node, args: Any, kwargs: dict[str, Any]) -> Any:
        module, choices = callee.value, self._choices
        is_member = id(module) in self._members
        if (function := callees.function_in(module)) and self._is_unswapped(callee):
            return self.call(constant(function), args, kwargs)
        is_known = len(args) == 1 and not kwargs and choices.operation_for(module) is not None
        function = is_known and self._guard(choices.operation_for, callee)
        if function and self._guard(choices.access, callee) is not None:
            return self.add(function, (*args, callee), {}, Role.PURE, Tensor)
        if choices.followed.get(module, not is_member or choices.opens(module)):
            if self._guard(choices.access, callee) is None:
                self.graph.closed.append(module)
            elif isinstance(forward := self._guard(forward_of, callee), FunctionType):
                outer, self._scopes = self._scopes, (*self._scopes, *[module] * is_member)
                result = self._follow(module, forward, (Symbol(self, callee), *args), kwargs)
                self._scopes = outer
                return result
        return self.add(callee, args, kwargs, Role.OPAQUE)

    def _is_unswapped(self, function: Node) -> bool:
        """`kernels` gives each layer copies of its marked functions, and swaps those."""
        layer = self.graph.module
        copies = self.attribute(layer, callees.COPIES) if self.has(layer, callees.COPIES) else {}
        return all(self._guard(self._choices.access, x) == () for x in (function, *copies.values()))

    def _follow(self, callee: Hashable, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self.run(function, args, kwargs)
        except (Refusal, Exception):
            raise Retry(callee, False) from None

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs its code, with symbols for all that it can reach."""
        held = constant(function)
        code = self._guard(getattr, held, "__code__", is_eager=True)
        if obstacle := bytecode.obstacle_in(code):
            raise Refusal(obstacle)
        self.graph.functions.append(function)
        cells = [self._contents(cell) for cell in function.__closure__ or ()]
        namespace = Namespace(self, function.__globals__)
        twin = FunctionType(telling(code), namespace, closure=tuple(map(CellType, cells)))
        if function.__defaults__:
            twin.__defaults__ = tuple(map(self._default, function.__defaults__))
            self._guard(getattr, held, "__defaults__", is_eager=True)
        if function.__kwdefaults__:
            twin.__kwdefaults__ = {k: self._default(x) for k, x in function.__kwdefaults__.items()}
            defaults = constant(self._guard(getattr, held, "__kwdefaults__", is_eager=True))
            for name in function.__kwdefaults__:
                self._guard(operator.getitem, defaults, name, is_eager=True)
        return twin(*args, **kwargs)

    def _contents(self, cell: CellType) -> Any:
        """torch.compile 2.16 fails on a closure once it has seen one of its cells as an object."""
        node = self._node(getattr, (constant(cell), "cell_contents"), {}, Role.STATE)
        found = self._known(node)
        if node in self.graph.guards:
            self.graph.eager_guards.add(node)
        return found

    def _default(self, value: Any) -> Any:
        return value if type(value) in _LITERALS else Symbol(self, constant(value))

    def finish(self, result: Any) -> None:
        """A method's name was noted as an attribute, before it was known to be called."""
        if self._spreads:
            raise Refusal(f"spreads the result of `{self._spreads[0].name}` over a call")
        graph = self.graph
        graph.result, self.noted = self._unwrapped(result), [*graph.nodes]
        if self.comparison and not graph.users()[self.comparison]:
            graph.nodes.remove(self.comparison)
        used = {x for node in graph.nodes for x in node.inputs}.union(nodes_in(graph.result))
        graph.nodes = [
            x
            for x in graph.nodes
            if x in used or x.role is not Role.PURE or x.target is not getattr
        ]
