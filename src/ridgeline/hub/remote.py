"""One repository on the Hub. What a commit holds never changes, so it is asked for only once."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import TypeAdapter

from ..errors import HubError, PackageError, PackageNotFoundError, SetupError
from ..system.files import write
from ..system.threads import Workers
from . import files
from .client import Absent, Client
from .exclusion import alone
from .hashing import is_litter
from .integrity import Blob, Listing
from .request import Request, is_communitys, stays_inside
from .store import LISTING, NAMES, StoredRepo, listing_of, version_of

T = TypeVar("T")

_PARALLEL_DOWNLOADS = 8
_as_hash = TypeAdapter(files.FullHash).validate_python


def _blob(item: Any) -> Blob:
    """Its hash is empty if the Hub masks it, as it does in a gated repository."""
    oid = (item.get("lfs") or item)["oid"]
    return Blob("" if "*" in oid else _as_hash(oid), int(item["size"]))


def _entries(reply: Any) -> dict[str, Blob | None]:
    """A tree's files by path. A folder has no blob. Litter stays, as locks cover it, if it can."""
    items = (item for item in reply if stays_inside(item["path"]) or not is_litter(item["path"]))
    return {item["path"]: _blob(item) if item["type"] == "file" else None for item in items}


def _variant_names(entries: dict[str, Blob | None]) -> list[str]:
    paths = ((path.split("/"), blob) for path, blob in entries.items())
    return sorted({p[1] for p, blob in paths if p[0] == "build" and len(p) > 1 + bool(blob)})


class HubRepo(StoredRepo):
    def __init__(self, root: Path, client: Client, repo_id: str, repo_type: str) -> None:
        super().__init__(root, "the cache", repo_id, repo_type)
        self._client = client
        self._owner = repo_id.partition("/")[0]
        self._branches: dict[str, str] = {}

    def _exists_as_model(self) -> bool:
        for route in (f"models/{self.repo_id}/refs", f"models/{self.repo_id}"):
            with suppress(HubError):
                return self._client.ask(route, lambda _: True)
        return False

    def _not_found(self) -> PackageNotFoundError:
        if self.repo_type == "kernel" and self._exists_as_model():
            return PackageNotFoundError(
                f"{self.repo_id} is a model-type repository, not a kernel repository. To load "
                'kernels from it, pass repo_type="model" (on the command line, --repo-type model)'
            )
        return PackageNotFoundError(
            f"the Hub has no {self.repo_type} repository {self.repo_id}. "
            "If it is private, run `hf auth login` or set HF_TOKEN"
        )

    def _ask(self, route: str, read: Callable[[Any], T], what: str) -> T:
        try:
            return self._client.ask(f"{self.repo_type}s/{self.repo_id}/{route}", read)
        except Absent as error:
            if error.is_the_repository:
                raise self._not_found() from None
            if error.is_definite:
                raise PackageNotFoundError(f"{self.repo_id} has no {what}") from None
            raise

    @property
    def branches(self) -> dict[str, str]:
        def read(reply: Any) -> dict[str, str]:
            return {str(b["name"]): _as_hash(b["targetCommit"]) for b in reply["branches"]}

        self._branches = self._branches or self._ask("refs", read, "branches")
        return self._branches

    def versions(self) -> dict[int, str]:
        found = {version_of(name): commit for name, commit in self.branches.items()}
        return {version: commit for version, commit in found.items() if version is not None}

    def newer_version(self, version: int) -> int | None:
        return max((other for other in self.versions() if other > version), default=None)

    def commit_of(self, request: Request) -> str:
        if request.is_pinned:
            return request.ref.lower()
        if request.version is None:
            route = f"revision/{quote(request.ref, safe='')}"
            return str(self._ask(route, lambda r: _as_hash(r["sha"]), f"revision {request.ref!r}"))
        if request.version not in (versions := self.versions()):
            known = ", ".join(map(str, sorted(versions))) or "none, so give a revision"
            raise PackageNotFoundError(
                f"{self.repo_id} has no version {request.version}; its versions are {known}"
            )
        return versions[request.version]

    def is_from_trusted_publisher(self) -> bool:
        publishers = self._client.publishers
        if self._owner not in publishers:
            try:
                publishers[self._owner] = self._client.ask(
                    f"organizations/{self._owner}/overview",
                    lambda reply: reply.get("trustedKernelPublisher") is True,
                )
            except Absent as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                publishers[self._owner] = False  # the owner is a person
        if not publishers[self._owner]:
            self._note_trust(False)
        return publishers[self._owner]

    def _tree(self, commit: str, folder: str, recursive: bool) -> dict[str, Blob | None]:
        query = f"recursive={str(recursive).lower()}&expand=false"
        route = f"tree/{commit}/{quote(folder, safe='')}".rstrip("/") + f"?{query}"
        entries = self._ask(route, _entries, f"folder {folder} at commit {commit}")
        for path, blob in entries.items():
            if not stays_inside(path):
                raise PackageError(f"{self.repo_id} lists {path!r}, which leads outside it")
            if blob and not blob.oid:
                oid = self._client.hash_of(self.repo_id, self.repo_type, commit, path)
                entries[path] = Blob(oid, blob.size)
        # Once the listing is on record, neither the repository's name nor a lock earns trust.
        if is_communitys(self.repo_id) or self.is_anothers:
            with suppress(HubError, SetupError):
                self._note_trust(self.is_from_trusted_publisher())
        return entries

    def hashes(self, commit: str) -> dict[str, str]:
        """Of every file, by its path."""
        return {path: blob.oid for path, blob in self._tree(commit, "", True).items() if blob}

    def _once(self, shape: TypeAdapter[T], record: Path, find: Callable[[], T]) -> T:
        if (known := files.read_record(shape, record)) is not None:
            return known
        with alone(self.folder, "files"):
            if (known := files.read_record(shape, record)) is None:
                known = find()
                with suppress(SetupError):  # a read-only cache still serves what it holds
                    write(record, shape.dump_json(known))
            return known

    def _make_snapshot(self, commit: str) -> None:
        """`hf cache` takes a repository or a ref that has none for damaged."""
        with suppress(OSError):
            self.path(commit, "").mkdir(parents=True, exist_ok=True)

    def variant_names(self, commit: str) -> list[str]:
        def find() -> list[str]:
            names = _variant_names(self._tree(commit, "build", False))
            self._make_snapshot(commit)
            return names

        return self._once(NAMES, self.record(commit, "variants"), find)

    def listing(self, commit: str, folder: str) -> Listing:
        record = self.record(commit, folder)
        return self._once(
            LISTING, record, lambda: listing_of(self._tree(commit, folder, True), folder)
        )

    def all_listings(self, commit: str) -> dict[str, Listing]:
        """Of every variant, by one request. A lock takes the Hub's word and not the cache's."""
        entries = self._tree(commit, "build", True)
        listings = {name: listing_of(entries, f"build/{name}") for name in _variant_names(entries)}
        with suppress(SetupError):
            for name, listing in listings.items():
                self.note_listing(commit, f"build/{name}", listing)
            self.note_variants(commit, list(listings))
        return listings

    def require(self, commit: str, paths: list[str]) -> None:
        """The Hub has whatever it lists."""

    def fetch(self, commit: str, blobs: Mapping[str, Blob]) -> None:
        def download(paths: list[str]) -> None:
            for path in paths:
                self._client.download(self.root, self.repo_id, self.repo_type, commit, path)

        if not self.missing(commit, list(blobs)):
            return
        with alone(self.folder, "files"), Workers(_PARALLEL_DOWNLOADS) as workers:
            # Where there are no links, one download takes away the blob that its twin would copy.
            twins: dict[str, list[str]] = {}
            for path in self.missing(commit, list(blobs)):
                twins.setdefault(blobs[path].oid, []).append(path)
            for wait in [workers.start(download, paths) for paths in twins.values()]:
                wait()

    def remember(self, request: Request, commit: str, replace: bool) -> None:
        """A ref is replaced only once its files are here, or the last good copy would be lost."""
        self._make_snapshot(commit)
        with suppress(SetupError):
            if self._client.publishers.get(self._owner):
                self._note_trust(True)
            self.note_ref(request, commit, replace)
