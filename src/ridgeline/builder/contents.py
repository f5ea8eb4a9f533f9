"""Files that are held in memory, by their path: made from templates, hashed and written."""

import hashlib
import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

from ..system.files import write
from .project import Project

TEMPLATES = Path(__file__).parent / "templates"


def template(name: str, **values: str) -> bytes:
    return Template((TEMPLATES / f"{name}.in").read_text()).substitute(values).encode()


def hashes_of(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, data in contents.items():
        write(folder / name, data)


def write_if_changed(path: Path, data: bytes) -> None:
    if not path.is_file() or path.read_bytes() != data:
        write(path, data)


def mirror(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Files that stay the same keep their times, so that ninja and cargo pass them over."""
    for path in folder.rglob("*"):
        if path.is_file() and str(path.relative_to(folder)) not in contents:
            path.unlink()
    for name, data in contents.items():
        write_if_changed(folder / name, data)


def archive_of(contents: Mapping[str, bytes]) -> bytes:
    """The same bytes for the same contents."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in sorted(contents):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, contents[name], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def write_python(project: Project, folder: Path, name: str, contents: Mapping[str, bytes]) -> None:
    is_zip = project.config.general.build_layout == "zip"
    write_files(folder, {f"{name}.zip": archive_of(contents)} if is_zip else contents)
