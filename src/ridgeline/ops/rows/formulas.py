"""Each row routine in PyTorch's own ops. It takes the routine's arguments, and lists its results.

A backward ignores the statistics that its forward saved, which autograd would take for constants.
"""

import math
from typing import Any

from ...arrays.library import library_of, vjp
from ...fusion.functions import gelu, silu


def _normalised(centers: bool, x: Any, weight: Any, eps: float, offset: float) -> Any:
    x = x.float()
    x = x - x.mean(-1, keepdim=True) if centers else x
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return y if weight is None else y * (weight.float() + offset)


def norm(centers: bool, x: Any, residual: Any, weight: Any, bias: Any, *rest: Any) -> list[Any]:
    total = x if residual is None else (x.float() + residual.float()).to(residual.dtype)
    y = _normalised(centers, total, weight, *rest[:2])
    y = y if bias is None else y + bias
    return [y] if residual is None else [y, total]


def norm_backward(dy: Any, dtotal: Any, x: Any, weight: Any, saved: Any, *rest: Any) -> list[Any]:
    def forward(x: Any, weight: Any) -> tuple[Any, Any]:
        return _normalised(saved is not None, x, weight, *rest[:2]), x

    dx, dweight = vjp(forward, (x, weight), (dy, dtotal))
    return [dx, dx, dweight, dy.float().sum_to_size(x.shape[-1:])]


def softmax(log: bool, x: Any, dim: int, *_: Any) -> list[Any]:
    return [x.float().log_softmax(dim) if log else x.float().softmax(dim)]


def softmax_backward(log: bool, dy: Any, y: Any, dim: int, *_: Any) -> list[Any]:
    dy, y = dy.float(), y.float()
    if log:
        return [dy - y.exp() * dy.sum(dim, keepdim=True)]
    return [y * (dy - (y * dy).sum(dim, keepdim=True))]


def gated(gate: Any, up: Any, approximate: str | None, *_: Any) -> list[Any]:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return [(gelu(gate.float(), approximate) if approximate else silu(gate.float())) * up]


def gated_backward(dy: Any, gate: Any, up: Any, approximate: str | None, *_: Any) -> list[Any]:
    return vjp(lambda gate, up: gated(gate, up, approximate), (gate, up), [dy])


def cross_entropy(logits: Any, target: Any, weight: Any, *options: Any) -> list[Any]:
    ignore_index, reduction, smoothing, z_loss, cap = options[:5]
    classes, counts = logits.shape[-1], target.long() != ignore_index
    x = logits.float().where(counts[..., None], 0)
    x = cap * (x / cap).tanh() if cap else x
    weight = x.new_ones(classes) if weight is None else weight.float()
    column, log_shares = target.long().clamp(0, classes - 1), x.log_softmax(-1)
    own = weight.expand_as(x).gather(-1, column[..., None])[..., 0].where(counts, 0)
    losses = -own * log_shares.gather(-1, column[..., None])[..., 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * counts * (weight * log_shares).mean(-1)
    losses = losses * own.new_ones(()).where(~counts | (column == target), math.nan)
    z_losses = z_loss * counts * x.logsumexp(-1).square() if z_loss else 0 * own
    if reduction == "mean":
        return [losses.sum() / own.sum() + z_losses.sum() / counts.sum()]
    return [losses + z_losses if reduction == "none" else (losses + z_losses).sum()]


def cross_entropy_backward(logits: Any, dloss: Any, target: Any, *rest: Any) -> list[Any]:
    weight, _, divisors, ignore_index, *floats = rest
    reduction = "mean" if divisors is not None else "none" if dloss.ndim else "sum"
    options = target, weight, ignore_index, reduction, *floats
    return vjp(lambda logits: cross_entropy(logits, *options), [logits], [dloss])


def rotary(whole_tables: bool, query: Any, key: Any, cos: Any, sin: Any, *rest: Any) -> list[Any]:
    positions, interleaved, backward = rest[:3]
    torch, tables = library_of([query]).module, [cos.float(), sin.float()]
    if positions is not None:
        rows = positions.clamp(0, len(cos) - 1)
        is_inside = (rows == positions)[..., None]
        tables = [torch.embedding(table, rows).where(is_inside, math.nan) for table in tables]
    width, axis = cos.shape[-1] * (1 if whole_tables else 2), -1 if interleaved else -2

    def paired(x: Any) -> Any:
        return x.unflatten(-1, (width // 2, 2) if interleaved else (2, width // 2)).unbind(axis)

    (cos_a, cos_b), (sin_a, sin_b) = (paired(x) if whole_tables else (x, x) for x in tables)
    if backward:
        sin_a, sin_b = -sin_b, -sin_a

    def turned(x: Any) -> Any:
        a, b = paired(x[..., :width])
        y = torch.stack([a * cos_a - b * sin_a, b * cos_b + a * sin_b], axis)
        return torch.cat([y.flatten(-2), x[..., width:]], -1)

    return [turned(x.float()) for x in (query, key) if x is not None]


def topk(x: Any, k: int, *_: Any) -> list[Any]:
    return [found[..., :k] for found in x.sort(stable=True, descending=True)]


def topk_backward(dvalues: Any, indices: Any, width: int, *_: Any) -> list[Any]:
    return [dvalues.new_zeros(*dvalues.shape[:-1], width).scatter(-1, indices, dvalues)]
