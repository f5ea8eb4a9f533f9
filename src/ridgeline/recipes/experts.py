"""Routed experts behind transformers' interface. The gate is recorded, and the whole probed."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arrays.library import autocast_dtype
from ..blocks import product_dtype
from ..blocks.experts import Experts, mixture, pays_to_mix
from ..integrations import experts as interface
from ..ops.mixture.gate import ACTIVATIONS as GATE_ACTIVATIONS
from ..ops.mixture.gate import Gate
from ..ops.mixture.routing import MOST_EXPERTS
from ..recording.choices import Choices
from ..recording.graph import Graph, Node, Role, constant, map_nodes
from ..recording.paths import Forward
from ..recording.rewriting import Replacement
from .algebra import ACTIVATIONS, Differs, Formula, Sum, as_sum
from .fusion import EXPERTS, Draw, Fusion, Sample, fit, is_ordinary
from .patterns import Reader, bound

Access = Callable[[nn.Module], tuple[str, ...] | None]

# At these sizes the probe compiles the kernels that a step will run.
_PROBED_TOKENS, _PROBED_EXPERTS, _PROBED_CHOICES = 64, 4, 2
_PROBED_WIDTH, _PROBED_INNER = 256, 48


class Layout(NamedTuple):
    gate: Gate
    has_bias: bool
    is_transposed: bool

    @property
    def names(self) -> tuple[str, ...]:
        return interface.WEIGHTS[: 4 if self.has_bias else 2]

    def experts(self, first: Tensor, second: Tensor, *biases: Tensor) -> Experts:
        if self.is_transposed:
            first, second = first.mT, second.mT
        return Experts(first, second, *(biases or (None, None)), self.gate)  # type: ignore[call-arg]


# Running


def _held_by(module: nn.Module, layout: Layout) -> Experts | None:
    """They are read on each call: an adapter on the experts makes them anew."""
    if interface.computes_on_each_read(module):
        return None
    try:  # given a default, torch.compile would run a parametrization and so break its own guard
        held: list[Any] = [getattr(module, name) for name in layout.names]
    except AttributeError:
        return None
    if not all(is_ordinary(x) for x in held) or not fit(*held):
        return None
    if [x.ndim for x in held] != [3, 3, 2, 2][: len(held)]:
        return None
    found = layout.experts(*held)
    count, hidden, inner = found.down_weight.shape
    shapes = (count, 2 * inner, hidden), (count, hidden, inner), (count, 2 * inner), (count, hidden)
    if any(x is not None and x.shape != y for x, y in zip(found[:4], shapes, strict=True)):
        return None
    return (
        found if 0 < count <= MOST_EXPERTS and count == getattr(module, "num_experts", 0) else None
    )


class _Excerpt(NamedTuple):
    """Stands for the module in `run_experts`."""

    experts: Experts | None
    training: bool


def _excerpt_of(layout: Layout, module: nn.Module) -> _Excerpt:
    return _Excerpt(_held_by(module, layout), module.training)


def run_experts(module: Any, layout: Layout, functions: Any, *given: Any) -> Any:
    """`functions` are the one that was looked up for this call, and the one that was recognised."""
    x, ids, weights = given
    if functions[0] is not functions[1] or not all(is_ordinary(y) for y in given):
        return None
    if not fit(x, weights) or ids.dtype not in (torch.int32, torch.int64):
        return None
    experts, is_training = module if type(module) is _Excerpt else _excerpt_of(layout, module)
    if not experts or ids.ndim != 2 or weights.shape != ids.shape:
        return None
    if x.shape != (ids.shape[0], experts.down_weight.shape[1]):
        return None
    is_alike = all(y is None or y.dtype is x.dtype for y in experts[:4])
    pays = pays_to_mix(experts, ids, product_dtype(x), is_training)
    return (
        (mixture(x, experts, ids, weights),) if pays and (is_alike or autocast_dtype(x)) else None
    )


def _run_ours(_: Any, layout: Layout, x: Any, ids: Any, weights: Any, *held: Any) -> Any:
    return (mixture(x, layout.experts(*held), ids, weights),)


def _run_theirs(
    function: Any, module: nn.Module, x: Any, ids: Any, weights: Any, *held: Any
) -> Any:
    return function(interface.with_weights(module, held), x, ids, weights)


# Recognising


def _clamped(reader: Reader, x: Node) -> tuple[Node, Any]:
    """`x` after any clamp, and the bounds."""
    users = reader.tensor_users(x)
    if len(users) == 1 and (given := bound(users[0], "clamp", "input", min=None, max=None)):
        return users[0], reader.value((given[1], given[2]))  # type: ignore[return-value]
    return x, (None, None)


def _numbers(found: Sum, up: Node) -> tuple[float, float]:
    """The gate's scale and the other half's offset, if it is a gate at all."""
    inner = (x[1].terms for x in found.factors() if type(x) is tuple and x[0] == "sigmoid")
    scale = next((scale for terms in inner for _, scale in terms), 1)
    with_up = sum(scale for product, scale in found.terms if (up, 1) in product)
    return float(scale), sum(x for product, x in found.terms if (up, 1) not in product) / with_up


def _gate_of(reader: Reader, result: Node) -> Gate | None:
    for first, second in permutations(reader.find("getitem"), 2):
        halves = reader.halves(first, second)
        if not halves or halves.whole.role is not Role.EARLY or halves.width:
            continue
        (gate, bounds), (up, of_up) = _clamped(reader, first), _clamped(reader, second)
        limit: Any = bounds[1] if type(bounds) is tuple else None
        is_number = type(limit) in (int, float) and 0 < limit < math.inf
        if (bounds, of_up) != (
            ((None, limit), (-limit, limit)) if is_number else ((None, None),) * 2
        ):
            return None
        try:
            found = (formula := Formula(reader, gate, up)).of(result)
            scale, offset = _numbers(found, up)
            for name in GATE_ACTIVATIONS if scale > 0 and formula.dtype(result) else ():
                expected = ACTIVATIONS[name](as_sum(gate) * scale) * (as_sum(up) + offset)
                if (expected * (1 / scale)).rounded() == found.rounded():
                    return Gate(name, halves.is_interleaved, limit and float(limit), scale, offset)
        except (Differs, ZeroDivisionError):
            return None
    return None


def _layout_of(module: nn.Module, access: Access) -> tuple[Layout | None, Graph]:
    """And the recording, whose guards say for how long that holds."""
    forward = Forward(interface.gate_and_layout, module, ((), (Tensor,)))
    graph = forward.proven(Choices(access, lambda _: True))
    if graph.refusal or any(x.role not in (Role.STATE, Role.PURE) for x in graph.nodes[1:]):
        return None, graph
    result, has_gate, *flags = graph.result
    is_known = has_gate is True and all(type(x) is bool for x in flags)
    gate = _gate_of(Reader(graph), result) if is_known else None
    return gate and Layout(gate, *flags), graph


def _is_class_of_owner(node: Node, module: Node) -> bool:
    """Of `type(module.method.__self__)`. Another guard says that this owner is the module."""
    owner = node.args[0] if node.target is type else module
    return owner.args[1:] == ("__self__",) and owner.value is module.value


def _take_guards(graph: Graph, other: Graph, module: Node, first: Node) -> None:
    """Of another recording, on that module. They are read before the step `first`."""
    reads = [x for x in other.nodes if x.role is Role.STATE]
    for node in reads:
        node.args = map_nodes(node.args, lambda x: module if x is other.module else x, expand=False)
        node.epoch = first.epoch
    at = graph.nodes.index(first)
    graph.nodes[at:at] = reads
    # Under an adapter on its weights, the module has a new class in each call.
    kept = (x for x in other.guards if x.role is Role.STATE and not _is_class_of_owner(x, module))
    graph.guards |= {x: other.guards[x] for x in kept}
    graph.eager_guards |= other.eager_guards
    graph.functions += other.functions


def _probed(module: Node, layout: Layout, function: Any) -> tuple[Replacement, Any]:
    """The block beside `function`, on small weights of the probe's own; and its samples."""
    x, ids, weights = Node(None, role=Role.EARLY), Node(None, role=Role.EARLY), Node(None)
    held = [Node(getattr, (module, name)) for name in layout.names]
    theirs = Node(_run_theirs, (constant(function), module, x, ids, weights, *held), role=Role.PURE)

    def samples(draw: Draw) -> Iterator[Sample]:
        # Large enough for a clamp to show, and small enough for float16.
        sample = {x: draw((_PROBED_TOKENS, _PROBED_WIDTH), (1, 8)).round()}
        shares, chosen = draw((len(sample[x]), _PROBED_EXPERTS)).sigmoid().topk(_PROBED_CHOICES)
        sample |= {ids: chosen, weights: shares}
        shapes = (2 * _PROBED_INNER, _PROBED_WIDTH), (_PROBED_WIDTH, _PROBED_INNER)
        for node, shape in zip(held, shapes, strict=False):
            own = shape[::-1] if layout.is_transposed else shape
            sample[node] = draw((_PROBED_EXPERTS, *own), (shape[1] ** -0.5,) * 2)
        for node, shape in zip(held[2:], shapes, strict=False):
            sample[node] = draw((_PROBED_EXPERTS, shape[0]))
        # The gate's argument is then exact, so rounding cannot move it across a clamp.
        yield sample | {node: (4 * sample[node]).round() / 4 for node in held[::2]}

    operands = function, layout, x, ids, weights, *held
    return Replacement(_run_ours, operands, (theirs,), [theirs], {theirs}), samples


def _arguments(call: Node, *functions: Any) -> list[Any] | None:
    """The layer, the tokens, the ids and their weights."""
    for function in functions:
        try:
            given = [
                *inspect.signature(function).bind(*call.args, **call.kwargs).arguments.values()
            ]
        except TypeError:
            continue
        return given if len(given) == 4 and all(type(x) is Node for x in given) else None
    return None


def experts(reader: Reader, access: Access) -> tuple[list[Fusion], str | None]:
    """The fusion, or else how a layer of experts differs from those that have one."""
    graph, fusions = reader.graph, []
    for call in [x for x in graph.nodes if type(x.target) is Node and x.role is Role.OPAQUE]:
        look_up = getattr(call.target.target, "value", None)
        if not (interface.is_look_up(look_up) and reader.is_handed_its_module(call)):
            continue
        module = call.args[0]
        functions, name, loop = map_nodes(call.target.args, lambda x: x.value)
        chosen = functions.get(name, loop)
        layout, recording = _layout_of(module.value, access)
        _take_guards(graph, recording, module, call.target)
        if not (function := interface.stand_in_for(module.value, chosen, loop)):
            name = getattr(chosen, "__name__", name)
            return [], f"its experts run `{name}`, which may compute something else"
        if not (layout and (given := _arguments(call, chosen, loop))):
            graph.closed += recording.closed
            return [], None if recording.closed else "its experts have no gate that `moe` computes"
        operands = given[0], layout, (call.target, constant(chosen)), *given[1:]
        probed, samples = _probed(module, layout, function)
        found = Replacement(run_experts, operands, (call,), [call], {call})
        more: Any = {"look_up": (call.target, chosen), "excerpt": partial(_excerpt_of, layout)}
        fusions.append(Fusion(EXPERTS, found, samples, probed=probed, **more))
    return fusions, None
