"""Picks the tiles of each kernel."""

from ... import settings
from ...system import cuda


def beats_framework(device_ordinal: int, tokens: int, keys: int, width: int, causal: bool) -> bool:
    """Whether this op is faster than PyTorch's own attention, for a call that needs no mask."""
    return cuda.gpu(device_ordinal).capability == 90 and not settings.portable()
