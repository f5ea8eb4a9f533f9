"""The system's C compiler, for launchers and CPU kernels."""

import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .. import settings
from ..errors import SetupError
from ..system import cpu
from .unit import INCLUDE_FOLDER, Binary, Unit, run_tool

_ADVICE = (
    "Install one (apt install gcc, dnf install gcc, or conda install c-compiler), "
    "or name one in the CC variable"
)
_CAST_ADVICE = "To convert a 16-bit float in C, use rl_to_float(x) and rl_from_float(T, x)."
_HEADERS_ADVICE = (
    "The C library's headers are missing: apt install libc6-dev, or dnf install glibc-devel."
)
_ADVICE_BY_SYMPTOM = {
    "aggregate value used|non-scalar type|rl_b?float16": _CAST_ADVICE,
    r"fatal error: '?std(io|int|lib)\.h": _HEADERS_ADVICE,
}
_SHARED_LIBRARY = ("-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden")
_KERNEL_FLAGS = (
    "-O3",
    "-fno-math-errno",
    "-ffp-contract=fast",
    "-Wno-psabi",
    "-Werror=implicit-function-declaration",
    "-Wl,-z,defs",
)


def command() -> tuple[str, ...]:
    if sys.platform != "linux":
        raise SetupError(f"Ridgeline compiles kernels on Linux only, and this is {sys.platform}")
    if chosen := settings.c_compiler():
        return tuple(chosen)
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return (path,)
    raise SetupError(f"no C compiler (cc, gcc or clang) is on the PATH. {_ADVICE}")


def _run(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    try:
        return run_tool(arguments)
    except OSError as error:
        raise SetupError(
            f"the C compiler {arguments[0]} does not start ({error.strerror}). {_ADVICE}"
        ) from None


@cache
def _version(compiler: tuple[str, ...]) -> str:
    answer = _run([*compiler, "--version"])
    if answer.returncode or not answer.stdout:
        raise SetupError(f"{compiler[0]} is not a working C compiler. {_ADVICE}")
    return " ".join([answer.stdout.splitlines()[0], *compiler[1:]])


def version() -> str:
    return _version(command())


@cache
def _tvm_ffi_headers() -> Path:
    # Importing tvm_ffi would import torch.
    found = find_spec("tvm_ffi")
    if not found or not found.origin:
        raise SetupError("apache-tvm-ffi is missing: pip install apache-tvm-ffi")
    return Path(found.origin).parent / "include"


def launcher_unit(source: str) -> Unit:
    flags = (*_SHARED_LIBRARY, "-O1", *cpu.INSTRUCTION_SETS.get(cpu.baseline(), ()))
    folders = (INCLUDE_FOLDER, _tvm_ffi_headers())
    files = {"launcher.c": source}
    return Unit("launcher", "launcher", cpu.baseline(), version(), flags, files, folders)


def _implicit_folders() -> tuple[Path, ...]:
    """Where else the compiler finds headers that a user may edit, so that the key covers them."""
    named = re.findall(r"\0-(?:I|isystem|iquote)\0?([^\0]+)", "\0".join(command()))
    return (*map(Path, named), *settings.c_include_path(), Path("/usr/local/include"))


def kernel_unit(name: str, target: str, files: Mapping[str, str], folders: Sequence[Path]) -> Unit:
    flags = (*_SHARED_LIBRARY, *_KERNEL_FLAGS, *cpu.INSTRUCTION_SETS.get(target, ()))
    searched = (INCLUDE_FOLDER, *folders, *_implicit_folders())
    return Unit(name, "cpu", target, version(), flags, files, searched)


def compile_unit(unit: Unit) -> Binary:
    with unit.written() as main:
        library = main.with_name("library.so")
        includes = [f"-I{folder}" for folder in unit.include_folders]
        libraries = ["-lm", "-pthread"] if unit.kind == "cpu" else []
        answer = _run(
            [*command(), *unit.flags, *includes, str(main), "-o", str(library), *libraries]
        )
        if answer.returncode:
            output = answer.stderr
            advice = (text for sign, text in _ADVICE_BY_SYMPTOM.items() if re.search(sign, output))
            raise unit.failure(output + next(advice, ""), main)
        return Binary(library.read_bytes())
