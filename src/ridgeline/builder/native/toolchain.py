"""Finds the compilers and the frameworks' headers. It imports no framework, which would be slow."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ... import settings
from ...errors import SetupError
from ...system.host import Release, release
from ..variant import Skipped


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str


class Nvcc(NamedTuple):
    path: str
    version: str
    release: Release
    capabilities: set[int]
    includes: list[Path]
    libraries: list[Path]


class Torch(NamedTuple):
    folder: Path
    version: str
    release: Release
    cuda: Release | None


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SetupError(f"{command[0]} does not start: {error.strerror}") from None
    if done.returncode:
        raise SetupError(f"{shlex.join(command)} failed: {done.stderr.strip()}")
    return done.stdout + done.stderr


def cxx() -> Compiler:
    if sys.platform != "linux":
        raise Skipped(f"Ridgeline compiles on Linux only, and this is {sys.platform}")
    found = (shutil.which(name) for name in ("c++", "g++", "clang++"))
    command = settings.cxx_compiler() or [path for path in found if path][:1]
    if not command:
        raise SetupError(
            "no C++ compiler (c++, g++ or clang++) is on the PATH. Install one (apt install g++), "
            "or name one in the CXX variable"
        )
    return Compiler(tuple(command), _output(*command, "--version").partition("\n")[0])


def ninja() -> str:
    """pip puts it beside the interpreter, which need not be on the PATH."""
    found = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    if not found:
        raise SetupError("ninja is missing: install Ridgeline with the extra [builder]")
    return found


def nvcc() -> Nvcc:
    if not (path := shutil.which("nvcc")):
        raise Skipped("no nvcc is on the PATH: install the CUDA toolkit")
    return _nvcc_at(path)


@cache
def _nvcc_at(path: str) -> Nvcc:
    found = re.search(r"V(\d+)\.(\d+)\S*", _output(path, "--version"))
    if not found:
        raise SetupError(f"{path} does not say which version it is")
    steps = _output(path, "--dryrun", "-E", "-x", "cu", "/dev/null")

    def folders(variable: str) -> list[Path]:
        words = shlex.split(" ".join(re.findall(rf"^#\$ (?:{variable})=(.*)", steps, re.M)))
        return [Path(re.sub("^-[IL]", "", word)).resolve() for word in words if word != "-isystem"]

    known = set(map(int, re.findall(r"compute_(\d+)", _output(path, "--list-gpu-arch"))))
    version = Release(int(found[1]), int(found[2]))
    includes = folders("INCLUDES|SYSTEM_INCLUDES")
    return Nvcc(path, found[0], version, known, includes, folders("LIBRARIES"))


def package_folder(module: str) -> Path | None:
    found = find_spec(module)
    return Path(found.origin).parent if found and found.origin else None


def torch() -> Torch:
    if not (folder := package_folder("torch")):
        raise Skipped("a [torch] project needs PyTorch's headers: pip install torch")
    facts = runpy.run_path(str(folder / "version.py"))
    version = release(facts["__version__"])
    assert version
    return Torch(folder, facts["__version__"], version, release(facts.get("cuda") or ""))


def cutlass(dependency: str) -> list[Path]:
    """The include folders for a name such as cutlass_3_6."""
    wanted = dependency.removeprefix("cutlass_").replace("_", ".")
    wheel = package_folder("cutlass_library")
    root = settings.cutlass_folder() or (wheel and wheel / "source")
    advice = f"Set CUTLASS_PATH to a checkout of CUTLASS {wanted}"
    if not root or not (root / "include/cutlass").is_dir():
        raise Skipped(f"it depends on {dependency}, which is not here. {advice}")
    header = root / "include/cutlass/version.h"  # the oldest releases have none
    text = header.read_text() if header.is_file() else ""
    found = ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR) (\d+)", text))
    if found and found != wanted:
        raise Skipped(f"it depends on {dependency}, and {root} is CUTLASS {found}. {advice}")
    return [root / "include", root / "tools/util/include"]
