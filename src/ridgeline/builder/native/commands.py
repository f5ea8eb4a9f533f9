"""Turns the tables of one back end into compiler commands."""

import hashlib
import json
import os
import re
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from ... import settings
from ...hub.hashing import hash_of
from ...jit import cc
from ..contents import hashes_of
from ..project import Project, files_in
from ..schema import Bindings, Kernel
from ..variant import compiled_name
from . import dependencies, old_glibc
from .frameworks import torch_framework, tvm_ffi_framework
from .includes import Scanner
from .ninja import Step
from .rust import Crate
from .toolkits import toolkit_for
from .toolkits.cpu import Invocation, system_includes

OWN_HEADERS = Path(__file__).parent / "include"
_DEVICE_LANGUAGES = {".cu": "cpp-cuda or cpp-rocm", ".hip": "cpp-rocm"}
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C", ".CPP", *_DEVICE_LANGUAGES)
_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp", ".def")
_DEVICE_FLAGS = ("cuda_flags", "hip_flags", "sycl_flags")
# The uses of the build's name that registration.h serves without the macro's being defined.
_LINKED_NAME = re.compile(rb"(?:TORCH_LIBRARY(?:_IMPL)?_EXPAND|REGISTER_EXTENSION)\s*\(\s*\w+")


def _sources(project: Project, listed: set[str]) -> dict[str, bytes]:
    """Those, and whatever they might include. Other back ends' compiled sources are left out."""
    others = {path for kernel in project.config.kernel.values() for path in kernel.src}
    found = (p.relative_to(project.folder) for p in files_in(project.folder, ("build", "result")))
    included = (
        str(path)
        for path in found
        if path.suffix in _HEADERS or (path.suffix in _COMPILED and str(path) not in others)
    )
    return {path: (project.folder / path).read_bytes() for path in sorted({*listed, *included})}


class Build:
    def __init__(self, project: Project, names: Sequence[str], backend: str) -> None:
        config, self.project = project.config, project
        self.toolkit = toolkit = toolkit_for(project, backend, names)
        bindings = config.torch or config.tvm_ffi
        assert bindings
        self.bindings = bindings
        self.framework = (
            torch_framework(config.torch, toolkit) if config.torch else tvm_ffi_framework()
        )
        self.tables: dict[str, Bindings | Kernel] = {config.framework: bindings}
        self.tables |= {key: table for key, table in toolkit.kernels.items() if not table.is_rust}
        self.versions = [toolkit.cxx.version, *toolkit.versions, self.framework.version]
        self.name = compiled_name(self.framework.name, toolkit.name)
        self.work = f"{project.work_folder.name}/{self.name}"
        self.translated = f"{self.work}/translated"
        crates = [key for key in toolkit.kernels if key not in self.tables]
        if len(crates) > 1:  # each would bring its own standard library
            problem = f"{crates[0]} is in Rust too, and a back end takes one crate"
            raise project.mistake(crates[1], f"{problem}. Make it a dependency of the other")
        self.crate = Crate(toolkit, crates[0], self.work) if crates else None
        for key, table in self.tables.items():
            for path in table.src:
                project.require(f"{key}.src", path)
        self.sources = _sources(project, {p for table in self.tables.values() for p in table.src})
        self.stamps = self.read_stamps()

    def read_stamps(self) -> dict[str, str]:
        """For each compiled source, a hash of the files and the tools that make its object."""
        scanner, stamps = Scanner(self.project.folder), dict[str, str]()
        for key, table in self.tables.items():
            flags = [
                *(f"-I{folder}" for folder in (*table.include, *settings.c_include_path())),
                *(*self.toolkit.cxx.command, *table.cxx_flags),
                *(flag for name in _DEVICE_FLAGS for flag in getattr(table, name, ())),
            ]
            for path in (path for path in table.src if path.endswith(_COMPILED)):
                reach = scanner.reach(path, flags)
                rest = {} if reach.is_complete else self._as_compiler_sees(key, path)
                tools = [*self.versions, path.endswith(".c") and cc.version()]
                text = json.dumps([reach.hashes, rest, tools])
                stamps.setdefault(path, hashlib.sha256(text.encode()).hexdigest()[:32])
        return stamps

    def _as_compiler_sees(self, key: str, path: str) -> object:
        """It takes seconds with PyTorch's headers, so it is for what the scanner cannot follow."""
        driver, flags = self._compiler(key, path)
        lenient = ["-MG"] * bool(self.toolkit.translation(path))  # it names another maker's headers
        command = [*driver, *flags, f"-I{OWN_HEADERS}", "-M", *lenient, f"./{path}"]
        rule = subprocess.run(command, cwd=self.project.folder, capture_output=True).stdout
        read = (self.project.folder / name for name in cc.files_in_rule(os.fsdecode(rule)))
        return [hashes_of(self.sources), [hash_of(f, "sha256") for f in read if f.is_file()]]

    def _mentions(self, word: str) -> bool:
        return any(word.encode() in _LINKED_NAME.sub(b"", text) for text in self.sources.values())

    def _compiler(self, key: str, path: str) -> Invocation:
        table, framework, toolkit = self.tables[key], self.framework, self.toolkit
        depends = (name for name in getattr(table, "depends", ()) if name.startswith("cutlass"))
        outside = [
            *framework.includes,
            *(folder for name in depends for folder in dependencies.cutlass(name)),
            Path(sysconfig.get_path("include")),
        ]
        common = [
            *("-O3", "-DNDEBUG", f"-D{toolkit.backend.upper()}_KERNEL"),
            *(f"-I{folder}" for folder in (*table.include, f"{self.work}/include")),
            *toolkit.flags,
            *system_includes(outside),
        ]
        if path.endswith(".c"):
            return Invocation(cc.command(), [*common, "-fPIC"])
        host = ["-fPIC", *toolkit.cxx.flags, f"-ffile-prefix-map={framework.includes[0]}=."]
        if not (own := toolkit.invocation(key, path, host)):
            if languages := _DEVICE_LANGUAGES.get(Path(path).suffix):
                raise self.project.mistake(f"{key}.src", f"{path} needs a table of {languages}")
            own = Invocation(toolkit.cxx.command, [*host, *table.cxx_flags])
        return Invocation(own.driver, [*common, *framework.flags, *own.flags])

    def _input(self, key: str, path: str) -> tuple[str, list[str]]:
        """The file that is compiled, and where its headers are looked for first."""
        if not (translation := self.toolkit.translation(path)):
            return f"./{path}", []
        copies = (f"-I{self.translated}/{folder}" for folder in self.tables[key].include)
        # What was not copied, such as a header outside the project, is found where it is.
        return f"{self.translated}/{translation}", [*copies, f"-idirafter./{Path(path).parent}"]

    def steps(self, name: str) -> list[Step]:
        macro, toolkit = self.framework.macro, self.toolkit
        naming = [f"-D{macro}={name}"] * self._mentions(macro)
        steps: dict[str, Step] = {}
        for key, table in self.tables.items():
            for path in (path for path in table.src if path.endswith(_COMPILED)):
                output = f"{self.work}/objects/{path}.o"
                (driver, flags), (file, first) = self._compiler(key, path), self._input(key, path)
                files = ["-MD", "-MF", f"{output}.d", "-c", file, "-o", output]
                command = [*driver, *first, *flags, *naming, *files]
                steps.setdefault(path, Step(output, [path], command, True, self.stamps[path]))
        own = (f"{self.work}/{file}" for file in ("linked.cpp", "old_glibc.s"))
        rust = self.crate.steps() if self.crate else []
        inputs = [*(step.output for step in (*steps.values(), *rust[-1:])), *own]
        flags = [flag for table in self.tables.values() for flag in table.cxx_flags]
        link = [
            *(*toolkit.cxx.command, "-shared", "-fPIC", "-s", "-pthread", "-Wl,-Bsymbolic"),
            *inputs,
            *["-fopenmp"] * ("-fopenmp" in flags),
            # A source that is not listed is then an error here, and not where the package loads.
            *["-Wl,-z,defs"] * (toolkit.backend == "cpu" and not self._mentions("Python.h")),
            *(f"-L{folder}" for folder in toolkit.libraries),
            *self.framework.link,
            *toolkit.link_flags(),
            *(self.crate.link_flags() if self.crate else ()),
            *old_glibc.link_flags(),
        ]
        library = f"{self.work}/library.so"
        stamp = hashlib.sha256(json.dumps(self.versions).encode()).hexdigest()[:32]
        last = [*rust, Step(library, inputs, [*link, "-o", library])]
        return [*steps.values(), *(step._replace(stamp=stamp) for step in last)]
