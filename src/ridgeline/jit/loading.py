"""Loads a kernel and its launcher into this process: from a pack, or else through `build`."""

import ctypes
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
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
from ..system import ahead, cpu, cuda
from ..system.files import scratch_folder
from ..system.forking import fork_safe_lock
from ..system.threads import side_by_side
from . import build, cache, packs
from .headers import Headers
from .sources import CPU_ENTRY
from .unit import Binary, Source, Unit, digest

# Loaded code is never unloaded, so each piece is loaded once, and there is a limit. A library takes
# five of the 65530 memory mappings that Linux allows a process by default.
MAX_LOADED = {"cuda": 32768, "cpu": 8192, "launcher": 2048}
# By kind, and then by key: a launcher's `bind`, or a kernel's handle or address.
_loaded: dict[str, dict[str, Any]] = {kind: {} for kind in MAX_LOADED}


# By a unit's key, the headers and key of what was last loaded for it. The cache may have lost it.
_latest: dict[str, tuple[Sequence[Headers], str]] = {}
_loading = fork_safe_lock()  # the libraries that load code have locks of their own


class _Piece(NamedTuple):
    source: Source
    origin: packs.Found | Unit

    def find(self) -> tuple[str, Binary | None] | None:
        """Its key, and its binary unless that is loaded. None if it has to be compiled."""
        origin, loaded = self.origin, _loaded[self.source.kind]
        if isinstance(origin, packs.Found):
            key, binary = f"{origin.entry}-{self.source.target}", origin.binary
        else:
            headers, key = _latest.get(origin.key, ((), ""))
            if key in loaded and origin.is_current(headers):
                return key, None
            if not (cached := cache.load(origin)):
                return None
            key, binary = origin.key_of(cached), cached
        return key, None if key in loaded else binary

    def build(self) -> tuple[str, Binary | None]:
        assert isinstance(self.origin, Unit)
        key = self.origin.key_of(binary := build.build(self.origin))
        return key, None if key in _loaded[self.source.kind] else binary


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
def _library_file(piece: _Piece, key: str, binary: Binary) -> Iterator[str]:
    with ExitStack() as stack:
        if isinstance(piece.origin, Unit):
            # A private copy, so that nothing that happens to the cache can reach mapped code.
            path, remedy = stack.enter_context(scratch_folder()) / f"{key}.so", "set TMPDIR to"
            path.write_bytes(binary.image)
        else:
            path, remedy = piece.origin.file, "copy it to"
        try:
            yield str(path)
        except (OSError, RuntimeError) as error:
            raise SetupError(
                f"{piece.source.name} was compiled but does not load: {error}. If {path.parent} "
                f"is mounted noexec, {remedy} another folder"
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


def _load_piece(piece: _Piece, key: str, binary: Binary, signature: str) -> Any:
    import tvm_ffi

    if piece.source.kind == "cuda":
        return cuda.load_kernel(binary.image, binary.symbol, signature)
    with _library_file(piece, key, binary) as path:
        if piece.source.kind == "cpu":
            return ctypes.cast(ctypes.CDLL(path)[CPU_ENTRY], ctypes.c_void_p).value
        for error in (ArgumentTypeError, ArgumentValueError, LaunchError):
            tvm_ffi.register_error(f"{settings.NAMESPACE}.{error.__name__}", error)
        return tvm_ffi.load_module(path, keep_module_alive=True).get_function("bind")


def _check_room(kind: str, signature: str) -> None:
    if len(_loaded[kind]) >= MAX_LOADED[kind]:
        what = "launchers" if kind == "launcher" else f"{kind.upper()} kernels"
        raise SetupError(
            f"{signature}: this process has loaded {MAX_LOADED[kind]} {what}, which is the limit, "
            "and none can be unloaded. Pass what varies as an argument and not in `constants`, "
            "or divide the work among processes"
        )


def _load_pieces(pieces: Sequence[_Piece], signature: str, is_cuda: bool) -> list[str]:
    """Returns their keys."""
    known = [piece.find() for piece in pieces]
    if builds := [piece.build for piece, x in zip(pieces, known, strict=True) if not x]:
        ahead.note_miss()
    # The compilers and a slow import run side by side.
    with nullcontext() if is_cuda else _leaving_cuda_unstarted():
        _, *built = side_by_side(partial(import_module, "tvm_ffi"), *builds)
    found = [x or built.pop(0) for x in known]
    with _loading:
        for piece, (key, binary) in zip(pieces, found, strict=True):
            if binary and key not in _loaded[kind := piece.source.kind]:
                _check_room(kind, signature)
                _loaded[kind][key] = _load_piece(piece, key, binary, signature)
            if binary and isinstance(piece.origin, Unit):
                _latest[piece.origin.key] = binary.headers, key
    return [key for key, _ in found]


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
    keys = _load_pieces((launcher, kernel), signature, is_cuda)
    bind, entry = _loaded["launcher"][keys[0]], _loaded[kernel_source.kind][keys[1]]
    function: Callable[..., Any] = bind(settings.NAMESPACE, signature, entry, *table)
    identity = digest([*keys, signature, table])
    function.__name__ = f"{kernel_source.name}.{identity}"
    return function
