"""Runs slow, independent jobs at the same time."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Workers:
    """A pool of threads. Once the main thread has ended Python has none, and jobs run in turn."""

    def __init__(self, count: int | None = None) -> None:
        self._pool = None
        with suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=error_type is not None)

    def start(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Returns a function that waits for the result."""
        if self._pool:
            with suppress(RuntimeError):
                return self._pool.submit(job, *arguments).result
        return cache(partial(job, *arguments))


def side_by_side(first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """Their results. `first` runs on this thread, and all see its context variables."""
    with Workers() as workers:
        started = [workers.start(copy_context().run, job) for job in others]
        return [job() for job in (first, *started)]
