"""Cuts the steps of a whole layer into segments, at those that a trace could not stand for."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..recipes.fusion import OF_WHOLE_MODELS, Fusion
from ..recipes.linears import excerpt_of, linear
from ..recipes.norms import same_tensor
from ..recipes.patterns import VIEWS, operation
from ..recipes.search import Match
from ..recording.callees import METADATA, home_of
from ..recording.graph import Graph, Node, Role, nodes_in
from ..recording.program import Program, Step, function_of, program_of
from ..recording.rewriting import Replacement, scheduled
from ..recording.steps import as_shape, unpacked
from .segment import Segment

_READS = (getattr, operator.getitem, hasattr, unpacked, as_shape)
_OURS = (linear, unpacked, as_shape, same_tensor)
_ATTRIBUTES = {*METADATA, "T", "mT", "indices", "values"}
_CASTS = ("bfloat16", "bool", "double", "float", "half", "int", "long", "type")
# These write or read what no tape sees.
_UNSEEN = (
    *("batch_norm", "native_batch_norm", "instance_norm"),  # running statistics
    *("conv", "gru", "lstm", "rnn"),  # the choice of a back end, whose kernel may ask for grad mode
    *("storage_offset", "as_strided"),  # where a tensor is in its storage
    *("item", "tensor_split"),  # values
)
_LIBRARIES = ("torch", "transformers", "peft")
_COST_OF_REPLAY = 3


def _is_traceable(node: Node) -> bool:
    """Whether all that it does is a function of its operands, which a tape sees."""
    target, name = node.target, node.name
    if node.role is Role.OPAQUE or type(target) is Node or name.startswith(_UNSEEN):
        return False
    if target is getattr:
        return node.args[1] in _ATTRIBUTES
    if target in _OURS or getattr(target, "__module__", "") == "_operator":
        return True
    is_pytorchs = type(target) is str or str(getattr(target, "__module__", "")).startswith("torch")
    return is_pytorchs and (name in _CASTS or name in METADATA or hasattr(torch.ops.aten, name))


def _only_reads(node: Node) -> bool:
    return not node.is_dynamic or (node.role is Role.PURE and node.target in _READS)


def _may_change(step: Step, owner: Any) -> bool:
    """What is not known to be a tensor may have a method `add` that is no sum."""
    if isinstance(step, Replacement):
        return False
    is_its_method = type(step.target) is str and step.args[0] is owner
    return step.role is Role.IN_PLACE or (is_its_method and owner.kind is not Tensor)


def _made_by(step: Step) -> Sequence[Node]:
    return step.outputs if isinstance(step, Replacement) else (step,)


def _cost_of(step: Step) -> int:
    """To the host, roughly, with one of PyTorch's kernels as the unit."""
    if isinstance(step, Replacement):
        return 2
    return step.kind is Tensor and operation(step) not in (*VIEWS, "reshape", "unsqueeze")


class _Cutter:
    def __init__(self, graph: Graph, fusions: Sequence[Fusion], layers: int) -> None:
        self._graph, self._layers = graph, layers
        self._fusions = {id(x.replacement): x for x in fusions}

    def _is_unsure(self, step: Step) -> bool:
        """Of a block: whether what runs if it declines is more than traceable operations."""
        return isinstance(step, Replacement) and not all(map(_is_traceable, step.nodes))

    def ends_run(self, step: Step) -> bool:
        if isinstance(step, Replacement):
            fusion = self._fusions[id(step)]
            return fusion.name in OF_WHOLE_MODELS or (self._is_unsure(step) and not fusion.excerpt)
        return not (_only_reads(step) or _is_traceable(step))

    def _can_go_first(self, step: Step, run: list[Step], made: set[Node]) -> bool:
        """Reads of modules and of arguments stay in the program, and give the segment's inputs."""
        if isinstance(step, Replacement) or not made.isdisjoint(step.inputs):
            return False
        if not (step.is_dynamic and _only_reads(step)):
            return not step.is_dynamic
        owner = step.args[0]
        may_copy = step.target is operator.getitem and owner.kind is Tensor
        return not (may_copy or any(_may_change(x, owner) for x in run))

    def cut(self, steps: Sequence[Step], kept: Any, at_unsure: bool = False) -> Iterator[Step]:
        run: list[Step] = []
        made: set[Node] = set()
        for at, step in enumerate(steps):
            if self._can_go_first(step, run, made):
                yield step
            elif self._is_left_out(step, at_unsure):
                later = {*nodes_in((kept, [x.inputs for x in steps[at:]]))}
                yield from self._segment(run, later)
                yield step
                run, made = [], set()
            else:
                run.append(step)
                made.update(_made_by(step))
        yield from self._segment(run, {*nodes_in(kept)})

    def _is_left_out(self, step: Step, at_unsure: bool) -> bool:
        if isinstance(step, Node):
            return not _is_traceable(step)
        return self.ends_run(step) or (at_unsure and self._is_unsure(step))

    def _segment(self, run: list[Step], later: set[Node]) -> Iterator[Step]:
        if sum(map(_cost_of, run)) <= _COST_OF_REPLAY:
            yield from run
            return
        made = {node: None for step in run for node in _made_by(step)}
        read = dict.fromkeys(x for step in run for x in step.inputs if x not in made)
        inputs = [x for x in read if x.target or x.role is Role.EARLY or x is self._graph.module]
        outputs = tuple(x for x in made if x in later)
        excerpts = {
            at: self._excerpt_for(x, run)
            for at, x in enumerate(inputs)
            if isinstance(x.value, nn.Module)
        }
        split = plain = function_of(inputs, run, outputs)
        if any(map(self._is_unsure, run)):
            split = function_of(inputs, [*self.cut(run, outputs, True)], outputs)
        segment = Segment(plain, split, excerpts, self._layers)
        yield Replacement(segment, tuple(inputs), outputs, [], set())

    def _excerpt_for(self, module: Node, run: list[Step]) -> Callable[[nn.Module], Any]:
        users = (self._fusions.get(id(step)) for step in run if module in step.inputs)
        return next((x.excerpt for x in users if x and x.excerpt), excerpt_of)


def _has_users_hooks(member: nn.Module) -> bool:
    tables = (y for x in member.modules() for y in (x._forward_pre_hooks, x._forward_hooks))
    hooks = (getattr(hook, "func", hook) for table in tables for hook in table.values())
    return any(home_of(hook).partition(".")[0] not in _LIBRARIES for hook in hooks)


def guard_hooks(graph: Graph) -> bool:
    """Whether it calls a hook that may change a later member, when it cannot turn back any more.

    The answer becomes a guard.
    """
    callees = (x.target for x in graph.nodes if x.role is Role.OPAQUE and type(x.target) is Node)
    members = [x for x in callees if isinstance(x.value, nn.Module)]
    guards = {Node(_has_users_hooks, (x,)): _has_users_hooks(x.value) for x in members}
    graph.nodes += guards
    graph.guards |= guards
    return any(guards.values())


def segmented_program(match: Match, original: Callable[..., Any], layers: int) -> Program:
    """For the recording of a whole layer, which it changes. So many `layers` will share it."""
    graph, replacements = match.graph, [x.replacement for x in match.fusions]
    for node, function in filter(None, (x.look_up for x in match.fusions)):
        node.role, node.value, graph.guards[node] = Role.STATE, function, function
    cutter = _Cutter(graph, match.fusions, layers)
    # Until unknown code has run, the guards' reads still hold.
    for step in scheduled(graph, replacements):
        if cutter.ends_run(step):
            break
        if isinstance(step, Node):
            step.epoch = 0
    return program_of(graph, replacements, original, lambda x: [*cutter.cut(x, graph.result)])
