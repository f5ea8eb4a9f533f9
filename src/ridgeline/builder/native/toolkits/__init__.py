"""What each back end adds to a build: its compilers, their flags and its libraries."""

from collections.abc import Sequence

from ... import architectures
from ...project import Project
from ...variant import Skipped
from .cpu import Toolkit
from .cuda import Cuda
from .rocm import Rocm
from .xpu import Xpu

_TOOLKITS = {toolkit.backend: toolkit for toolkit in (Toolkit, Cuda, Rocm, Xpu)}


def toolkit_for(project: Project, backend: str, arch_names: Sequence[str]) -> Toolkit:
    asked = architectures.by_backend(arch_names)
    if backend not in _TOOLKITS:
        raise Skipped(f"Ridgeline compiles C++ for {', '.join(_TOOLKITS)} only")
    every = project.config.kernel
    kernels = {f"kernel.{name}": k for name, k in every.items() if k.backend == backend}
    if every and not kernels:
        raise Skipped(f"no [kernel] table is for {backend}")
    return _TOOLKITS[backend](project, kernels, asked.get(backend, []))
