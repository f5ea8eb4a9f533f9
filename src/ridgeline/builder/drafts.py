"""Variants are made aside and then swapped in, so a build that fails leaves the last one whole."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_CWD, _EXCHANGE = -100, 2


def _mend(drafts: Path) -> None:
    """Clears up after a build, even one that was killed."""
    for last in drafts.glob("*.last"):
        if not (target := drafts.parent / last.stem).exists():
            last.rename(target)
    shutil.rmtree(drafts, ignore_errors=True)


@contextmanager
def drafts_in(build: Path) -> Iterator[Path]:
    drafts = build / ".drafts"
    _mend(drafts)
    try:
        yield drafts
    finally:
        _mend(drafts)


def put_in_place(draft: Path, target: Path) -> None:
    """Whatever was there ends up at `draft`, or beside it."""
    if not target.exists():
        draft.rename(target)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if not exchange or exchange(_AT_CWD, bytes(draft), _AT_CWD, bytes(target), _EXCHANGE):
        # This file system cannot swap in one step. `_mend` repairs a kill between these two.
        target.rename(draft.with_name(f"{draft.name}.last"))
        draft.rename(target)
