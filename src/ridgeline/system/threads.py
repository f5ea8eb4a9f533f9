"""Runs slow, independent jobs at the same time."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any, Self, TypeVar

from . import ahead

T = TypeVar("T")


class Workers:
    """A pool of threads. Once the main thread has ended Python has none, and jobs run in turn."""

    def __init__(self, count: int | None = None) -> None:
        self._pool, self._is_left = None, False
        self._started: list[Future[Any]] = []
        with suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor

            self._pool = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """After an error or Ctrl-C, no job begins, and those that run end at their next compile.

        It waits for the jobs before their threads. Python takes a thread for ended if Ctrl-C
        interrupts its `join`, and an exit then aborts the process if that is still in PyTorch.
        """
        try:
            wait(self._started if error_type is None else ())
        finally:
            self._is_left = True
            wait([job for job in self._started if not job.cancel()])
            if self._pool:
                self._pool.shutdown()

    def _check_wanted(self) -> None:
        if self._is_left:
            raise CancelledError

    def _run(self, job: Callable[..., T], *arguments: Any) -> T:
        with ahead.on_miss(self._check_wanted):
            return job(*arguments)

    def start(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Returns a function that waits for the result."""
        if self._pool:
            with suppress(RuntimeError):
                self._started.append(started := self._pool.submit(self._run, job, *arguments))
                return started.result
        return cache(partial(job, *arguments))


def side_by_side(first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """Their results. `first` runs on this thread, and all see its context variables."""
    with Workers() as workers:
        started = [workers.start(copy_context().run, job) for job in others]
        return [job() for job in (first, *started)]
