"""Proves that outside attention, a model treats each token alike and alone.

It steps through the recording of each layer, on a small batch whose two sizes no other axis is
likely to have. So shapes show where the tokens are, and no operation may work along them.
"""

import inspect
import math
import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations import decoders, transformers
from ..integrations.attention import is_look_up, meaning_of
from ..recording.callees import home_of, is_pointwise
from ..recording.choices import Choices
from ..recording.graph import MORE, Graph, Node, Role, apply, map_nodes
from ..recording.paths import Forward, call_of
from ..recording.program import Program, program_of, state_check
from ..recording.steps import unpacked
from .fusion import is_ordinary
from .linears import operation_for
from .masks import first_position
from .patterns import Reader, operation

BATCH = 11, 23
_SIZES = (*BATCH, math.prod(BATCH))
_LAYOUT = ("shape", "size", "ndim", "dim", "dtype", "device", "is_floating_point")
_PASSING = (isinstance, type, dict, tuple, list, unpacked)
_VIEWS = ("view", "flatten", "unflatten", "view_as", "unsqueeze")
_SIZED = ("view", "unflatten", "expand")  # they may be told the number of tokens
# The shape of the result shows whether one of these has worked along the tokens.
_BY_SHAPE = """to float type_as contiguous clone transpose permute expand t cat stack unbind mean
    sum var repeat_interleave linear matmul addmm layer_norm rms_norm""".split()  # noqa: SIM905
_IN_PLACE: dict[Any, str] = {"isub": "sub", "itruediv": "div"}
_AXIS_AT = {"softmax": 1, "split": 2, "chunk": 2, "topk": 2}  # the place of `dim`


class Mixes(Exception):
    """The message says what cannot be shown to be token-wise."""


class Sealed(Tensor):
    """An argument that is not packed, or a mask. It may be passed on, but not read."""


def sealed() -> Tensor:
    return torch.empty(0).as_subclass(Sealed)


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list | dict):
        for part in x.values() if isinstance(x, dict) else x:
            yield from _leaves(part)
    else:
        yield from (x.start, x.stop, x.step) if type(x) is slice else (x,)


def _axes(x: Any) -> list[int]:
    return [i for i, size in enumerate(x.shape) if size in _SIZES] if isinstance(x, Tensor) else []


def _has_tokens(x: Any) -> bool:
    """All of them, once, and in their order."""
    return tuple(x.shape[i] for i in _axes(x)) in (BATCH, _SIZES[2:])


def _around(x: Tensor) -> list[int]:
    """A view that keeps these keeps each token's values with that token."""
    axes = _axes(x)
    return [math.prod(n for n in x.shape[:i] if n not in _SIZES) for i in (axes[0], axes[-1])]


def _keeps_tokens(x: Tensor, index: Any) -> bool:
    """Only the last axis is cut. `[:, :4096]` would leave this batch as it is, but no other."""
    *rest, last = index = index if type(index) is tuple else (index,)
    is_whole = [y is None or y is ... or (type(y) is slice and y == slice(None)) for y in index]
    is_last = any(y is ... for y in rest) or sum(y is not None for y in index) == x.ndim
    is_cut = type(last) in (slice, int) and is_last and x.ndim - 1 not in _axes(x)
    return all(is_whole[:-1]) and (is_whole[-1] or is_cut)


def _is_tokenwise(name: Any, args: Any, kwargs: Any) -> bool:
    x = args[0] if args else None
    if name in _AXIS_AT:
        dim = args[_AXIS_AT[name]] if len(args) > _AXIS_AT[name] else kwargs.get("dim")
        return type(dim) is int and isinstance(x, Tensor) and dim % x.ndim not in _axes(x)
    if name == "getitem":
        return not _axes(x) or _keeps_tokens(x, args[1])  # type: ignore[arg-type]
    if name == "dropout":  # it would drop other values than stock's
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        return given.get("p") == 0 or given.get("training") is False
    if name == "embedding":
        given = dict(zip(("max_norm", "", "scale_grad_by_freq"), args[3:], strict=False)) | kwargs
        return given.get("max_norm") is None and not given.get("scale_grad_by_freq")
    return name in _VIEWS or name in _BY_SHAPE or is_pointwise(str(name))


def _is_plain_layer(module: nn.Module) -> bool:
    """A recording that looks into these has no opaque call, after which it would know less."""
    return type(module) in (nn.Linear, nn.Identity, nn.Dropout)


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Walk:
    """Its methods raise `Mixes`. `checks` hold for as long as the layers do what they did."""

    def __init__(self, padding: Tensor) -> None:
        self.checks: list[tuple[weakref.ref[nn.Module], Program]] = []
        self._padding, self._ranges = padding, sealed()
        self._makers, self._graphs = transformers.mask_makers(), dict[Any, list[Any]]()

    def _graph(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Graph:
        call = call_of(args, kwargs)
        known = self._graphs.setdefault((forward, call), [])
        found = next((x for x in known if x[1](module, args, kwargs, True) is None), None)
        if found is None:
            recorded = Forward(inspect.unwrap(forward), module, call)
            pure = transformers.pure_callees()
            first = Choices(lambda _: (), _is_plain_layer, None, pure, operation_for)
            for path in recorded.paths(first):
                if program_of(path.graph, (), _nothing)(module, args, kwargs, True) is None:
                    break
            graph = recorded.proven(path.choices)
            for node in graph.nodes:  # settings that the rules look at
                if node.role is Role.PURE and operation(node) in (*_AXIS_AT, "dropout"):
                    for x in node.inputs:
                        graph.pinned(x)
            known.append(found := (graph, program_of(graph, (), _nothing), state_check(graph)))
        graph, holds, check = found
        self.checks.append((weakref.ref(module), check))
        if graph.refusal or holds(module, args, kwargs, True) is not None:
            raise Mixes(f"{type(module).__name__} {graph.refusal or 'has too many branches'}")
        return graph

    def check_counting(self, model: nn.Module, kwargs: Any) -> None:
        """That with no positions, it counts from 0 and does nothing else."""
        reader = Reader(self._graph(type(model).forward, model, (), kwargs))
        given = [x.kwargs["position_ids"] for x in reader.graph.nodes if "position_ids" in x.kwargs]
        starts = {reader.value(first_position(reader, x)) for x in given}
        if starts != {0} or len([*reader.find("arange")]) != 1:
            raise Mixes(f"{type(model).__name__} has its own way to count positions")

    def check_takes_a_mask(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """That without the one among these arguments, it runs the same operations."""

        def dropped(x: Any) -> Any:
            return None if x is self._padding or x is self._ranges else x

        bare = tuple(map(dropped, args)), {name: dropped(x) for name, x in kwargs.items()}
        graphs = (self._graph(type(module).forward, module, *x) for x in ((args, kwargs), bare))
        first, second = ([x.name for x in graph.nodes if x.is_dynamic] for graph in graphs)
        if first != second:
            raise Mixes(f"{type(module).__name__} does something else with no mask")

    def call(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if decoders.is_tokenwise(module):
            return self._checked(module(*args, **kwargs), type(module).__name__)
        result = self._run(type(module).forward, module, args, kwargs)
        if any(x is self._ranges for x in (*args, *kwargs.values())):  # None, with no padding
            self.check_takes_a_mask(module, args, kwargs)
        return result

    def _run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not decoders.has_only_their_decorators(forward):
            raise Mixes(f"the forward of {type(module).__name__} has a decorator")
        graph = self._graph(forward, module, args, kwargs)
        values = {graph.module: module, graph.args: args, graph.kwargs: kwargs}

        def value_of(node: Node) -> Any:
            return values.get(node, node.value)

        for node in graph.nodes:
            target, given, named = map_nodes((node.target, node.args, node.kwargs), value_of)
            for spread in (x for x in (named, *given) if type(x) is dict and MORE in x):
                spread.update(spread.pop(MORE).node)
            if node.role is Role.STATE:
                values[node] = apply(target, given, named)
            else:
                values[node] = self._step(node, target, given, named, type(module).__name__)
        return map_nodes(graph.result, value_of)

    def _checked(self, result: Any, what: str) -> Any:
        if not all(_has_tokens(x) for x in _leaves(result) if isinstance(x, Tensor)):
            raise Mixes(f"{what} works along the tokens")
        return result

    def _step(self, node: Node, target: Any, args: Any, kwargs: Any, owner: str) -> Any:
        if isinstance(target, nn.Module):
            return self.call(target, args, kwargs)
        what, name = f"`{node.name}` in {owner}", operation(node)
        name = _IN_PLACE.get(name, name)
        if inspect.isfunction(target):
            if target in (nn.Embedding.forward, nn.Linear.forward):  # by `super()`
                return self._run(target, args[0], args[1:], kwargs)
            if target in self._makers and kwargs.get("attention_mask") is self._padding:
                return self._ranges
            if meaning_of(target) and any(x is self._ranges for x in _leaves((args[4:], kwargs))):
                q, _, v = self._checked(args[1:4], what)
                return q.new_zeros(*BATCH, q.shape[1], v.shape[3]), sealed()
        first: Any = args[0] if args else None
        is_item = target is operator.getitem or name == "getitem"
        is_passing = any(target is x for x in _PASSING) or decoders.is_output(target)
        if is_look_up(target) or (is_passing and not (target is unpacked and _axes(first))):
            return apply(target, args, kwargs)
        given = [*_leaves((args[is_item and not isinstance(first, Tensor) :], kwargs))]
        tensors = [x for x in given if isinstance(x, Tensor)]
        is_counting = name not in _SIZED and any(type(x) is int and x in _SIZES for x in given)
        if node.role is Role.OPAQUE or is_counting or not all(map(is_ordinary, tensors)):
            raise Mixes(f"{what} may depend on other tokens, or on how many there are")
        is_layout = (args[1] if target is getattr else target) in _LAYOUT
        if is_layout or not (tensors or home_of(target).startswith("torch")):
            return apply(target, args, kwargs)
        is_stateful = node.role is Role.IN_PLACE and not _axes(first)
        if is_stateful or not _is_tokenwise(name, args, kwargs):
            raise Mixes(f"{what} is random, or may work along the tokens")
        result = apply(target, args, kwargs)
        if any(map(_axes, (*tensors, result))):
            self._checked(result, what)
            is_view = name in _VIEWS or name == "expand"
            if is_view and not (
                _axes(first) and (name == "expand" or _around(first) == _around(result))
            ):
                raise Mixes(f"{what} works along the tokens")
        return result
