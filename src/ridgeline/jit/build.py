"""Gets binaries from the cache or the compilers."""

import sys
import time

from .. import settings
from ..errors import NotBuiltError, SetupError
from ..system import cuda
from . import cache, cc, nvrtc, progress
from .unit import Binary, Source, Unit


def unit_of(source: Source) -> Unit:
    unit: Unit = (nvrtc if source.kind == "cuda" else cc).unit_of(source)
    return unit


def build(unit: Unit) -> Binary:
    if cached := cache.load(unit):
        return cached
    source, started = unit.source, time.perf_counter()
    if settings.no_compile():
        raise NotBuiltError(
            f"{source.name} for {source.target} is not in the cache at {cache.folder()}, "
            "and RIDGELINE_NO_COMPILE is set"
        )
    with progress.compiling():
        binary: Binary = (nvrtc if source.kind == "cuda" else cc).compile_unit(unit)
    if settings.debug():
        seconds, key = time.perf_counter() - started, unit.key_of(binary)
        print(f"ridgeline: compiled {source.name} ({key}) in {seconds:.2f} s", file=sys.stderr)
    if binary.headers:
        cache.store(unit, binary)
    return binary


def check_driver_runs(compiler: tuple[int, int], what: str) -> None:
    cuda.initialize()
    if (driver := cuda.driver_version())[0] < compiler[0]:
        raise SetupError(
            f"the NVIDIA driver runs CUDA {driver[0]}.{driver[1]}, and {what} {compiler[0]}."
            f"{compiler[1]}: update the driver, or install packages built for CUDA {driver[0]}"
        )


def check_driver_runs_cubins() -> None:
    cuda.initialize()
    check_driver_runs(nvrtc.library().version, "NVRTC is")
