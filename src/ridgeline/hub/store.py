"""One repository on disk, in the Hub's cache or in a mirror. Both have the cache's layout."""

import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from ..errors import PackageNotFoundError
from ..system.files import write, writing
from . import files
from .files import FullHash, InnerPath
from .hashing import hash_of, is_bytecode, is_litter, names_in
from .integrity import Blob, Listing
from .request import COMMIT, Request, is_communitys

# What we learnt from the Hub, so as not to ask again. The name holds the format's version.
_RECORDS = "ridgeline-v1"
NAMES = TypeAdapter(list[InnerPath])
LISTING = TypeAdapter(dict[InnerPath, Blob])


class _TreeFile(BaseModel, defer_build=True):
    size: int
    blob_id: FullHash
    lfs_sha256: FullHash | None = None


class _Tree(BaseModel, defer_build=True):
    """What huggingface_hub notes of a commit when `kernels` downloads it."""

    format_version: Literal[1]
    files: dict[InnerPath, _TreeFile]


def listing_of(blobs: Mapping[str, Blob | None], folder: str) -> Listing:
    """`blobs` goes by paths in the repository."""
    prefix = f"{folder}/"
    return {
        path.removeprefix(prefix): blob
        for path, blob in blobs.items()
        if blob and path.startswith(prefix) and not is_bytecode(path)
    }


def version_of(branch: str) -> int | None:
    return int(branch[1:]) if re.fullmatch(r"v(0|[1-9][0-9]{0,8})", branch) else None


def _blob_on_disk(path: Path) -> Blob:
    """In the cache a file is a link to a blob, which is named by its hash."""
    name = path.readlink().name if path.is_symlink() else ""
    return Blob(name if COMMIT.fullmatch(name) else hash_of(path, "git"), path.stat().st_size)


class StoredRepo:
    """Answers from the disk alone, and raises `PackageNotFoundError` for what is not there."""

    def __init__(self, root: Path, place: str, repo_id: str, repo_type: str) -> None:
        self.repo_id, self.repo_type = repo_id, repo_type
        self.root = root
        self.place = place
        self.folder = root / f"{repo_type}s--{repo_id.replace('/', '--')}"
        self.is_settled = True  # false once the Hub might have given a better answer
        self._trust_record = self.folder / _RECORDS / "trusted-publisher"

    def _absent(self, what: str) -> PackageNotFoundError:
        self.is_settled = False
        return PackageNotFoundError(f"{what} is not in {self.place}")

    def _ref(self, name: str) -> str | None:
        with suppress(OSError, ValueError):
            commit = (self.folder / "refs" / name).read_text().strip()
            return commit if COMMIT.fullmatch(commit) else None
        return None

    def versions(self) -> dict[int, str]:
        found = {version_of(p.name): self._ref(p.name) for p in self.folder.glob("refs/v*")}
        return {v: commit for v, commit in found.items() if v is not None and commit}

    def newer_version(self, version: int) -> int | None:
        """Only the Hub knows."""
        return None

    def commit_of(self, request: Request) -> str:
        commit = request.ref.lower() if request.is_pinned else self._ref(request.ref)
        if not commit or not self.folder.is_dir():
            raise self._absent(str(request))
        return commit

    def is_from_trusted_publisher(self) -> bool | None:
        """None if the Hub has not been heard to say so."""
        if self._trust_record.exists():
            return True
        # `kernels` keeps no such record, so in a cache of its filling Hugging Face's own count.
        return (is_communitys(self.repo_id) and self.is_anothers) or None

    @property
    def is_anothers(self) -> bool:
        """Another client filled it, and we have not heard from the Hub about it."""
        return self.folder.is_dir() and not self._trust_record.parent.exists()

    def path(self, commit: str, folder: str) -> Path:
        return self.folder / f"snapshots/{commit}/{folder}"

    def record(self, commit: str, name: str) -> Path:
        return self.folder / f"{_RECORDS}/{commit}/{name}.json"

    def variant_names(self, commit: str) -> list[str]:
        if (names := files.read_record(NAMES, self.record(commit, "variants"))) is not None:
            return names
        self.is_settled = False  # another client filled the cache
        if not (build := self.path(commit, "build")).is_dir():
            raise self._absent(f"{self.repo_id}@{commit}")
        return sorted(path.name for path in build.iterdir() if path.is_dir())

    def listing(self, commit: str, folder: str) -> Listing:
        if (listing := files.read_record(LISTING, self.record(commit, folder))) is not None:
            return listing
        self.is_settled = False
        if not (path := self.path(commit, folder)).is_dir():
            raise self._absent(folder)
        if tree := files.read_record(TypeAdapter(_Tree), self.folder / f"trees/{commit}.json"):
            blobs = {p: Blob(f.lfs_sha256 or f.blob_id, f.size) for p, f in tree.files.items()}
            return listing_of(blobs, folder)
        return {n: _blob_on_disk(path / n) for n in names_in(path) if (path / n).is_file()}

    def missing(self, commit: str, paths: list[str]) -> list[str]:
        snapshot = self.path(commit, "")
        return [path for path in paths if not (snapshot / path).exists()]

    def require(self, commit: str, paths: list[str]) -> None:
        """Raises unless `fetch` can supply these files."""
        if missing := [path for path in self.missing(commit, paths) if not is_litter(path)]:
            raise self._absent(missing[0])

    def fetch(self, commit: str, blobs: Mapping[str, Blob]) -> None:
        """`blobs` goes by paths in the repository."""
        self.require(commit, list(blobs))

    def remember(self, request: Request, commit: str, replace: bool) -> None:
        """Only what the Hub said is news."""

    def note_listing(self, commit: str, folder: str, listing: Listing) -> None:
        write(self.record(commit, folder), LISTING.dump_json(listing))

    def note_variants(self, commit: str, names: list[str]) -> None:
        write(self.record(commit, "variants"), NAMES.dump_json(names))

    def note_ref(self, request: Request, commit: str, replace: bool = True) -> None:
        known = self._ref(request.ref)
        if not request.is_pinned and known != commit and (replace or not known):
            write(self.folder / "refs" / request.ref, commit.encode())

    def _note_trust(self, is_trusted: bool) -> None:
        if not is_trusted:
            with suppress(OSError):
                self._trust_record.parent.mkdir(exist_ok=True)
                self._trust_record.unlink()
        elif not self._trust_record.exists():
            write(self._trust_record, b"")

    def put(self, commit: str, folder: str, contents: Mapping[str, Path | bytes]) -> None:
        """As plain files, which any tool can carry to another machine. The folder appears whole."""
        target = self.path(commit, folder)
        with writing(target.parent):
            target.parent.mkdir(parents=True, exist_ok=True)
        with writing(target), tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            draft = Path(scratch, "new")
            for name, content in contents.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, bytes):
                    (draft / name).write_bytes(content)
                else:
                    shutil.copyfile(content, draft / name)
            if target.exists():
                target.rename(Path(scratch, "damaged"))
            draft.rename(target)

    def copy_folder(self, source: "StoredRepo", commit: str, folder: str) -> None:
        listing, path = source.listing(commit, folder), source.path(commit, folder)
        self.note_listing(commit, folder, listing)
        self.put(commit, folder, {name: path / name for name in listing if not is_litter(name)})

    def copy_records(self, source: "StoredRepo", request: Request, commit: str) -> None:
        self.note_variants(commit, source.variant_names(commit))
        self._note_trust(bool(source.is_from_trusted_publisher()))
        self.note_ref(request, commit)
