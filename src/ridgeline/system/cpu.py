"""The processor: its instruction set, and the threads that kernels may use."""

import ctypes
import mmap
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path

from .modules import imported

# The levels of the x86-64 psABI, as /proc/cpuinfo spells what each adds. Kernels use 256-bit
# vectors at the most, so v4 would bring nothing.
_X86_LEVELS = {
    "x86-64-v2": {"cx16", "lahf_lm", "popcnt", "pni", "ssse3", "sse4_1", "sse4_2"},
    "x86-64-v3": {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave"},
}
# Spelled as processors, because compilers before GCC 11 do not know the levels' names.
INSTRUCTION_SETS = {
    "x86-64": ("-march=x86-64",),
    "x86-64-v2": ("-march=nehalem", "-mtune=generic"),
    "x86-64-v3": ("-march=haswell", "-mtune=generic"),
    "armv8-a": ("-march=armv8-a",),
}


def _cpuinfo(field: str) -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


@cache
def _madvise() -> Callable[..., int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def advise_huge_pages(address: int, size: int) -> None:
    """As NumPy does. Faulting fresh memory in 4 KB at a time takes longer than a row op."""
    skipped = -address % mmap.PAGESIZE
    _madvise()(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


def name() -> str:
    return _cpuinfo("model name") or platform.machine()


def baseline() -> str:
    """The instruction set that every processor of this kind has."""
    return {"x86_64": "x86-64", "aarch64": "armv8-a"}.get(platform.machine(), platform.machine())


def best_level(flags: set[str]) -> str:
    best = "x86-64"
    for level, needs in _X86_LEVELS.items():
        if not needs <= flags:
            break
        best = level
    return best


@cache
def instruction_set() -> str:
    return best_level(set(_cpuinfo("flags").split())) if baseline() == "x86-64" else baseline()


def thread_count() -> int:
    """PyTorch's thread count where it is loaded, and otherwise the cores that we may run on."""
    torch = imported("torch")
    return torch.get_num_threads() if torch else len(os.sched_getaffinity(0))


_FIRST_PROCESS = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


@cache
def _openmp_entry(process: int) -> int:
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if not entry or process != _FIRST_PROCESS or flags & _FORKED_WITHOUT_EXEC:
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def openmp_pool() -> int:
    """The address of the loaded OpenMP runtime's `GOMP_parallel`, or 0.

    Its workers spin between jobs, so threads of our own would fight them for the cores. They do
    not survive a fork, and a child that waits for them hangs.
    """
    return _openmp_entry(os.getpid())
