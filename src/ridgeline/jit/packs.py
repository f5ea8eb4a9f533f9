"""Reads a pack: a folder of kernels that were compiled ahead of time. It is never written to."""

import hashlib
import json
import zipfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .. import settings
from ..errors import SetupError
from ..system import targets
from .unit import Binary, Source

FORMAT = 1
MANIFEST = "pack.json"
_MANIFEST_LIMIT = 64 * 2**20


class Found(NamedTuple):
    binary: Binary
    file: Path  # a shared library, or the archive that holds a cubin
    nvrtc: tuple[int, int]


def entry_name(source: Source) -> str:
    return f"{source.name}-{source.key}"


def file_name(entry: str, target: str) -> str:
    """Libraries are loaded where they lie. Cubins are many, and share an archive."""
    return f"{target}.zip" if targets.is_cuda(target) else f"{target}/{entry}.so"


class Pack:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        path = folder / MANIFEST
        if not path.is_file():
            raise SetupError(
                f"RIDGELINE_PACK: expected a folder that `ridgeline pack` wrote, and {folder} "
                f"holds no {MANIFEST}"
            )
        try:
            if path.stat().st_size > _MANIFEST_LIMIT:
                raise ValueError(f"it is over {_MANIFEST_LIMIT >> 20} MiB")
            manifest = json.loads(path.read_bytes())
            if manifest["format"] != FORMAT:
                raise SetupError(
                    f"{path} has format {manifest['format']!r}, and this Ridgeline reads {FORMAT}"
                )
            self.version = str(manifest["ridgeline"])
            self.nvrtc = tuple(map(int, manifest["nvrtc"] or ()))
            # By target and then by entry: the SHA-256 of the binary, and the kernel's symbol.
            self.entries: dict[str, dict[str, list[str]]] = {
                target: dict(entries) for target, entries in manifest["targets"].items()
            }
        except (
            AttributeError,
            LookupError,
            OSError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise self._damaged(path, error) from None

    def _damaged(self, path: Path, cause: object) -> SetupError:
        advice = f"copy {self.folder} again, or delete it and make it anew"
        return SetupError(f"{path} is damaged ({cause}): {advice}")

    def read(self, entry: str, target: str) -> Found:
        path = self.folder / file_name(entry, target)
        try:
            digest, symbol = self.entries[target][entry]
            if targets.is_cuda(target):
                with zipfile.ZipFile(path) as archive:
                    image = archive.read(entry)
            else:
                image = path.read_bytes()
        except Exception as error:  # zipfile reports damage under many types
            raise self._damaged(path, error) from None
        if hashlib.sha256(image).hexdigest() != digest:
            raise self._damaged(path, "its hash is not the one in the manifest")
        major, minor = self.nvrtc or (0, 0)
        return Found(Binary(image, symbol), path, (major, minor))

    def __str__(self) -> str:
        return (
            f"{self.folder} (Ridgeline {self.version}, for {', '.join(self.entries) or 'nothing'})"
        )


_opened = cache(Pack)


def in_use() -> list[Pack]:
    return [_opened(folder) for folder in settings.packs()]


def find(source: Source) -> Found | None:
    for pack in in_use():
        entry = entry_name(source)
        for target in targets.usable(pack.entries, source.target):
            if entry in pack.entries[target]:
                return pack.read(entry, target)
    return None
