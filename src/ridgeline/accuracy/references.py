"""The ops in float64. Gradients come from autograd, so they share no formula with the kernels.

Each function returns a reference for each result and, given `dy`, for each array's gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .checks import Reference


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_()


def _with_gradients(
    y: Tensor, leaves: Sequence[Tensor], dy: Tensor, terms: int, magnitudes: Sequence[Tensor]
) -> list[Reference]:
    gradients = torch.autograd.grad(y, leaves, dy.double())
    return [Reference(g, terms, m.detach()) for g, m in zip(gradients, magnitudes, strict=True)]


def _mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


@torch.enable_grad()
def _norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dy: Tensor | None,
    centers: bool,
    eps: float,
    weight_offset: float = 0.0,
) -> list[Reference]:
    x, weight, bias = (
        _leaf(x),
        None if weight is None else _leaf(weight),
        None if bias is None else _leaf(bias),
    )
    width, rows = x.shape[-1], math.prod(x.shape[:-1])
    centered = x - _mean(x) if centers else x
    scale = (_mean(centered.square()) + eps).rsqrt()
    gain = torch.ones((), device=x.device) if weight is None else weight + weight_offset
    shift = torch.zeros((), device=x.device) if bias is None else bias
    y = centered * scale * gain + shift
    size = (centered.abs() + _mean(x.abs()) if centers else x.abs()) * scale
    result = Reference(y.detach(), width, (size * gain.abs() + shift.abs()).detach())
    if dy is None:
        return [result]
    upstream = (dy.double() * gain).abs()
    leaves, magnitudes = (
        [x],
        [scale * (upstream + centers * _mean(upstream) + size * _mean(upstream * size))],
    )
    for leaf, factor in ((weight, size), (bias, 1)):
        if leaf is not None:
            leaves.append(leaf)
            magnitudes.append((dy.double().abs() * factor).reshape(rows, width).sum(0))
    return [result, *_with_gradients(y, leaves, dy, max(width, rows), magnitudes)]


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    dy: Tensor | None = None,
) -> list[Reference]:
    return _norm(x, weight, bias, dy, False, eps, weight_offset)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dy: Tensor | None = None,
) -> list[Reference]:
    return _norm(x, weight, bias, dy, True, eps)


def _after_adding(norm: Callable[..., list[Reference]]) -> Callable[..., list[Reference]]:
    def reference(
        x: Tensor,
        residual: Tensor,
        *affine: Any,
        dy: Sequence[Tensor] | None = None,
        **options: Any,
    ) -> list[Reference]:
        """`dy` has a gradient for each result. The norm is that of the total as it is stored."""
        total = (x.float() + residual.float()).to(residual.dtype)
        y, *gradients = norm(total, *affine, dy=dy and dy[0], **options)
        results = [y, Reference(x.detach().double() + residual.detach().double())]
        if dy is None:
            return results
        value, terms, magnitude, _ = gradients[0]
        assert magnitude is not None
        dx = Reference(value + dy[1], terms, magnitude + dy[1].abs())
        return [*results, dx, dx, *gradients[1:]]

    return reference


add_rms_norm, add_layer_norm = _after_adding(rms_norm), _after_adding(layer_norm)


@torch.enable_grad()
def _softmax(x: Tensor, dim: int, dy: Tensor | None, log: bool) -> list[Reference]:
    x = _leaf(x)
    logarithm, terms = x.log_softmax(dim), x.shape[dim] if x.ndim else 1
    y, share = logarithm if log else x.softmax(dim), logarithm.detach().exp()
    depth = logarithm.detach().abs().nan_to_num(0, 0)
    # An exponential turns the rounding of its argument into a relative error.
    result = Reference(y.detach(), terms, 1 + depth if log else share * (1 + depth))
    if dy is None:
        return [result]
    kind, upstream = torch.finfo(dy.dtype), dy.double().abs()
    if log:
        magnitude = upstream + share * (1 + depth) * upstream.sum(dim, keepdim=True)
        slack = kind.eps * share * depth * dy.double().sum(dim, keepdim=True).abs()
    else:
        mean_upstream, error = (
            (share * upstream).sum(dim, keepdim=True),
            kind.eps * (share + kind.tiny),
        )
        magnitude = share * (1 + depth) * (upstream + mean_upstream)
        slack = error * (upstream + mean_upstream) + share * (error * upstream).sum(
            dim, keepdim=True
        )
    return [result, _with_gradients(y, [x], dy, terms, [magnitude])[0]._replace(slack=slack)]


def softmax(x: Tensor, dim: int = -1, *, dy: Tensor | None = None) -> list[Reference]:
    return _softmax(x, dim, dy, log=False)


def log_softmax(x: Tensor, dim: int = -1, *, dy: Tensor | None = None) -> list[Reference]:
    return _softmax(x, dim, dy, log=True)


@torch.enable_grad()
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    dy: Tensor | None = None,
) -> list[Reference]:
    leaf, classes, counts = _leaf(logits), logits.shape[-1], target != ignore_index
    x = leaf.where(counts[..., None], 0)
    x = x if softcap is None else softcap * (x / softcap).tanh()
    weights = x.new_ones(classes) if weight is None else weight.double()
    losses = functional.cross_entropy(
        x.reshape(target.numel(), classes),
        target.long().flatten(),
        weights,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(target.shape)
    own_weight = weights[target.long().where(counts, 0)] * counts
    log_sum = x.logsumexp(-1) * counts
    divisors = (own_weight.sum(), counts.sum()) if reduction == "mean" else (1, 1)
    loss = losses / divisors[0] + (z_loss * log_sum.square() / divisors[1] if z_loss else 0)

    # A soft cap rounds each logit, and an exponential turns that into a relative error.
    rounding = torch.ones_like(log_sum) if softcap is None else 1 + x.abs().amax(-1)
    upstream = (own_weight.abs() + label_smoothing * weights.abs().mean()) / divisors[0]
    upstream = upstream + 2 * z_loss * (1 + log_sum.abs()) / divisors[1]
    size = (loss.abs() + upstream * rounding).detach()
    if reduction != "none":
        loss, size = loss.sum() + 0 / torch.as_tensor(divisors[0]), size.sum()
    result = Reference(loss.detach(), max(classes, target.numel()), size)
    if dy is None:
        return [result]
    depth = -x.log_softmax(-1)
    is_target = torch.arange(classes, device=x.device) == target[..., None]
    shares = (-depth).exp() * (depth.nan_to_num(0, 0) + rounding[..., None])
    shares = shares + is_target + label_smoothing * weights.abs() / weights.abs().sum()
    magnitude = (dy * upstream).abs()[..., None] * shares
    return [result, *_with_gradients(loss, [leaf], dy, classes, [magnitude])]


@torch.enable_grad()
def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    positions: Tensor | None = None,
    dy: Tensor | None = None,
) -> list[Reference]:
    x, half = _leaf(x), cos.shape[-1]
    turn = torch.complex(cos.double(), sin.double())
    turn = turn if positions is None else turn[positions]

    def mapped(values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a function to the pairs, as complex numbers."""
        pairs = values[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
        axis = -1 if interleaved else -2
        result = function(torch.complex(*pairs.unbind(axis)))
        turned = torch.stack([result.real, result.imag], axis).flatten(-2)
        return torch.cat([turned, values[..., 2 * half :]], -1)

    def magnitude(values: Tensor) -> Tensor:
        return mapped(values.detach().double(), lambda z: (z * turn).abs() * (1 + 1j)).abs()

    y = mapped(x, lambda z: z * turn)
    result = Reference(y.detach(), 1, magnitude(x))
    return [result] if dy is None else [result, *_with_gradients(y, [x], dy, 1, [magnitude(dy)])]


@torch.enable_grad()
def _gated(
    gate: Tensor, up: Tensor, dy: Tensor | None, opening_of: Callable[[Tensor], Tensor]
) -> list[Reference]:
    gate, up = _leaf(gate), _leaf(up)
    opening = opening_of(gate)
    y = gate * opening * up
    # An exponential turns the rounding of its argument into a relative error.
    spread = opening.detach() * (1 - opening.detach().log().nan_to_num(0, 0, 0))
    result = Reference(y.detach(), 1, (gate * up * spread).detach().abs())
    if dy is None:
        return [result]
    bend = 1 + gate.abs().clamp(max=20) ** 2
    magnitudes = [(dy * up * spread).abs() * bend, (dy * gate * spread).abs()]
    return [result, *_with_gradients(y, [gate, up], dy, 1, magnitudes)]


def swiglu(gate: Tensor, up: Tensor, *, dy: Tensor | None = None) -> list[Reference]:
    return _gated(gate, up, dy, torch.sigmoid)


def geglu(
    gate: Tensor, up: Tensor, *, approximate: str = "none", dy: Tensor | None = None
) -> list[Reference]:
    """PyTorch's own forms add 1 to nearly -1, which leaves no digits in the negative tail."""
    if approximate == "none":
        return _gated(gate, up, dy, lambda x: torch.erfc(-x / math.sqrt(2)) / 2)
    return _gated(
        gate, up, dy, lambda x: (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    )


def _on_halves(gated: Callable[..., list[Reference]]) -> Callable[..., list[Reference]]:
    def reference(x: Tensor, **options: Any) -> list[Reference]:
        half = x.shape[-1] // 2
        result, *halves = gated(x[..., :half], x[..., half:], **options)
        if not halves:
            return [result]
        value = torch.cat([part.value for part in halves], -1)
        magnitude = torch.cat([part.magnitude for part in halves if part.magnitude is not None], -1)
        return [result, Reference(value, 1, magnitude)]

    return reference


silu_and_mul, gelu_and_mul = _on_halves(swiglu), _on_halves(geglu)


def matmul(a: Tensor, b: Tensor) -> Reference:
    left, right = a.detach().double(), b.detach().double()
    return Reference(left @ right, a.shape[-1], left.abs() @ right.abs())


def top_values(function: Callable[..., Any], x: Tensor) -> Any:
    """With a router's k for narrow rows, and else with a sampler's."""
    return function(x, min(x.shape[-1], 8) if x.shape[-1] <= 1024 else 50)[0]


def topk(x: Tensor, dy: None = None) -> list[Reference]:
    """Its `top_values`."""
    return [Reference(top_values(torch.topk, x.double()))]
