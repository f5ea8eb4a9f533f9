"""The frames of the code that is being recorded."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import bytecode
from .namespace import Namespace
from .symbols import Refusal


def _holds(x: Any, container: Any) -> bool:
    parts = x.values() if type(x) is dict else x if type(x) in (tuple, list) else ()
    return x is container or any(_holds(part, container) for part in parts)


def _recorded_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if type(frame.f_globals) is Namespace:
            yield frame
        frame = frame.f_back


def check_unread(container: Any) -> None:
    for frame in _recorded_frames():
        for name, x in frame.f_locals.items():
            if _holds(x, container) and not bytecode.is_only_passed_on(frame, name):
                raise Refusal(f"reads `{name}` after a call that may have changed it")
