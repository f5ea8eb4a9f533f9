"""A small training step on a GPU waits for the host, where a backward in Python costs the most.

Layers that PyTorch already runs as single kernels then keep them, so that a swap is no slower.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

FEWEST_ELEMENTS = 2**23
NOTE = "in eager training on a GPU, inputs under 2^23 elements stay PyTorch's"

_probing = threading.local()
_has_references = False


def include_references() -> None:
    """Calls with no gradient then count too, since a trainer compares them with its steps."""
    global _has_references
    _has_references = True


def is_small_step(x: Tensor) -> bool:
    is_training = torch.is_grad_enabled() or _has_references
    is_eager_training = is_training and not torch.compiler.is_compiling()
    is_small = is_eager_training and x.is_cuda and x.numel() < FEWEST_ELEMENTS
    return is_small and not is_probing()


def is_probing() -> bool:
    return not torch.compiler.is_compiling() and getattr(_probing, "is_on", False)


@contextmanager
def at_any_size() -> Iterator[None]:
    """A probe's inputs are small, and have to reach our kernels all the same."""
    _probing.is_on = True
    try:
        yield
    finally:
        _probing.is_on = False
