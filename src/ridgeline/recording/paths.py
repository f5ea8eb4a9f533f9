"""Records every path that a forward can take for one kind of call."""

import operator
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from .branches import Side, joined
from .choices import Choices, Retry, Test
from .graph import Graph, Node, Role, key_of
from .recorder import Recorder
from .symbols import Refusal, Symbol

# The names of the keyword arguments, and the kind of each argument, the positional ones first.
Call: TypeAlias = tuple[tuple[str, ...], tuple[Any, ...]]

_MOST_PATHS = 16
_MOST_COMBINATIONS = 64


def call_of(args: Any, kwargs: dict[str, Any]) -> Call:
    return tuple(kwargs), tuple([_kind_of(x) for x in (*args, *kwargs.values())])


def _kind_of(argument: Any) -> Any:
    """All that a recording takes for granted of an argument."""
    kind = type(argument)
    if argument is None:
        return None
    if kind is bool or kind is str:  # written so that torch.compile takes them for constants
        return argument is True if kind is bool else f"{argument}"
    if kind is int or kind is float:
        return kind
    return Tensor if isinstance(argument, Tensor) else object


class Path(NamedTuple):
    graph: Graph
    choices: Choices  # that lead to it


class Forward(NamedTuple):
    """A function, the module that it runs on, and the kind of call."""

    function: Any
    module: nn.Module
    call: Call

    def paths(self, choices: Choices) -> Iterator[Path]:
        """One for each way to answer the code's questions on its arguments, up to a limit."""
        waiting = [choices]
        for _ in range(_MOST_PATHS):
            given = waiting.pop()
            recorder, found = self._settled(given)
            answers = dict(given.answers)
            for question in recorder.answers:
                if question not in answers:
                    waiting.append(replace(found, answers=answers | {question: False}))
                    answers[question] = True
            yield Path(recorder.graph, replace(found, answers=answers))
            if not waiting:
                return

    def proven(self, choices: Choices) -> Graph:
        """One path, refused if the code tells apart what its symbols cannot show.

        A symbol is never None, and a starred one has no length. So the code runs again with each
        combination of such values that it could tell apart, and has to do the same, but for one
        branch.
        """
        while True:
            recorder, choices = self._settled(choices)
            try:
                return self._proven(recorder, choices)
            except Retry as retry:
                choices = retry.applied_to(choices)

    def _proven(self, recorder: Recorder, choices: Choices, branch: Test | None = None) -> Graph:
        """`branch` is the test that this run is one side of. A forward may have one."""
        graph = recorder.graph
        if graph.refusal:
            return graph
        if test := self._deciding(recorder, choices, branch):
            node = recorder.unknowns[test.place]
            recorder.try_following(node)
            if not branch and (both := self._joined(recorder, choices, test)):
                return both
            graph.refusal = f"branches on whether `{_named(node)}` is {test.singleton}"
            return graph
        variants: dict[str, tuple[Choices, list[Node]]] = {}
        if recorder.comparison:
            same = replace(choices, dtypes_differ=False), _casts(graph, recorder.comparison)
            variants["branches on the dtype of a result"] = same
        if recorder.has_stars:
            longer = replace(choices, fillers=3)
            variants["depends on the length of a sequence that it unpacks"] = longer, []
        for refusal, (variant, idle) in variants.items():
            is_alike, second = self._again(recorder, variant, idle)
            if not is_alike or self._deciding(recorder, variant, branch, second, idle):
                graph.refusal = refusal
        return graph

    def _deciding(
        self,
        first: Recorder,
        choices: Choices,
        known: Test | None,
        start: Recorder | None = None,
        idle: Collection[Node] = (),
    ) -> Test | None:
        """A test, other than the `known` one, on which the code may do something else.

        None only if each combination has been run. `start` is the run with these choices.
        """
        runs: list[tuple[tuple[Test, ...], Recorder]] = [((), start or first)]
        seen = set[tuple[Test, ...]]()
        for held, run in runs:
            for test in run.tests:
                # Later unknowns may get other places. Their tests come up again in the new run.
                holding = (*(x for x in held if x.place < test.place), test)
                if test == known or holding in seen:
                    continue
                seen.add(holding)
                changed = replace(choices, replaced=choices.replaced | dict(holding))
                is_alike, second = self._again(first, changed, idle)
                if is_alike is False or len(seen) > _MOST_COMBINATIONS:
                    return test if test.place < len(first.unknowns) else held[0]
                runs.append((holding, second))
        return None

    def _joined(self, first: Recorder, choices: Choices, test: Test) -> Graph | None:
        """Both sides of the branch, if each can be proven."""
        assumed = replace(choices, replaced={test.place: test.singleton})
        runs = (first, choices), (self._recorded(assumed), assumed)
        if any(self._proven(*run, test).refusal for run in runs):
            return None
        other, same = (
            Side(x.graph, x.noted[: x.noted.index(x.unknowns[test.place]) + 1]) for x, _ in runs
        )
        return joined(other, same, test.singleton)

    def _again(
        self, first: Recorder, choices: Choices, idle: Collection[Node]
    ) -> tuple[bool | None, Recorder]:
        """Whether a run with these choices does the same, or None if it raises; and that run.

        `idle` pass their input on in it.
        """
        second = Recorder(self.module, replace(choices, mattered=tuple(first.mattered)))
        try:
            self._run(second)
        except (Retry, Refusal) as error:
            return (None if _is_real(error.__context__) else False), second
        except Exception as error:
            return (None if _is_real(error) else False), second
        if max(len(second.unknowns) - 1, *choices.replaced, -1) >= len(first.unknowns):
            return False, second  # it reads more, as in `a.x is None and a.y is None`
        replaced = {first.unknowns[index]: x for index, x in choices.replaced.items()}
        return _listing(first.graph, replaced, idle) == _listing(second.graph, {}), second

    def _settled(self, choices: Choices) -> tuple[Recorder, Choices]:
        """A run in which all calls that cannot be followed are opaque."""
        while True:
            try:
                return self._recorded(choices), choices
            except Retry as retry:
                choices = retry.applied_to(choices)

    def _recorded(self, choices: Choices) -> Recorder:
        recorder = Recorder(self.module, choices)
        try:
            self._run(recorder)
        except Refusal as refusal:
            recorder.graph.refusal = str(refusal)
        except Exception as error:  # the code is not ours, and may raise anything
            recorder.graph.refusal = f"raises {type(error).__name__}: {error}"
        return recorder

    def _run(self, recorder: Recorder) -> None:
        graph, (names, kinds) = recorder.graph, self.call
        count = len(kinds) - len(names)
        places = [*((graph.args, i) for i in range(count)), *((graph.kwargs, x) for x in names)]
        given = [
            recorder.add(operator.getitem, place, {}, Role.EARLY, kind)
            if isinstance(kind, type)
            else kind
            for place, kind in zip(places, kinds, strict=True)
        ]
        args = Symbol(recorder, graph.module), *given[:count]
        named = dict(zip(names, given[count:], strict=True))
        recorder.finish(recorder.run(self.function, args, named))


def _casts(graph: Graph, comparison: Node) -> list[Node]:
    """`if x.dtype != dtype: x = x.to(dtype)` does the same whether or not it is asked."""
    x, dtype = comparison.args[0].args[0], key_of(comparison.args[1])
    return [
        node
        for node in graph.nodes
        if node.target == "to" and node.args[0] is x and not node.kwargs
        if [*map(key_of, node.args[1:])] == [dtype]
    ]


def _is_real(error: BaseException | None) -> bool:
    """Whether it is Python's complaint about the singleton, which a program would meet too."""
    is_misuse = isinstance(error, TypeError | AttributeError)
    return is_misuse and any(name in str(error) for name in ("NoneType", "bool"))


def _named(node: Node) -> str:
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return _named(node.args[0])
    return str(node.args[1]) if node.target is getattr else node.name


def _listing(
    graph: Graph, replaced: dict[Node, Any], idle: Collection[Node] = ()
) -> list[Hashable]:
    names: dict[Node, Hashable] = {node: key_of(value) for node, value in replaced.items()}
    lines: list[Hashable] = []
    for node in graph.nodes:
        if node in idle:
            names[node] = names[node.args[0]]
            continue
        key = key_of((node.target, node.args, node.kwargs), names.__getitem__)
        is_a_step = node.is_dynamic and node.target is not getattr
        lines += [key] * is_a_step
        names.setdefault(node, len(lines) if is_a_step else key)
    return [*lines, key_of(graph.result, names.__getitem__)]
