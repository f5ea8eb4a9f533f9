"""Which packages a cache or a mirror holds."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import RidgelineError
from .builds import CommitBuilds
from .request import COMMIT
from .store import StoredRepo, version_of


def _whole_variants(builds: CommitBuilds) -> Iterator[str]:
    """Choosing a variant leaves the metadata of others behind."""
    for name in sorted(path.name for path in builds.folder("").glob("*/")):
        with suppress(RidgelineError):
            builds.require(name, builds.metadata(name))
            yield name


def inventory(root: Path) -> Iterator[dict[str, Any]]:
    """Each commit that has a build. A file that two commits share counts for both."""
    for kind in ("kernel", "model"):
        for snapshot in sorted(p.parent for p in root.glob(f"{kind}s--*--*/snapshots/*/build/")):
            if not COMMIT.fullmatch(commit := snapshot.name):
                continue
            repo_id = snapshot.parent.parent.name.partition("--")[2].replace("--", "/")
            repo = StoredRepo(root, str(root), repo_id, kind)
            variants = list(_whole_variants(CommitBuilds(repo, commit)))
            if variants or kind == "kernel":
                yield {
                    "repo_id": repo_id,
                    "commit": commit,
                    "versions": sorted(v for v, at in repo.versions().items() if at == commit),
                    "bytes": sum(p.stat().st_size for p in snapshot.rglob("*") if p.is_file()),
                    "variants": variants,
                }


def scan(root: Path, found: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[str]]:
    """The versions among `found` as `kernels` reports them, and what `hf cache` finds damaged."""
    from huggingface_hub import scan_cache_dir

    if not root.is_dir():
        return [], []
    cache, repos = scan_cache_dir(root), []
    variants = {(each["repo_id"], each["commit"]): each["variants"] for each in found}
    for repo in sorted(cache.repos, key=lambda repo: repo.repo_id):
        numbered = {n: at for ref, at in repo.refs.items() if (n := version_of(ref)) is not None}
        versions = [
            {
                "version": f"v{number}",
                "size_on_disk": at.size_on_disk,
                "last_accessed": max((f.blob_last_accessed for f in at.files), default=0.0),
                "last_modified": at.last_modified,
                "variants": variants.get((repo.repo_id, at.commit_hash), []),
            }
            for number, at in sorted(numbered.items())
        ]
        if versions and repo.repo_type == "kernel":
            keys = ("repo_id", "size_on_disk", "last_accessed", "last_modified")
            repos.append({key: getattr(repo, key) for key in keys} | {"versions": versions})
    return repos, list(map(str, cache.warnings))
