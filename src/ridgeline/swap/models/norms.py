"""Swapped RMS norms as parts of larger kernels and backwards."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import add_rms_norm, rms_norm
from ...ops.rows.norm import rms_norm_gradients
from ..guards import has_usual_kind, swapped_forward, takes_own_backward
from ..layers import llama_rms_norm, olmo_rms_norm, zero_centered_rms_norm
from .backwards import by_hand


class Form(NamedTuple):
    """What a norm of `layers.py` computes. Those spell it out, to spare each call a `Form`."""

    eps: float
    offset: float
    promotes: bool  # the weight's dtype takes part in that of the result

    def result_dtype(self, x: Tensor, weight: Tensor) -> torch.dtype:
        return torch.float32 if self.promotes and weight.dtype != x.dtype else x.dtype

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        dtype = self.result_dtype(x, weight)
        return rms_norm(x, weight, eps=self.eps, weight_offset=self.offset, out_dtype=dtype)

    def backward(self, dy: Tensor, dtotal: Any, x: Tensor, weight: Tensor, wants: bool) -> Any:
        return rms_norm_gradients(dy, dtotal, x, weight, self.eps, self.offset, wants)


def form_of(norm: Any) -> Form | None:
    """If a call of it would run one of our RMS norms, and nothing else would see the call."""
    forward = swapped_forward(norm)
    if forward is llama_rms_norm or forward is olmo_rms_norm:
        form = Form(norm.variance_epsilon, 0.0, forward is llama_rms_norm)
    elif forward is zero_centered_rms_norm:
        form = Form(norm.eps, 1.0, False)
    else:
        return None
    return form if has_usual_kind(norm.weight) else None


def can_add(x: Tensor, residual: Tensor) -> bool:
    """Whether a norm's kernel takes them, and their sum would have the dtype of `residual`."""
    is_wider = residual.dtype in (x.dtype, torch.float32)
    return is_wider and x.shape == residual.shape and has_usual_kind(x)


def add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> Any:
    """`norm(residual + x)`, and that sum."""
    if (form := form_of(norm)) is None or not can_add(x, residual):
        total = residual + x
        return norm(total), total
    weight = norm.weight
    dtype = form.result_dtype(residual, weight)
    return add_rms_norm(
        x, residual, weight, eps=form.eps, weight_offset=form.offset, out_dtype=dtype
    )


class _NormBesideInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.form = form
        return form.forward(x, weight), x.detach()

    @staticmethod
    @by_hand
    def backward(ctx: Any, dy: Tensor, dx: Tensor) -> Any:
        return None, *ctx.form.backward(dy, dx, *ctx.saved_tensors, ctx.needs_input_grad[2])


def norm_beside_input(norm: Any, x: Tensor) -> Any:
    """`norm(x)`, and `x` for a residual, whose gradient the norm's backward then adds."""
    form = form_of(norm) if takes_own_backward(x) else None
    if form is None or not has_usual_kind(x):
        return norm(x), x
    return _NormBesideInput.apply(form, x, norm.weight)  # type: ignore[no-untyped-call]
