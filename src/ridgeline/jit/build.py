"""Gets binaries from the cache or the compilers."""

import os
import sys
import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from .. import settings
from ..errors import NotBuiltError, SetupError
from ..system import ahead, cuda
from . import cache, cc, nvrtc, packs, progress
from .unit import Binary, Source, Unit

_under_way: dict[str, Future[Binary | None]] = {}  # by the unit's key
os.register_at_fork(after_in_child=_under_way.clear)
# What a cache could not take, by its folder and the key. A look ahead would otherwise be lost.
_unstored: dict[tuple[Path, str], Binary] = {}


def unit_of(source: Source) -> Unit:
    unit: Unit = (nvrtc if source.kind == "cuda" else cc).unit_of(source)
    return unit


def build(unit: Unit) -> Binary:
    """It shares a build that is under way, but not its error."""
    key, own, binary = unit.key, Future[Binary | None](), None
    try:
        if (first := _under_way.setdefault(key, own)) is not own:
            binary = first.result()
        if not (binary and unit.is_current(binary.headers)):  # the key leaves those out
            binary = _build(unit)
        return binary
    finally:
        own.set_result(binary)
        if _under_way.get(key) is own:
            del _under_way[key]


def build_ahead(source: Source) -> None:
    key = source.key, source.target, source.folders
    ahead.start(key, partial(_fill_cache, source), is_short=source.kind == "launcher")


def _fill_cache(source: Source) -> None:
    if not packs.find(source) and (unit := unit_of(source)).key not in _under_way:
        build(unit)


def _build(unit: Unit) -> Binary:
    if cached := cache.load(unit):
        return cached
    place = cache.folder(), unit.key
    if (kept := _unstored.get(place)) and unit.is_current(kept.headers):
        return kept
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
    if binary.headers and not cache.store(unit, binary):
        _unstored[place] = binary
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
