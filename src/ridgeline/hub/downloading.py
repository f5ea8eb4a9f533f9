"""Downloads what a project has locked, into the cache and into a mirror."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .. import settings
from ..errors import (
    ArgumentValueError,
)
from ..system import host
from . import locks, variants
from .builds import CommitBuilds
from .project import PROJECT_FILE, Progress, folder_of, requests_in
from .request import Request
from .resolve import no_build
from .sources import Disk, Hub
from .trust import check_trust


def _for_this_system(builds: CommitBuilds, is_needed: bool) -> list[str]:
    """The best variant, and those that a GPU or a missing package could make the loader turn to."""
    here = host.detect()
    verdicts, by_needs = builds.judge(here), dict[str, str]()
    for verdict in verdicts:
        if isinstance(verdict, variants.VariantAccepted):
            facts = builds.metadata(str(verdict.variant))
            needs = (facts.python_depends, facts.kernel_depends, facts.kernels_minver)
            by_needs.setdefault(repr((facts.backend.archs, needs)), str(verdict.variant))
    if is_needed and not by_needs:
        error = no_build(builds, here, verdicts)
        raise type(error)(f"{error}\nFor other systems, pass --variant or --all-variants")
    return list(by_needs.values())


def _matching(builds: CommitBuilds, patterns: Sequence[str], is_needed: bool) -> list[str]:
    names = [n for n in builds.repo.variant_names(builds.commit) if variants.parse(n).framework]
    found = [name for name in names if any(fnmatchcase(name, p.lower()) for p in patterns)]
    if is_needed and not found:
        raise ArgumentValueError(
            f"--variant: {' '.join(patterns)} matches none of {builds}: {', '.join(names)}"
        )
    return found


def download(
    project: Path,
    trust: bool | frozenset[str],
    patterns: Sequence[str],
    mirror: Path | None,
    progress: Progress,
) -> list[dict[str, Any]]:
    """Into the cache, and from there into `mirror`. With no `patterns`, for this system."""
    folder = folder_of(project)
    found = locks.read(folder)
    if (folder / PROJECT_FILE).is_file():
        for request in requests_in(folder / PROJECT_FILE) or ():
            found.entry(request)  # refuses a lock that is out of date
    if mirror and mirror.exists() and not mirror.is_dir():
        raise ArgumentValueError(f"--to: expected a folder, got the file {mirror}")
    is_offline = settings.hub_is_offline()
    source = (
        Disk(settings.package_cache(), "the cache (HF_HUB_OFFLINE is set)") if is_offline else Hub()
    )
    for entry in found.entries:
        check_trust(source.repo(entry.request.repo_id), trust)

    fetched = []
    for entry in found.entries:
        builds = CommitBuilds(source.repo(entry.request.repo_id), entry.commit, entry)
        names = (
            _matching(builds, patterns, entry.is_direct)
            if patterns
            else _for_this_system(builds, entry.is_direct)
        )
        for name in names:
            progress(f"downloading {name} of {builds}")
            builds.install(name, builds.metadata(name))
        if names:
            fetched.append((entry, builds, names))

    report = []
    for entry, builds, names in fetched:
        request, place = entry.request, builds
        if found.is_old:
            request = Request(request.repo_id, builds.metadata(names[0]).version)
        builds.repo.is_from_trusted_publisher()  # for loads that pass no trust_remote_code
        builds.repo.remember(request, entry.commit, replace=True)
        if mirror:
            copy = Disk(mirror, f"the mirror {mirror}").repo(request.repo_id)
            place = CommitBuilds(copy, entry.commit, entry)
            for name in names:
                copy.copy_from(builds.repo, entry.commit, f"build/{name}")
                place.install(name, place.metadata(name))
            copy.point(request, entry.commit)
        paths = {name: str(place.folder(name)) for name in names}
        report.append({"repo_id": request.repo_id, "commit": entry.commit, "variants": paths})
    return report
