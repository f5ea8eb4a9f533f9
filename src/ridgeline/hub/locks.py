"""`kernels.lock` in both of its formats, and our file of content hashes beside it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter

from ..errors import IntegrityError, PackageError, PackageNotFoundError, RidgelineError
from ..system.files import replacing
from . import files
from .build_hook import HASHES_SUFFIX, LOCK_NAME
from .caller import outside_frame
from .files import FullHash
from .integrity import Listing, content_hash
from .metadata import Dependency, Section
from .request import Request, as_path, check_repo_id

SIZE_LIMIT = 16 * 2**20
_RELOCK = "Run `ridgeline lock`"


class _Commit(Section):
    commit: FullHash


class _Item(Section):
    dependency: Dependency
    lock: _Commit


class _OldVariant(BaseModel):
    hash: str
    hash_type: Literal["git_lfs_concat"] = "git_lfs_concat"


class _OldItem(BaseModel):
    """As `kernels` 0.16 writes it."""

    repo_id: str
    sha: FullHash
    variants: dict[str, _OldVariant]


class _HashedPackage(Section):
    repo_id: str
    commit: FullHash
    direct: bool  # the project names it, and not only a dependency
    variants: dict[str, str]


class _Hashes(Section):
    format: Literal[1]
    packages: list[_HashedPackage]


_ANY_ITEMS = TypeAdapter(list[dict[str, Any]])
_ITEMS, _OLD_ITEMS = TypeAdapter(list[_Item]), TypeAdapter(list[_OldItem])
_HASHES = TypeAdapter(_Hashes)


@dataclass(frozen=True)
class Entry:
    request: Request
    commit: str
    hashes: Mapping[str, str] = field(default_factory=dict, hash=False)  # by variant
    hashes_every_variant: bool = False
    is_direct: bool = True
    was_trusted: bool = False  # the Hub called its publisher so when it was locked

    def check(self, variant: str, listing: Listing) -> None:
        expected = self.hashes.get(variant)
        if (expected or self.hashes_every_variant) and expected != content_hash(listing):
            raise IntegrityError(
                f"{variant} of {self.request.repo_id} is not what was locked: the lock has "
                f"{expected or 'no such variant'}, and its files hash to {content_hash(listing)}"
            )


@dataclass(frozen=True)
class Lock:
    path: Path
    entries: tuple[Entry, ...]
    is_old: bool = False  # that format records no versions

    def _of(self, repo_id: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.request.repo_id.lower() == repo_id.lower()]

    def entry(self, request: Request) -> Entry:
        for entry in self._of(request.repo_id):
            if self.is_old or entry.request.ref == request.ref:
                return entry
        raise PackageError(f"{request} is not locked in {self.path}. {_RELOCK}")

    def request(self, repo_id: str) -> Request:
        """What the project itself asks for; its dependencies may ask for other versions."""
        check_repo_id(repo_id)
        if not (found := self._of(repo_id)):
            raise PackageError(
                f"{repo_id} is not locked in {self.path}. Add it to [tool.kernels.dependencies] "
                "and run `ridgeline lock`"
            )
        found = [entry for entry in found if entry.is_direct] or found
        if len({entry.commit for entry in found}) > 1:
            refs = " and ".join(entry.request.ref for entry in found)
            raise PackageError(
                f"{self.path} holds {refs} of {repo_id}, and does not say which of them the "
                f"project uses. {_RELOCK}"
            )
        return found[0].request


def _hashes_path(path: Path) -> Path:
    return path.with_name(path.name + HASHES_SUFFIX)


def _with_hashes(entries: list[Entry], path: Path) -> list[Entry]:
    packages = files.parse(_HASHES, files.read(path, SIZE_LIMIT), path).packages
    known = {(package.repo_id.lower(), package.commit): package for package in packages}
    hashed = []
    for entry in entries:
        if not (found := known.get((entry.request.repo_id.lower(), entry.commit))):
            raise PackageError(
                f"{path} has no hashes for {entry.request.repo_id} at {entry.commit}: something "
                f"else changed the lock. {_RELOCK}"
            )
        hashed.append(
            replace(entry, hashes=found.variants, hashes_every_variant=True, is_direct=found.direct)
        )
    return hashed


def _old_entry(item: _OldItem, path: Path) -> Entry:
    try:
        request = Request(item.repo_id, revision=item.sha)
    except RidgelineError as error:
        raise PackageError(f"{path}: {error}") from None
    return Entry(request, item.sha, {name: v.hash for name, v in item.variants.items()})


def read(path: Path) -> Lock:
    """`path` is the lock, or the folder that holds it."""
    path = path / LOCK_NAME if path.is_dir() else path
    if not path.is_file():
        raise PackageNotFoundError(f"there is no lock file {path}. {_RELOCK}")
    data = files.read(path, SIZE_LIMIT)
    items = files.parse(_ANY_ITEMS, data, path)
    if is_old := any("repo_id" in item for item in items):
        entries = [_old_entry(item, path) for item in files.parse(_OLD_ITEMS, data, path)]
    else:
        entries = [
            Entry(i.dependency.request, i.lock.commit) for i in files.parse(_ITEMS, data, path)
        ]
    if _hashes_path(path).exists():
        entries = _with_hashes(entries, _hashes_path(path))
    elif all([*item] == ["dependency", "lock"] for item in items):
        # `kernels` wrote it, which since 0.17 locks trusted publishers alone.
        entries = [replace(entry, was_trusted=True) for entry in entries]
    return Lock(path, tuple(entries), is_old)


def write(path: Path, entries: Iterable[Entry]) -> None:
    items, packages = [], dict[tuple[str, str], dict[str, Any]]()
    for entry in sorted(entries, key=lambda entry: (entry.request.repo_id, entry.request.ref)):
        repo_id, version, commit = entry.request.repo_id, entry.request.version, entry.commit
        ref = {"revision": entry.request.revision} if version is None else {"version": version}
        # `kernels` refuses any further key, so their order is what marks a lock as ours.
        items.append({"lock": {"commit": commit}, "dependency": {"repo-id": repo_id, **ref}})
        package = {"repo-id": repo_id, "commit": commit, "direct": False, "variants": entry.hashes}
        packages.setdefault((repo_id, commit), package)["direct"] |= entry.is_direct
    hashes = {"format": 1, "packages": list(packages.values())}
    with replacing(path) as lock_draft, replacing(_hashes_path(path)) as hashes_draft:
        lock_draft.write_bytes(f"{json.dumps(items, indent=2)}\n".encode())
        hashes_draft.write_bytes(f"{json.dumps(hashes, indent=2)}\n".encode())


def _callers_lock() -> Path:
    from importlib import metadata

    caller = outside_frame()[0].f_globals
    package = str(caller.get("__package__") or caller.get("__name__")).partition(".")[0]
    for folder in Path(caller.get("__file__") or "script").absolute().parents:
        if (folder / LOCK_NAME).is_file():
            return folder / LOCK_NAME
        if (folder / "pyproject.toml").is_file() or folder.name.endswith("-packages"):
            break
    for name in metadata.packages_distributions().get(package, ()):
        for file in metadata.files(name) or ():
            if file.name == LOCK_NAME:
                return Path(str(file.locate()))
    raise PackageNotFoundError(
        f"lockfile=None: neither the project nor the installed package of {package} holds a "
        f"{LOCK_NAME}. {_RELOCK}, and install the project again"
    )


def find(lockfile: object) -> Lock:
    """With no `lockfile`, that of the calling code's project or installed package."""
    return read(_callers_lock() if lockfile is None else as_path("lockfile", lockfile))
