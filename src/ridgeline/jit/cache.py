"""The compile cache: one zip file an entry, holding the binary, its source and a description.

There are no locks. An entry appears by an atomic rename, processes that race each use the bytes
that they compiled, and zip's checksums turn a damaged entry into a miss.
"""

import json
import re
import uuid
import warnings
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import RidgelineWarning
from .unit import Binary, Unit

FORMAT = 1
_OUR_FILE = re.compile(r"\w+-[0-9a-f]{32}\.(zip|[0-9a-f]{32}\.partial)")


@dataclass(frozen=True)
class Entry:
    path: Path
    description: dict[str, Any]
    sources: dict[str, str]
    binary: Binary


def folder() -> Path:
    return settings.cache_folder() / f"v{FORMAT}"


def _path(unit: Unit) -> Path:
    return folder() / f"{unit.name}-{unit.key}.zip"


def read(path: Path) -> Entry | None:
    """Nothing if the file is missing, unreadable or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            description = json.loads(archive.read("entry.json"))
            sources = {name: archive.read(name).decode() for name in description["sources"]}
            binary = Binary(archive.read("binary"), description["symbol"], description["resources"])
    except Exception:  # zipfile reports damage under many types, by which byte was hit
        return None
    is_itself = path.name == f"{description['name']}-{description['key']}.zip"
    return Entry(path, description, sources, binary) if is_itself else None


def load(unit: Unit) -> Binary | None:
    entry = read(_path(unit))
    return entry.binary if entry else None


def store(unit: Unit, binary: Binary) -> None:
    description = {
        "format": FORMAT,
        **{field: getattr(unit, field) for field in ("key", "name", "kind", "target", "compiler")},
        "flags": unit.flags,
        "sources": list(unit.files),
        "symbol": binary.symbol,
        "resources": binary.resources,
    }
    path = _path(unit)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(partial, "x") as archive:
            archive.writestr("entry.json", json.dumps(description, indent=2))
            archive.writestr("binary", binary.image)
            for name, text in unit.files.items():
                archive.writestr(name, text)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        warnings.warn(
            f"the cache folder {path.parent} cannot be written ({error.strerror}), so kernels "
            "are compiled again in each process. Set RIDGELINE_CACHE to a writable folder",
            RidgelineWarning,
            stacklevel=1,
        )


def files() -> list[Path]:
    """Entries, and what killed writers left. Other files in the folder are not ours to touch."""
    return sorted(path for path in folder().glob("*") if _OUR_FILE.fullmatch(path.name))
