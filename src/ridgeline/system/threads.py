"""Runs slow, independent jobs at the same time."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any


def side_by_side(first: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
    """Their results. `first` runs on this thread."""
    with ExitStack() as stack:
        # Once the main thread has ended, Python has no pool for those that still run.
        with suppress(RuntimeError):
            from concurrent.futures import ThreadPoolExecutor

            pool = stack.enter_context(ThreadPoolExecutor())
            others = tuple([pool.submit(job).result for job in others])
        return [job() for job in (first, *others)]
