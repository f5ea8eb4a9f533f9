"""The packages that a project names in its `pyproject.toml`."""

from pathlib import Path

from ..errors import PackageError, PackageNotFoundError, RidgelineError
from . import files, locks
from .build_hook import LOCK_NAME
from .request import Request

PROJECT_FILE = "pyproject.toml"
TABLE = "[tool.kernels.dependencies]"


def folder_of(project: Path) -> Path:
    if project.is_file() and project.name in (PROJECT_FILE, LOCK_NAME):
        return project.parent
    if not project.is_dir():
        raise PackageNotFoundError(f"expected the folder of a {PROJECT_FILE}, got {project}")
    return project


def requests_in(path: Path) -> list[Request] | None:
    """None if the file has no such table."""
    table = files.parse_toml(files.read_text(path, locks.SIZE_LIMIT), path)
    for key in ("tool", "kernels", "dependencies"):
        if key not in table:
            return None
        if not isinstance(table := table[key], dict):
            raise PackageError(f'{path}: expected {TABLE} to hold lines like "owner/name" = 1')
    requests = []
    for repo_id, version in table.items():
        try:
            requests.append(Request(repo_id, version))
        except RidgelineError as error:
            raise PackageError(f"{path}: {TABLE}: {repo_id!r}: {error}") from None
    return requests
