"""Loads a kernel and its launcher into this process: from a pack, or else through `build`."""

import ctypes
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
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
from .unit import Binary, Source, Unit

# Loaded code is never unloaded, so each piece is loaded once.
_binders: dict[str, Callable[..., Any]] = {}
_entries: dict[tuple[str, str], int | None] = {}
# These are cheap to bind again, and each kernel holds its own.
_MAX_FUNCTIONS = 4096
_functions: dict[tuple[object, ...], Callable[..., Any]] = {}


class _Piece(NamedTuple):
    name: str
    key: str
    origin: packs.Found | Unit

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
        return _Piece(source.name, source.key, found)
    if settings.IS_PACKAGED:
        raise NotBuiltError(
            f"{_absence(source, signature)}: the package was not built for this device, these "
            "dtypes or these options"
        )
    if not settings.no_compile():
        if settings.packs() and source.kind != "launcher":
            message = f"{_absence(source, signature)}, so it is compiled or read from the cache"
            warnings.warn(message, RidgelineWarning, stacklevel=1)
        unit = build.unit_of(source)
        return _Piece(source.name, unit.key, unit)
    try:
        build.build(unit := build.unit_of(source))
    except (NotBuiltError, SetupError):  # with no compiler, the cache's key is unknown too
        raise NotBuiltError(
            f"{_absence(source, signature)} or in the cache, and RIDGELINE_NO_COMPILE is set. "
            "Run `ridgeline pack` on a command that makes this call"
        ) from None
    return _Piece(source.name, unit.key, unit)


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
                f"{piece.name} was compiled but does not load: {error}. If {path.parent} "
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


def _load_binder(launcher: _Piece, binary: Binary) -> Callable[..., Any]:
    import tvm_ffi

    for error in (ArgumentTypeError, ArgumentValueError, LaunchError):
        tvm_ffi.register_error(f"{settings.NAMESPACE}.{error.__name__}", error)
    with _library_file(launcher, binary) as path:
        return tvm_ffi.load_module(path, keep_module_alive=True).get_function("bind")


def _entry_address(kernel: _Piece, binary: Binary) -> int | None:
    with _library_file(kernel, binary) as path:
        return ctypes.cast(ctypes.CDLL(path)[CPU_ENTRY], ctypes.c_void_p).value


def load(
    launcher_source: Source, kernel_source: Source, signature: str, table: tuple[int, ...]
) -> Callable[..., Any]:
    """The TVM-FFI function that checks its arguments and runs the kernel."""
    kernel, launcher = _piece(kernel_source, signature), _piece(launcher_source, signature)
    identity = (launcher.key, kernel.key, kernel_source.target, signature, table)
    if (known := _functions.get(identity)) is not None:
        return known
    is_cuda = kernel_source.kind == "cuda"
    if is_cuda and isinstance(kernel.origin, Unit):
        build.check_driver_runs_cubins()
    elif is_cuda and isinstance(kernel.origin, packs.Found):
        build.check_driver_runs(kernel.origin.nvrtc, f"{kernel.origin.file} is from NVRTC")
    if launcher.key in _binders:
        binary = kernel.binary()
    else:
        # The compilers and a slow import run side by side.
        with nullcontext() if is_cuda else _leaving_cuda_unstarted():
            jobs = partial(import_module, "tvm_ffi"), launcher.binary, kernel.binary
            _, launcher_binary, binary = side_by_side(*jobs)
        _binders[launcher.key] = _load_binder(launcher, launcher_binary)
    if (code := (kernel.key, kernel_source.target)) not in _entries:
        _entries[code] = (
            cuda.load_kernel(binary.image, binary.symbol, signature)
            if is_cuda
            else _entry_address(kernel, binary)
        )
    function = _binders[launcher.key](settings.NAMESPACE, signature, _entries[code], *table)
    if len(_functions) >= _MAX_FUNCTIONS:
        _functions.clear()
    return _functions.setdefault(identity, function)
