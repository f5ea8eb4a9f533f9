"""A [ridgeline] project: its `rl.Kernel`s, compiled ahead of time for every architecture."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from .. import settings
from ..errors import ArgumentValueError, PackageError, SetupError
from ..hub.request import Progress
from ..jit import cc, nvrtc
from ..jit.headers import Headers
from ..jit.unit import Source
from . import architectures
from .binaries import compile_all, write_pack
from .contents import hashes_of, write_files
from .project import Project, files_in
from .provenance import RIDGELINE_FOLDER
from .rewriting import COPY
from .runtime import Standalone
from .schema import as_capability
from .survey import Use, own_script, survey
from .variant import Job, Skipped, check_bounds, compiled_name, tvm_ffi_name


class Planner:
    """The project is imported once for all its variants, and only if one has to be built."""

    def __init__(self, project: Project, names: Sequence[str], progress: Progress) -> None:
        table = project.config.ridgeline
        assert table
        self._project, self._progress, self._examples = project, progress, table.examples
        capabilities, sets = architectures.split(names)
        try:
            chosen = capabilities or architectures.in_order(table.cuda_capabilities)
            self._gpus = list(dict.fromkeys(map(architectures.cubin_target, chosen)))
        except ArgumentValueError as error:
            if capabilities:
                raise ArgumentValueError(f"--arch: {error}") from None
            raise project.mistake("ridgeline.cuda-capabilities", str(error)) from None
        has_cpu = "cpu" in project.config.general.backends
        self._cpus = (sets or architectures.cpu_targets()) if has_cpu else []
        self._python = Standalone(project.python_files(), project.python_folder)
        self._targets: set[str] = set()
        if self._examples:
            project.require("ridgeline.examples", self._examples)
        elif self._python.op:
            problem = f"the package uses ridgeline.{self._python.op}, whose kernels depend on"
            advice = 'Add examples = "examples.py", a script that makes the calls to build for'
            raise project.mistake("ridgeline.examples", f"{problem} its arguments. {advice}")

    @cached_property
    def _uses(self) -> list[Use]:
        project, general = self._project, self._project.config.general
        needs = (needs for backend in general.backends for needs in general.needs(backend))
        dependencies = [kernel.repo_id for each in needs for kernel in each.kernel_depends]
        examples = self._examples and str(project.folder / self._examples)
        details = json.dumps([self._python.users, dependencies, examples])
        command = own_script("list_project", project.python_folder, details)
        return survey(command, sorted(self._targets), general=True)

    def _check_travels(self, source: Source, headers: Headers, variant: Path) -> None:
        """The package finds a binary by hashing its sources, so it needs them all."""
        inside, folders = self._project.python_folder, []
        for folder in source.folders:
            if folder.is_relative_to(inside):
                folders.append(variant / folder.relative_to(inside))
            elif folder.is_relative_to(RIDGELINE_FOLDER):
                return
        moved = replace(source, folders=tuple(folders)).include_folders
        has_left = any(not folder.resolve().is_relative_to(variant.resolve()) for folder in folders)
        has_left |= any(index is None for index, _ in headers.places)
        if has_left or len(folders) < len(source.folders) or not headers.is_current(moved):
            raise PackageError(
                f"Kernel {source.name}: expected its sources and headers inside {inside}, and "
                "found through Path(__file__).parent, since only that folder is shipped"
            )

    def _fill(self, backend: str, folder: Path, _: str) -> int:
        # A machine with a GPU gets the CUDA variant, and has arrays on its CPU too.
        uses = [use for use in self._uses if use.backend in (backend, "cpu")]
        if not (self._python.op or any(use.backend == backend for use in uses)):
            problem = f"no rl.Kernel of the package has a source for {backend}"
            raise self._project.mistake("general.backends", f'{problem}. Remove "{backend}"')
        write_files(folder, self._python.files)
        binaries, compiled = compile_all((use.source for use in uses), self._progress)
        for source, binary in binaries:
            self._check_travels(source, binary.headers[0], folder)
        write_pack(folder / COPY / settings.PACKAGED_KERNELS.name, binaries)
        return compiled

    def _nvrtc(self) -> tuple[str, str]:
        """The back end's part of the name, and the compiler's version."""
        try:
            for target in self._gpus:
                nvrtc.check_makes_cubins(target)
        except SetupError as error:
            raise Skipped(str(error)) from None
        version, bounds = nvrtc.library().version, self._project.config.general.cuda
        check_bounds("NVRTC", version, "general.cuda", bounds.minver, bounds.maxver)
        # A cubin runs on every driver of its major version.
        return f"cu{version[0]}0", nvrtc.version()

    def _script_files(self) -> dict[str, bytes]:
        """The examples, and the project's files that they name, such as a list of shapes."""
        if not self._examples:
            return {}
        folder = self._project.folder
        script = (folder / self._examples).read_bytes()
        names = set(re.split("[/\"']", script.decode(errors="replace")))
        named = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in files_in(folder, ("build",))
            if path.name in names
        }
        return {**named, self._examples: script}

    def job(self, backend: str) -> Job:
        if backend not in ("cpu", "cuda"):
            raise Skipped("an rl.Kernel has sources for cpu and cuda only")
        gpus = self._gpus if backend == "cuda" else []
        name, compiler = self._nvrtc() if gpus else ("cpu", "")
        self._targets |= {*gpus, *self._cpus}
        own = {path.name: path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))}
        inputs = [
            *(hashes_of(self._python.files), hashes_of(own), hashes_of(self._script_files())),
            *(cc.version(), compiler, gpus, self._cpus, settings.debug(), settings.portable()),
        ]
        archs = [as_capability(target) for target in gpus]
        variant = compiled_name(tvm_ffi_name(), name)
        return Job(variant, backend, inputs, partial(self._fill, backend), archs)
