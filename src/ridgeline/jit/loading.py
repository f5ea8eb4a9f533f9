"""Loads a kernel and its launcher into this process: from a pack, or else through `build`."""

import ctypes
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from .. import settings
from ..errors import (
    ArgumentTypeError,
    ArgumentValueError,
    LaunchError,
    NotBuiltError,
    RidgelineWarning,
    SetupError,
)
from ..spec.dtypes import ELEMENTS
from ..system import cpu, cuda
from ..system.threads import side_by_side
from . import build, packs
from .sources import CPU_ENTRY
from .unit import Binary, Source, Unit, digest

# Loaded code is never unloaded, so each piece is loaded once, and there is a limit. A library takes
# five of the 65530 memory mappings that Linux allows a process by default.
MAX_LOADED = {"cuda": 32768, "cpu": 8192, "launcher": 2048}
# By kind, and then by key: a launcher's `bind`, or a kernel's handle or address.
_loaded: dict[str, dict[str, Any]] = {kind: {} for kind in MAX_LOADED}


class _Piece(NamedTuple):
    source: Source
    origin: packs.Found | Unit

    @property
    def key(self) -> str:
        key = self.origin.key if isinstance(self.origin, Unit) else self.source.key
        return f"{key}-{self.source.target}"

    def binary(self) -> Binary:
        return build.build(self.origin) if isinstance(self.origin, Unit) else self.origin.binary


def launcher_source(text: str) -> Source:
    return Source("launcher", "launcher", cpu.baseline(), {"launcher.c": text})


def _absence(source: Source, signature: str) -> str:
    main = next(iter(source.files.values()))
    spellings = {element.c_type: name for name, element in reversed(ELEMENTS.items())}
    types = re.findall(r"^typedef (\w+) (\w+);", main, re.M)
    dtypes = "".join(f", {name}={spellings[c_type]}" for c_type, name in types)
    what = f"{signature.partition('(')[0]} for {source.target}{dtypes}"
    return f"{what} is not in {' or '.join(map(str, packs.in_use())) or 'a pack'}"


def _piece(source: Source, signature: str) -> _Piece:
    if found := packs.find(source):
        return _Piece(source, found)
    if settings.IS_PACKAGED:
        raise NotBuiltError(
            f"{_absence(source, signature)}: the package was not built for this device, these "
            "dtypes or these options"
        )
    if not settings.no_compile():
        if settings.packs() and source.kind != "launcher":
            message = f"{_absence(source, signature)}, so it is compiled or read from the cache"
            warnings.warn(message, RidgelineWarning, stacklevel=1)
        return _Piece(source, build.unit_of(source))
    try:
        build.build(unit := build.unit_of(source))
    except (NotBuiltError, SetupError):  # with no compiler, the cache's key is unknown too
        raise NotBuiltError(
            f"{_absence(source, signature)} or in the cache, and RIDGELINE_NO_COMPILE is set. "
            "Run `ridgeline pack` on a command that makes this call"
        ) from None
    return _Piece(source, unit)


@contextmanager
def _library_file(piece: _Piece, binary: Binary) -> Iterator[str]:
    with ExitStack() as stack:
        if isinstance(piece.origin, Unit):
            # A private copy, so that nothing that happens to the cache can reach mapped code.
            prefix = f"ridgeline-{piece.key}-"
            copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix=prefix, suffix=".so"))
            copy.write(binary.image)
            copy.flush()
            path, remedy = Path(copy.name), "set TMPDIR to another folder"
        else:
            path, remedy = piece.origin.file, "copy it to another folder"
        try:
            yield str(path)
        except (OSError, RuntimeError) as error:
            raise SetupError(
                f"{piece.source.name} was compiled but does not load: {error}. If {path.parent} "
                f"is mounted noexec, {remedy}"
            ) from None


@contextmanager
def _leaving_cuda_unstarted() -> Iterator[None]:
    """Importing tvm_ffi asks PyTorch if there is a GPU, which would spoil CUDA for a later fork."""
    switch = "PYTORCH_NVML_BASED_CUDA_CHECK"
    is_needed = "tvm_ffi" not in sys.modules and switch not in os.environ
    if is_needed:
        os.environ[switch] = "1"
    try:
        yield
    finally:
        if is_needed:
            os.environ.pop(switch, None)


def _binder(launcher: _Piece, binary: Binary) -> Callable[..., Any]:
    import tvm_ffi

    for error in (ArgumentTypeError, ArgumentValueError, LaunchError):
        tvm_ffi.register_error(f"{settings.NAMESPACE}.{error.__name__}", error)
    with _library_file(launcher, binary) as path:
        return tvm_ffi.load_module(path, keep_module_alive=True).get_function("bind")


def _load_piece(piece: _Piece, binary: Binary, signature: str) -> Any:
    if piece.source.kind == "launcher":
        return _binder(piece, binary)
    if piece.source.kind == "cuda":
        return cuda.load_kernel(binary.image, binary.symbol, signature)
    with _library_file(piece, binary) as path:
        return ctypes.cast(ctypes.CDLL(path)[CPU_ENTRY], ctypes.c_void_p).value


def _check_room(kind: str, signature: str) -> None:
    if len(_loaded[kind]) >= MAX_LOADED[kind]:
        what = "launchers" if kind == "launcher" else f"{kind.upper()} kernels"
        raise SetupError(
            f"{signature}: this process has loaded {MAX_LOADED[kind]} {what}, which is the limit, "
            "and none can be unloaded. Pass what varies as an argument and not in `constants`, "
            "or divide the work among processes"
        )


def _load_pieces(pieces: Sequence[_Piece], signature: str, is_cuda: bool) -> list[Any]:
    missing = [piece for piece in pieces if piece.key not in _loaded[piece.source.kind]]
    for piece in missing:
        _check_room(piece.source.kind, signature)
    # The compilers and a slow import run side by side.
    with nullcontext() if is_cuda else _leaving_cuda_unstarted():
        jobs = (piece.binary for piece in missing)
        _, *binaries = side_by_side(partial(import_module, "tvm_ffi"), *jobs)
    for piece, binary in zip(missing, binaries, strict=True):
        _loaded[piece.source.kind].setdefault(piece.key, _load_piece(piece, binary, signature))
    return [_loaded[piece.source.kind][piece.key] for piece in pieces]


def load(
    launcher_source: Source, kernel_source: Source, signature: str, table: tuple[int, ...]
) -> Callable[..., Any]:
    """The TVM-FFI function that checks its arguments and runs the kernel.

    Its `__name__` stands for all that it does, in any process.
    """
    kernel, launcher = _piece(kernel_source, signature), _piece(launcher_source, signature)
    is_cuda = kernel_source.kind == "cuda"
    if is_cuda and isinstance(kernel.origin, Unit):
        build.check_driver_runs_cubins()
    elif is_cuda and isinstance(kernel.origin, packs.Found):
        build.check_driver_runs(kernel.origin.nvrtc, f"{kernel.origin.file} is from NVRTC")
    bind, entry = _load_pieces((launcher, kernel), signature, is_cuda)
    function: Callable[..., Any] = bind(settings.NAMESPACE, signature, entry, *table)
    identity = digest([launcher.key, kernel.key, signature, table])
    function.__name__ = f"{kernel_source.name}.{identity}"
    return function
