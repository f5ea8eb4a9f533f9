"""Gets binaries from the cache or the compilers, and loads them into this process."""

import ctypes
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from .. import settings
from ..errors import ArgumentTypeError, ArgumentValueError, CompileError, LaunchError, SetupError
from ..system import cuda
from . import cache, cc, nvrtc
from .sources import CPU_ENTRY
from .unit import Binary, Unit

# Loaded code is never unloaded, so each piece is loaded once.
_binders: dict[str, Callable[..., Any]] = {}
_functions: dict[tuple[object, ...], Callable[..., Any]] = {}


def _compile(unit: Unit) -> Binary:
    if settings.no_compile():
        raise CompileError(
            f"{unit.name} for {unit.target} is not in the cache at {cache.folder()}, "
            "and RIDGELINE_NO_COMPILE is set"
        )
    started = time.perf_counter()
    binary: Binary = (nvrtc if unit.kind == "cuda" else cc).compile_unit(unit)
    if settings.debug():
        seconds = time.perf_counter() - started
        print(f"ridgeline: compiled {unit.name} ({unit.key}) in {seconds:.2f} s", file=sys.stderr)
    cache.store(unit, binary)
    return binary


def build(unit: Unit) -> Binary:
    return cache.load(unit) or _compile(unit)


@contextmanager
def _library_file(unit: Unit, binary: Binary) -> Iterator[str]:
    """A private copy, so that nothing that happens to the cache can reach mapped code."""
    with tempfile.NamedTemporaryFile(prefix=f"ridgeline-{unit.key}-", suffix=".so") as file:
        file.write(binary.image)
        file.flush()
        try:
            yield file.name
        except (OSError, RuntimeError) as error:
            raise SetupError(
                f"{unit.name} was compiled but does not load: {error}. If {tempfile.gettempdir()} "
                "is mounted noexec, set TMPDIR to another folder"
            ) from None


def _load_binder(launcher: Unit, binary: Binary) -> Callable[..., Any]:
    import tvm_ffi

    for error in (ArgumentTypeError, ArgumentValueError, LaunchError):
        tvm_ffi.register_error(f"ridgeline.{error.__name__}", error)
    with _library_file(launcher, binary) as path:
        return tvm_ffi.load_module(path, keep_module_alive=True).get_function("bind")


def _entry_address(kernel: Unit, binary: Binary) -> int | None:
    with _library_file(kernel, binary) as path:
        return ctypes.cast(ctypes.CDLL(path)[CPU_ENTRY], ctypes.c_void_p).value


def check_driver_runs_cubins() -> None:
    cuda.initialize()
    driver, compiler = cuda.driver_version(), nvrtc.library().version
    if driver[0] < compiler[0]:
        raise SetupError(
            f"the NVIDIA driver runs CUDA {driver[0]}.{driver[1]}, and NVRTC is {compiler[0]}."
            f"{compiler[1]}: update the driver, or install packages built for CUDA {driver[0]}"
        )


def load(
    launcher: Unit, kernel: Unit, signature: str, table: tuple[int, ...]
) -> Callable[..., Any]:
    """The TVM-FFI function that checks its arguments and runs `kernel`."""
    identity = (launcher.key, kernel.key, signature, table)
    if identity in _functions:
        return _functions[identity]
    if kernel.kind == "cuda":
        check_driver_runs_cubins()
    if launcher.key in _binders:
        binary = build(kernel)
    else:
        with ThreadPoolExecutor(2) as pool:  # the compilers and a slow import run side by side
            binaries = pool.map(build, (launcher, kernel))
            import_module("tvm_ffi")
            launcher_binary, binary = binaries
        _binders[launcher.key] = _load_binder(launcher, launcher_binary)
    image = binary.image if kernel.kind == "cuda" else _entry_address(kernel, binary)
    function = _binders[launcher.key](signature, image, binary.symbol, *table)
    return _functions.setdefault(identity, function)
