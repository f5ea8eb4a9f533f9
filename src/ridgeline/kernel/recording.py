"""Lists the kernels that this process uses, and those that it would on other devices and sizes.

`ridgeline pack` and `ridgeline build` leave a request in a folder, and name that in the environment
of a child. Each call that the child plans is planned again for every target, and nothing is loaded.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import settings
from ..arrays.plan import Array, Call
from ..arrays.resizing import with_arrays
from ..arrays.routine import OBSERVERS, Routine
from ..errors import ArgumentTypeError, ArgumentValueError, UnsupportedError
from ..jit.loading import launcher_source
from ..jit.unit import Source
from ..system import CPU, Device, cuda, targets
from ..system.forking import fork_safe_lock

if TYPE_CHECKING:
    from .code import Code

REQUEST = "request.json"
COLLECTOR: "ContextVar[Recorder | None]" = ContextVar("collector", default=None)


def unloaded(*_: Any) -> None:
    raise UnsupportedError("this kernel was only listed, and cannot run")


def _calls(routine: Routine, args: Sequence[Any], device: Device) -> Iterator[Sequence[Any]]:
    # NumPy's arrays, and those with no data, all claim to be unaligned.
    claims = [arg.aligned for arg in args if isinstance(arg, Array)]
    originals = [] if device.type == "meta" else [args]
    for call in originals if any(claims) else [*originals, with_arrays(args, aligned=True)]:
        yield call
        yield from routine.resized(*call) if routine.resized else ()


class Recorder:
    def __init__(self, folder: Path) -> None:
        request = json.loads((folder / REQUEST).read_bytes())
        self._folder = folder
        self._targets: list[str] = request["targets"]
        self._modes = (False, True) if request["general"] else (False,)
        self._lock = fork_safe_lock()
        self._seen: set[object] = set()

    def _is_new(self, *what: object) -> bool:
        with self._lock:
            is_new = what not in self._seen
            self._seen.add(what)
        return is_new

    def _targets_of(self, device: Device) -> list[str]:
        if device.type == "cpu":
            return [target for target in self._targets if not targets.is_cuda(target)]
        return targets.usable(self._targets, cuda.gpu(device.ordinal).architecture)[:1]

    def devices(self, backends: Sequence[str], used: Device = CPU) -> list[Device]:
        known = [CPU, used, *(Device("cuda", ordinal) for ordinal in cuda.MODELS)]
        return [d for d in dict.fromkeys(known) if d.type in backends and self._targets_of(d)]

    def _note(self, backend: str, source: Source) -> None:
        if self._is_new(source.key, source.target, source.folders):
            line = json.dumps(
                {**asdict(source), "backend": backend, "key": source.key}, default=str
            )
            # At once, since the process may end in any way.
            with self._lock, (self._folder / f"{os.getpid()}.jsonl").open("a") as file:
                file.write(line + "\n")

    def collect(
        self, code: "Code", device: Device, dtypes: Mapping[str, str]
    ) -> Callable[..., None]:
        for target in self._targets_of(device):
            if self._is_new(code, target, *dtypes.items()):
                gpu = cuda.gpu(device.ordinal) if device.type == "cuda" else None
                self._note(device.type, launcher_source(code.launcher(gpu, dtypes).source))
                self._note(device.type, code.source(target, dtypes))
        return unloaded

    def observe(self, routine: Routine, described: Sequence[Any], used: Device) -> None:
        token = COLLECTOR.set(self)
        try:
            self._list(routine, described, used, self.devices(routine.backends, used))
        finally:
            COLLECTOR.reset(token)

    def _list(
        self, routine: Routine, described: Sequence[Any], used: Device, devices: Sequence[Device]
    ) -> None:
        for call in _calls(routine, described, used):
            text = repr(with_arrays(call, device=None))
            for device in devices:
                if self._is_new(routine.token, text, device):
                    self._plan(routine, with_arrays(call, device=device), device)

    def _plan(self, routine: Routine, args: Sequence[Any], device: Device) -> None:
        for general in self._modes:
            # What such a device or size refuses, it will refuse with the pack too.
            with suppress(ArgumentTypeError, ArgumentValueError, UnsupportedError):
                for step in routine.loaded_plan(device, args, general).steps:
                    if isinstance(step, Call):
                        self._list(step.routine, step.described(), device, [device])


recorder_in = cache(Recorder)


def _observe(routine: Routine, described: Sequence[Any], device: Device) -> None:
    if folder := settings.recording():
        recorder_in(folder).observe(routine, described, device)


OBSERVERS.append(_observe)
