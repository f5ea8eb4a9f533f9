"""What transformers and `kernels` wrap around a forward. A swapped forward has to do the same."""

from collections.abc import Iterator
from typing import Any

from torch import nn

# From transformers 5.23. Before, a layer's `__call__` did the checkpointing.
CHECKPOINTING = "GradientCheckpointingLayer"
KNOWN_WRAPPERS = {CHECKPOINTING, "can_return_tuple", "deprecate_kwarg", "use_kernelized_func"}


def wrappers_of(forward: Any) -> Iterator[str]:
    """The function or class that defines each. `functools.wraps` leaves the code's name alone."""
    while hasattr(forward, "__wrapped__"):
        code = getattr(forward, "__code__", None)
        yield code.co_qualname.partition(".")[0] if code else type(forward).__name__
        forward = forward.__wrapped__


def runs_only(kind: type[nn.Module], forward: Any) -> bool:
    """Each subclass, such as the one that FSDP2 makes, gets the checkpointing wrapper once more."""
    own: Any = kind.forward
    while own is not forward:
        if not (hasattr(own, "__wrapped__") and next(wrappers_of(own)) == CHECKPOINTING):
            return False
        own = own.__wrapped__
    return True
