"""A model's step for one token of each row: a fused trace, which a GPU replays as one graph."""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..recording.capture import CAPTURING, capturing, forked
from ..recording.graph import UNKNOWN, Node, map_nodes
from .cache import Cache
from .fusing import fuse
from .graph import in_order, name_of, viewed, written
from .kernels.attention import Softmax, attend, has_kernel
from .kernels.launching import rehearsal
from .tracing import Refusal, Trace, is_large, place_of

_LAST_STREAMS: dict[torch.device, Any] = {}
_UNWRITTEN = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_PRODUCT = re.compile("mm|mv$|matmul|linear|adapted|einsum|dot|conv")
_RANDOM = ("rand", "randn", "randint", "randperm", "normal")
# A table of positions may have no entry for the step after the last.
_NEVER_EARLY = (*_RANDOM, "embedding", "gather", "index_select", "take")


@cache
def _streams(device: torch.device, is_lasting: bool) -> tuple[Any, Any]:
    """To capture on. PyTorch frees a stream's cuBLAS workspace with any graph from it."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    """Whatever modes this call runs in, a later one has to be able to write to the buffers."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _under_autocast(device: str, dtype: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, getattr(torch, dtype), cache_enabled=False):
        return function(*args, **kwargs)


class _Line(NamedTuple):
    node: Node
    function: Callable[..., Any]
    last_read: list[Node]


def _lines(nodes: Sequence[Node], kept: Sequence[Node], trace: Trace) -> list[_Line]:
    lines, needed, device = [], {*kept}, trace.tokens.value.device.type
    made = {*nodes}
    for node in reversed(nodes):
        cast, inputs = trace.casts.get(node), {*node.inputs}
        function = partial(_under_autocast, device, cast, node.target) if cast else node.target
        lines.append(_Line(node, function, [*(inputs & made) - needed]))
        needed |= inputs
    return lines[::-1]


def _run(lines: Sequence[_Line], values: dict[Node, Any]) -> None:
    for node, function, last_read in lines:
        args, kwargs = map_nodes((node.args, node.kwargs), values.__getitem__)
        values[node] = function(*args, **kwargs)
        for earlier in last_read:
            del values[earlier]


def _is_never_early(node: Node) -> bool:
    name = name_of(node.target)
    return name in _NEVER_EARLY or (name == "__getitem__" and len(node.inputs) > 1)


def _check(nodes: Sequence[Node], device: torch.device) -> None:
    for node in nodes:
        read = node.inputs[node.target is written :]  # the first is then only written to
        if any(name_of(x.target) in _UNWRITTEN for x in read):
            raise Refusal("the model runs a kernel that PyTorch does not see")
        is_literal = node.target and not node.inputs
        if isinstance(node.value, Tensor) and node.value.device != device and not is_literal:
            raise Refusal(f"the model computes on {node.value.device} too")


class Step:
    """It holds the weights only weakly, and between calls no keys or values.

    What follows from the positions alone, such as rotary tables, is computed a step ahead. On a GPU
    that runs beside the last layers of the step before.
    """

    def __init__(self, trace: Trace) -> None:
        self.signature, self.device = trace.signature(), trace.tokens.value.device
        _check([*in_order(trace.logits)], self.device)
        fuse(trace)
        nodes = [*in_order(trace.logits)]
        attentions = [x for x in nodes if x.target is attend]
        given = [map_nodes(x.kwargs, lambda y: y.value) for x in attentions]
        cached = {x["softmax"][0]: x["heads"][1:] for x in given}
        self._dtypes = {at: [x.dtype for x in pair] for at, pair in cached.items()}
        self._shapes = {at: [x.shape[1::2] for x in pair] for at, pair in cached.items()}
        self._has_table = all(has_kernel(x["heads"], Softmax(*x["softmax"])) for x in given)
        # A graph outlives its call only if it holds no address of a cache, or of a workspace.
        has_products = any(_PRODUCT.search(name_of(x.target)) for x in nodes)
        self._is_lasting = self._has_table and not has_products
        heads = max(x["heads"][0].shape[1] for x in given)
        self.tokens = torch.zeros_like(trace.tokens.value)
        self.cache = Cache(len(self.tokens), max(self._dtypes) + 1, heads, self.device)
        self._fixed: dict[Node, Any] = {
            trace.tokens: self.tokens,
            trace.positions: self.cache.positions[:, None],
            trace.cache: self.cache,
        }
        self._held = {
            x: (weakref.ref(x.value), place_of(x.value)) for x in nodes if x in trace.held
        }
        self._schedule(nodes, trace)
        self.inventory: list[int] | None = None  # of the model, when a trace last confirmed it
        self._graph: Any = None
        self._logits: Any = None
        self.can_capture = self.device.type == "cuda"
        self.operations = [name_of(x.target) for x in nodes if x.target and not viewed(x)]
        for node in nodes:
            node.value = UNKNOWN

    def _schedule(self, nodes: list[Node], trace: Trace) -> None:
        changing, placed = {trace.tokens, trace.cache}, {trace.positions}
        for node in nodes:
            is_literal = node.target and not node.inputs and name_of(node.target) not in _RANDOM
            if is_literal and not is_large(node.value):
                self._fixed[node] = node.target(*node.args, **node.kwargs)  # may copy from the host
            elif _is_never_early(node) or not changing.isdisjoint(node.inputs):
                changing.add(node)
            elif not placed.isdisjoint(node.inputs):
                placed.add(node)
        made = {x for x in placed if isinstance(x.value, Tensor) and x.target and not viewed(x)}
        main = self._needed(nodes, [trace.logits], made)
        self._early = [*{x: None for y in main for x in y.inputs if x in made}]
        self._fixed |= {x: torch.zeros_like(x.value) for x in self._early}
        self._ahead = _lines(self._needed(nodes, self._early, set()), self._early, trace)
        lines, self._result = _lines(main, [trace.logits], trace), trace.logits
        counted = placed | {trace.cache}
        last = max(at for at, x in enumerate(main) if not counted.isdisjoint(x.inputs))
        self._counted, self._rest = lines[: last + 1], lines[last + 1 :]

    def _needed(self, nodes: list[Node], results: list[Node], given: set[Node]) -> list[Node]:
        needed = {*results}
        for node in reversed(nodes):
            needed.update(node.inputs if node in needed and node not in given else ())
        is_computed = needed - given - (self._fixed.keys() - {*results})
        return [x for x in nodes if x in is_computed and x.target]

    def weights(self) -> list[Tensor | None]:
        """For a call to keep alive."""
        return [reference() for reference, _ in self._held.values()]

    def has_its_weights(self) -> bool:
        """Not if one has been freed, or has moved."""
        return all(
            (x := reference()) is not None and place_of(x) == place
            for reference, place in self._held.values()
        )

    def fits(self, theirs: Any) -> bool:
        """Whether transformers' cache has the heads that it reads."""
        pairs = ((x.keys, x.values) for x in theirs.layers)
        shapes = dict(
            enumerate([x if x is None else x.shape[1::2] for x in pair] for pair in pairs)
        )
        return all(shapes.get(at) == own for at, own in self._shapes.items())

    def _values(self) -> dict[Node, Any]:
        return self._fixed | {node: reference() for node, (reference, _) in self._held.items()}

    def _look_ahead(self) -> None:
        _run(self._ahead, values := self._values())
        for node in self._early:
            self._fixed[node].copy_(values[node])

    def _advance(self) -> None:
        self.cache.counts += 1
        self._look_ahead()

    def _compute(self, side: Any = None) -> Tensor:
        with _plainly(self.device):
            _run(self._counted, values := self._values())
            try:
                with forked(side) if side else nullcontext():
                    self._advance()
                _run(self._rest, values)
            finally:
                if side:
                    torch.cuda.current_stream().wait_stream(side)
        logits: Tensor = values[self._result]
        return logits

    def rehearse(self) -> None:
        """Compiles its kernels, and has PyTorch set up its own."""
        if self._has_table:
            with rehearsal():
                self._start_from(torch.zeros_like(self.cache.counts))
                self._compute_aside()

    def _start_from(self, counts: Tensor) -> None:
        """What an earlier call has left to the next step may lie past a table of positions."""
        self.cache.counts.copy_(counts, non_blocking=True)
        with _plainly(self.device):
            self._look_ahead()

    def _compute_aside(self, graph: Any = None) -> None:
        if self.device.type != "cuda":
            self._compute()
            return
        main, side = _streams(self.device, self._is_lasting)
        with CAPTURING:
            with forked(main):
                if graph is None:
                    self._compute(side)
                else:
                    with _plainly(self.device), capturing(graph):
                        self._logits = self._compute(side)
            torch.cuda.current_stream().wait_stream(main)

    def open(self, theirs: Any, room: int, counts: Tensor) -> None:
        """For so many steps after transformers' cache, from these counts."""
        heads = {  # under autocast, their cache may be wider than what a step makes
            at: (theirs.layers[at].keys.to(of_keys), theirs.layers[at].values.to(of_values))
            for at, (of_keys, of_values) in self._dtypes.items()
        }
        with _plainly(self.device):
            self.cache.open(heads, room, clears=not self._has_table)
        if self.can_capture and not self._has_table:  # the graph holds the cache's addresses
            self._graph = None
            self._start_from(counts)
            self._compute_aside()
        if self.can_capture and self._graph is None:
            self._graph = self._captured()
        self._start_from(counts)

    def _captured(self) -> Any:
        try:
            self._compute_aside(graph := torch.cuda.CUDAGraph())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # an operation waits for the host, or another thread for the GPU
            self.can_capture = False
            return None
        return graph

    def close(self) -> None:
        self.cache.layers.clear()
        self._graph = self._graph if self._is_lasting else None

    def run(self) -> Tensor:
        """The logits after `tokens`. The next step may overwrite them."""
        if self._graph is None:
            return self._compute()
        with CAPTURING:  # all graphs share cuBLAS's workspace, so no two may run at once
            stream = torch.cuda.current_stream()
            if (last := _LAST_STREAMS.get(self.device, stream)) != stream:
                stream.wait_stream(last)
            _LAST_STREAMS[self.device] = stream
            self._graph.replay()
        logits: Tensor = self._logits
        return logits
