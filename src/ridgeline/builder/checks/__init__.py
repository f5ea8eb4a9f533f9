"""`ridgeline check`: what would keep a build from loading elsewhere. It runs none of its code."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import PackageError, PackageNotFoundError, RidgelineError
from ...hub import integrity, variants
from ...hub.builds import LocalBuilds
from ...hub.hashing import names_in
from ...hub.metadata import Metadata
from . import abi, imports, layers, metadata
from .modules import Finding, Modules

_PYTHON_LIMIT = 256 * 2**20


def open_builds(path: Path) -> LocalBuilds:
    try:
        return LocalBuilds(path)
    except PackageNotFoundError:
        if (path / "build.toml").is_file():
            raise PackageNotFoundError(f"{path} has no build yet: run `ridgeline build`") from None
        raise


def modules_of(folder: Path, facts: Metadata) -> Modules:
    entry = integrity.entry_point(folder, facts)
    root = entry.parent
    files = {n: (root / n).read_bytes() if n.endswith(".py") else b"" for n in names_in(root)}
    if entry.suffix == ".zip":
        with zipfile.ZipFile(entry) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".py")]
            if sum(member.file_size for member in members) > _PYTHON_LIMIT:
                raise PackageError(f"{entry} holds over {_PYTHON_LIMIT >> 20} MiB of Python")
            files |= dict.fromkeys(archive.namelist(), b"")
            files |= {member.filename: archive.read(member) for member in members}
    return Modules(files)


def _findings(folder: Path, facts: Metadata, is_named: bool, policy: str) -> Iterator[Finding]:
    variant = variants.parse(folder.name)
    yield from metadata.check(folder, facts, variant if is_named else None)
    try:
        modules = modules_of(folder, facts)
    except (RidgelineError, zipfile.BadZipFile) as error:
        yield Finding("imports", str(error))
    else:
        yield from imports.check(modules, facts)
        yield from layers.check(modules)
    yield from abi.check(folder, variant, policy)


def check(builds: LocalBuilds, manylinux: str) -> dict[str, Any]:
    policy = abi.policy_named(manylinux)
    findings: dict[str, list[Finding]] = {}
    readable: dict[str, Metadata] = {}
    for name in builds.names:
        try:
            facts = builds.metadata(name)
        except RidgelineError as error:
            findings[name] = [Finding("metadata", str(error))]
            continue
        folder = builds.folder(name)
        findings[name] = [
            *metadata.beside_others(facts, readable),
            *_findings(folder, facts, folder != builds.path, policy),
        ]
        readable[name] = facts
    return {
        "format": 1,
        "passed": all(f.severity != "error" for found in findings.values() for f in found),
        "manylinux": f"manylinux_{policy}",
        "variants": [
            {"variant": name, "findings": [finding._asdict() for finding in dict.fromkeys(found)]}
            for name, found in findings.items()
        ],
    }
