"""What the backwards that are written by hand have in common."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from ...arrays.library import autocast_dtype, refuse_second_order


def by_hand(backward: Callable[..., Any]) -> Callable[..., Any]:
    """It computes in the dtypes of its forward, whatever autocast says, and has no derivative."""

    @wraps(backward)
    def guarded(ctx: Any, *incoming: Any) -> Any:
        refuse_second_order("a kernelized layer", incoming[0])
        if not autocast_dtype(incoming[0]):
            return backward(ctx, *incoming)
        with torch.autocast(incoming[0].device.type, enabled=False):
            return backward(ctx, *incoming)

    return guarded
