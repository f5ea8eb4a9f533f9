"""Lets the processes that share a cache take turns."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def alone(repo_folder: Path, purpose: str) -> Iterator[None]:
    """The system frees the lock if its holder is killed.

    The lock only saves requests, since every write is atomic. So where the cache is read-only, or
    its file system has no locks, the work goes on without.
    """
    from filelock import FileLock

    path = repo_folder.parent / ".locks" / repo_folder.name / f"ridgeline-{purpose}.lock"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path))
        yield
