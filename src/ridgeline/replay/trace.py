"""Traces a segment's forward and backward on stand-ins for its inputs, and writes both out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..arrays.plan import span_of
from ..recording.graph import Node, Role, nodes_in
from ..recording.program import Function, function_of
from .graphs import Graphed, Lane
from .leaves import Untraceable, filled, flatten, outline_of
from .modes import Casts, casting, casts_now, settings_now
from .staging import Bundle, is_as_allocated
from .steps import base_of, needed
from .tape import Place, Tape, storage_of


@dataclass(eq=False)
class Trace:
    body: Function  # what was traced
    inputs: Any  # their outline
    outputs: Any
    passed: dict[int, int]  # the outputs that are inputs
    casts: Casts
    generator: torch.Generator | None  # if the forward draws from it
    # From the inputs' tensors to the other outputs', and to those that are saved.
    forward: Function = field(init=False)
    backward: Function | None = None  # from the saved tensors and the incoming gradients
    saved: Sequence[Place] = ()
    bundle: Bundle = field(default_factory=lambda: Bundle(()))  # of the first that are saved
    incoming: Sequence[Place | None] = ()  # None for an output that takes no gradient
    unused: Sequence[int] = ()  # the inputs that could take a gradient, and get none
    optional: Sequence[int] = ()  # the weights that get a gradient from only some outputs
    settings: list[Any] = field(default_factory=settings_now)
    is_deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    is_retired: bool = False  # since a backward had to do without it


def _stand_in(x: Tensor) -> Tensor:
    """The same elements, in a storage that no other input shares, and outside autograd's graph."""
    if x.is_complex() or x.is_neg() or (x.is_inference() and torch.is_grad_enabled()):
        raise Untraceable("an input is no ordinary real tensor")
    start, size = int(x.storage_offset()) * x.itemsize, len(span_of(x.shape, x.stride()))
    storage = x.untyped_storage()[start : start + size * x.itemsize]
    twin = torch.empty(0, dtype=x.dtype, device=x.device).set_(storage, 0, x.shape, x.stride())
    return twin.requires_grad_(x.requires_grad)


def _pack(inputs: list[Tensor], kept: set[int], x: Tensor) -> tuple[Tensor, int]:
    kept.update(at for at, given in enumerate(inputs) if given is x)
    return x.detach(), x._version


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Under hooks, which hide a trace from any checkpoint, autograd does not check this itself."""
    if packed[0]._version != packed[1]:
        raise Untraceable("it overwrites what its backward needs")
    return packed[0]


def _check_apart(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """A node's outputs are no views to autograd, which would then miss a write through one."""
    bases = [id(x if x._base is None else x._base) for x in (*outputs, *inputs)]
    if len({*bases}) < len(bases):
        raise Untraceable("an output is a view of an input or of another output")


def _edges_below(y: Tensor) -> set[Any]:
    waiting, found = [y.grad_fn], set[Any]()
    while waiting:
        edges = {x for x in getattr(waiting.pop(), "next_functions", ()) if x[0]} - found
        found |= edges
        waiting += [node for node, _ in edges]
    return found


def _optional(outputs: list[Tensor], inputs: list[Tensor], originals: list[Tensor]) -> list[int]:
    """It raises if one node for all outputs would change what autograd does around it."""
    ys = [y for y in outputs if y.requires_grad]
    below = [*map(_edges_below, ys)]
    some, every = set.union(*below), set.intersection(*below)
    if any((y.grad_fn, y.output_nr) in some for y in ys):  # its hooks would miss that part
        raise Untraceable("an output is computed from another")
    leaves = {id(getattr(node, "variable", None)) for node, _ in some - every}
    found = [at for at, x in enumerate(inputs) if id(x) in leaves]
    if not every or any(type(originals[at]) is not Parameter for at in found):
        raise Untraceable("its outputs may each have a backward of their own")
    return found


def _output_nodes(tape: Tape, outputs: list[Tensor], inputs: list[Tensor]) -> list[Node]:
    nodes, taken = [], {*map(storage_of, inputs)}
    for y in outputs:
        buffer = tape.buffers.get(storage := storage_of(y))
        is_own = buffer is not None and storage not in taken and buffer.place == Place.of(y)
        nodes.append(tape.node_of(y) if is_own else tape.alias_of(y))
        taken.add(storage)
    return nodes


def _gradient_nodes(tape: Tape, dxs: list[Any]) -> list[Node | None]:
    """A weight keeps as its `grad` a tensor that nothing else holds, and our views hold no base.

    So of two dense ones that share elements, and are not the very same, one is copied.
    """
    nodes: list[Node | None] = []
    taken: list[tuple[Any, Place]] = []
    for dx in dxs:
        if dx is not None and dx.numel() == len(span_of(dx.shape, dx.stride())):
            storage, place = storage_of(dx), Place.of(dx)
            if any(x == storage and y != place and y.overlaps(place) for x, y in taken):
                with tape:
                    dx = dx.clone()
            taken.append((storage_of(dx), Place.of(dx)))
        nodes.append(None if dx is None else tape.node_of(dx))
    return nodes


def _written(
    tape: Tape,
    parameters: list[Node],
    steps: list[Node],
    results: Any,
    weights: set[Node],
    bundled: list[Node],
) -> Function:
    with torch.no_grad():
        steps = tape.casts.folded(steps, results)
    plain = function_of(parameters, steps, results)
    if bundled and bundled[0] in parameters:
        plain = partial(_opening, Bundle([*map(tape.places().__getitem__, bundled)]), plain)
    if not (tape.can_be_captured and Lane.serves(tape.device)):
        return plain
    graphed = Graphed(plain, parameters, steps, results, weights, tape, bundled)
    return graphed if graphed.pays else plain


def _opening(bundle: Bundle, function: Function, given: list[Any]) -> Any:
    return function(bundle.open_in(given))


def _add_backward(
    found: Trace,
    tape: Tape,
    outputs: list[Tensor],
    inputs: list[Tensor],
    weights: set[Node],
    visible: list[Node],
) -> Any:
    """Returns the nodes of the forward's buffers that it reads. Code outside holds `visible`."""
    earlier = tape.places()
    dys = [torch.zeros_like(y) if y.requires_grad else None for y in outputs]
    ys, given = [y for y in outputs if y.requires_grad], [dy for dy in dys if dy is not None]
    incoming, tracked = [*map(tape.given, given)], [x for x in inputs if x.requires_grad]
    with casting(()), tape:
        dxs = iter(torch.autograd.grad(ys, tracked, given, allow_unused=True))
    every = [next(dxs) if x.requires_grad else None for x in inputs]
    gradients = _gradient_nodes(tape, every)
    steps = needed(tape.cut(), gradients)
    read = nodes_in((gradients, [step.inputs for step in steps]))
    saved = [node for node in dict.fromkeys(read) if node in earlier]
    outside = {*map(base_of, nodes_in((visible, gradients)))}
    bundled = [x for x in saved if x not in outside and is_as_allocated(earlier[x])]
    bundled = bundled if len(bundled) > 1 else []
    saved = [*dict.fromkeys([*bundled, *saved])]
    parameters, results = [*saved, *incoming], (None, *gradients)
    found.backward = _written(tape, parameters, steps, results, weights, bundled)
    found.saved = [earlier[node] for node in saved]
    found.bundle = Bundle(found.saved[: len(bundled)])
    found.incoming = [None if dy is None else Place.of(dy) for dy in dys]
    found.unused = [at for at, x in enumerate(inputs) if x.requires_grad and every[at] is None]
    return saved


def _traced(body: Function, outline: Any, tensors: list[Tensor], tape: Tape) -> Trace:
    inputs, casts = [*map(_stand_in, tensors)], casts_now()
    parameters, given = [*map(tape.given, inputs)], filled(outline, inputs)
    before = [(Place.of(x), x.requires_grad) for x in inputs]
    kept: set[int] = set()  # the inputs that autograd saves themselves, and not a view of
    pack = partial(_pack, inputs, kept)
    with torch.autograd.graph.saved_tensors_hooks(pack, _unpack), casting(casts), tape:
        results = body([*given])
    if outline_of(given) != outline:
        raise Untraceable("it changes a list or a dict that it was given")
    if before != [(Place.of(x), x.requires_grad) for x in inputs]:
        raise Untraceable("it reshapes or detaches an input in place")
    every: list[Tensor] = []
    flatten(results, every, [])
    places = {id(x): at for at, x in enumerate(inputs)}
    passed = {at: places[id(y)] for at, y in enumerate(every) if id(y) in places}
    outputs = [y for y in every if id(y) not in places]
    nodes, steps, saved = _output_nodes(tape, outputs, inputs), tape.cut(), []
    found = Trace(body, outline, outline_of(results), passed, casts, tape.generator)
    weights = {x: at for at, x in enumerate(parameters) if type(tensors[at]) is Parameter}
    if any(y.requires_grad for y in outputs):
        _check_apart(outputs, inputs)
        found.optional = _optional(outputs, inputs, tensors)
        saved = _add_backward(found, tape, outputs, inputs, {*weights}, [*parameters, *nodes])
    # Such a view keeps the forward's values, if the weight's `data` is set before the backward.
    aliases = {
        x: Node(Tensor.detach, (x,), {}, Role.PURE) for x in weights if weights[x] not in kept
    }
    steps, saved = [*steps, *aliases.values()], [aliases.get(x, x) for x in saved]
    ends = nodes, saved
    bundled = saved[: len(found.bundle.places)]
    found.forward = _written(tape, parameters, needed(steps, ends), ends, {*weights}, bundled)
    return found


def trace(body: Function, inputs: Sequence[Any], tensors: list[Tensor]) -> Trace:
    """Runs `body`, and changes nothing. It raises unless the trace stands for all like calls.

    Args:
        body: It may read nothing but its inputs and PyTorch's modes.
        inputs: What `flatten` takes.
        tensors: Those that it finds there.
    """
    device = tensors[0].device
    if device.type not in ("cpu", "cuda") or any(x.device != device for x in tensors):
        raise Untraceable("its inputs are not on one CPU or GPU")
    tape = Tape(device)
    try:
        return _traced(body, outline_of([*inputs]), tensors, tape)
    finally:
        tape.undo_draws()
