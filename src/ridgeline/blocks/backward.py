"""What the backwards that are written by hand have in common.

Where PyTorch records or batches one (`needs_formula`), it differentiates the unfused block instead.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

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


def as_now(weight: Tensor) -> Tensor:
    """For a node to save. Like PyTorch's own layer, it then keeps these values if `data` is set."""
    is_saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return weight.view_as(weight) if is_saved and type(weight) is Parameter else weight


def as_outputs(ctx: Any, ys: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Of a node, one for each layer. The backward then gets None for one that nothing used."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
        ctx.layouts = [(y.shape, y.dtype) for y in ys]
    # Autograd would refuse a later write to an output that is a view.
    return tuple([y.detach() for y in ys])


def of_used(node: Any, ctx: Any, dys: Sequence[Any], counts: Any, start: int) -> list[Any]:
    """A node's gradients. An unused layer must not decay, so its own are None.

    From `start` on, the node's inputs are the layers' tensors, so many for each as in `counts`.
    """
    if not (used := [dy for dy in dys if dy is not None]):
        return [None] * len(ctx.needs_input_grad)
    pairs = zip(dys, ctx.layouts, strict=True)
    filled = [used[0].new_zeros(x[0], dtype=x[1]) if dy is None else dy for dy, x in pairs]
    found = [*node.backward(ctx, *filled)]
    for dy, count in zip(dys, counts, strict=True):
        if dy is None:
            found[start : start + count] = [None] * count
        start += count
    return found


def without_autocast(backward: Callable[..., Any]) -> Callable[..., Any]:
    """A backward computes in the dtypes of its forward, whatever autocast says."""

    @wraps(backward)
    def guarded(ctx: Any, *incoming: Any) -> Any:
        dy: Any = next((x for x in incoming if x is not None), None)
        if not autocast_dtype(dy):
            return backward(ctx, *incoming)
        with torch.autocast(dy.device.type, enabled=False):
            return backward(ctx, *incoming)

    return guarded
