"""One op at one shape: its inputs, the check of a contender's results, and its timing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..accuracy import Reference, check_close, random_rows
from ..errors import AccuracyError
from ..system import cuda
from .suites import OURS, SUITES, Function, Shape, Suite
from .timing import Sampler, device_clock, estimate, event_clock, host_clock, take_turns

_CPU_CACHE_BYTES = 2**26
_MOST_INPUT_SETS = 256  # so the smallest shapes do stay in the cache
_FEWEST_GPU_CALLS = 6
_LARGE_COPY_BYTES = 2**29
_CHECKED_AT_ONCE = 2**24  # elements; a float64 reference needs many times their memory
_STATUS: dict[type, str] = {AccuracyError: "wrong", NotImplementedError: "not run"}


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    backward: bool

    def __str__(self) -> str:
        return f"{self.op}{' + backward' * self.backward} {self.shape[0]} x {self.shape[1]}"

    @property
    def suite(self) -> Suite:
        return SUITES[self.op]

    @property
    def bytes_moved(self) -> int:
        return int(self.suite.elements_moved(self.shape, self.backward) * self.dtype.itemsize)

    def inputs(self) -> list[Tensor]:
        """Fresh arguments, followed by the incoming gradient if there is a backward."""
        (rows, width), draw = self.shape, partial(random_rows, dtype=self.dtype, device=self.device)
        tensors = [draw(self.shape) for _ in range(self.suite.matrices)]
        if self.suite.has_weight:
            tensors.append(draw((width,), scales=(1, 1)))
        if self.backward:
            tensors.append(draw((rows, int(width * self.suite.output_share)), scales=(1, 1)))
        return tensors

    def input_sets(self) -> list[list[Tensor]]:
        """Enough to outgrow the cache, so that each call reads from memory."""
        on_gpu = self.device.type == "cuda"
        cache = 2 * cuda.gpu(torch.cuda.current_device()).l2_bytes if on_gpu else _CPU_CACHE_BYTES
        size = math.prod(self.shape) * self.suite.matrices * self.dtype.itemsize
        sets = [self.inputs() for _ in range(min(_MOST_INPUT_SETS, cache // size + 1 + on_gpu))]
        return sets * math.ceil(_FEWEST_GPU_CALLS / len(sets)) if on_gpu else sets

    def run(self, function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self.backward:
            return [function(*inputs)]
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
        y = function(*leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, inputs[-1])]

    def verify(self, function: Function, rounds_between: bool = False) -> None:
        inputs = self.inputs()
        for result in self.run(function, inputs):
            result.fill_(math.nan)  # the next call is likely to get this memory
        del result
        results = self.run(function, inputs)
        check = partial(check_close, what=str(self), rounds_between=rounds_between)
        step, sums = max(1, _CHECKED_AT_ONCE // self.shape[1]), []
        for start in range(0, self.shape[0], step):
            part = [t[start : start + step] if t.ndim == 2 else t for t in inputs]
            dy = part.pop() if self.backward else None
            for result, reference in zip(results, self.suite.reference(*part, dy=dy), strict=True):
                if result.ndim == 2:
                    check(result[start : start + step], reference)
                else:
                    sums.append(reference)
        if sums:
            value = torch.stack([part.value for part in sums]).sum(0)
            magnitude = torch.stack([p.magnitude for p in sums if p.magnitude is not None]).sum(0)
            check(results[-1], Reference(value, max(self.shape), magnitude))

    def copy_clock(self, calls: int) -> tuple[Sampler, int]:
        """The limit, and the bytes that it moves.

        On a GPU it is a large copy, launched eagerly: in a graph a copy runs a fifth slower. On a
        CPU it is a clone that moves as much as the op, as page faults are much of the cost there.
        """
        if self.device.type == "cuda":
            source, target = torch.randn(2, _LARGE_COPY_BYTES // 4, device=self.device)
            return event_clock(lambda: target.copy_(source), repeats=3), 2 * source.nbytes
        sources = [torch.randn(-(-self.bytes_moved // 8)) for _ in range(calls)]
        return device_clock([s.clone for s in sources], self.device), 2 * sources[0].nbytes


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:200]


def measure(case: Case, contenders: Sequence[str], rounds: int) -> dict[str, Any]:
    """A peer that fails is recorded. If Ridgeline fails, that is an error."""
    sets = case.input_sets()
    clocks, host_clocks, results = {}, {}, dict[str, dict[str, Any]]()
    for name in contenders:
        if not (function := case.suite.contender(name, case.device)):
            continue
        try:
            case.verify(function, rounds_between=name != OURS)
            calls = [partial(case.run, function, inputs) for inputs in sets]
            clocks[name] = device_clock(calls, case.device)
        except Exception as error:
            if name == OURS:
                raise
            status = _STATUS.get(type(error), "fails")
            results[name] = {"status": status, "error": _first_line(error)}
            continue
        if case.device.type == "cuda" and not case.backward:
            repeats = 200 if case.bytes_moved < 2**24 else 10
            host_clocks[name] = host_clock(partial(function, *sets[0]), case.device, repeats)

    clocks["copy"], copied = case.copy_clock(len(sets))
    take_turns(clocks, 1)
    times = {name: estimate(samples) for name, samples in take_turns(clocks, rounds).items()}
    copy_rate = copied / times.pop("copy").median
    limit = case.bytes_moved / copy_rate
    for name, time in times.items():
        results[name] = {"status": "ok", "us": time.scaled(1e6), "share": limit / time.median}
    for name, samples in take_turns(host_clocks, rounds).items():
        results[name]["host_us"] = estimate(samples).scaled(1e6)
    return {
        "op": case.op,
        "backward": case.backward,
        "shape": list(case.shape),
        "bytes": case.bytes_moved,
        "copy_gb_per_s": copy_rate / 1e9,
        "limit_us": limit * 1e6,
        "contenders": {name: results[name] for name in contenders if name in results},
    }
