"""Records every path that a forward can take for one kind of call."""

import operator
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from .branches import Side, joined
from .choices import Choices, Retry
from .graph import Graph, Node, Role, key_of
from .recorder import Recorder
from .symbols import Refusal, Symbol

# The names of the keyword arguments, and the kind of each argument, the positional ones first.
Call: TypeAlias = tuple[tuple[str, ...], tuple[Any, ...]]

_MOST_PATHS = 16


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


class _Test(NamedTuple):
    """`value is singleton`"""

    place: int  # of the value, among the run's unknowns
    singleton: Any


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

        Python asks no symbol whether it `is None`, nor a starred one for its length. So the code
        runs again with such values changed, and has to do the same, but for one branch.
        """
        while True:
            recorder, choices = self._settled(choices)
            try:
                return self._proven(recorder, choices)
            except Retry as retry:
                choices = retry.applied_to(choices)

    def _proven(self, recorder: Recorder, choices: Choices, branch: _Test | None = None) -> Graph:
        """`branch` is the test that this run is one side of. A forward may have one."""
        graph = recorder.graph
        if graph.refusal:
            return graph
        if (asked := recorder.comparison) and not self._only_casts(recorder, choices, asked):
            graph.refusal = "branches on the dtype of a result"
        if recorder.has_stars and self._is_alike(recorder, replace(choices, fillers=3)) is not True:
            graph.refusal = "depends on the length of a sequence that it unpacks"
        if not (test := self._deciding(recorder, choices, branch)):
            return graph
        node = recorder.unknowns[test.place]
        recorder.try_following(node)
        refusal = f"branches on whether `{_named(node)}` is {test.singleton}"
        if not (branch or graph.refusal) and (both := self._joined(recorder, choices, test)):
            return both
        graph.refusal = refusal
        return graph

    def _deciding(self, recorder: Recorder, choices: Choices, known: _Test | None) -> _Test | None:
        """The first test, other than the `known` one, on which the code does something else."""
        for singleton in dict.fromkeys(recorder.singletons):
            harmless: dict[int, Any] = {}
            for index in range(len(recorder.unknowns[: recorder.tested])):
                if index in choices.replaced or (index, singleton) == known:
                    continue
                alone = choices.replaced | {index: singleton}
                is_alike = self._is_alike(recorder, replace(choices, replaced=alone))
                if is_alike and harmless:
                    is_alike = self._is_alike(recorder, replace(choices, replaced=harmless | alone))
                if is_alike is False:
                    return _Test(index, singleton)
                harmless |= {index: singleton} if is_alike else {}
            # With all but one replaced too, each combination of any three has been tried.
            for spared in [*harmless][:-1] if len(harmless) > 2 else ():
                others = choices.replaced | {x: singleton for x in harmless if x != spared}
                if self._is_alike(recorder, replace(choices, replaced=others)) is False:
                    return _Test(spared, singleton)
        return None

    def _joined(self, first: Recorder, choices: Choices, test: _Test) -> Graph | None:
        """Both sides of the branch, if each can be proven."""
        assumed = replace(choices, replaced={test.place: test.singleton})
        runs = (first, choices), (self._recorded(assumed), assumed)
        if any(self._proven(*run, test).refusal for run in runs):
            return None
        other, same = (
            Side(x.graph, x.noted[: x.noted.index(x.unknowns[test.place]) + 1]) for x, _ in runs
        )
        return joined(other, same, test.singleton)

    def _only_casts(self, first: Recorder, choices: Choices, comparison: Node) -> bool:
        """`if x.dtype != dtype: x = x.to(dtype)` does the same whether or not it is asked."""
        x, dtype = comparison.args[0].args[0], key_of(comparison.args[1])
        casts = [
            node
            for node in first.graph.nodes
            if node.target == "to" and node.args[0] is x and not node.kwargs
            if [*map(key_of, node.args[1:])] == [dtype]
        ]
        return bool(self._is_alike(first, replace(choices, dtypes_differ=False), casts))

    def _is_alike(
        self, first: Recorder, choices: Choices, idle: Collection[Node] = ()
    ) -> bool | None:
        """None if the code raises with these choices. `idle` then pass their input on."""
        second = Recorder(self.module, replace(choices, mattered=tuple(first.mattered)))
        try:
            self._run(second)
        except (Retry, Refusal) as error:
            return None if _is_real(error.__context__) else False
        except Exception as error:
            return None if _is_real(error) else False
        if len(second.unknowns) > len(first.unknowns):
            return False  # it reads more, as in `a.x is None and a.y is None`
        replaced = {first.unknowns[index]: x for index, x in choices.replaced.items()}
        return _listing(first.graph, replaced, idle) == _listing(second.graph, {})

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
