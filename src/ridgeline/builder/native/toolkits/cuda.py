"""CUDA sources, through nvcc."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ....system.host import release
from ... import architectures
from ...variant import check_bounds
from .. import dependencies, toolchain
from .cpu import Invocation, Toolkit, system_includes, those_at_hand

_LIBRARIES = ("cuda", "cublas", "cublasLt")
_USUAL_CAPABILITIES = ("7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")


class Cuda(Toolkit):
    backend, prefix, suffixes = "cuda", "cu", (".cu",)

    def find_tools(self) -> toolchain.Compiler:
        cxx, nvcc, bounds = toolchain.cxx(), toolchain.nvcc(), self.project.config.general.cuda
        check_bounds("nvcc", nvcc.release, "general.cuda", bounds.minver, bounds.maxver)
        self.kernels = {
            key: kernel
            for key, kernel in self.kernels.items()
            if nvcc.release >= (release(kernel.cuda_minver or "") or (0, 0))
        }
        self.nvcc, self.release, self.versions = nvcc, nvcc.release, [nvcc.version]
        # PyTorch's headers include those of cuBLAS and cuSPARSE, which a small toolkit lacks.
        is_whole = any((f / "cusparse.h").exists() for f in (*nvcc.includes, Path("/usr/include")))
        wheels = [] if is_whole else dependencies.cuda_wheels(nvcc.release.major)
        self.flags = system_includes([*nvcc.includes, *(wheel / "include" for wheel in wheels)])
        self.libraries = [*nvcc.libraries, *(wheel / "lib" for wheel in wheels)]
        return cxx

    def _capabilities(self, key: str) -> list[str]:
        """Of one table. Those that this nvcc does not know are left out, as they are for others."""
        language = self.kernels[key].language if key in self.kernels else None
        if language == "rust-cutile" or not (language == "rust-cuda-oxide" or self.sources_of(key)):
            return []
        known, number = self.nvcc.capabilities, architectures.number_of
        listed = self.kernels[key].cuda_capabilities if key in self.kernels else []
        chosen = [c for c in listed or self.asked or _USUAL_CAPABILITIES if number(c) in known]
        if listed and self.asked:  # whatever is listed for the same generation
            generations = {number(capability) // 10 for capability in self.asked}
            chosen = [c for c in chosen if number(c) // 10 in generations] or chosen
        if not chosen:
            problem = f"nvcc {self.nvcc.release} compiles for none of {listed or self.asked}"
            raise self.project.mistake(f"{key}.cuda-capabilities", problem)
        return chosen if listed or self.asked else [*chosen[:-1], f"{chosen[-1]}+PTX"]

    def archs(self, keys: Iterable[str]) -> list[str]:
        return architectures.in_order(c for key in keys for c in self._capabilities(key))

    def _device_code(self, key: str) -> Iterator[str]:
        for capability in self._capabilities(key):
            name = capability.removesuffix("+PTX").replace(".", "")
            yield f"-gencode=arch=compute_{name},code=sm_{name}"
            if capability.endswith("+PTX"):
                yield f"-gencode=arch=compute_{name},code=compute_{name}"

    def invocation(self, key: str, path: str, host_flags: Sequence[str]) -> Invocation | None:
        if not path.endswith(self.suffixes):
            return None
        passed = (flag for flag in host_flags if not re.search(r"[\s,]", flag))
        flags = [
            *(f"-Xcompiler={flag}" for flag in passed),
            "--expt-relaxed-constexpr",
            *["--expt-extended-lambda", "-DENABLE_FP8"] * bool(self.project.config.torch),
            *self._device_code(key),
            *(self.kernels[key].cuda_flags if key in self.kernels else ()),
        ]
        return Invocation([self.nvcc.path, "-ccbin", self.cxx.command[-1]], flags)

    def link_flags(self) -> list[str]:
        # A framework that calls through TVM-FFI may not have loaded a CUDA runtime.
        static = ["-lcudart_static", "-Wl,--exclude-libs,ALL"]
        runtime = ["-lcudart"] if self.project.config.torch else static
        return [*runtime, *those_at_hand(_LIBRARIES, self.libraries)]
