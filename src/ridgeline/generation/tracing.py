"""Runs the model's own forward for one token, and notes what it does to tensors.

The kernelized layers run, so norms, RoPE, gates and attention each show as one call. Python's side
of the forward is not noted, so it must not depend on what changes from token to token: a read of a
tensor's values, or of the text's length, ends the trace.
"""

import inspect
import operator
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..arrays.interception import TRACERS
from ..arrays.library import autocast_dtype
from ..arrays.routine import Routine
from ..blocks import product_dtype
from ..blocks.attention import attend
from ..blocks.masks import LazyMask
from ..blocks.projections import adapted
from ..integrations.generation import cache_name, stranger_in, window_of
from ..recording.garbage import uncollected
from ..recording.graph import Node, Role
from .graph import in_order, name_of, result_of, tensors_in, with_tensors, written
from .kernels import attention
from .latents import Expansion

# These say nothing of a tensor's values.
_METADATA = {
    *"""__get__ __hash__ __len__ dim element_size get_device is_complex is_conj is_contiguous
    is_floating_point is_inference is_neg ndimension nelement numel result_type size storage_offset
    stride type""".split()  # noqa: SIM905
}
_UNSEALED = ("ndim", "dim", "dtype", "device")  # which do not grow with the text
_SHAPED_BY_VALUES = {
    "argwhere",
    "bincount",
    "masked_select",
    "nonzero",
    "unique",
    "unique_consecutive",
}
_WRITING_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "div")
}
_CACHED = "its cached keys and values"
_LINES_AT_ONCE = 32
_LARGE = 2**16  # elements
# What may lie between the positions and a branch, so that its answer changes at most once.
_RISING = {"add", "max", "amax"}
_COMPARISONS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}


class Refusal(Exception):
    """Why a call runs on transformers' own loop."""


class Request(NamedTuple):
    """The steps of a call."""

    device: torch.device
    counts: Tensor  # on the host: those of a `Cache` before the first
    steps: int
    is_padded: bool
    options: dict[str, Any]  # the forward's arguments, with None in place of those that change
    cache: Any  # transformers' own
    was_static: bool  # whether that stands for a static one, whose masks follow its own windows

    @property
    def items(self) -> int:
        return len(self.counts) // 2

    @property
    def first(self) -> int:
        """The furthest position of any item at the first step."""
        return int(self.counts[: self.items].max())


class Trace(NamedTuple):
    logits: Node
    tokens: Node
    positions: Node
    cache: Node
    held: dict[Node, Tensor]  # the tensors that were there before: weights and buffers
    casts: dict[Node, str]  # the operations that ran under autocast, with its dtype

    def signature(self, meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        """Equal for two traces that launch the same kernels on the same weights."""
        names: dict[Node, Any] = {
            self.tokens: (Node, "tokens"),
            self.positions: (Node, "positions"),
        }
        lines: list[Any] = []
        for node in in_order(self.logits):
            names.setdefault(node, (Node, len(names)))
            if (x := self.held.get(node)) is not None:
                lines.append(place_of(x))
            else:
                call = with_tensors((node.args, node.kwargs), names.__getitem__, Node)
                lines.append((node.target, call, self.casts.get(node)))
            if len(lines) % _LINES_AT_ONCE == 0:
                meanwhile()
        return lines


def place_of(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def is_large(x: Any) -> bool:
    """Whether one for each layer is too much to keep."""
    return isinstance(x, Tensor) and x.numel() >= _LARGE


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _is_shaped_by_values(name: str, args: Any) -> bool:
    if name in ("__getitem__", "__setitem__"):
        return any(x.dtype == torch.bool for x in tensors_in(args[1]))
    repeats = name == "repeat_interleave" and isinstance(args[:2][-1], Tensor)
    return name in _SHAPED_BY_VALUES or repeats or (name == "where" and len(args) == 1)


class _Length:
    """Stands for the number of tokens so far. Any use of it raises."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Refusal("the model's code depends on the length of the text")

    __bool__ = __index__ = __int__ = __eq__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = _refuse


class CacheStandIn:
    """The keys that it returns are only for attention to read."""

    is_compileable = False

    def __init__(self, real: Any, tracer: Any = None) -> None:
        self._tracer, self.is_sliding = tracer, real.is_sliding
        self.measured: set[int] = set()  # the layers whose length a mask takes

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self._tracer.unseen(self._tracer.cached, keys, values, layer)

    def get_seq_length(self, *_: Any, **__: Any) -> _Length:
        return _Length()

    get_query_offset = get_seq_length

    def get_mask_sizes(self, _: Any, layer: int = 0) -> tuple[int, int]:
        self.measured.add(layer)
        return 1, 0

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the model asks its cache for `{name}`")


class _Tracer(TorchFunctionMode):
    def __init__(self, request: Request, meanwhile: Callable[[], None]) -> None:
        super().__init__()
        self.request, self.is_padded, self._meanwhile = request, request.is_padded, meanwhile
        self._first = request.first
        self.nodes: dict[int, Node] = {}  # by the id of a tensor that is alive
        self.held: dict[Node, Tensor] = {}
        self.state: set[int] = set()  # the memory of those, and of the inputs
        self.fresh: set[int] = set()  # the memory that `torch.empty` has given
        self.watched: list[Any] = []  # the tensors that no node keeps alive
        self.casts: dict[Node, str] = {}
        self.sealed: dict[int, tuple[Tensor, str]] = {}  # with what it is
        self.updates: dict[int, tuple[Any, ...]] = {}  # by the id of the keys that were returned
        self.layers: set[int] = set()
        self.expansion: Expansion | None = None  # of the layer that has just been updated
        self.overwritten: dict[int, set[Node]] = {}  # by memory: the nodes that still stand for it
        self.refusal: str | None = None  # in case the model's code catches the exception
        self.cache = Node(None, role=Role.EARLY)
        shape, device = (request.items, 1), request.device
        tokens, positions = (torch.zeros(shape, dtype=torch.int64, device=device) for _ in range(2))
        self.tokens, self.positions = map(self._input, (tokens, positions + self._first))
        self.varying = {self.tokens, self.positions, self.cache}  # and some that follow from them
        self.mask = tokens.clone()
        self.sealed[id(self.mask)] = self.mask, "its mask"

    def _input(self, x: Tensor) -> Node:
        self.nodes[id(x)] = node = Node(None, role=Role.EARLY, value=x)
        self.state.add(_memory_of(x))
        return node

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Refusal(reason)

    def _check_callers(self) -> None:
        """A patched helper or a function in an attribute may have a state of its own."""
        if name := stranger_in(inspect.currentframe(), trace.__code__):
            self.refuse(f"the model calls `{name}`, which kernelize has not recognised")

    def node_of(self, x: Tensor) -> Node:
        if (node := self.nodes.get(id(x))) is None:
            if type(x) not in (Tensor, torch.nn.Parameter) and not x.data_ptr():
                self.refuse(f"the model computes with a {type(x).__name__}")
            self.held[node := self._input(x)] = x
        elif self.overwritten and node not in self.overwritten.get(_memory_of(x), (node,)):
            self.refuse("the model reads a tensor that it has changed through another view")
        return node

    def _varies(self, node: Node) -> bool:
        """Whether it follows from more than the weights."""
        seen = {node}
        for x in (waiting := [node]):
            if x in self.varying:
                self.varying.add(node)
                return True
            waiting += (new := {*x.inputs} - seen)
            seen |= new
        return False

    def noted(self, function: Any, args: Any, kwargs: Any, result: Any) -> Node:
        args, kwargs = with_tensors(args, self.node_of), with_tensors(kwargs, self.node_of)
        return self._with_result(Node(function, args, kwargs, Role.PURE, result))

    def _with_result(self, node: Node) -> Node:
        result = node.value
        if isinstance(result, Tensor):
            self.nodes[id(result)] = node
            if self.overwritten and _memory_of(result) in self.overwritten:
                self.overwritten[_memory_of(result)].add(node)
            if is_large(result) and not (_memory_of(result) in self.state or self._varies(node)):
                self._let_go(node)
        elif isinstance(result, tuple | list):
            parts = (
                Node(operator.getitem, (node, at), {}, Role.PURE, x) for at, x in enumerate(result)
            )
            node.value = tuple(self._with_result(part).value for part in parts)
        return node

    def _let_go(self, node: Node) -> None:
        """Dequantised or merged weights would add up to a second model. Their shape is enough."""
        x, nodes, key = node.value, self.nodes, id(node.value)
        self.watched.append(weakref.ref(x, lambda _: nodes.pop(key, None)))
        node.value = x.new_empty(()).expand(x.shape)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        if args and (seal := self.sealed.get(id(args[0]))):
            if self.expansion and seal[1] == _CACHED:
                return self._expand(self.expansion, function, args, kwargs)
            if name == "view" and args[0] is self.mask and args[1:] == (len(self.mask), -1):
                return self.mask
            if name_of(getattr(function, "__self__", function)) in _UNSEALED:
                return function(*args)
            self.refuse(f"the model reads {seal[1]} itself")
        if name == "requires_grad_":  # no step has gradients
            return function(*args, **kwargs)
        if name in _METADATA and type(args[0]) is not LazyMask:
            result = function(*args, **kwargs)
            if isinstance(result, Tensor):
                self.noted(function, args, kwargs, result)
            return result
        self._check_callers()
        given = tensors_in(*args, *kwargs.values())
        for x in given:
            if id(x) in self.sealed or type(x) is LazyMask:
                self.refuse(f"the model reads {self.sealed.get(id(x), (x, 'its mask'))[1]} itself")
        if _is_shaped_by_values(name, args):
            self.refuse(f"the model calls `{name}`, whose result's shape depends on values")
        if name == "__bool__":
            return self._branch(self.node_of(args[0]))
        if given and _writes(function, name, kwargs):
            return self._write(function, name, args, kwargs)
        result = self._run(function, args, kwargs)
        if given and not tensors_in(result):
            self.refuse(f"the model reads a tensor's values, by `{name}`")
        return result

    def _expand(self, expansion: Expansion, function: Any, args: Any, kwargs: Any) -> Any:
        name, given = name_of(function), tensors_in(*args, *kwargs.values())
        if not expansion.allows(name, args, given):
            self.refuse(f"the model reads {_CACHED} itself")
        result = function(*args, **kwargs)
        if name_of(getattr(function, "__self__", function)) not in _UNSEALED:
            expansion.note(name, given, result)
        self.sealed |= {id(x): (x, _CACHED) for x in tensors_in(result)}
        return result

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        is_layer = function in (functional.linear, adapted) and len(args) > 1 and args[1].ndim == 2
        # A token's values do not matter. What follows from weights alone, the model may keep.
        if is_layer and self._varies(self.node_of(args[0])):
            shape = (*args[0].shape[:-1], len(args[1]))
            result = args[0].new_zeros(shape, dtype=product_dtype(args[0]))
        else:
            result = function(*args, **kwargs)
        if results := tensors_in(result):
            node = self.noted(function, args, kwargs, result)
            if name_of(function) == "empty":
                self.fresh.add(_memory_of(result))
            if cast := autocast_dtype(results[0]):
                self.casts[node] = cast
        return result

    def _write(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        listed, named = with_tensors(((function, *args), kwargs), self.node_of)
        is_first = "out" not in kwargs and args and isinstance(args[0], Tensor)
        memory = _memory_of(tensors_in(kwargs.get("out"), args, kwargs)[0])
        if memory in self.state and memory in self.fresh:  # to raise would leave it half rebuilt
            self.refusal = self.refusal or "the model makes new layers as it runs"
            return function(*args, **kwargs)
        if memory in self.state or not is_first:
            self.refuse(f"the model changes its state, by `{name}`")
        result = function(*args, **kwargs)
        self.overwritten[memory] = set()
        self._with_result(Node(written, listed, named, Role.PURE, args[0]))
        return result

    def _branch(self, node: Node) -> bool:
        """Rotary tables may change past some position, if the text stays short of it."""
        *steps, last = in_order(node)
        compare = _COMPARISONS.get(name_of(last.target).strip("_"))
        are_rising = all(
            name_of(x.target).strip("_") in _RISING and len(x.inputs) == 1 for x in steps[1:]
        )
        if not (
            compare and steps[:1] == [self.positions] and are_rising and type(last.args[1]) is int
        ):
            self.refuse("the model branches on a tensor's values")
        offset = sum(x.args[1] for x in steps[1:] if name_of(x.target).strip("_") == "add")
        final, before = self._first + self.request.steps - 1 + offset, compare(0, 1)
        if compare(final, last.args[1]) != before:
            self.refuse(f"the model changes its ways near position {last.args[1]}")
        return bool(before)

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args)

    def cached(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if layer in self.layers or keys.ndim != 4 or keys.shape[0::2] != (self.request.items, 1):
            self.refuse("the model does not cache one key a token for each layer")
        self.layers.add(layer)
        every = keys.detach(), values.detach()
        self.sealed |= {id(x): (x, _CACHED) for x in every}
        self.expansion = Expansion(*every) if keys.shape[1] == values.shape[1] == 1 else None
        self.updates[id(every[0])] = every[1], self.node_of(keys), self.node_of(values), layer
        return every

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        self._check_callers()
        del TRACERS[get_ident()]
        try:
            self.unseen(self._meanwhile)
            return self.unseen(self._attend if function is attend else self._call, function, *args)
        finally:
            TRACERS[get_ident()] = self

    def _call(self, function: Any, *args: Any) -> Any:
        if any(id(x) in self.sealed for x in tensors_in(args)):
            self.refuse(f"the model reads {_CACHED} itself")
        if isinstance(function, Routine) and any(args[at] is not None for at in function.written):
            self.refuse(f"the model has {function.title} write to a tensor")
        return self._run(function, args, {})

    def _attend(self, _: Any, q: Any, k: Any, v: Any, ranges: Any, scale: Any, *more: Any) -> Any:
        expansion, self.expansion, up = self.expansion, None, None
        if expansion and expansion.has_begun:
            if not expansion.gives(k, v):
                self.refuse(f"the model reads {_CACHED} itself")
            k, up = expansion.latents, expansion.weight
        values, *heads, layer = self.updates.pop(id(k), (None, None))
        if (
            (values is not v and up is None)
            or q.shape[2] != 1
            or (self.is_padded and not ranges.causal)
        ):
            self.refuse("the model's attention is not one over its cache")
        softcap, sinks = more
        kept = window_of(self.request.cache, layer)
        if self.request.was_static and kept != ranges.window:
            self.refuse("a static cache has other windows than the model's masks")
        windows = filter(None, (ranges.window, kept))
        softmax = layer, product_dtype(q), min(windows, default=None), scale, softcap, sinks, up
        y = q.new_zeros(len(q), 1, q.shape[1], v.shape[3], dtype=softmax[1])
        operands = {
            "heads": (self.node_of(q), *heads),
            "softmax": with_tensors(softmax, self.node_of),
        }
        step = Node(attention.attend, (self.cache,), operands, Role.PURE)
        self._with_result(Node(result_of, (step, 0, tuple(y.shape)), {}, Role.PURE, y))
        return y


def _writes(function: Any, name: str, kwargs: dict[str, Any]) -> bool:
    is_named_so = (name.endswith("_") and not name.endswith("__")) or name in _WRITING_OPERATORS
    is_asked_to = kwargs.get("inplace") or kwargs.get("out") is not None
    is_mutable = getattr(getattr(function, "_schema", None), "is_mutable", False)
    return bool(is_named_so or is_asked_to or is_mutable or name in ("__setitem__", "__set__"))


def trace(
    forward: Callable[..., Any], request: Request, meanwhile: Callable[[], None] = lambda: None
) -> Trace:
    """Raises a `Refusal` unless it stands for all of the steps. It often calls `meanwhile`."""
    tracer = _Tracer(request, meanwhile)
    cache = CacheStandIn(request.cache, tracer)
    changing = {
        "input_ids": tracer.tokens.value,
        "position_ids": tracer.positions.value,
        "attention_mask": tracer.mask,
        cache_name(): cache,
    }
    given = {name: changing.get(name, x) for name, x in request.options.items()}
    TRACERS[get_ident()] = tracer
    try:
        with uncollected(), tracer:  # or it would often go through all that the process holds
            logits = forward(**given, return_dict=True).logits[:, -1]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # if the fault is the model's own, the stock loop meets it too
        raise Refusal(tracer.refusal or str(error).partition("\n")[0]) from None
    finally:
        del TRACERS[get_ident()]
    if tracer.refusal or tracer.updates or not tracer.layers:
        raise Refusal(tracer.refusal or "the model's attention is not one over its cache")
    if not cache.measured <= tracer.layers:
        raise Refusal("the model's mask takes its length from a layer that does not run")
    nodes = tracer.node_of(logits), tracer.tokens, tracer.positions, tracer.cache
    return Trace(*nodes, tracer.held, tracer.casts)
