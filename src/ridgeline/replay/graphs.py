"""Launches a trace's steps as one CUDA graph, while the GPU has to wait for the host.

A graph reads the weights in place. Its other inputs are copied in and its results are copied out,
so it holds nothing between calls, and all graphs on a stream can share their memory.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..blocks.lazy import is_capturing
from ..recording.capture import CAPTURING, capturing, forked
from ..recording.graph import Node, nodes_in
from ..recording.program import Function, function_of
from ..system import cuda
from .modes import cublas_settings
from .staging import ALIGNMENT, Bundle, Copier, copy, is_as_allocated
from .steps import base_of, is_launch, is_view, needed
from .tape import Tape

# Fewer launches cost the host no more than the copies do.
_FEWEST_LAUNCHES = 10
# A GPU copies this much in a third of the time that the host takes for a launch.
_MOST_BYTES_A_LAUNCH = 6 * 2**20
_IDLE_CALLS = 2  # that go before a capture
_MOST_GRAPHS, _MOST_KEYS = 512, 1024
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

    def memory(self, size: int) -> Tensor:
        """So many bytes, which its other calls give too."""
        if len(self._memory) < size:
            grown = max(size, 2 * len(self._memory))  # earlier graphs keep the old one
            self._memory = torch.empty(grown, dtype=torch.uint8, device=self._place[0])
        return self._memory[:size]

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


class _Captured(NamedTuple):
    lane: Lane
    graph: Any
    bundle: Tensor
    members: list[list[Tensor]]  # of the bundle; as a `Copier` groups them, like the next two
    inputs: list[list[Tensor]]
    results: list[list[Tensor]]


class Graphed:
    """Stands for `function_of(parameters, steps, results)`, and gives the same bits.

    Args:
        plain: That function.
        parameters, steps, results: What it was made from.
        weights: The parameters that are expected to keep their addresses.
        tape: It has noted the steps.
        bundled: The first parameters or some results. They may travel as one `Bundle`.
    """

    def __init__(
        self,
        plain: Function,
        parameters: Sequence[Node],
        steps: list[Node],
        results: Any,
        weights: set[Node],
        tape: Tape,
        bundled: Sequence[Node],
    ) -> None:
        self._plain, self._device = plain, tape.device
        self._generator = tape.generator if tape.device.type == "cuda" else None
        places = tape.places()
        views = [x for x in dict.fromkeys(nodes_in(results)) if is_view(x)]
        ends = dict.fromkeys([*bundled, *map(base_of, nodes_in(results))])
        made = [x for x in ends if x not in parameters]
        launched = needed(steps, made)
        read = {x for step in launched for x in step.inputs}.difference(bundled)
        self._weights = [at for at, x in enumerate(parameters) if x in read and x in weights]
        self._copied = [at for at, x in enumerate(parameters) if x in read and x not in weights]
        self._bundle = Bundle([places[x] for x in bundled])
        self._bundled_results = sum(x in made for x in bundled)
        self._bundled_inputs = len(bundled) - self._bundled_results
        self._inputs = [places[parameters[at]] for at in self._copied]
        self._results = [places[x] for x in made[self._bundled_results :]]
        launches = sum(map(is_launch, launched))
        copied = Bundle(self._inputs).size + 2 * Bundle(self._results).size
        copied += self._bundle.size * (2 if self._bundled_results else 1)
        self.pays = bool(made) and launches >= _FEWEST_LAUNCHES
        self.pays &= copied <= launches * _MOST_BYTES_A_LAUNCH
        self.pays &= all(map(is_as_allocated, self._results))
        # Most traces never come to a capture, so these two are written out only then.
        self._launching = cache(lambda: function_of(parameters, launched, made))
        self._finishing = cache(lambda: function_of([*parameters, *made], views, results))
        self._copy_in, self._copy_out = Copier(self._inputs), Copier(self._results)
        self._copy_members = Copier(self._bundle.places)
        self._known: dict[Any, int | _Captured] = {}  # the idle calls so far, and then the graph
        self._draws: int | None = None  # by which a call advances the generator

    def __call__(self, given: list[Any]) -> Any:
        if not self.pays or (stream := Lane.stream_on(self._device)) is None:
            return self._plain(given)
        # A backward may run under other settings than its forward did.
        key = stream, *cublas_settings(), *[given[at].data_ptr() for at in self._weights]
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
        own, count = [given[at] for at in self._copied], len(self._bundle.places)
        offsets = (x.data_ptr() % ALIGNMENT // x.itemsize for x in own)
        places = [x._replace(offset=at) for x, at in zip(self._inputs, offsets, strict=True)]
        everything = Bundle([*self._bundle.places, *places, *self._results])
        with torch.inference_mode(False):
            staged = everything.opened(memory := lane.memory(everything.size))
            bundle = memory[: self._bundle.size]
        arguments = [*staged[: self._bundled_inputs], *given[self._bundled_inputs :]]
        for at, x in zip(self._copied, staged[count:], strict=False):
            arguments[at] = x
        captured = _Captured(
            lane,
            None,
            bundle,
            self._copy_members.grouped(staged[:count]),
            self._copy_in.grouped(staged[count : count + len(own)]),
            self._copy_out.grouped(staged[count + len(own) :]),
        )
        self._stage(captured, given)  # the copies may not take one of the dtypes
        launch = self._launching()

        def run() -> None:
            made = launch([*arguments])
            if self._bundled_results:
                copy(captured.members, self._copy_members.grouped(made[:count]))
            copy(captured.results, self._copy_out.grouped(made[self._bundled_results :]))

        return captured._replace(graph=lane.capture(run))

    def _stage(self, captured: _Captured, given: list[Any]) -> None:
        copy(captured.inputs, self._copy_in.grouped([given[at] for at in self._copied]))
        if self._bundled_inputs and self._bundle.is_in(given):
            captured.bundle.copy_(given[0])
        elif self._bundled_inputs:
            copy(captured.members, self._copy_members.grouped(given[: self._bundled_inputs]))

    def _run(self, captured: _Captured, given: list[Any]) -> list[Any] | None:
        self._stage(captured, given)
        if not self._replay(captured):
            self._give_up()
            return None
        made = self._allocate()
        copy(self._copy_out.grouped(made), captured.results)
        if self._bundled_results:
            return [captured.bundle.clone(), *[None] * (self._bundled_results - 1), *made]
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
