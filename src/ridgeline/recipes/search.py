"""Records a forward, and picks the fusions for each of its paths."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..integrations.transformers import pure_callees
from ..recording.callees import PRODUCTS
from ..recording.choices import Choices
from ..recording.effects import endangered
from ..recording.graph import Graph, Node, Role, ancestors
from ..recording.paths import Forward
from ..recording.rewriting import scheduled
from .attention import attentions, is_known_function
from .experts import experts
from .fusion import LAYER_NAMES, LINEAR_LOSS, MLPS, NORMS, PADDING, RESIDUAL, Fusion
from .linears import operation_for, parts_of, projection
from .loss import losses
from .masks import masks
from .mlps import mlps
from .norms import around_residual, first_stranger, norms
from .padding import paddings
from .patterns import VIEWS, Reader, bound, operation
from .rope import rotations

# The names that may be fused in a member, or None if a call of it does more than its forward.
Access = Callable[[nn.Module], tuple[str, ...] | None]

_MOST_PARTS = 8  # of a member that is worth a look inside, such as an MLP
_MOST_STRANGERS = 12  # in what still resembles an MLP
_NATIVE = ("rms_norm", "layer_norm")
_STATISTICS = ("mean", "sum", "var", "std", "norm", "amax", *_NATIVE)
_SCALINGS = ("rsqrt", "sqrt", "div", "pow", *_NATIVE)
# With one of these, a layer is more than a norm or an MLP.
_MIXING = ("softmax", "scaled_dot_product_attention", "bmm", "einsum", "conv1d")


class Match(NamedTuple):
    """One path through a forward."""

    graph: Graph
    fusions: list[Fusion]
    names: tuple[str, ...] = ()  # of what the layer itself computes, the largest first
    near_miss: str | None = None  # how it differs from the norm or the MLP that it resembles


def _is_small(module: nn.Module) -> bool:
    return not [*islice(parts_of(module), _MOST_PARTS, _MOST_PARTS + 1)]


def _candidates(reader: Reader) -> list[Fusion]:
    """Of two that share an operation, the first is taken."""
    alone = norms(reader)
    # It may give a sum another operand, so it comes before the MLPs that take that sum in.
    summed = [x for norm in alone if (x := around_residual(reader, norm))]
    return [
        *(fused := losses(reader)),
        *paddings(reader, fused),
        *rotations(reader, alone),
        *mlps(reader),
        *summed,
        *alone,
        *attentions(reader),
        *masks(reader),
    ]


class Search(NamedTuple):
    access: Access
    names: Collection[str] = LAYER_NAMES  # that the layer itself may fuse
    training: bool | None = None  # to pretend that every module is in this mode
    is_whole: bool = False  # to look into all members, and take their own fusions too

    def matches(self, forward: Forward) -> Iterator[Match]:
        first = Choices(self.access, _is_small, self.training, pure_callees(), operation_for)
        if self.is_whole:
            # transformers asks for a signature on the way into an encoder's MLP.
            more: Any = {"only_reads": is_known_function, "calculations": (inspect.signature,)}
            first = replace(first, opens=lambda _: True, **more)
        for graph, choices in forward.paths(first):
            try:
                match = self._narrowed(forward, graph, choices)
                list(scheduled(match.graph, [x.replacement for x in match.fusions]))
                if match.fusions and (name := endangered(match.graph)):
                    graph.refusal = f"calls code that may change `{name}`, which it then reads"
                    match = Match(graph, [])
            except Exception as error:  # on code that no recipe foresaw; it runs as it is
                graph.refusal = f"could not be read ({type(error).__name__}: {error})"
                match = Match(graph, [])
            yield match

    def _narrowed(self, forward: Forward, graph: Graph, choices: Choices) -> Match:
        """`graph` looks into all small members. The result does only where a fusion spans them."""
        if self.is_whole:
            return self._match(forward.proven(choices), forward.module)
        match = wide = self._match(graph, forward.module)
        opened = _spanned(wide.fusions)
        while wide.fusions:
            proven = forward.proven(replace(choices, opens={*opened, *graph.closed}.__contains__))
            match = self._match(proven, forward.module)
            # A leaf that computes more than a fusion takes, as a quantised Linear does, is called.
            odd = {x.scopes[-1] for x in _left_over(match) if x.scopes}
            if not (leaves := {x for x in odd if not [*x.children()]} & opened):
                break
            opened -= leaves
        return _judged(match, wide)

    def _may_fuse(self, fusion: Fusion) -> bool:
        names = self.access(fusion.scopes[-1]) if fusion.scopes else self.names
        return fusion.name in (names or ()) and all(map(self._may_fuse, fusion.parts))

    def _match(self, graph: Graph, module: nn.Module) -> Match:
        if graph.refusal:
            return Match(graph, [])
        reader = Reader(graph)
        fusions: list[Fusion] = []
        taken: set[Node] = set()
        mixtures, near_miss = experts(reader, self.access)
        for found in filter(self._may_fuse, [*mixtures, *_candidates(reader)]):
            if found.name in (LINEAR_LOSS, PADDING) and not self._is_training(graph, module):
                continue
            if taken.isdisjoint(found.replacement.removed):
                fusions.append(found)
                taken |= found.replacement.removed
        opened = _spanned(fusions)
        fusions = [x for x in fusions if self.is_whole or opened.issuperset(x.scopes)]
        own = {y.name for x in fusions for y in (x, *x.parts) if not y.scopes}
        return Match(graph, fusions, tuple(x for x in LAYER_NAMES if x in own), near_miss)

    def _is_training(self, graph: Graph, module: nn.Module) -> bool:
        """In evaluation the logits are what people want, so they are not left to be made later."""
        if self.training is not None:
            return self.training
        graph.nodes.insert(
            0, node := Node(getattr, (graph.module, "training"), value=module.training)
        )
        return bool(graph.pinned(node))


def _spanned(fusions: list[Fusion]) -> set[nn.Module]:
    """The members that the layer's own fusions reach into, and those that theirs do in turn."""
    opened: set[nn.Module] = set()
    for fusion in sorted(fusions, key=lambda x: len(x.scopes)):
        if opened.issuperset(fusion.scopes):
            opened.update(x for node in fusion.replacement.nodes for x in node.scopes)
    if any(x.name == RESIDUAL and not x.scopes for x in fusions):
        # A norm that is called as a module cannot tell who may write to its input, and copies it.
        opened.update(x.scopes[0] for x in fusions if x.name in NORMS and len(x.scopes) == 1)
    return opened


def _left_over(match: Match) -> list[Node]:
    """What computes something, and is in no fusion."""
    reader = Reader(match.graph)
    fused = {node for fusion in match.fusions for node in fusion.replacement.nodes}
    return [
        node
        for node in match.graph.nodes
        if operation(node) not in (None, "getattr", "unpacked", "t", *VIEWS)
        and node.kind is not tuple
        and node not in fused
        and not reader.cast(node)
        and not (projection(reader, node) and not node.scopes)
    ]


def _stranger_in_mlp(wide: Match) -> Node | None:
    """Where there are two or three projections, and nothing but elementwise code between."""
    reader, nodes = Reader(wide.graph), wide.graph.nodes
    products = [index for index, node in enumerate(nodes) if operation(node) in PRODUCTS]
    is_mixing = any(x.role is Role.OPAQUE or operation(x) in _STATISTICS for x in nodes)
    if not 2 <= len(products) <= 3 or is_mixing or any(reader.find(*_MIXING)):
        return None
    between = nodes[products[0] : products[-1]]
    strangers = [x for x in _left_over(wide) if x in between and not projection(reader, x)]
    return strangers[0] if 0 < len(strangers) <= _MOST_STRANGERS else None


def _is_a_multiplier(node: Node) -> bool:
    """A product with one of the module's settings."""
    given = bound(node, "mul", "input", "other") or ()
    return any(type(x) is Node and type(x.value) in (int, float) for x in given)


def _judged(match: Match, wide: Match) -> Match:
    """A layer that is nothing but a norm or an MLP is fused as a whole, or not at all."""
    graph = match.graph
    used = ancestors([node for node in graph.nodes if node.is_dynamic])
    inputs = [x for x in used if x.role is Role.EARLY and x.kind is Tensor]
    if graph.refusal or len(inputs) != 1 or not {*NORMS, *MLPS}.issuperset(match.names):
        return match
    reader, is_mlp = Reader(graph), {*MLPS} & {*match.names}
    stranger = next((x for x in _left_over(match) if not (is_mlp and _is_a_multiplier(x))), None)
    is_alone = not any(x.role is Role.OPAQUE or x.scopes for x in graph.nodes)
    if any(reader.find(*_MIXING)):
        return match
    if match.names:
        kind = "a norm" if match.names[0] in NORMS else "an MLP"
    elif is_alone and any(reader.find(*_STATISTICS)) and any(reader.find(*_SCALINGS)):
        kind, stranger = "a norm", first_stranger(reader, inputs[0]) or stranger
    else:
        kind, stranger = "an MLP", _stranger_in_mlp(wide)
    if not stranger:
        return match
    where = f" in {type(stranger.scopes[-1]).__name__}" if stranger.scopes else ""
    return Match(graph, [], (), f"it differs from {kind} at `{operation(stranger)}`{where}")
