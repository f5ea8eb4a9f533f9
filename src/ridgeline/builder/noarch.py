"""A [torch-noarch] project: Python alone, such as Triton, Helion or Pallas."""

from pathlib import Path

from .contents import hashes_of, template, write_python
from .project import Project
from .variant import Job


def job(project: Project, backend: str) -> Job:
    table = project.config.torch_noarch
    assert table
    contents = project.python_files()

    def files(name: str) -> dict[str, bytes]:
        return {**contents, "_ops.py": template("noarch_ops.py", id=name)}

    def fill(folder: Path, name: str) -> int:
        write_python(project, folder, name, files(name))
        return 0

    archs = {"cuda": table.cuda_capabilities, "rocm": table.rocm_archs}.get(backend, [])
    return Job(f"torch-{backend}", backend, hashes_of(files("")), fill, archs)
