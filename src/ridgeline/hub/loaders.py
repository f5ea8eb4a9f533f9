"""Import machinery that runs exactly the files that were verified.

No digest covers bytecode, so it is neither read nor written.
"""

import os
import zipfile
import zipimport
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    SourceFileLoader,
)
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _ArchiveRootLoader(_SourceLoader):
    """zipimport serves the submodules, but has no way to import an archive's root as a package."""

    def __init__(self, name: str, archive: Path) -> None:
        super().__init__(name, str(archive / "__init__.py"))
        self._archive = zipimport.zipimporter(str(archive))
        self._archive.invalidate_caches()

    def get_data(self, path: str) -> bytes:
        return self._archive.get_data(path)

    def get_resource_reader(self, name: str | None = None) -> Any:
        return SimpleNamespace(files=lambda: zipfile.Path(self._archive.archive))


def package_spec(name: str, entry_point: Path) -> ModuleSpec:
    is_archive = entry_point.suffix == ".zip"
    loader = (
        _ArchiveRootLoader(name, entry_point)
        if is_archive
        else _SourceLoader(name, str(entry_point))
    )
    spec = ModuleSpec(name, loader, origin=loader.path)
    spec.submodule_search_locations = [str(entry_point.parent), *[str(entry_point)] * is_archive]
    spec.has_location = True
    return spec


def finders(folder: Path) -> dict[str, FileFinder]:
    """Entries for `sys.path_importer_cache`, one for each folder of a package."""
    kinds = ((ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceLoader, [".py"]))
    return {path: FileFinder(path, *kinds) for path, _, _ in os.walk(folder)}
