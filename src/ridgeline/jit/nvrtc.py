"""NVRTC: CUDA C++ to a cubin, with no GPU and no toolkit."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .. import settings
from ..errors import SetupError
from ..system.targets import capability_of
from .unit import INCLUDE_FOLDER, Binary, Unit

_ADVICE = (
    "PyTorch's CUDA wheels bring it; without them, install Ridgeline with the extra "
    "[cu13] or [cu12], whichever your driver runs"
)
_BOM_ADVICE = "A header starts with a byte order mark, which NVRTC refuses: save it without one.\n"
_FLAGS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--ptxas-options=--verbose",
)
_RESOURCES = {
    "registers": r"Used (\d+) registers",
    "spill_bytes": r"(\d+) bytes spill stores",
    "stack_bytes": r"(\d+) bytes stack frame",
    "shared_bytes": r"(\d+) bytes smem",
}


class Library(NamedTuple):
    api: Any
    version: tuple[int, int]
    path: Path

    def call(self, function: str, *args: object) -> Any:
        status, *results = getattr(self.api, function)(*args)
        if status != self.api.nvrtcResult.NVRTC_SUCCESS:
            raise SetupError(f"NVRTC at {self.path} answered {function} with {status.name}")
        return results[0] if results else None

    def fetch(self, what: str, program: object) -> bytes:
        buffer = bytearray(self.call(f"nvrtcGet{what}Size", program))
        self.call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)


@cache
def library() -> Library:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"NVRTC was not found ({cause}). {_ADVICE}") from None
    return Library(nvrtc, (major, minor), Path(str(path)))


@cache
def version() -> str:
    """NVRTC does not report its patch level, so the library's size stands for it."""
    found = library()
    return f"NVRTC {found.version[0]}.{found.version[1]} ({found.path.stat().st_size} bytes)"


def check_supports(architecture: str) -> None:
    known = library().call("nvrtcGetSupportedArchs")
    capability = capability_of(architecture)
    if capability < 80:
        raise SetupError(f"Ridgeline needs a GPU of sm_80 (Ampere) or later, got {architecture}")
    if capability not in known:
        raise SetupError(
            f"{version()} cannot compile for {architecture}: install a PyTorch or an NVRTC "
            "built for a newer CUDA"
        )


@cache
def _toolkit_headers() -> tuple[Path, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory("cudart")
    return (Path(folder),) if folder else ()


def kernel_unit(name: str, target: str, files: Mapping[str, str], folders: Sequence[Path]) -> Unit:
    check_supports(target)
    debug = ("--generate-line-info",) if settings.debug() else ()
    flags = (*_FLAGS, f"--gpu-architecture={target}", *debug)
    searched = (INCLUDE_FOLDER, *folders, *_toolkit_headers())
    return Unit(name, "cuda", target, version(), flags, files, searched)


def compile_unit(unit: Unit) -> Binary:
    nvrtc = library()
    entry = f"&{unit.name}".encode()
    options = [*unit.flags, *(f"--include-path={folder}" for folder in unit.include_folders)]
    if nvrtc.version >= (12, 9):
        options.append("--no-cache")  # a hit in the driver's own cache has no resource report
    with unit.written() as main:
        program = nvrtc.call("nvrtcCreateProgram", main.read_bytes(), bytes(main), 0, [], [])
        try:
            nvrtc.call("nvrtcAddNameExpression", program, entry)
            encoded = [option.encode() for option in options]
            (status,) = nvrtc.api.nvrtcCompileProgram(program, len(encoded), encoded)
            log = nvrtc.fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status != nvrtc.api.nvrtcResult.NVRTC_SUCCESS:
                raise unit.failure(_BOM_ADVICE * ("\ufeff" in log) + log, main)
            symbol = nvrtc.call("nvrtcGetLoweredName", program, entry).decode()
            return Binary(nvrtc.fetch("CUBIN", program), symbol, _resources(log, symbol))
        finally:
            nvrtc.call("nvrtcDestroyProgram", program)


def _resources(log: str, symbol: str) -> dict[str, int]:
    """The figures that ptxas printed for one kernel. It leaves out those that are zero."""
    report = log.partition(f"entry function '{symbol}'")[2].partition("entry function")[0]
    found = {name: re.search(pattern, report) for name, pattern in _RESOURCES.items()}
    figures = {name: int(match[1]) if match else 0 for name, match in found.items()}
    # These cost most of a GEMM's speed, and ptxas mentions them only in passing.
    if setbacks := len(re.findall(r"instructions are serialized|'setmaxnreg' ignored", log)):
        figures["serialized"] = setbacks
    return figures if report else {}
