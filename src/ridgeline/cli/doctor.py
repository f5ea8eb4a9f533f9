"""ridgeline doctor"""

import os
import shlex
import tempfile
from collections.abc import Callable
from importlib import metadata
from itertools import starmap
from typing import NamedTuple

import typer

from .. import settings
from ..errors import RidgelineError
from ..system.files import writing
from .output import JsonOption, print_json

# A user who brings these has not had pip check their releases.
OPTIONAL_PACKAGES = {
    "torch>=2.11": "for kernelize, bench and speedup",
    "transformers>=5": "for speedup",
    "jax-tvm-ffi>=0.1.3": "for JAX arrays",
}


class Finding(NamedTuple):
    name: str
    ok: bool
    detail: str  # what was found, or how to get what is missing


def _c_compiler() -> str:
    from ..jit import cc
    from ..jit.unit import Source
    from ..system import cpu

    files = {"check.c": "#include <stdio.h>\nint check(void) { return EOF; }\n"}
    cc.compile_unit(cc.unit_of(Source("a test file", "cpu", cpu.instruction_set(), files)))
    return f"{cc.version()}, compiling for {cpu.instruction_set()}"


def _cache() -> str:
    from ..jit import cache

    with writing(
        folder := cache.folder(), ". Set RIDGELINE_CACHE, or every process compiles again"
    ):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(4096))  # an empty file fits on a full disk
    return f"{folder}, {len(cache.files())} entries, up to {settings.cache_size() / 2**20:g} MiB"


def _packs() -> str:
    from ..jit import packs

    for pack in packs.in_use():
        for target, entries in pack.entries.items():
            for entry in entries:
                pack.read(entry, target)
    return ", ".join(map(str, packs.in_use()))


def _nvrtc() -> str:
    from ..jit import nvrtc

    found = nvrtc.library()
    return f"{found.version[0]}.{found.version[1]}, {os.path.normpath(found.path)}"


def _driver() -> str:
    from ..system import cuda

    cuda.initialize()
    return "runs CUDA {}.{}".format(*cuda.driver_version())


def _gpus() -> str:
    from ..jit import build, nvrtc
    from ..system import cuda

    gpus = [cuda.gpu(ordinal) for ordinal in range(cuda.gpu_count())]
    build.check_driver_runs_cubins()

    def described(gpu: cuda.Gpu) -> str:
        target = nvrtc.target_for(gpu.architecture)
        how = f", from PTX for {target}: this NVRTC is older" * (target != gpu.architecture)
        return f"{gpu.name} ({gpu.architecture}{how})"

    return ", ".join(map(described, gpus))


def _for_building() -> list[Finding]:
    """What `ridgeline build` needs for C++ and Rust sources, and for each kind of GPU."""
    from ..builder.native import toolchain

    checks: dict[str, tuple[str, Callable[[], str]]] = {
        "C++ compiler": ("C++", lambda: toolchain.cxx().version),
        "ninja": ("C++", toolchain.ninja),
        "nvcc": ("CUDA", lambda: toolchain.nvcc().version),
        "HIP compiler": ("ROCm", lambda: toolchain.hip().version),
        "SYCL compiler": ("XPU", lambda: toolchain.icpx().compiler.version),
        "ocloc": ("XPU", lambda: toolchain.ocloc().version),
        "cargo": ("Rust", lambda: toolchain.cargo().version),
        "cuda-oxide": ("rust-cuda-oxide", lambda: str(toolchain.cuda_oxide())),
    }
    found = ((_examine(name, check), kind) for name, (kind, check) in checks.items())
    return [
        each if each.ok else each._replace(detail=f"only to build {kind} packages: {each.detail}")
        for each, kind in found
    ]


def _examine(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except RidgelineError as error:
        return Finding(name, False, str(error))


def _package(requirement: str, use: str) -> Finding:
    from packaging.requirements import Requirement

    wanted, advice = Requirement(requirement), f"{use}: pip install {shlex.quote(requirement)}"
    version = next((found.version for found in metadata.distributions(name=wanted.name)), None)
    if version is None:
        return Finding(wanted.name, False, advice)
    if not wanted.specifier.contains(version, prereleases=True):
        return Finding(wanted.name, False, f"{version} is installed; {advice}")
    note = ", a build that cannot use a GPU" * version.endswith("+cpu")
    return Finding(wanted.name, True, version + note)


def doctor(as_json: JsonOption = False) -> None:
    """Say what this machine has, and how to get what is missing."""
    needed = [_examine("C compiler", _c_compiler), _package("apache-tvm-ffi", "calls kernels")]
    for_cuda = [_examine("NVRTC", _nvrtc), _examine("NVIDIA driver", _driver)]
    if all(finding.ok for finding in for_cuda):
        for_cuda.append(_examine("GPU", _gpus))
    optional = [_examine("cache", _cache), *starmap(_package, OPTIONAL_PACKAGES.items())]
    packed = [_examine("pack", _packs)] if settings.packs() else []
    findings = [*needed, *for_cuda, *packed, *optional, *_for_building()]
    ready = {"cpu": all(f.ok for f in needed), "cuda": all(f.ok for f in (*needed, *for_cuda))}
    if as_json:
        print_json({"format": 1, "ready": ready, "findings": [f._asdict() for f in findings]})
    else:
        for finding in findings:
            print(f"{'ok' if finding.ok else 'missing':9}{finding.name:16}{finding.detail}")
        print()
        for backend, works in ready.items():
            verb = "be compiled" if packed and not works else "run"
            print(f"{backend.upper()} kernels {'can' if works else 'cannot'} {verb} here.")
    if not (packed[0].ok if packed else ready["cpu"]):
        raise typer.Exit(1)
