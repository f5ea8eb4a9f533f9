"""A bar on a terminal while kernels compile, so that a first step does not look like a hang."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..system.forking import fork_safe_lock

_WIDTH = 20
# It is drawn after the cursor, which stays, so that a line that the program has begun is kept.
_FRAME = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8"

_lock = fork_safe_lock()
_jobs: dict[object, bool] = {}  # whether each has ended, until all have
os.register_at_fork(after_in_child=_jobs.clear)


def _note(job: object, has_ended: bool) -> None:
    with _lock:
        _jobs[job] = has_ended
        ended, count = sum(_jobs.values()), len(_jobs)
        bar = ("#" * (_WIDTH * ended // count)).ljust(_WIDTH)
        if ended == count:
            _jobs.clear()
        text = f"ridgeline: compiling [{bar}] {ended}/{count}" if _jobs else ""
        with suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or None
            if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                print(_FRAME.format(text), end="", file=sys.stderr, flush=True)


@contextmanager
def compiling() -> Iterator[None]:
    _note(job := object(), False)
    try:
        yield
    finally:
        _note(job, True)
