"""Tells a recipe that it is being probed, on inputs that have to reach our kernels at any size."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_probing = threading.local()


def is_probing() -> bool:
    return not torch.compiler.is_compiling() and getattr(_probing, "is_on", False)


@contextmanager
def at_any_size() -> Iterator[None]:
    _probing.is_on = True
    try:
        yield
    finally:
        _probing.is_on = False
