"""The compile cache: one zip file an entry, holding the binary, its source and a description.

There are no locks. An entry appears by an atomic rename, processes that race each use the bytes
that they compiled, and an entry that is damaged, or that another process has dropped, is a miss.
"""

import json
import os
import re
import time
import warnings
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import RidgelineWarning, SetupError
from ..system.files import replacing
from .headers import Headers
from .unit import Binary, Unit

FORMAT = 1
_OUR_FILE = re.compile(r"\.?\w+-[0-9a-f]{32}\.(zip|zip\.[0-9a-f]{12}|[0-9a-f]{32}\.partial)")


@dataclass(frozen=True)
class Entry:
    path: Path
    description: dict[str, Any]
    sources: dict[str, str]
    binary: Binary


def folder() -> Path:
    return settings.cache_folder() / f"v{FORMAT}"


def read(path: Path) -> Entry | None:
    """Nothing if the file is missing, unreadable or damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            facts = json.loads(archive.read("entry.json"))
            sources = {name: archive.read(name).decode() for name in facts["sources"]}
            headers = tuple(Headers(**fields) for fields in facts.pop("headers", ()))
            binary = Binary(archive.read("binary"), facts["symbol"], facts["resources"], headers)
            is_itself = path.name == f"{facts['name']}-{facts['key']}.zip"
    except Exception:  # zipfile reports damage under many types, by which byte was hit
        return None
    return Entry(path, facts, sources, binary) if is_itself else None


def load(unit: Unit) -> Binary | None:
    """A unit has an entry for each state of its headers that was compiled."""
    for path in files(f"{unit.key[:16]}.zip"):
        if (entry := read(path)) and unit.is_current(entry.binary.headers):
            with suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            return entry.binary
    return None


def store(unit: Unit, binary: Binary) -> bool:
    """Whether it could be written."""
    description = {
        "format": FORMAT,
        "key": (key := unit.key_of(binary)),
        **{field: getattr(unit.source, field) for field in ("name", "kind", "target")},
        "compiler": unit.compiler,
        "flags": unit.flags,
        "sources": list(unit.source.files),
        "symbol": binary.symbol,
        "resources": binary.resources,
        "headers": list(map(asdict, binary.headers)),
    }
    path, is_written = folder() / f"{unit.source.name}-{key}.zip", True
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "x") as archive:
            archive.writestr("entry.json", json.dumps(description))
            archive.writestr("binary", binary.image)
            for name, text in unit.source.files.items():
                archive.writestr(name, text)
    except SetupError as error:
        is_written = False
        cause = str(error).removeprefix(str(path))  # the same text is shown only once
        warnings.warn(
            f"the cache folder {path.parent}{cause}. Kernels are compiled again in each process. "
            "Set RIDGELINE_CACHE to a writable folder",
            RidgelineWarning,
            stacklevel=1,
        )
    _trim(settings.cache_size())
    return is_written


def _trim(limit: int) -> None:
    """Drops the least recently used entries. A hit sets the time of modification."""
    found = []
    for path in files():
        with suppress(OSError):  # another process trims too
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    for used, size, path in sorted(found, reverse=True):
        limit -= size
        # A draft may have a live writer, until it is an hour old.
        if limit < 0 and (path.suffix == ".zip" or time.time() - used > 3600):
            with suppress(OSError):
                path.unlink()


def files(ending: str = "") -> list[Path]:
    """Entries, and what killed writers left. Other files in the folder are not ours to touch."""
    try:
        names = os.listdir(root := folder())  # noqa: PTH208 (a Path for each would cost more)
    except OSError:
        return []
    return sorted(root / n for n in names if n.endswith(ending) and _OUR_FILE.fullmatch(n))
