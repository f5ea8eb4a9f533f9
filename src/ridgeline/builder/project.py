"""A project's folder: its `build.toml`, read and checked, and its files."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import ValidationError

from ..errors import PackageError, PackageNotFoundError
from ..hub import files, metadata
from ..hub.hashing import is_bytecode, is_litter
from ..system.files import write
from . import migration
from .schema import EDITION, EXAMPLES, Config
from .tables import KeyMistake, explain, spelled

FILE_NAME = "build.toml"
SIZE_LIMIT = 2**20
_DEPTH_LIMIT = 32


def files_in(folder: Path, skipped: tuple[str, ...] = (), depth: int = 0) -> Iterator[Path]:
    """In order, through links, and without hidden files or bytecode."""
    if depth > _DEPTH_LIMIT:
        raise PackageError(f"{folder} is over {_DEPTH_LIMIT} folders deep: is a link in a loop?")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or is_bytecode(path.name) or path.name in skipped:
            continue
        if path.is_file() and not is_litter(path.name):
            yield path
        elif path.is_dir() and not (path / "pyvenv.cfg").exists():
            yield from files_in(path, (), depth + 1)


@dataclass(frozen=True)
class Project:
    folder: Path
    config: Config
    was_migrated: bool = False

    @property
    def module(self) -> str:
        return self.config.general.name.replace("-", "_")

    @property
    def python_folder(self) -> Path:
        return self.folder / f"{self.config.framework.removesuffix('-noarch')}-ext" / self.module

    @property
    def work_folder(self) -> Path:
        return self.folder / ".ridgeline"

    def work_lock(self) -> FileLock:
        """Builds of one project take turns in its work folder, which git is to ignore."""
        write(self.work_folder / ".gitignore", b"*\n")
        return FileLock(self.work_folder / "lock")

    def mistake(self, key: str, problem: str) -> PackageError:
        return PackageError(f"{self.folder / FILE_NAME}: {key}: {problem}")

    def python_files(self, endings: list[str] | None = None) -> dict[str, bytes]:
        """By their path in a variant. With no `endings`, every file."""
        suffixes = (
            tuple(f".{ending}" for ending in (*endings, "py", "pyi")) if endings is not None else ""
        )
        contents = {
            path.relative_to(self.python_folder).as_posix(): path.read_bytes()
            for path in files_in(self.python_folder)
            if path.name.endswith(suffixes)
        }
        if metadata.FILE_NAME in contents and self.config.general.build_layout != "zip":
            path = self.python_folder / metadata.FILE_NAME
            raise PackageError(f"{path}: the build writes a file of that name, so rename this one")
        return contents

    def require(self, key: str, path: str) -> None:
        if not (self.folder / path).is_file():
            known = {
                name.lower(): name
                for found in files_in(self.folder, ("build",))
                if (name := found.relative_to(self.folder).as_posix())
            }
            close = get_close_matches(path.lower(), known, 1, 0.6)
            advice = "".join(f". Did you mean {spelled(known[name])}?" for name in close)
            raise self.mistake(key, f"there is no file {spelled(path)}{advice}")

    def check_python_folder(self) -> None:
        if not (self.python_folder / "__init__.py").is_file():
            wanted = self.python_folder.relative_to(self.folder)
            found = [
                p.parent.relative_to(self.folder) for p in self.folder.glob("*-ext/*/__init__.py")
            ]
            advice = f"Rename {found[0]}, or change the name" if found else "Create it"
            raise self.mistake("general.name", f"expected {wanted}/__init__.py to exist. {advice}")


def _is_edition_4(document: dict[str, Any]) -> bool:
    """The last that did not say its number. kernel-builder still reads it."""
    kernels = migration.kernels_in(document).values()
    return {"version", "backends"} <= document["general"].keys() and all(
        "backend" in kernel for kernel in kernels
    )


def _edition(document: dict[str, Any], update: bool) -> int:
    """0 for a file that only `update` can read."""
    if not isinstance(general := document.get("general"), dict):
        return EDITION  # the schema says what is wrong
    edition = general.get("edition", 0)
    if edition == 0 and not update and not any(key.lower() == "edition" for key in general):
        if _is_edition_4(document):
            return 4
        problem = f"this key is required. Add edition = {EDITION}, or migrate an older file"
        raise KeyMistake("general.edition", f"{problem} with `ridgeline build --update`")
    if type(edition) is not int or not (update or "edition" in general):
        return EDITION
    if "edition" in general and edition not in (5, EDITION):
        advice = "Upgrade Ridgeline" if edition > EDITION else "Remove the key, and use --update"
        raise KeyMistake("general.edition", f"expected 5 or {EDITION}, got {edition}. {advice}")
    return edition


def open_project(path: Path, update: bool = False) -> Project:
    """With `update`, an older file is rewritten, once the result is known to be valid."""
    folder = path.parent if path.name.lower() == FILE_NAME and path.is_file() else path
    if not (file := folder / FILE_NAME).is_file():
        raise PackageNotFoundError(
            f"there is no file {file}. `ridgeline init DIR` starts a project"
        )
    text = files.read_text(file, SIZE_LIMIT)
    document = files.parse_toml(text, file)
    try:
        if is_old := _edition(document, update) < EDITION:
            migration.upgrade(document)
        config = Config.model_validate(document)
    except KeyMistake as error:
        raise PackageError(f"{file}: {error.key}: {error}") from None
    except ValidationError as errors:
        raise PackageError(f"{file}: {explain(errors, EXAMPLES)}") from None
    if update and is_old:
        text = migration.upgraded_text(text)
        if files.parse_toml(text, file) != document:
            raise PackageError(f"{file} has a form that --update cannot rewrite; it is unchanged")
        write(file.resolve(), text.encode())
    return Project(folder, config, update and is_old)
