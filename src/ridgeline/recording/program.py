"""Writes a recording out as a Python function: its guards first, then its operations."""

import keyword
import linecache
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import count
from types import CodeType
from typing import Any, NoReturn, TypeAlias

import torch
from torch import nn

from ..errors import UnsupportedError
from .graph import MORE, Graph, Node, Role, Starred, ancestors, is_plain, nodes_in
from .rewriting import Replacement, scheduled
from .steps import as_shape, forward_of

MISS: Any = object()
# It takes the module, `args`, `kwargs`, and whether to heed its guards. A failed one gives MISS.
Program: TypeAlias = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], bool], Any]
# It empties the list of its arguments, so that each can be freed after its last use.
Function: TypeAlias = Callable[[list[Any]], Any]
Step: TypeAlias = Node | Replacement
Arrange: TypeAlias = Callable[[Sequence[Step]], Sequence[Step]]

_HEAD = "def forward(self, args, kwargs, is_guarded):"
_numbers = count()


class ChangedMidway(UnsupportedError):
    pass


def _changed_midway(module: nn.Module, what: str) -> NoReturn:
    name = type(module).__name__
    raise ChangedMidway(
        f"{name}: `{what}` changed while its forward ran, which the kernelized forward cannot "
        f"follow; pass exclude={name!r} to rl.kernelize"
    )


def _is_name(text: Any) -> bool:
    return (
        type(text) is str and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)
    )


def _table_of(owner: Any, name: Any) -> str | None:
    """Where a module keeps that member. Its `__getattr__` takes twenty times as long to look."""
    module = getattr(owner, "value", None)
    if getattr(type(module), "__getattr__", None) is not nn.Module.__getattr__:
        return None
    is_shadowed = name in vars(module) or hasattr(type(module), name)
    tables = ("_parameters", "_buffers", "_modules")
    return None if is_shadowed else next((x for x in tables if name in getattr(module, x)), None)


def _numbers_in(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """The place and type of each, since `(1,) == (1.0,)`. A shape can hold only ints."""
    if isinstance(value, tuple) and type(value) is not torch.Size:
        for index, item in enumerate(value):
            if type(item) in (bool, int, float):
                yield f"{name}[{index}]", type(item).__name__
            yield from _numbers_in(f"{name}[{index}]", item)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._names = {graph.module: "self", graph.args: "args", graph.kwargs: "kwargs"}
        self._variables = (f"v{number}" for number in count())
        self.constants: dict[str, Any] = {
            "MISS": MISS,
            "changed_midway": _changed_midway,
            "is_compiling": torch.compiler.is_dynamo_compiling,
        }

    def constant(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return f"({value!r})" if kind in (int, float) and value < 0 else repr(value)
        return self._held(value)

    def _held(self, value: Any) -> str:
        name = getattr(value, "__name__", "") if callable(value) else ""
        known = (key for key, x in self.constants.items() if x is value)
        name = next(known, f"{name if _is_name(name) else 'constant'}_{len(self.constants)}")
        self.constants[name] = value
        return name

    def spelled(self, x: Any) -> str:
        kind = type(x)
        if kind is Node:
            return self._names.get(x) or self.constant(x.value)
        if kind is Starred:
            return f"*{self.spelled(x.node)}"
        if kind is tuple or kind is list:
            items = "".join(f"{self.spelled(item)}, " for item in x)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            return f"{{{', '.join(self._entry(name, item) for name, item in x.items())}}}"
        if kind is slice:
            return f"slice{self.spelled((x.start, x.stop, x.step))}"
        return self.constant(x)

    def _entry(self, name: Any, item: Any) -> str:
        if name == MORE and type(item) is Starred:
            return f"*{self.spelled(item)}"
        return f"{self.constant(name)}: {self.spelled(item)}"

    def _attribute(self, owner: Any, name: Any) -> str:
        if _is_name(name) and type(owner) is Node:
            return f"{self.spelled(owner)}.{name}"
        return f"getattr{self.spelled((owner, name))}"

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if target is getattr and len(args) == 2:
            table = _table_of(*args)
            return (
                f"{self.spelled(args[0])}.{table}[{args[1]!r}]" if table else self._attribute(*args)
            )
        if target is forward_of:
            return f"type({self.spelled(args[0])}).forward"
        if target is as_shape:
            return self.spelled(args[0])
        if target is type and len(args) == 1:
            return f"type({self.spelled(args[0])})"
        if target is operator.getitem and type(args[0]) is Node:
            return f"{self.spelled(args[0])}[{self.spelled(args[1])}]"
        is_method = isinstance(target, str)
        callee = self._attribute(args[0], target) if is_method else self.spelled(target)
        named = [
            f"{name}={self.spelled(x)}" if _is_name(name) else f"**{self.spelled({name: x})}"
            for name, x in kwargs.items()
        ]
        return f"{callee}({', '.join([*map(self.spelled, args[is_method:]), *named])})"

    def _fails(self, node: Node, value: str) -> str:
        expected = self._graph.guards[node]
        by_value = is_plain(expected) and expected is not None and type(expected) is not bool
        if by_value and node in self._graph.eager_guards:
            return f"{value} is not {self._held(expected)}"
        if not by_value:
            return f"{value} is not {self.constant(expected)}"
        kinds = (f" or type({x}) is not {kind}" for x, kind in _numbers_in(value, expected))
        return f"({value} != {self.constant(expected)}{''.join(kinds)})"

    def guards(self) -> Iterator[str]:
        """What is read after an opaque call is read here too, since only here can it turn back."""
        graph, seen, eager = self._graph, dict[str, str](), dict[str, None]()
        needed = ancestors([*graph.guards])
        for node in (x for x in graph.nodes if x in needed):
            value = self.call(node.target, node.args, node.kwargs)
            if node in graph.eager_guards:
                eager[self._fails(node, value)] = None
                continue
            if node.target is getattr and _table_of(*node.args[:2]):
                eager[f"{node.args[1]!r} in {self.spelled(node.args[0])}.__dict__"] = None
            if value not in seen:
                seen[value] = next(self._variables)
                yield f"{seen[value]} = {value}"
            self._names[node] = seen[value]
            if node in graph.guards and (test := self._fails(node, seen[value])) not in seen:
                seen[test] = ""
                yield f"if {test} and is_guarded: return MISS"
        if eager:
            yield f"if is_guarded and not is_compiling() and ({' or '.join(eager)}): return MISS"

    def body(self, steps: Sequence[Step], arrange: Arrange) -> Iterator[str]:
        graph = self._graph
        late = {
            node
            for node, expected in graph.guards.items()
            if node.epoch and node not in graph.eager_guards
            if is_plain(expected) or (node.target is type and issubclass(expected, nn.Module))
        }
        reads = (getattr, operator.getitem)
        roots = [x for x in graph.nodes if x.is_dynamic and x.target not in reads]
        operands = [x.operands for x in steps if isinstance(x, Replacement)]
        needed = ancestors([roots, operands, [*late], graph.result])
        steps = [
            x
            for x in steps
            if isinstance(x, Replacement) or (x in needed and (x.epoch or x not in self._names))
        ]
        yield from self._steps(arrange(steps), {*nodes_in(graph.result)}, late)
        yield f"return {self.spelled(graph.result)}"

    def function(self, parameters: Sequence[Node], steps: Sequence[Step]) -> Iterator[str]:
        yield f"{self._named(parameters)} = given"
        yield "given.clear()"
        yield from self._steps(steps, {*nodes_in(self._graph.result)}, set(), parameters)
        yield f"return {self.spelled(self._graph.result)}"

    def _named(self, nodes: Sequence[Node]) -> str:
        self._names |= {node: next(self._variables) for node in nodes}
        return self.spelled([*nodes])

    def _steps(
        self, steps: Sequence[Step], kept: set[Node], late: set[Node], owned: Sequence[Node] = ()
    ) -> Iterator[str]:
        """Each tensor is dropped after its last use."""
        last_use = {node: index for index, step in enumerate(steps) for node in step.inputs}
        live = [*owned]
        for index, step in enumerate(steps):
            if isinstance(step, Replacement):
                yield from self._replacement(step)
                live += step.outputs
            elif step.target is operator.setitem:  # torch.compile traces only the statement
                yield "{}[{}] = {}".format(*map(self.spelled, step.args))
            else:
                value = self.call(step.target, step.args, step.kwargs)
                self._names[step] = name = next(self._variables)
                yield f"{name} = {value}"
                live += [step] * (step.is_dynamic and step.kind is not tuple)
                if step in late:
                    read = step.args[0] if step.target is type else step
                    what = read.args[1] if read.target is getattr else read.name
                    yield f"if {self._fails(step, name)} and is_guarded:"
                    yield f"    changed_midway(self, {what!r})"
            if dead := [x for x in live if x not in kept and last_use.get(x, 0) <= index]:
                yield f"del {', '.join(self._names[x] for x in dead)}"
                live = [x for x in live if x not in dead]

    def _replacement(self, step: Replacement) -> Iterator[str]:
        call = self.call(step.function, step.operands, {})
        if not step.nodes:  # it never declines
            yield f"{self._named(step.outputs)} = {call}"
            return
        yield f"found = {call}"
        yield "if found is None:"
        outer = dict(self._names)
        lines = [*self._steps(step.nodes, {*step.outputs}, set())]
        results = self.spelled(step.outputs)
        yield from (f"    {line}" for line in lines)
        self._names = outer | {node: self._names[node] for node in step.outputs}
        yield f"else: {results} = found"
        yield "del found"


@lru_cache(256)
def _compiled(source: str) -> CodeType:
    name = f"<kernelized forward {next(_numbers)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # tracebacks
    return compile(source, name, "exec")


def _nothing(*_: Any, **__: Any) -> None:
    pass


def state_check(graph: Graph) -> Program:
    """A program of the guards that need no arguments, which gives None if they hold."""
    guards = {node: x for node, x in graph.guards.items() if node.role is Role.STATE}
    return program_of(replace(graph, guards=guards), (), _nothing)


def _defined(head: str, lines: Iterable[str], writer: _Writer) -> Any:
    exec(_compiled("\n    ".join([head, *lines])), writer.constants)
    return writer.constants.pop("forward")


def function_of(parameters: Sequence[Node], steps: Sequence[Step], result: Any) -> Function:
    """Some steps on their own, with no guard."""
    writer = _Writer(Graph(Node(None), result=result))
    return _defined("def forward(given):", writer.function(parameters, steps), writer)  # type: ignore[no-any-return]


def program_of(
    graph: Graph,
    replacements: Sequence[Replacement],
    original: Callable[..., Any],
    arrange: Arrange = list,
) -> Program:
    """With no replacement, it calls `original` once its guards hold. It holds no module."""
    writer = _Writer(graph)
    lines = [
        "try:",
        *(f"    {line}" for line in (*writer.guards(), "pass")),
        "except (AttributeError, LookupError, TypeError):",
        "    return MISS",
    ]
    if replacements:
        lines += writer.body([*scheduled(graph, replacements)], arrange)
    else:
        lines.append(f"return {writer.constant(original)}(self, *args, **kwargs)")
    return _defined(_HEAD, lines, writer)  # type: ignore[no-any-return]
