"""A kernel's sources, compiled and loaded for each device and dtype that it meets."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..arrays.plan import Array, Copy, Launch, Plan
from ..errors import ArgumentTypeError, ArgumentValueError, UnsupportedError
from ..jit import build, loading, sources
from ..jit.launcher import Geometry, Launcher
from ..jit.sources import Constant
from ..jit.unit import Kind, Source, Unit
from ..spec.interface import Interface
from ..spec.names import check_name
from ..spec.params import Stream, Tensor
from ..system import Device, ahead, cpu, cuda, targets
from . import recording
from .binding import bind_dtypes, kind_of
from .cuda import Cuda, geometry_of


def _read_source(source: object, role: str) -> tuple[str, tuple[Path, ...]]:
    """The text, and the folder that its own includes are relative to."""
    if isinstance(source, str):
        return source, ()
    if not isinstance(source, os.PathLike):
        raise ArgumentTypeError(
            f"{role}: expected source text or a Path, got {type(source).__name__}"
        )
    path = Path(source).absolute()
    try:
        return path.read_text(encoding="utf-8-sig"), (path.parent,)
    except (OSError, UnicodeDecodeError) as error:
        raise ArgumentValueError(f"{role}: {path} is not a readable UTF-8 file: {error}") from None


def _checked_constants(interface: Interface, given: Mapping[str, Constant]) -> dict[str, Constant]:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"constants: expected a dict, got {type(given).__name__}")
    for name, value in given.items():
        if check_name(name, "constant") in (interface.name, *interface.dtype_variables):
            raise ArgumentValueError(f"constant {name}: the kernel or a dtype has that name")
        if not isinstance(value, Constant):
            raise ArgumentTypeError(
                f"constant {name}: expected an int, float, bool or str, got {kind_of(value)}"
            )
        if isinstance(value, int) and not -(2**63) < value < 2**63:
            raise ArgumentValueError(
                f"constant {name}: expected a value that fits int64, got {value}"
            )
    return dict(given)


class Code:
    def __init__(
        self,
        interface: Interface,
        on_cuda: Cuda | None,
        on_cpu: str | Path | None,
        constants: Mapping[str, Constant],
        include_dirs: Sequence[str | Path],
    ) -> None:
        if not isinstance(on_cuda, Cuda | None):
            raise ArgumentTypeError(f"cuda: expected an rl.Cuda, got {type(on_cuda).__name__}")
        if not isinstance(include_dirs, list | tuple):
            raise ArgumentTypeError(
                f"include_dirs: expected a list of folders, got {include_dirs!r}"
            )
        self.interface = interface
        self._constants = _checked_constants(interface, constants)
        self._include_dirs = tuple(Path(folder).absolute() for folder in include_dirs)
        given = {"cpu": on_cpu, "cuda": on_cuda and on_cuda.source}
        self._sources = {k: _read_source(text, k) for k, text in given.items() if text is not None}
        self._geometry = geometry_of(on_cuda) if on_cuda else None
        if geometry := self._geometry:
            extents = (*geometry.grid, *geometry.block, *geometry.cluster, geometry.shared_bytes)
            interface.check_bound(extents, "the launch geometry")
        self.backends = self._backends()
        self._functions: dict[object, Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_functions": {}}

    def _backends(self) -> tuple[str, ...]:
        name, tensors = self.interface.name, self.interface.tensors
        wanted = {tensor.device_type for tensor in tensors if tensor.device_type}
        backends = tuple(backend for backend in self._sources if not wanted or backend in wanted)
        if not backends:
            missing = " or ".join(f"{backend}=" for backend in wanted or ("cuda", "cpu"))
            raise ArgumentValueError(f"Kernel {name}: expected a source in {missing}, got none")
        if len(backends) > 1 and not tensors:
            raise ArgumentValueError(
                f"Kernel {name}: with no tensor to pick the back end, expected one of cuda= and "
                "cpu=, got both"
            )
        return backends

    def source(self, target: str, dtypes: Mapping[str, str]) -> Source:
        """What to compile for a GPU architecture (sm_...) or an instruction set."""
        is_cuda = targets.is_cuda(target)
        kind: Kind = "cuda" if is_cuda else "cpu"
        text, folders = self._sources[kind]
        pdl = bool(is_cuda and self._geometry and self._geometry.pdl)
        files = sources.wrap(self.interface, dtypes, self._constants, text, cuda=is_cuda, pdl=pdl)
        return Source(self.interface.name, kind, target, files, (*folders, *self._include_dirs))

    def unit(self, target: str, dtypes: Mapping[str, str]) -> Unit:
        return build.unit_of(self.source(target, dtypes))

    def launcher(self, gpu: cuda.Gpu | None, dtypes: Mapping[str, str]) -> Launcher:
        return Launcher(self.interface, dtypes, self._geometry_on(gpu) if gpu else None)

    def _geometry_on(self, gpu: cuda.Gpu) -> Geometry | None:
        if gpu.has_clusters or not self._geometry:
            return self._geometry
        if self._geometry.cluster != (1, 1, 1):
            raise UnsupportedError(
                f"{self.interface.text}: clusters need sm_90 or later, and {gpu.name} is "
                f"{gpu.architecture}"
            )
        # An ordinary launch waits for the previous kernel, which is all that PDL promises.
        return replace(self._geometry, pdl=False)

    def _load(
        self, device: Device, dtypes: Mapping[str, str], positions: Sequence[int] | None
    ) -> Callable[..., Any]:
        if (collector := recording.COLLECTOR.get()) is not None:
            return collector.collect(self, device, dtypes)
        key = (device, *dtypes.items(), positions and tuple(positions))
        if key not in self._functions:
            gpu = cuda.gpu(device.ordinal) if device.type == "cuda" else None
            launcher = self.launcher(gpu, dtypes)
            pieces = (
                loading.launcher_source(launcher.source),
                self.source(gpu.architecture if gpu else cpu.instruction_set(), dtypes),
            )
            if ahead.IS_LOOKING.get():
                for piece in pieces:
                    build.build_ahead(piece)
                return recording.unloaded
            table = launcher.table(positions)
            self._functions[key] = loading.load(*pieces, self.interface.text, table)
        return self._functions[key]

    def record(self, plan: Plan, *args: Any) -> None:
        """Adds a launch to `plan`, with every output given."""
        dtypes = bind_dtypes(self.interface, args)
        has_own_stream = plan.device.type == "cuda" and any(
            isinstance(param, Stream) for param in self.interface.params
        )
        passed, written, copies_back = [], [], []
        for param, arg in zip(self.interface.params, args, strict=True):
            needs_copy = isinstance(arg, Array) and not arg.addressable
            is_temporary = needs_copy or (
                isinstance(param, Tensor) and param.access == "scratch" and arg not in plan.args
            )
            if is_temporary and has_own_stream:
                # The framework would hand its memory on while the other stream still uses it.
                expected = "an array that can be used as it is, since there is a Stream"
                got = "one that needs a copy" if needs_copy else "nothing"
                raise ArgumentValueError(self.interface.refusal(param.name, expected, got))
            passed.append(plan.dense_copy(arg) if needs_copy else arg)
            if isinstance(param, Tensor) and param.is_written:
                written.append(passed[-1])
                copies_back += [Copy(arg, passed[-1])] if needs_copy else []
        load = partial(self._load, plan.device, dtypes)
        is_loaded = (plan.device, *dtypes.items(), None) in self._functions
        plan.steps += [Launch(load, tuple(passed), tuple(written), is_loaded), *copies_back]
