"""Turns a request into the builds to import: one variant a package, dependencies included."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import settings
from ..errors import (
    NoBuildError,
    NoVariantError,
    PackageError,
    PackageNotFoundError,
    RidgelineError,
)
from ..system.host import Host
from . import fitness, integrity, signatures
from .builds import Builds, CommitBuilds, LocalBuilds
from .fitness import Obstacle
from .metadata import Metadata
from .request import Request
from .sources import Disk, Hub
from .trust import check_trust
from .variants import VariantRejected, Verdict

if TYPE_CHECKING:
    from .locks import Lock

DEPTH_LIMIT = 32
_MOST_VERSIONS_SEARCHED = 8

Chain = tuple[Request | Path, ...]  # from the package that was asked for, to the one at hand


@dataclass(frozen=True)
class Options:
    host: Host
    trust: bool | frozenset[str] = False
    check_arch: bool = True
    lock: "Lock | None" = None
    needs_files: bool = True  # if not, the metadata is enough
    will_import: bool = True  # if not, a variant's name is all that has to fit


@dataclass(eq=False)
class Package:
    builds: Builds
    variant: str
    metadata: Metadata
    dependencies: dict[str, "Package"] = field(default_factory=dict)  # by lower-case id
    notices: list[str] = field(default_factory=list)
    hashes: Mapping[str, str] = field(default_factory=dict)
    depth: int = 0  # of the dependencies below it

    @property
    def folder(self) -> Path:
        return self.builds.folder(self.variant)

    def in_import_order(self, seen: set["Package"] | None = None) -> Iterator["Package"]:
        seen = set() if seen is None else seen
        seen.add(self)
        for dependency in self.dependencies.values():
            if dependency not in seen:
                yield from dependency.in_import_order(seen)
        yield self


def check_chain(chain: Chain, depth_below: int = 0) -> None:
    *above, last = chain
    if last in above:
        cycle = " -> ".join(map(str, chain[chain.index(last) :]))
        raise PackageError(f"kernel dependencies form a cycle: {cycle}")
    if len(above) + depth_below > DEPTH_LIMIT:
        raise PackageError(
            f"the dependencies of {chain[0]} are nested deeper than the limit of {DEPTH_LIMIT}"
        )


def no_build(
    builds: Builds, host: Host, verdicts: Sequence[Verdict], error: type[Exception] = NoVariantError
) -> Exception:
    rejected = [verdict for verdict in verdicts if isinstance(verdict, VariantRejected)]
    lines = [f"\n  {v.variant}: " + v.reason.replace("\n", "\n  ") for v in rejected]
    return error(
        f"no build of {builds} fits this system ({host}):{''.join(lines) or ' it has none'}"
    )


class Resolver:
    """Imports nothing, so it may run once on the cache and again on the Hub."""

    def __init__(self, source: Disk, options: Options) -> None:
        self._source = source
        self._options = options
        self._overrides = {} if options.lock else settings.local_kernels()
        self._outcomes: dict[Request | Path, Package | NoBuildError] = {}
        self._opened: list[tuple[Request, CommitBuilds]] = []

    def open(self, chain: Chain, notices: list[str]) -> Builds:
        request, options = chain[-1], self._options
        if isinstance(request, Path):
            return LocalBuilds(request)
        if override := self._overrides.get(request.repo_id.lower()):
            return LocalBuilds(override.expanduser().absolute(), request.repo_id)
        repo, entry = self._source.repo(request.repo_id, request.repo_type), None
        if settings.newest_versions() and (versions := repo.versions()):
            request = replace(request, version=max(versions), revision=None)
            notices.append(f"UNSTABLE_KERNELS_ALL_LATEST is set, so {chain[-1]} is now {request}")
        elif options.lock:
            entry = options.lock.entry(request)
            repo = self._source.repo(entry.request.repo_id)
        commit = repo.commit_of(
            replace(request, version=None, revision=entry.commit) if entry else request
        )
        needed_by = chain[-2] if len(chain) > 1 else None
        check_trust(repo, options.trust, needed_by, bool(entry and entry.was_trusted))
        asked_by_version = request.version is not None and not entry and len(chain) == 1
        if asked_by_version and (newer := repo.newer_version(request.version or 0)):
            notices.append(
                f"Using version {request.version} of {request.repo_id}; "
                f"version {newer} is available"
            )
        self._opened.append((request, builds := CommitBuilds(repo, commit, entry)))
        return builds

    def _attempt(self, builds: Builds, variant: str, chain: Chain) -> Package | Obstacle:
        options = self._options
        try:
            metadata = builds.metadata(variant)
            if options.will_import and (
                obstacle := fitness.obstacle(metadata, options.host, options.check_arch)
            ):
                return obstacle
            if options.needs_files:
                builds.require(variant, metadata)
        except PackageNotFoundError as error:
            return Obstacle(str(error), NoVariantError)
        except PackageError as error:
            return Obstacle(str(error), PackageError)
        package = Package(builds, variant, metadata)
        for dependency in metadata.kernel_depends:
            try:
                below = self._package((*chain, dependency.request))
            except NoBuildError as error:
                return Obstacle(f"it depends on {dependency.request}, and {error}", type(error))
            package.dependencies[dependency.repo_id.lower()] = below
            package.depth = max(package.depth, below.depth + 1)
        return package

    def _choose(self, chain: Chain) -> Package:
        notices: list[str] = []
        builds = self.open(chain, notices)
        verdicts, errors = builds.judge(self._options.host), []
        for index, verdict in enumerate(verdicts):
            if isinstance(verdict, VariantRejected):
                break
            outcome = self._attempt(builds, str(verdict.variant), chain)
            if isinstance(outcome, Package):
                outcome.notices = notices
                return outcome
            notices.append(f"Not using {verdict.variant} of {builds}: {outcome.reason}")
            verdicts[index] = VariantRejected(verdict.variant, outcome.reason)
            errors.append(outcome.error)
        raise no_build(builds, self._options.host, verdicts, *errors[:1])

    def _package(self, chain: Chain) -> Package:
        check_chain(chain)
        if chain[-1] not in self._outcomes:
            try:
                self._outcomes[chain[-1]] = self._choose(chain)
            except NoBuildError as error:
                self._outcomes[chain[-1]] = error
                raise
        if isinstance(outcome := self._outcomes[chain[-1]], NoBuildError):
            # Reasons are given once, or shared dependencies would multiply the message.
            raise type(outcome)(f"no build of {chain[-1]} fits this system")
        check_chain(chain, outcome.depth)
        return outcome

    def resolve(self, subject: Request | Path) -> Package:
        return self._package((subject,))

    def fitting_version(self, request: Request) -> tuple[int, str] | None:
        """The newest version that has a build for this system, and that build's name."""
        if request.repo_id.lower() in self._overrides:
            return None
        other = Resolver(self._source, replace(self._options, lock=None, needs_files=False))
        with suppress(RidgelineError):
            versions = self._source.repo(request.repo_id, request.repo_type).versions()
            others = sorted(versions.keys() - {request.version}, reverse=True)
            for version in others[:_MOST_VERSIONS_SEARCHED]:
                with suppress(NoBuildError, ValueError):
                    found = other.resolve(replace(request, version=version, revision=None))
                    return version, found.variant
        return None

    def remember(self, installed: Collection[Builds] = ()) -> None:
        for request, builds in self._opened:
            is_current = builds in installed and not self._options.lock
            builds.repo.remember(request, builds.commit, replace=is_current)

    def install(self, subject: Request | Path) -> Package:
        """Every file of every package is here and verified when this returns."""
        try:
            root = self.resolve(subject)
        except NoBuildError as error:
            if isinstance(subject, Request) and (found := self.fitting_version(subject)):
                hint = "Version {0} (v{0}) has a build that fits, {1}: pass version={0}"
                raise type(error)(f"{error}\n{hint.format(*found)}") from None
            raise
        for package in root.in_import_order():
            package.hashes = package.builds.install(package.variant, package.metadata)
            may_ask = isinstance(self._source, Hub)
            signatures.check(package.builds, package.variant, package.metadata, may_ask)
            integrity.entry_point(package.folder, package.metadata)
        self.remember({package.builds for package in root.in_import_order()})
        return root
