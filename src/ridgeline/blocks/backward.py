"""What the backwards that are written by hand have in common.

Where PyTorch records or batches one (`needs_formula`), it differentiates the unfused block instead.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ..arrays.library import autocast_dtype
from ..arrays.torch_autograd import is_transformed


def takes_own_backward(x: Tensor) -> bool:
    """A backward that is written by hand spares autograd's nodes and sums, as compiling would."""
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    return is_tracked and not (torch.compiler.is_compiling() or is_transformed())


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy


def blank(x: Tensor) -> Tensor:
    """Zeros that take no memory, and pass their gradient to `x`.

    A node that saves them in its place can still be differentiated twice.
    """
    zeros: Tensor = _Blank.apply(x)  # type: ignore[no-untyped-call]
    return zeros


def without_autocast(backward: Callable[..., Any]) -> Callable[..., Any]:
    """A backward computes in the dtypes of its forward, whatever autocast says."""

    @wraps(backward)
    def guarded(ctx: Any, *incoming: Any) -> Any:
        if not autocast_dtype(incoming[0]):
            return backward(ctx, *incoming)
        with torch.autocast(incoming[0].device.type, enabled=False):
            return backward(ctx, *incoming)

    return guarded
