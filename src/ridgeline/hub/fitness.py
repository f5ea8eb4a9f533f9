"""The checks that need a variant's metadata: GPU, client version and Python dependencies."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import MissingDependencyError, PackageError, UnfitBuildError, UnknownDependencyError
from ..system import host as detection
from ..system.host import Host, Release, release
from ..system.targets import cubin_runs
from .metadata import BACKENDS, Metadata

# The release of `kernels` whose format is implemented here.
FORMAT_RELEASE = (0, 19, 3)


class Obstacle(NamedTuple):
    reason: str
    error: type[Exception]  # what to raise if no other variant fits either


class _PythonPackage(NamedTuple):
    distribution: str
    module: str | None
    backend: str | None = None


_PYTHON_PACKAGES = {
    "einops": _PythonPackage("einops", "einops"),
    "helion": _PythonPackage("helion", "helion"),
    "tvm-ffi": _PythonPackage("apache-tvm-ffi", "tvm_ffi"),
    "nvidia-cutlass-dsl": _PythonPackage("nvidia-cutlass-dsl", "cutlass", "cuda"),
    "nki": _PythonPackage("nki", "nki", "neuron"),
    "onednn": _PythonPackage("onednn-devel", None, "xpu"),
}


def python_packages_for(backend: str) -> dict[str, str | None]:
    """What `python-depends` may name, and the module of each."""
    allowed = _PYTHON_PACKAGES.items()
    return {name: package.module for name, package in allowed if package.backend in (None, backend)}


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _cuda_code_runs(entry: re.Match[str], gpu: Release) -> bool:
    built, suffix, has_ptx = Release(int(entry[1]), int(entry[2])), entry[3], entry[4]
    if suffix == "a":
        return gpu == built
    if has_ptx and not suffix:
        return gpu >= built
    return cubin_runs(10 * built.major + built.minor, 10 * gpu.major + gpu.minor)


def runs_on(backend: str, archs: Sequence[str], gpu: str) -> bool:
    if backend == "rocm":
        return gpu in archs
    found = (re.fullmatch(r"(\d{1,3})\.(\d{1,3})([af]?)(\+PTX)?", arch) for arch in archs)
    entries, capability = [entry for entry in found if entry], release(gpu)
    # Entries that we cannot read may be of a later format, and prove nothing.
    return not entries or not capability or any(_cuda_code_runs(e, capability) for e in entries)


def _gpu_obstacle(metadata: Metadata, host: Host) -> Obstacle | None:
    backend, archs = metadata.backend.backend_type.lower(), metadata.backend.archs
    if archs and backend not in (*BACKENDS, "agnostic"):  # a slip would switch this check off
        reason = f"backend.type: expected one of {', '.join(BACKENDS)}, got {backend!r}"
        return Obstacle(reason, PackageError)
    if not archs or backend not in ("cuda", "rocm") or backend != host.backend.name:
        return None
    gpu = detection.gpu_architecture(backend)
    if not gpu or runs_on(backend, archs, gpu):
        return None
    return Obstacle(
        f"it is built for the GPU architectures {', '.join(archs)}, and this GPU is {gpu} "
        "(check_arch=False loads it anyway, and it may then end the process)",
        UnfitBuildError,
    )


def _client_obstacle(metadata: Metadata) -> Obstacle | None:
    needed = metadata.kernels_minver
    if not needed or numbers_of(needed) <= FORMAT_RELEASE:
        return None
    ours = ".".join(map(str, FORMAT_RELEASE))
    return Obstacle(
        f"it needs kernels {needed}, and this Ridgeline implements the format of kernels {ours}",
        UnfitBuildError,
    )


def _python_obstacle(metadata: Metadata, host: Host) -> Obstacle | None:
    for name in metadata.python_depends:
        package = _PYTHON_PACKAGES.get(name)
        if not package or package.backend not in (None, host.backend.name):
            reason = f"the format allows no Python dependency {name!r} on {host.backend.name}"
            return Obstacle(reason, UnknownDependencyError)
        if package.module and not detection.has_module(package.module):
            reason = f"it needs the Python package {name}: pip install {package.distribution}"
            return Obstacle(reason, MissingDependencyError)
    return None


def obstacle(metadata: Metadata, host: Host, check_arch: bool) -> Obstacle | None:
    return (
        _client_obstacle(metadata)
        or (_gpu_obstacle(metadata, host) if check_arch else None)
        or _python_obstacle(metadata, host)
    )
