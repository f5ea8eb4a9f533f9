"""The ops in PyTorch's own, with all their logits at once. Imported when it is first needed."""

import math
from typing import Any

import torch

from ..rows.formulas import cross_entropy
from .heads import HUGE, logits_of
from .shards import Shards


class _AllReduce(torch.autograd.Function):
    """Sums over the ranks, or else hands each what they share. Either is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Any, shards: Shards, sums: bool) -> Any:
        ctx.transposed = shards, not sums
        return shards.sum(x) if sums else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return _all_reduce(gradient, *ctx.transposed), None, None


_all_reduce: Any = _AllReduce.apply


def loss(x: Any, matrix: Any, bias: Any, weight: Any, target: Any, *rest: Any) -> Any:
    *options, cast, group = rest[:7]
    dtype = getattr(torch, cast) if cast else x.dtype
    shards = Shards.agreed(group, len(matrix), x) if group else None
    x, matrix = x.to(dtype).float(), matrix.to(dtype).float()
    with torch.autocast(x.device.type, enabled=False):
        logits = (_all_reduce(x, shards, False) if shards else x) @ matrix.T
    logits = logits if bias is None else logits + bias
    if shards:
        logits = _all_reduce(shards.padded(logits), shards, True)
        weight = None if weight is None else shards.sum(shards.padded(weight))
    return cross_entropy(logits, target, weight, *options)[0]


def _logits(x: Any, matrix: Any, bias: Any, scale: Any, cap: Any, cast: str | None) -> Any:
    dtype = getattr(torch, cast) if cast else x.dtype
    with torch.autocast(x.device.type, enabled=False):
        return logits_of(x.to(dtype).float() @ matrix.to(dtype).float().T, bias, scale, cap)


def _zeroed(x: Any, counts: Any) -> Any:
    return x.where(counts[..., None], 0)


def _entropy(log_probs: Any) -> Any:
    return -(log_probs.exp() * log_probs.clip(-HUGE)).sum(-1)


def log_probs(x: Any, matrix: Any, bias: Any, target: Any, *rest: Any) -> dict[str, Any]:
    ignore_index, scale, cap, cast, statistics = rest
    counts = target.long() != ignore_index
    logits = _logits(_zeroed(x, counts), matrix, bias, scale, cap, cast)
    loss = cross_entropy(logits, target, None, ignore_index, "none", None, 0.0, None)[0]
    makers = {
        "entropy": lambda: _entropy(logits.log_softmax(-1)),
        "is_top1": lambda: (logits.argmax(-1) == target).float(),
        "mean_logits": lambda: logits.mean(-1),
        "log_sum_sq_probs": lambda: (2 * logits.log_softmax(-1)).logsumexp(-1),
    }
    return {"log_probs": 0 - loss} | {x: makers[x]().where(counts, 0) for x in statistics}


def divergence(*args: Any) -> list[Any]:
    mask, *scalings, kind, beta, complement, reduction, cast, with_entropy = args[6:]
    counts = torch.ones_like(args[0].sum(-1), dtype=torch.bool) if mask is None else mask != 0
    student, teacher = (
        _logits(_zeroed(x, counts), matrix, bias, scale, cap, cast).log_softmax(-1).clip(-1e30)
        for x, matrix, bias, scale, cap in ((*args[:3], *scalings[:2]), (*args[3:6], *scalings[2:]))
    )

    def kl(first: Any, second: Any) -> Any:
        return (first.exp() * (first - second)).sum(-1)

    if kind == "mixed":
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(complement))
        loss = beta * kl(teacher, mixture) + complement * kl(student, mixture)
    else:
        loss = kl(teacher, student) if kind == "forward" else kl(student, teacher)
    loss = loss.where(counts, 0)
    if reduction != "none":
        loss = loss.sum() / (counts.sum() if reduction == "mean" else 1)
    return [loss, _entropy(student).where(counts, 0) if with_entropy else None]
