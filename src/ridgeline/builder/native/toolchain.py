"""Finds the compilers, and says how to get one that is missing."""

import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ... import settings
from ...errors import SetupError
from ...system.host import Release
from ..variant import Skipped
from .dependencies import macros_in

# Intel's compiler otherwise assumes that there is no NaN, reorders sums and divides by multiplying.
_IEEE = ("-fp-model=precise",)


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str
    flags: tuple[str, ...] = ()  # that this make of compiler needs


class Nvcc(NamedTuple):
    path: str
    version: str
    release: Release
    capabilities: set[int]
    includes: list[Path]
    libraries: list[Path]
    tools: Path  # the folder of ptxas and fatbinary
    libdevice: Path


class Hip(NamedTuple):
    command: tuple[str, ...]
    version: str
    release: Release
    root: Path
    libraries: Path


class Icpx(NamedTuple):
    compiler: Compiler
    release: Release


def _output(*command: str, folder: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SetupError(f"{command[0]} does not start: {error.strerror}") from None
    if done.returncode:
        raise SetupError(f"{shlex.join(command)} failed: {done.stderr.strip()}")
    return done.stdout + done.stderr


def _compiler(*command: str) -> Compiler:
    text = _output(*command, "--version")
    # GCC would share the statics in templates with other packages' namesakes.
    by_maker = {"Free Software Foundation": ("-fno-gnu-unique",), "Intel(R) oneAPI": _IEEE}
    flags = next((flags for maker, flags in by_maker.items() if maker in text), ())
    return Compiler(command, text.partition("\n")[0], flags)


def _check_platform() -> None:
    if sys.platform != "linux":
        raise Skipped(f"Ridgeline compiles on Linux only, and this is {sys.platform}")


def cxx() -> Compiler:
    _check_platform()
    found = (shutil.which(name) for name in ("c++", "g++", "clang++"))
    command = settings.cxx_compiler() or [path for path in found if path][:1]
    if not command:
        raise SetupError(
            "no C++ compiler (c++, g++ or clang++) is on the PATH. Install one (apt install g++), "
            "or name one in the CXX variable"
        )
    return _compiler(*command)


def ninja() -> str:
    """pip puts it beside the interpreter, which need not be on the PATH."""
    found = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    if not found:
        raise SetupError("ninja is missing: install Ridgeline with the extra [builder]")
    return found


def nvcc() -> Nvcc:
    if not (path := shutil.which("nvcc")):
        raise Skipped(
            "no nvcc is on the PATH: install the CUDA toolkit, or conda-forge's cuda-nvcc"
        )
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
    tools = [*folders("_HERE_"), Path(path).parent][0]
    libdevice = [*folders("NVVMIR_LIBRARY_DIR"), tools / "../nvvm/libdevice"][0] / "libdevice.10.bc"
    return Nvcc(path, found[0], version, known, includes, folders("LIBRARIES"), tools, libdevice)


def cargo(project: Path | None = None) -> Compiler:
    """A project's rust-toolchain.toml may choose its release."""
    if not (path := shutil.which("cargo")):
        raise Skipped("no cargo is on the PATH: install Rust with rustup, or conda-forge's rust")
    return Compiler((path,), _output(path, "--version", folder=project).partition("\n")[0])


def cuda_oxide() -> Path:
    path = settings.cuda_oxide_backend()
    if not path or not path.is_file():
        raise Skipped(
            f"CUDA_OXIDE_BACKEND {f'is {path}, which is no file' if path else 'is not set'}: "
            "build cuda-oxide's librustc_codegen_cuda.so, and name it there"
        )
    return path.resolve()


def _rocm_root() -> Path:
    """As named, or around the hipcc on the PATH, or where AMD's and Debian's packages put it."""
    hipcc = shutil.which("hipcc")
    usual = [
        *([Path(hipcc).resolve().parents[1]] if hipcc else []),
        Path("/opt/rocm"),
        Path("/usr"),
    ]
    named = settings.rocm_folder()
    for root in [named] if named else usual:
        if (root / "include/hip/hip_version.h").is_file():
            return root
    raise Skipped(
        f"{f'ROCM_PATH is {named}, which has' if named else 'there is'} no include/hip: install "
        "ROCm's HIP SDK (apt install hipcc), or set ROCM_PATH to its folder"
    )


def _hip_clangs(root: Path) -> list[list[str]]:
    """hipcc itself would hand every flag to a shell."""
    if named := settings.hip_compiler():
        return [named]
    own = [root / folder / "clang++" for folder in ("llvm/bin", "lib/llvm/bin")]
    # Debian keeps the device libraries with the one release of clang that they are for.
    debians = sorted(root.glob("lib/llvm-*/lib/clang/*/amdgcn"), reverse=True)
    own += [folder.parents[3] / "bin/clang++" for folder in debians]
    found = (shutil.which(str(name)) for name in (*own, root / "bin/clang++", "clang++"))
    return [[path] for path in found if path]


def _hip_command(clang: list[str], root: Path) -> tuple[str, ...]:
    """Once it is told of a ROCm folder, clang no longer looks for its own device libraries."""
    resources = Path(_output(*clang, "-print-resource-dir").strip())
    own = (resources / folder / "amdgcn/bitcode" for folder in (".", "lib"))
    libraries = [f"--rocm-device-lib-path={folder}" for folder in own if folder.is_dir()]
    return (*clang, f"--rocm-path={root}", *libraries[:1])


def hip() -> Hip:
    root = _rocm_root()
    parts = (f"HIP_VERSION_{part}" for part in ("MAJOR", "MINOR", "PATCH"))
    numbers = macros_in(header := root / "include/hip/hip_version.h", *parts)
    if len(numbers) < 2:
        raise Skipped(f"{header} does not say which version it is")
    runtimes = [*root.glob("lib*/libamdhip64.so"), *root.glob("lib/*/libamdhip64.so")]
    if not runtimes:
        raise Skipped(f"{root} has no libamdhip64.so: install ROCm's HIP runtime")
    problem = "there is no clang++"
    for clang in _hip_clangs(root):
        try:
            command = _hip_command(clang, root)
        except SetupError as error:
            problem = f"{clang[0]} is no working clang++ ({str(error).splitlines()[0]})"
            continue
        if not (refusal := hip_refusal(command, "gfx90a")):
            version = f"HIP {'.'.join(numbers)}, {_compiler(*clang).version}"
            return Hip(command, version, Release(*map(int, numbers[:2])), root, runtimes[0].parent)
        problem = f"{clang[0]} compiles no HIP ({refusal})"
    raise Skipped(
        f"{problem}: install ROCm's LLVM and device libraries (apt install hipcc), or name a "
        "clang++ in the HIPCXX variable"
    )


@cache
def hip_refusal(command: tuple[str, ...], arch: str) -> str | None:
    """Why this clang, with the device libraries that it finds, cannot compile for a GPU."""
    try:
        steps = _output(*command, "-###", "-x", "hip", f"--offload-arch={arch}", "-c", "/dev/null")
    except SetupError as error:
        steps = str(error) if "error: " in str(error) else f"error: {error}"
    found = re.search("error: ([^;\n]*)", steps)  # older releases exit with 0 all the same
    return found[1] if found else None


def icpx() -> Icpx:
    _check_platform()
    if not (path := shutil.which("icpx")):
        raise Skipped(
            "no icpx is on the PATH: install Intel's oneAPI DPC++ compiler, or conda-forge's "
            "dpcpp_linux-64"
        )
    compiler = _compiler(path)
    if not (found := re.search(r"(\d{4})\.(\d+)", compiler.version)):
        raise Skipped(f"{path} does not say which version it is")
    return Icpx(compiler, Release(int(found[1]), int(found[2])))


@cache
def spirv_extensions(command: tuple[str, ...]) -> str:
    """Those that icpx allows by default."""
    steps = _output(*command, "-###", "-fsycl", "-fsycl-targets=spir64", "-x", "c++", "/dev/null")
    if not (found := re.search(r'-spirv-ext=(?:-all,)?([^" ]+)', steps)):
        raise SetupError(f"{command[0]} does not say which SPIR-V extensions it allows")
    return found[1]


def ocloc() -> Compiler:
    if not (path := shutil.which("ocloc")):
        raise Skipped(
            "no ocloc is on the PATH, which compiles for Intel's GPUs: apt install intel-ocloc"
        )
    return _compiler(path)


def ocloc_knows(command: tuple[str, ...], device: str) -> bool:
    return not subprocess.run([*command, "ids", device], capture_output=True).returncode
