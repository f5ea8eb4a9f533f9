"""Norms, alone and around a residual."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.library import needs_formula, vjp
from ..ops import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from ..ops.rows.norm import rms_norm_gradients
from .backward import takes_own_backward, without_autocast

KERNEL_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


class Norm(NamedTuple):
    """RMSNorm or LayerNorm over the last axis, times `weight + offset`, plus `bias`.

    Args:
        weight: (width,), or None for no factor.
        bias: (width,), or None.
        eps: Added to the mean square.
        offset: Added to the weight, in float32.
        centered: Whether the mean is subtracted first, as in LayerNorm.
        dtype: That of the result, or None for the input's.
    """

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    offset: float = 0.0
    centered: bool = False
    dtype: torch.dtype | None = None


def is_plain_rms(n: Norm) -> bool:
    """Only an RMSNorm with a weight and no bias can be part of a backward written by hand."""
    return not n.centered and n.weight is not None and n.bias is None


def _shifted(weight: Tensor | None, offset: float) -> Tensor | None:
    """`layer_norm` takes no offset."""
    return weight.float() + offset if offset and weight is not None else weight


def norm(x: Tensor, n: Norm) -> Tensor:
    """Normalises `x`, of shape (..., width), in one kernel."""
    weight, bias, eps, offset, centered, dtype = n
    if centered:
        return layer_norm(x, _shifted(weight, offset), bias, eps=eps, out_dtype=dtype)
    return rms_norm(x, weight, bias, eps=eps, weight_offset=offset, out_dtype=dtype)


def can_add(x: Tensor, residual: Tensor) -> bool:
    """Whether `add_norm` takes them: their sum has the shape and the dtype of `residual`."""
    is_wider = residual.dtype in (x.dtype, torch.float32)
    return is_wider and x.shape == residual.shape and x.dtype in KERNEL_DTYPES


def add_norm(x: Tensor, residual: Tensor, n: Norm) -> tuple[Tensor, Tensor]:
    """`norm(residual + x)` and that sum, in one kernel, for tensors that `can_add` accepts."""
    weight, bias, eps, offset, centered, dtype = n
    dtype = dtype or residual.dtype
    if centered:
        return add_layer_norm(x, residual, _shifted(weight, offset), bias, eps=eps, out_dtype=dtype)
    return add_rms_norm(x, residual, weight, bias, eps=eps, weight_offset=offset, out_dtype=dtype)


class _NormBesideInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, n: Norm, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.options = n[1:]
        ctx.set_materialize_grads(False)
        return norm(x, n), x.detach()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor, dtotal: Tensor) -> Any:
        if dy is None:
            return None, dtotal, None
        saved, options = ctx.saved_tensors, ctx.options
        if needs_formula(dy, dtotal):
            return None, *vjp(lambda x, w: (norm(x, Norm(w, *options)), x), saved, (dy, dtotal))
        (x, weight), (_, eps, offset, *_), wants = saved, options, ctx.needs_input_grad[2]
        return None, *rms_norm_gradients(dy, dtotal, x, weight, eps, offset, wants)


def norm_beside_input(x: Tensor, n: Norm) -> tuple[Tensor, Tensor]:
    """`norm(x)`, and `x` for a residual, whose gradient the norm's backward then adds."""
    if not (takes_own_backward(x) and is_plain_rms(n)):
        return norm(x, n), x
    both: tuple[Tensor, Tensor] = _NormBesideInput.apply(n, x, n.weight)  # type: ignore[no-untyped-call]
    return both
