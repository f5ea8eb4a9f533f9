"""The ops in float64. Gradients come from autograd, so they share no formula with the kernels.

Each function returns the result's reference and, given `dy`, one for each array's gradient.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import Reference


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_()


def _with_gradients(
    y: Tensor, leaves: Sequence[Tensor], dy: Tensor, terms: int, magnitudes: Sequence[Tensor]
) -> list[Reference]:
    gradients = torch.autograd.grad(y, leaves, dy.double())
    return [Reference(g, terms, m.detach()) for g, m in zip(gradients, magnitudes, strict=True)]


@torch.enable_grad()
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    dy: Tensor | None = None,
) -> list[Reference]:
    x, weight, bias = (
        _leaf(x),
        None if weight is None else _leaf(weight),
        None if bias is None else _leaf(bias),
    )
    width, rows = x.shape[-1], math.prod(x.shape[:-1])
    scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed = x * scale
    gain = 1 if weight is None else weight + weight_offset
    shift = torch.zeros((), device=x.device) if bias is None else bias
    y = normed * gain + shift
    result = Reference(y.detach(), width, ((normed * gain).abs() + shift.abs()).detach())
    if dy is None:
        return [result]
    size, pull = normed.abs(), (dy.double() * gain).abs()
    leaves, magnitudes = [x], [scale * (pull + size * (pull * size).mean(-1, keepdim=True))]
    for leaf, factor in ((weight, size), (bias, 1)):
        if leaf is not None:
            leaves.append(leaf)
            magnitudes.append((dy.double().abs() * factor).reshape(rows, width).sum(0))
    return [result, *_with_gradients(y, leaves, dy, max(width, rows), magnitudes)]


@torch.enable_grad()
def swiglu(gate: Tensor, up: Tensor, *, dy: Tensor | None = None) -> list[Reference]:
    gate, up = _leaf(gate), _leaf(up)
    opening = gate.sigmoid()
    y = gate * opening * up
    if dy is None:
        return [Reference(y.detach())]
    magnitudes = [(dy * up * opening).abs() * (1 + gate.abs()), (dy * gate * opening).abs()]
    return [Reference(y.detach()), *_with_gradients(y, [gate, up], dy, 1, magnitudes)]


def silu_and_mul(x: Tensor, *, dy: Tensor | None = None) -> list[Reference]:
    half = x.shape[-1] // 2
    result, *halves = swiglu(x[..., :half], x[..., half:], dy=dy)
    if dy is None:
        return [result]
    value = torch.cat([part.value for part in halves], -1)
    magnitude = torch.cat([part.magnitude for part in halves if part.magnitude is not None], -1)
    return [result, Reference(value, 1, magnitude)]
