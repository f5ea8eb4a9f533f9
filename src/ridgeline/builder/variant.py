"""One variant to build: its id and metadata, and the steps that every kind shares."""

import base64
import ctypes
import hashlib
import io
import json
import os
import platform
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from ..errors import RidgelineError, SetupError
from ..hub import integrity
from ..hub.hashing import hash_of, names_in
from ..hub.metadata import FILE_NAME, Metadata
from ..system import host
from .project import Project

Progress = Callable[[str], None]

TEMPLATES = Path(__file__).parent / "templates"
# The first release of `kernels` that understands each feature.
FIRST_CLIENTS = {"kernel-depends": "0.17.0", "build-layout": "0.19.1"}
_AT_CWD, _EXCHANGE = -100, 2


class Skipped(SetupError):
    """This back end cannot be built, by Ridgeline or on this machine."""


@dataclass(frozen=True)
class Job:
    name: str
    backend: str
    inputs: object  # all that decides the files, as JSON
    fill: Callable[[Path, str], int]  # given a folder and the id; returns how much it compiled
    archs: Sequence[str] = ()


def template(name: str, **values: str) -> bytes:
    return Template((TEMPLATES / f"{name}.in").read_text()).substitute(values).encode()


def hashes_of(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}


def compiled_name(framework: str, backend: str) -> str:
    return f"{framework}-{backend}-{platform.machine()}-linux"


def compact(version: host.Release) -> str:
    return f"{version.major}{version.minor}"


def check_bounds(
    tool: str, version: tuple[int, int], table: str, least: str | None, most: str | None
) -> None:
    for key, bound, sign in (("minver", least, -1), ("maxver", most, 1)):
        limit = host.release(bound or "")
        if limit and (version > limit) - (version < limit) == sign:
            raise Skipped(f"{table}.{key} is {bound}, and {tool} is {host.Release(*version)}")


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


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


def first_client(facts: Mapping[str, Any]) -> str | None:
    used = [
        FIRST_CLIENTS[key] for key in FIRST_CLIENTS if facts.get(key) not in (None, [], "files")
    ]
    return max(used, default=None)


def facts_of(project: Project, job: Job) -> dict[str, Any]:
    """The metadata, less the digest and the provenance."""
    general, needs = project.config.general, project.config.general.needs(job.backend)
    python = [name for each in needs for name in each.python_depends]
    kernels = [
        d.model_dump(by_alias=True, exclude_none=True) for n in needs for d in n.kernel_depends
    ]
    optional = {
        "upstream": general.upstream,
        "source": general.source,
        "kernel-depends": kernels,
        "build-layout": "zip" if general.build_layout == "zip" else None,
    }
    optional["kernels-minver"] = first_client(optional)
    facts = {
        "name": general.name,
        "version": general.version,
        "license": general.license,
        "python-depends": sorted({*python, *["tvm-ffi"] * job.name.startswith("tvm-ffi")}),
        "backend": {"type": job.backend, **({"archs": list(job.archs)} if job.archs else {})},
        **{key: value for key, value in optional.items() if value},
    }
    content = hashlib.sha256(json.dumps([facts, job.name, job.inputs]).encode()).hexdigest()
    facts = {"id": f"_{project.module}_{job.backend}_{content[:16]}", **facts}
    Metadata.from_bytes(json.dumps(facts).encode(), project.folder / "build.toml")
    return facts


def digest_of(folder: Path) -> dict[str, Any]:
    hashes = {
        name: base64.b64encode(bytes.fromhex(hash_of(folder / name, "sha256"))).decode()
        for name in sorted(names_in(folder))
    }
    return {"algorithm": "sha256", "files": hashes}


def intact_digest(folder: Path, wanted_id: str) -> dict[str, Any] | None:
    """The digest of the build that is there, if it is that build and nothing has touched it."""
    try:
        metadata = Metadata.read_from_file(folder / FILE_NAME)
        if metadata.id != wanted_id or not metadata.digest:
            return None
        integrity.verify(folder, metadata.digest, None, "")
    except RidgelineError:
        return None
    return metadata.digest.model_dump()


def put_in_place(draft: Path, target: Path) -> None:
    """Whatever was there ends up at `draft`, or beside it."""
    if not target.exists():
        draft.rename(target)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if not exchange or exchange(_AT_CWD, bytes(draft), _AT_CWD, bytes(target), _EXCHANGE):
        # This file system cannot swap in one step. `building` mends a kill between these two.
        target.rename(draft.with_name(f"{draft.name}.last"))
        draft.rename(target)
