"""Launches a trace's steps as one CUDA graph, while the GPU has to wait for the host.

A graph reads the weights in place. Its other inputs are copied in and its results are copied out,
so it holds nothing between calls, and all graphs on a stream can share their memory.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.plan import has_distinct_elements, span_of
from ..blocks.lazy import is_capturing
from ..recording.capture import CAPTURING, capturing, forked
from ..recording.graph import Node, nodes_in
from ..recording.program import Function, function_of
from ..system import cuda
from .steps import is_launch, is_view, needed, reinterpreted
from .tape import Place, Tape

# Fewer launches cost the host no more than the copies do.
_FEWEST_LAUNCHES = 10
# A GPU copies this much in a third of the time that the host takes for a launch.
_MOST_BYTES_A_LAUNCH = 6 * 2**20
_IDLE_CALLS = 2  # that go before a capture
_MOST_GRAPHS, _MOST_KEYS = 512, 1024
_ALIGNMENT = 512  # of PyTorch's allocations; cuBLAS picks its kernels by it
# On the current GPU, in half the time, since it skips the dispatcher.
_allocate_here = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


@cache
def _capture_stream(device: torch.device, stream: int) -> Any:
    """Not one from PyTorch's pool, whose cuBLAS workspace other code would use and free too."""
    return torch.cuda.ExternalStream(cuda.new_stream(), device)


class Lane:
    """The graphs that run on one stream, and so never at the same time."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self._place, self._memory = (device, stream), torch.empty(0)
        self._first: Any = None  # it keeps the pool of their temporaries
        self.graphs = weakref.WeakSet[Any]()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @staticmethod
    def stream_on(device: torch.device) -> int | None:
        """None while it is being captured."""
        return None if is_capturing(device) else torch._C._cuda_getCurrentRawStream(device.index)

    @staticmethod
    def is_idle(device: torch.device) -> bool:
        return torch.cuda.current_stream(device).query()

    def lay_out(self, places: Sequence[Place]) -> list[Tensor]:
        """Tensors that lie apart, on the memory that the results of its other calls have too."""
        sizes = [(x.offset + len(span_of(*x[:2]))) * x.dtype.itemsize for x in places]
        sizes = [size + -size % _ALIGNMENT for size in sizes]
        with torch.inference_mode(False):
            if len(self._memory) < sum(sizes):
                size = max(sum(sizes), 2 * len(self._memory))  # earlier graphs keep the old one
                self._memory = torch.empty(size, dtype=torch.uint8, device=self._place[0])
            parts = zip(self._memory[: sum(sizes)].split(sizes), places, strict=True)
            return [reinterpreted(part.view(x.dtype), *x[:3]) for part, x in parts]

    def capture(self, run: Callable[[], None]) -> Any:
        """If it fails, later graphs get another pool."""
        graph, (first, self._first) = torch.cuda.CUDAGraph(), (self._first, None)
        with torch.cuda.device(self._place[0]):
            # To begin one writes the generator's state, which earlier and later launches read.
            with (
                forked(own := _capture_stream(*self._place)),
                capturing(graph, first and first.pool()),
            ):
                run()
            torch.cuda.current_stream().wait_stream(own)
        self._first = first or graph
        self.graphs.add(graph)
        return graph


_LANES = weakref.WeakValueDictionary[Any, Lane]()
# All graphs read a generator's state from one place, so on each GPU only one lane may draw.
_DRAWING = weakref.WeakValueDictionary[torch.device, Lane]()


def _is_alone() -> bool:
    """During a capture, another thread could neither draw numbers on that GPU nor wait for it."""
    return all(x.daemon or x is threading.main_thread() for x in threading.enumerate())


def _is_dense(place: Place) -> bool:
    has_no_gaps = math.prod(place.shape) == len(span_of(*place[:2]))
    return has_no_gaps and has_distinct_elements(*place[:2])


def _bytes(places: Sequence[Place]) -> int:
    return sum(len(span_of(*x[:2])) * x.dtype.itemsize for x in places)


class _Copier:
    """Between lists of tensors that lie at these places, with a launch for each dtype."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._spans = {at: len(span_of(*x[:2])) for at, x in enumerate(places) if not _is_dense(x)}
        # PyTorch's flash attention saves its seed in a dtype that the copies do not take.
        self._unsigned = [at for at, x in enumerate(places) if x.dtype is torch.uint64]
        self._groups: dict[torch.dtype, list[int]] = {}
        for at, place in enumerate(places):
            self._groups.setdefault(place.dtype, []).append(at)

    def grouped(self, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """One that has gaps, or repeats its elements, is taken as the run that holds them."""
        runs = [*tensors]
        for at, span in self._spans.items():
            runs[at] = reinterpreted(runs[at], (span,), (1,), 0)
        for at in self._unsigned:
            runs[at] = runs[at].view(torch.int64)
        return [[runs[at] for at in group] for group in self._groups.values()]


def _copy(targets: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for pair in zip(targets, sources, strict=True):
        torch._foreach_copy_(*pair)


class _Captured(NamedTuple):
    lane: Lane
    graph: Any
    inputs: list[list[Tensor]]  # as a `_Copier` groups them
    results: list[list[Tensor]]


class Graphed:
    """Stands for `function_of(parameters, steps, results)`, and gives the same bits.

    Args:
        plain: That function.
        parameters, steps, results: What it was made from.
        weights: The parameters that are expected to keep their addresses.
        tape: It has noted the steps.
    """

    def __init__(
        self,
        plain: Function,
        parameters: Sequence[Node],
        steps: list[Node],
        results: Any,
        weights: set[Node],
        tape: Tape,
    ) -> None:
        self._plain, self._device = plain, tape.device
        self._generator = tape.generator if tape.device.type == "cuda" else None
        places = {buffer.node: buffer.place for buffer in tape.buffers.values()}
        views = [x for x in dict.fromkeys(nodes_in(results)) if is_view(x)]
        ends = dict.fromkeys(x.args[0] if is_view(x) else x for x in nodes_in(results))
        made = [x for x in ends if x not in parameters]
        launched = needed(steps, made)
        read = {x for step in launched for x in step.inputs}
        self._weights = [at for at, x in enumerate(parameters) if x in read and x in weights]
        self._copied = [at for at, x in enumerate(parameters) if x in read and x not in weights]
        self._inputs = [places[parameters[at]] for at in self._copied]
        self._results = [places[x] for x in made]
        launches = sum(map(is_launch, launched))
        copied = _bytes(self._inputs) + 2 * _bytes(self._results)
        self.pays = bool(made) and launches >= _FEWEST_LAUNCHES
        self.pays &= copied <= launches * _MOST_BYTES_A_LAUNCH
        self.pays &= all(_is_dense(x) and not x.offset for x in self._results)
        # Most traces never come to a capture, so these two are written out only then.
        self._launching = cache(lambda: function_of(parameters, launched, made))
        self._finishing = cache(lambda: function_of([*parameters, *made], views, results))
        self._copy_in, self._copy_out = _Copier(self._inputs), _Copier(self._results)
        self._known: dict[Any, int | _Captured] = {}  # the idle calls so far, and then the graph
        self._draws: int | None = None  # by which a call advances the generator

    def __call__(self, given: list[Any]) -> Any:
        if not self.pays or (stream := Lane.stream_on(self._device)) is None:
            return self._plain(given)
        key = stream, *_cublas_settings(), *[given[at].data_ptr() for at in self._weights]
        with CAPTURING:
            if type(known := self._known.get(key, 0)) is int:
                known = self._known[key] = self._counted(known, stream, given)
            made = self._run(known, given) if type(known) is _Captured else None
        if made is None:
            return self._plain(given)
        return self._finishing()([*given, *made])

    def _counted(self, calls: int, stream: int, given: list[Any]) -> int | _Captured:
        if len(self._known) > _MOST_KEYS:  # the weights keep moving
            self._give_up()
        if not (self.pays and Lane.is_idle(self._device)):
            return calls
        if calls < _IDLE_CALLS:
            return calls + 1
        lane = _LANES.setdefault((self._device, stream), Lane(self._device, stream))
        if len(lane.graphs) >= _MOST_GRAPHS or not _is_alone():
            return 0
        try:
            return self._captured(lane, given)
        except Exception:  # a step waits for the GPU, or memory is short
            self._give_up()
            return 0

    def _give_up(self) -> None:
        self.pays, self._known = False, {}

    def _captured(self, lane: Lane, given: list[Any]) -> _Captured:
        own = [given[at] for at in self._copied]
        offsets = (x.data_ptr() % _ALIGNMENT // x.itemsize for x in own)
        places = [x._replace(offset=at) for x, at in zip(self._inputs, offsets, strict=True)]
        staged, arguments = lane.lay_out([*places, *self._results]), [*given]
        for at, x in zip(self._copied, staged, strict=False):
            arguments[at] = x
        inputs, results = self._copy_in.grouped(staged[: len(own)]), staged[len(own) :]
        targets, launch = self._copy_out.grouped(results), self._launching()
        _copy(inputs, self._copy_in.grouped(own))  # it may not take one of the dtypes
        graph = lane.capture(lambda: _copy(targets, self._copy_out.grouped(launch([*arguments]))))
        return _Captured(lane, graph, inputs, targets)

    def _run(self, captured: _Captured, given: list[Any]) -> list[Tensor] | None:
        _copy(captured.inputs, self._copy_in.grouped([given[at] for at in self._copied]))
        if not self._replay(captured):
            self._give_up()
            return None
        made = self._allocate()
        _copy(self._copy_out.grouped(made), captured.results)
        return made

    def _allocate(self) -> list[Tensor]:
        if self._device.type == "cuda" and torch._C._cuda_getDevice() == self._device.index:
            return [_allocate_here(x.shape, x.strides, x.dtype) for x in self._results]
        device = self._device
        return [torch.empty_strided(*x[:2], dtype=x.dtype, device=device) for x in self._results]

    def _replay(self, captured: _Captured) -> bool:
        """False if it may not draw, or drew from a state that the generator has since swapped."""
        if (generator := self._generator) is None:
            captured.graph.replay()
            return True
        if _DRAWING.setdefault(self._device, captured.lane) is not captured.lane:
            return False
        before = generator.get_offset()
        captured.graph.replay()
        draws = generator.get_offset() - before
        self._draws = draws if self._draws is None else self._draws
        return draws == self._draws


def _cublas_settings() -> tuple[Any, ...]:
    """A backward may run under others than its forward did."""
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
    )
