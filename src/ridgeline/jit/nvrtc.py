"""NVRTC: CUDA C++ to a cubin or PTX, with no GPU and no toolkit."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..errors import SetupError
from ..system.targets import TEGRA, capability_of, check_supported, usable
from . import nvrtc_process
from .unit import Binary, Source, Unit, check_had_room, run_tool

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
    version: tuple[int, int]
    path: Path
    capabilities: tuple[int, ...]


@cache
def library() -> Library:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
        _, capabilities = nvrtc.nvrtcGetSupportedArchs()
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"NVRTC was not found ({cause}). {_ADVICE}") from None
    return Library((major, minor), Path(str(path)), tuple(capabilities))


@cache
def version() -> str:
    """NVRTC does not report its patch level, so the library's size stands for it."""
    found = library()
    return f"NVRTC {found.version[0]}.{found.version[1]} ({found.path.stat().st_size} bytes)"


def check_makes_cubins(architecture: str) -> None:
    check_supported(architecture)
    if capability_of(architecture) not in (known := library().capabilities):
        others = usable((f"sm_{capability}" for capability in known), architecture)
        raise SetupError(
            f"{version()} cannot compile for {architecture}: install a PyTorch or an NVRTC "
            "built for a newer CUDA"
            + "".join(f", or ask for {other}, whose cubins run on it" for other in others[:1])
        )


def target_for(architecture: str) -> str:
    """A GPU that NVRTC does not know gets the PTX of an earlier one, which its driver compiles."""
    check_supported(architecture)
    capability, known = capability_of(architecture), library().capabilities
    if capability not in known and architecture[-1].isdigit():
        return f"compute_{max(x for x in known if x < capability and x not in TEGRA)}"
    check_makes_cubins(architecture)
    return architecture


@cache
def _toolkit() -> tuple[Path, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory("cudart")
    return (Path(folder),) if folder else ()


def unit_of(source: Source) -> Unit:
    debug = ("--generate-line-info",) if settings.debug() else ()
    flags = (*_FLAGS, f"--gpu-architecture={target_for(source.target)}", *debug)
    return Unit(source, version(), flags, _toolkit())


def _python() -> str:
    """In an embedded Python, `sys.executable` may be the program that embeds it."""
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    folders = os.pathsep.join([f"{sys.base_exec_prefix}/bin", *os.get_exec_path()])
    if found := shutil.which(name, path=folders) or shutil.which("python3", path=folders):
        return found
    raise SetupError("NVRTC runs in a Python process of its own, and no python3 is on the PATH")


def _run(*arguments: object) -> subprocess.CompletedProcess[str]:
    """In a new process, because NVRTC keeps settings from one program to the next.

    Once cuDNN's attention has used it, NVRTC 13.0 makes GEMM kernels that read wild addresses.
    """
    nvrtc = library()
    builtins = nvrtc.path.resolve().with_name("libnvrtc-builtins.so.{}.{}".format(*nvrtc.version))
    given = nvrtc_process.__file__, nvrtc.path, builtins if builtins.is_file() else "", *arguments
    try:
        return run_tool([python := _python(), "-S", *map(str, given)])  # `site` is slow
    except OSError as error:
        raise SetupError(f"{python} does not start, to run NVRTC ({error.strerror})") from None


def _split(log: str) -> tuple[list[str], str]:
    """The headers that it lists, and the rest. A message has a line number, and a quote a caret."""
    listed = re.compile(r"^ *(?:(/(?!.*\(\d+\): ).*)|__nv_\w+(?:\.h)?)$(?!\n *\^)\n?", re.M)
    return list(filter(None, listed.findall(log))), listed.sub("", log)


def compile_unit(unit: Unit) -> Binary:
    options = [*unit.flags, *(f"--include-path={folder}" for folder in unit.include_folders)]
    if library().version >= (12, 9):
        options.append("--no-cache")  # a hit in the driver's own cache has no resource report
    # NVRTC has no -MD. Its front end takes -H, and then logs each header on a line of its own.
    options.append("-Xcudafe=-H")
    with unit.written() as (main, started):
        cubin = main.with_name("kernel.cubin")
        answer = _run(main, unit.source.name, cubin, *options)
        check_had_room(answer)
        (read, log), symbol = _split(answer.stderr), answer.stdout
        if answer.returncode == nvrtc_process.COMPILE_FAILED:
            raise unit.failure(_BOM_ADVICE * ("\ufeff" in log) + log, main)
        if answer.returncode:
            raise SetupError(
                f"NVRTC at {library().path} ended with status {answer.returncode} while it "
                f"compiled {unit.source.name}:\n{log.strip()}"
            )
        headers = unit.headers(main, started, read)
        return Binary(cubin.read_bytes(), symbol, _resources(log, symbol), headers)


def _resources(log: str, symbol: str) -> dict[str, int]:
    """The figures that ptxas printed for one kernel. It leaves out those that are zero."""
    report = log.partition(f"entry function '{symbol}'")[2].partition("entry function")[0]
    found = {name: re.search(pattern, report) for name, pattern in _RESOURCES.items()}
    figures = {name: int(match[1]) if match else 0 for name, match in found.items()}
    # These cost most of a GEMM's speed, and ptxas mentions them only in passing.
    if setbacks := len(re.findall(r"instructions are serialized|'setmaxnreg' ignored", log)):
        figures["serialized"] = setbacks
    return figures if report else {}
