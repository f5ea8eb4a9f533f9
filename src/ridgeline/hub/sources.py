"""Where packages come from: a mirror, the cache, or the Hub, and when each is asked."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .. import settings
from ..errors import (
    ArgumentValueError,
    HubError,
    IntegrityError,
    RidgelineError,
    SetupError,
    TrustError,
)
from .caller import warn
from .exclusion import alone
from .store import StoredRepo

if TYPE_CHECKING:
    from .remote import HubRepo

T = TypeVar("T")


class Disk:
    """Sends nothing."""

    def __init__(self, root: Path, place: str) -> None:
        self.root = root
        self.place = place
        self.repos: dict[tuple[str, str], StoredRepo] = {}

    def _open(self, repo_id: str, repo_type: str) -> StoredRepo:
        return StoredRepo(self.root, self.place, repo_id, repo_type)

    def repo(self, repo_id: str, repo_type: str = "kernel") -> StoredRepo:
        if (repo_id, repo_type) not in self.repos:
            self.repos[repo_id, repo_type] = self._open(repo_id, repo_type)
        return self.repos[repo_id, repo_type]

    @property
    def is_settled(self) -> bool:
        return all(repo.is_settled for repo in self.repos.values())


class Hub(Disk):
    """Fills the cache."""

    def __init__(self, user_agent: str | None = None, is_patient: bool = True) -> None:
        from .client import Client  # a warm load does without its slow imports

        super().__init__(settings.package_cache(), "the cache")
        self._client = Client(user_agent, is_patient)

    def _open(self, repo_id: str, repo_type: str) -> StoredRepo:
        return self.remote(repo_id, repo_type)

    def remote(self, repo_id: str, repo_type: str = "kernel") -> "HubRepo":
        from .remote import HubRepo

        return HubRepo(self.root, self._client, repo_id, repo_type)


def _cache(note: str = "") -> Disk:
    root = settings.package_cache()
    return Disk(root, f"the cache {root}{note}")


def offline_cache() -> Disk:
    return _cache(" (HF_HUB_OFFLINE is set)")


def mirror_to_fill(folder: Path) -> Disk:
    if folder.exists() and not folder.is_dir():
        raise ArgumentValueError(f"--to: expected a folder, got the file {folder}")
    return Disk(folder, f"the mirror {folder}")


def offline_source(local_files_only: bool = False) -> Disk | None:
    """The only source there is, if the Hub may not be asked."""
    if mirror := settings.mirror():
        if not mirror.is_dir():
            raise SetupError(f"RIDGELINE_MIRROR: expected a folder, got {str(mirror)!r}")
        return Disk(mirror, f"the mirror {mirror} (`ridgeline download --to` fills it)")
    if settings.hub_is_offline():
        return offline_cache()
    return _cache(" (`ridgeline download` fills it)") if local_files_only else None


def _fill(work: Callable[[Disk], T], repo: StoredRepo, user_agent: str | None) -> T:
    """Of the ranks that start together, one asks the Hub and the others find its results."""
    with alone(repo.folder, "load"):
        cache, miss = _cache(), None
        try:
            result = work(cache)
            if cache.is_settled:
                return result
        except RidgelineError as error:
            miss = error
        try:
            return work(Hub(user_agent))
        except HubError as error:
            if isinstance(miss, IntegrityError | TrustError):
                raise miss from error
            raise HubError(f"{error}, and {miss}" if miss else str(error)) from error


def consult(
    work: Callable[[Disk], T],
    subject: object,
    *,
    is_pinned: bool,
    user_agent: str | None = None,
    local_files_only: bool = False,
) -> T:
    """Runs `work` on the cache, and again on the Hub if that could give another result."""
    if source := offline_source(local_files_only):
        return work(source)
    cache, found = _cache(), []
    try:
        found.append(work(cache))
    except RidgelineError:
        if not cache.repos:
            raise
    if not found:
        return _fill(work, next(iter(cache.repos.values())), user_agent)
    if cache.is_settled and (is_pinned or not cache.repos):
        return found[0]
    try:
        return work(Hub(user_agent, is_patient=False))
    except (HubError, SetupError) as error:
        warn(f"{subject}: using the cached copy, which may be out of date, since {error}")
        return found[0]
