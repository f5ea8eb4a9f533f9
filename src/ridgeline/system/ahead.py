"""Looks ahead once a kernel has to be compiled, so that those that follow compile beside it."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from .forking import fork_safe_lock

_MOST_WORKERS = 16  # a container may see many more cores than it can use

# While it is set, to load a kernel only starts its build.
IS_LOOKING = ContextVar("is_looking", default=False)
_ON_MISS = ContextVar[tuple[Callable[[], None], ...]]("on_miss", default=())

_lock = fork_safe_lock()
_waiting: dict[Hashable, tuple[bool, Callable[[], None]]] = {}
_workers: set[threading.Thread] = set()
os.register_at_fork(after_in_child=_waiting.clear)
os.register_at_fork(after_in_child=_workers.clear)


@contextmanager
def on_miss(callback: Callable[[], None]) -> Iterator[None]:
    """It is called before each compile that the block has to wait for, after those around it."""
    token = _ON_MISS.set((*_ON_MISS.get(), callback))
    try:
        yield
    finally:
        _ON_MISS.reset(token)


def note_miss() -> None:
    for callback in _ON_MISS.get():
        callback()


@contextmanager
def looking() -> Iterator[None]:
    token = IS_LOOKING.set(True)
    try:
        with suppress(Exception):  # the real call meets its own error
            yield
    finally:
        IS_LOOKING.reset(token)


def start(key: Hashable, job: Callable[[], None], is_short: bool) -> None:
    """Nothing waits for it, and it may never run. Long ones go first, to end with the rest."""
    with _lock:
        _waiting.setdefault(key, (is_short, job))
        # One core is left to the call that is waiting.
        if len(_workers) < min(_MOST_WORKERS, len(os.sched_getaffinity(0)) - 1):
            # No daemon, which an exit would stop before it has removed its files.
            worker = threading.Thread(target=_work, name="ridgeline-ahead", daemon=False)
            worker.start()
            _workers.add(worker)


def _work() -> None:
    while True:
        with _lock:
            if not (_waiting and threading.main_thread().is_alive()):
                _workers.discard(threading.current_thread())
                return
            _, job = _waiting.pop(min(_waiting, key=lambda key: _waiting[key][0]))
        try:
            job()
        except Exception:  # as after Ctrl-C, or on a full disk
            with _lock:
                _waiting.clear()
