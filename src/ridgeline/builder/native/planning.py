"""One variant of a [torch] or [tvm-ffi] project."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ...errors import PackageError
from ...hub.request import Progress
from ..contents import hashes_of, mirror, template, write_if_changed, write_python
from ..project import Project
from ..variant import Job
from . import ninja, old_glibc
from .commands import OWN_HEADERS, Build


def job(project: Project, names: Sequence[str], progress: Progress, backend: str) -> Job:
    build = Build(project, names, backend)
    contents = project.python_files(build.bindings.pyext)
    depth = str(int(project.config.general.build_layout == "zip"))
    registration = (OWN_HEADERS / "registration.h").read_bytes()
    rust = build.crate.compile(progress) if build.crate else {}

    def python(name: str) -> dict[str, bytes]:
        return {**contents, "_ops.py": template(build.framework.ops_template, id=name, depth=depth)}

    def fill(folder: Path, name: str) -> int:
        work = project.folder / build.work
        write_if_changed(work / "include/registration.h", registration)
        write_if_changed(work / "linked.cpp", template("linked.cpp", id=name))
        write_if_changed(work / "old_glibc.s", old_glibc.assembly())
        mirror(project.folder / build.translated, build.toolkit.translate(build.sources))
        for file, data in rust.items():
            write_if_changed(work / "rust" / file, data)
        compiled = ninja.run(project.folder, build.work, build.steps(name), progress)
        if build.read_stamps() != build.stamps:  # the id would stand for other code
            raise PackageError("a source changed during the build: build again")
        shutil.copyfile(work / "library.so", folder / f"{name}.so")
        write_python(project, folder, name, python(name))
        return compiled

    # Where the tools are installed does not count; their versions do.
    flags = [
        w for step in build.steps("") for w in step.command if not re.match(r"(-[\w=-]*)?/", w)
    ]
    tables = [table.model_dump() for table in build.tables.values()]
    texts = [python(""), build.sources, {"registration.h": registration}]
    texts.append({"linked.cpp": template("linked.cpp", id="")} | rust)
    archs = build.toolkit.archs(build.tables | build.toolkit.kernels)
    inputs = [flags, tables, build.versions, build.stamps, *map(hashes_of, texts)]
    return Job(build.name, backend, inputs, fill, archs)
