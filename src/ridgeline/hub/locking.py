"""Pins a project's packages, and all that they depend on, to commits and content hashes."""

from dataclasses import replace
from pathlib import Path

from .. import settings
from ..errors import PackageError, SetupError
from . import locks, variants
from .build_hook import LOCK_NAME
from .builds import CommitBuilds
from .integrity import content_hash
from .locks import Entry
from .project import PROJECT_FILE, TABLE, folder_of, requests_in
from .request import Progress, Request
from .resolve import Chain, check_chain
from .sources import Hub
from .trust import check_trust


class _Locker:
    """Follows the dependencies of every variant, since the lock has to serve every system."""

    def __init__(self, trust: bool | frozenset[str], progress: Progress) -> None:
        self._hub, self._trust, self._progress = Hub(), trust, progress
        self._depths: dict[Request, int] = {}
        self.entries: dict[Request, Entry] = {}

    def add(self, request: Request, above: Chain = ()) -> int:
        """Returns the depth of the dependencies below it."""
        chain = (*above, request)
        check_chain(chain, self._depths.get(request, 0))
        if request not in self._depths:
            depths = [self.add(below, chain) + 1 for below in self._pin(request, above)]
            self._depths[request] = max(depths, default=0)
        return self._depths[request]

    def _pin(self, request: Request, above: Chain) -> list[Request]:
        repo = self._hub.remote(request.repo_id)
        commit = repo.commit_of(request)
        check_trust(repo, self._trust, above[-1] if above else None)
        self._progress(f"locking {request} at {commit[:10]}")
        listings = repo.all_listings(commit)
        names = [name for name in listings if variants.parse(name).framework]
        if not names:
            raise PackageError(f"{request} has no variant in its build folder")
        found = CommitBuilds(repo, commit).readable(names, self._progress)
        needed = [d.request for metadata in found.values() for d in metadata.kernel_depends]
        hashes = {name: content_hash(listings[name]) for name in names}
        self.entries[request] = Entry(request, commit, hashes)
        repo.remember(request, commit, replace=False)
        return list(dict.fromkeys(needed))


def lock(project: Path, trust: bool | frozenset[str], progress: Progress) -> locks.Lock:
    folder = folder_of(project)
    if (requests := requests_in(folder / PROJECT_FILE)) is None:
        raise PackageError(
            f'{folder / PROJECT_FILE} has no {TABLE} table, with lines like "owner/name" = 1'
        )
    if settings.hub_is_offline():
        raise SetupError(
            "locking asks the Hub for each version's commit, and HF_HUB_OFFLINE is set"
        )
    locker = _Locker(trust, progress)
    for request in requests:
        locker.add(request)
    direct = set(requests)
    entries = [replace(e, is_direct=e.request in direct) for e in locker.entries.values()]
    locks.write(folder / LOCK_NAME, entries)
    return locks.Lock(folder / LOCK_NAME, tuple(entries))
