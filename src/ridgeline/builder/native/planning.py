"""Turns the tables of one back end into compiler commands."""

import re
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import ArgumentValueError
from ...jit import cc
from ...system.host import release
from .. import architectures
from ..project import Project, files_in
from ..schema import Bindings, Kernel
from ..variant import (
    Job,
    Progress,
    Skipped,
    check_bounds,
    compact,
    compiled_name,
    hashes_of,
    template,
    write_python,
)
from . import ninja, toolchain
from .frameworks import torch_framework, tvm_ffi_framework
from .ninja import Step

_INCLUDE = Path(__file__).parent / "include"
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".def")
_CUDA_LIBRARIES = ("cuda", "cublas", "cublasLt")
_USUAL_CAPABILITIES = ("7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
# The uses of the build's name that registration.h serves without the macro's being defined.
_LINKED_NAME = re.compile(rb"(?:TORCH_LIBRARY(?:_IMPL)?_EXPAND|REGISTER_EXTENSION)\s*\(\s*\w+")


def _kernels(project: Project, backend: str) -> dict[str, Kernel]:
    if backend not in ("cpu", "cuda"):
        raise Skipped("Ridgeline compiles C++ for cpu and cuda only")
    kernels = {name: k for name, k in project.config.kernel.items() if k.backend == backend}
    for name, kernel in kernels.items():
        if not kernel.language.startswith("cpp-"):
            raise Skipped(f"kernel.{name} is {kernel.language}, which Ridgeline cannot compile yet")
    if not kernels and project.config.kernel:
        raise Skipped(f"no [kernel] table is for {backend}")
    return kernels


class _Build:
    def __init__(self, project: Project, names: Sequence[str], backend: str) -> None:
        config, self.project, self.backend = project.config, project, backend
        kernels, self.cxx = _kernels(project, backend), toolchain.cxx()
        self.asked, sets = architectures.split(names)
        if sets:
            raise ArgumentValueError("--arch: for C++ sources, set instruction sets in cxx-flags")
        self.nvcc = nvcc = toolchain.nvcc() if backend == "cuda" else None
        if nvcc:
            bounds = config.general.cuda
            check_bounds("nvcc", nvcc.release, "general.cuda", bounds.minver, bounds.maxver)
            kernels = {
                name: kernel
                for name, kernel in kernels.items()
                if nvcc.release >= (release(kernel.cuda_minver or "") or (0, 0))
            }
        bindings = config.torch or config.tvm_ffi
        assert bindings
        self.bindings = bindings
        self.framework = (
            torch_framework(config.torch, backend, nvcc)
            if config.torch
            else tvm_ffi_framework(nvcc)
        )
        self.tables: dict[str, Bindings | Kernel] = {
            config.framework: bindings,
            **{f"kernel.{name}": kernel for name, kernel in kernels.items()},
        }
        self.name = compiled_name(
            self.framework.name, f"cu{compact(nvcc.release)}" if nvcc else backend
        )
        self.work = f"{project.work_folder.name}/{self.name}"
        for key, table in self.tables.items():
            for path in table.src:
                project.require(f"{key}.src", path)
        listed = [project.folder / path for table in self.tables.values() for path in table.src]
        headers = (p for p in files_in(project.folder, ("build", "result")) if p.suffix in _HEADERS)
        self.sources = {
            str(p.relative_to(project.folder)): p.read_bytes() for p in (*listed, *headers)
        }

    def _mentions(self, word: str) -> bool:
        return any(word.encode() in _LINKED_NAME.sub(b"", text) for text in self.sources.values())

    def capabilities(self, key: str) -> list[str]:
        """Of one table. Those that this nvcc does not know are left out, as they are for others."""
        if not self.nvcc or not any(path.endswith(".cu") for path in self.tables[key].src):
            return []
        known, number = self.nvcc.capabilities, architectures.number_of
        listed = getattr(self.tables[key], "cuda_capabilities", [])
        chosen = [c for c in listed or self.asked or _USUAL_CAPABILITIES if number(c) in known]
        if listed and self.asked:  # whatever is listed for the same generation
            generations = {number(capability) // 10 for capability in self.asked}
            chosen = [c for c in chosen if number(c) // 10 in generations] or chosen
        if not chosen:
            problem = f"nvcc {self.nvcc.release} compiles for none of {listed or self.asked}"
            raise self.project.mistake(f"{key}.cuda-capabilities", problem)
        return chosen if listed or self.asked else [*chosen[:-1], f"{chosen[-1]}+PTX"]

    def _device_code(self, key: str) -> Iterator[str]:
        for capability in self.capabilities(key):
            name = capability.removesuffix("+PTX").replace(".", "")
            yield f"-gencode=arch=compute_{name},code=sm_{name}"
            if capability.endswith("+PTX"):
                yield f"-gencode=arch=compute_{name},code=compute_{name}"

    def _compiler(self, key: str, path: str) -> list[str]:
        table, framework, nvcc = self.tables[key], self.framework, self.nvcc
        depends = (name for name in getattr(table, "depends", ()) if name.startswith("cutlass"))
        outside = [
            *framework.includes,
            *(folder for name in depends for folder in toolchain.cutlass(name)),
            Path(sysconfig.get_path("include")),
        ]
        common = [
            *("-O3", "-DNDEBUG", f"-D{self.backend.upper()}_KERNEL"),
            *(f"-I{folder}" for folder in (*table.include, f"{self.work}/include")),
            *(word for folder in outside for word in ("-isystem", str(folder))),
        ]
        # Statics in templates would otherwise be shared with other packages' namesakes.
        host = ["-fPIC", *["-fno-gnu-unique"] * ("clang" not in self.cxx.version)]
        host += [f"-ffile-prefix-map={folder}=." for folder in framework.includes[:1]]
        if path.endswith(".cu"):
            if not nvcc:
                raise self.project.mistake(f"{key}.src", f"{path} needs a cpp-cuda kernel's table")
            passed = [f"-Xcompiler={flag}" for flag in host if not re.search(r"[\s,]", flag)]
            device = [
                *framework.cuda_flags,
                *self._device_code(key),
                *getattr(table, "cuda_flags", ()),
            ]
            return [
                nvcc.path,
                "-ccbin",
                self.cxx.command[-1],
                *common,
                *framework.flags,
                *passed,
                *device,
            ]
        toolkit = [
            word for folder in (nvcc.includes if nvcc else ()) for word in ("-isystem", str(folder))
        ]
        if path.endswith(".c"):
            return [*cc.command(), *common, *toolkit, "-fPIC"]
        return [*self.cxx.command, *common, *toolkit, *framework.flags, *host, *table.cxx_flags]

    def steps(self, name: str) -> list[Step]:
        macro = self.framework.macro
        naming = [f"-D{macro}={name}"] * self._mentions(macro)
        steps: dict[str, Step] = {}
        for key, table in self.tables.items():
            for path in (path for path in table.src if path.endswith(_COMPILED)):
                output = f"{self.work}/objects/{path}.o"
                files = ["-MD", "-MF", f"{output}.d", "-c", f"./{path}", "-o", output]
                command = [*self._compiler(key, path), *naming, *files]
                steps.setdefault(path, Step(output, [path], command, is_the_authors=True))
        inputs = [*(step.output for step in steps.values()), f"{self.work}/linked.cpp"]
        flags = [flag for table in self.tables.values() for flag in table.cxx_flags]
        toolkit = self.nvcc.libraries if self.nvcc else []
        link = [
            *(*self.cxx.command, "-shared", "-fPIC", "-s", "-pthread", "-Wl,-Bsymbolic", *inputs),
            *["-fopenmp"] * ("-fopenmp" in flags),
            # A source that is not listed is then an error here, and not where the package loads.
            *["-Wl,-z,defs"] * (not self.nvcc and not self._mentions("Python.h")),
            *(f"-L{folder}" for folder in toolkit),
            *self.framework.link,
            # These come last, where --as-needed drops the ones that nothing calls.
            *(
                f"-l{n}"
                for n in _CUDA_LIBRARIES
                if any((f / f"lib{n}.so").exists() for f in toolkit)
            ),
        ]
        library = f"{self.work}/library.so"
        return [*steps.values(), Step(library, inputs, [*link, "-o", library])]


def _write_if_changed(path: Path, data: bytes) -> None:
    if not path.is_file() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def job(project: Project, names: Sequence[str], progress: Progress, backend: str) -> Job:
    build = _Build(project, names, backend)
    contents = project.python_files(build.bindings.pyext)
    depth = str(int(project.config.general.build_layout == "zip"))
    registration = (_INCLUDE / "registration.h").read_bytes()

    def python(name: str) -> dict[str, bytes]:
        return {**contents, "_ops.py": template(build.framework.ops_template, id=name, depth=depth)}

    def fill(folder: Path, name: str) -> int:
        work = project.folder / build.work
        _write_if_changed(work / "include/registration.h", registration)
        _write_if_changed(work / "linked.cpp", template("linked.cpp", id=name))
        compiled = ninja.run(project.folder, build.work, build.steps(name), progress)
        shutil.copyfile(work / "library.so", folder / f"{name}.so")
        write_python(project, folder, name, python(name))
        return compiled

    # Where the tools are installed does not count; their versions do.
    flags = [
        w for step in build.steps("") for w in step.command if not re.match(r"(-[\w=-]*)?/", w)
    ]
    versions = [build.cxx.version, build.nvcc and build.nvcc.version, build.framework.version]
    texts = [python(""), build.sources, {"registration.h": registration}]
    archs = architectures.in_order(c for key in build.tables for c in build.capabilities(key))
    return Job(build.name, backend, [flags, versions, *map(hashes_of, texts)], fill, archs)
