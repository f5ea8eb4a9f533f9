"""Finds the modules that the program has imported, in a way that torch.compile can read."""

import sys
from typing import Any


class _Modules:
    """As attributes. torch.compile would walk the dict, and fail if another thread imports."""


MODULES = _Modules()
MODULES.__dict__ = sys.modules


def imported(name: str) -> Any:
    """None if it is not imported."""
    return getattr(MODULES, name, None)
