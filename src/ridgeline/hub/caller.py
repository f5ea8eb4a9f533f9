"""The code that called Ridgeline, however deep the call has gone since."""

import sys
import warnings
from types import FrameType

from ..errors import RidgelineWarning

_OURS = __name__.partition(".")[0]


def outside_frame() -> tuple[FrameType, int]:
    """And its `stacklevel`, as seen from the function that asks."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] == _OURS:
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str) -> None:
    warnings.warn(message, RidgelineWarning, stacklevel=outside_frame()[1])
