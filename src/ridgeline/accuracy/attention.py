"""Attention in float64, a sequence and a head at a time, with what its roundings may add.

The tensor cores take weights, and the logits' gradients, in 16 bits. Those roundings are
independent, so each result's slack is a multiple of the root of its terms' squares.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .checks import Reference

_TANH_ERROR = 2.0**-10  # relative, of the GPU's instruction
_LOGIT_ERROR = 2.0**-20  # relative to the sum of its terms' sizes, in float32


def _sequences(q: Tensor, keys: int, options: dict[str, Any]) -> Iterator[tuple[Any, Any, Tensor]]:
    """Where a sequence's queries and its range of keys are, and which keys each query sees."""

    def given(name: str, at: int, otherwise: int) -> int:
        return otherwise if options.get(name) is None else int(options[name][at])

    items: list[tuple[Any, int, int, int]]
    if options.get("offsets") is None:
        items = [((item,), 0, q.shape[1], keys) for item in range(len(q))]
    else:
        items = [((), a, b - a, b - a) for a, b in pairwise([0, *options["offsets"].tolist()])]
    for at, (item, first, tokens, length) in enumerate(items):
        start, end = given("key_start", at, 0), given("key_end", at, length)
        position = given("query_start", at, end - tokens) + torch.arange(tokens, device=q.device)
        distance = position[:, None] - torch.arange(start, end, device=q.device)
        sees = distance.abs().double() < float(options.get("window") or math.inf)
        sees &= (distance >= 0) | (not options.get("causal"))
        yield (
            (*item, slice(first, first + tokens)),
            (*item, slice(first + start, first + end)),
            sees,
        )


@torch.enable_grad()
def _head(
    arrays: list[Tensor], sees: Tensor, scale: float, softcap: float | None, kind: torch.finfo
) -> list[tuple[Tensor, Tensor]]:
    """From q, k, v, the sink and any incoming gradients: each result, with its squared slack."""
    q, k, v, sink = leaves = [x.detach().double().requires_grad_() for x in arrays[:4]]
    logits = q @ k.T * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    joined = torch.cat([logits.masked_fill(~sees, -math.inf), sink.expand(len(q), 1)], 1)
    is_blind = joined.isneginf().all(1, keepdim=True)
    joined = joined.masked_fill(is_blind, 0)
    shares = joined.softmax(1).masked_fill(is_blind, 0)
    out, lse = shares[:, :-1] @ v, joined.logsumexp(1).masked_fill(is_blind[:, 0], -math.inf)
    incoming = [x.double() for x in arrays[4:]]
    found = torch.autograd.grad([out, lse], leaves, incoming) if incoming else ()
    with torch.no_grad():
        weights, smallest = shares[:, :-1], kind.tiny * kind.eps * sees
        shift = _LOGIT_ERROR * (1 + q.abs() @ k.abs().T * abs(scale))
        shift += _TANH_ERROR * logits.abs() if softcap else 0
        of_lse = (weights * shift).sum(1, keepdim=True) + _LOGIT_ERROR
        relative = 2 * kind.eps + shift + of_lse
        of_weights = (weights * relative + smallest).square()
        slacks = [of_weights @ v.square(), of_lse[:, 0].square()]
        if incoming:
            dout, dlse = incoming
            # The backward takes this sum from the rounded result.
            delta = (dout * out).sum(1, keepdim=True) - dlse[:, None]
            of_delta = (dout.square() * (slacks[0] + (kind.eps * out).square())).sum(1, True)
            of_logits = (weights * (dout @ v.T - delta) * relative).square() + smallest.square()
            of_logits += (_LOGIT_ERROR * weights * (dout.abs() @ v.abs().T)).square()
            slacks += [
                scale**2 * (of_logits @ k.square() + of_delta * (weights @ k.abs()).square()),
                scale**2 * (of_logits + weights.square() * of_delta).T @ q.square(),
                of_weights.T @ dout.square(),
                (shares[:, -1:].square() * (of_delta + (4 * of_lse * delta).square())).sum(),
            ]
    return [(x.detach(), slack) for x, slack in zip((out, lse, *found), slacks, strict=True)]


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, dy: Any = None, **options: Any
) -> list[Reference]:
    """The result and its log-sum-exp, and given `dy` the gradients of q, k, v and the sinks.

    `dy` is the result's gradient, or that and the log-sum-exp's.
    """
    heads, group = q.shape[-2], q.shape[-2] // k.shape[-2]
    sinks, scale = options.get("sinks"), options.get("scale")
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks
    incoming = (
        () if dy is None else dy if isinstance(dy, tuple) else (dy, dy.new_zeros(q.shape[:-1]))
    )
    shapes = [(*q.shape[:-1], v.shape[-1]), q.shape[:-1], q.shape, k.shape, v.shape, sinks.shape]
    totals = [q.new_zeros((2, *x), dtype=torch.float64) for x in shapes[: 6 if incoming else 2]]
    is_in_sequence = torch.zeros(q.shape[:-1], dtype=torch.bool, device=q.device)
    for queries, keys, sees in _sequences(q, k.shape[-3], options):
        is_in_sequence[queries] = True
        for head in range(heads):
            row, column = (*queries, head), (*keys, head // group)
            arrays = [q[row], k[column], v[column], sinks[head], *(x[row] for x in incoming)]
            factor = q.shape[-1] ** -0.5 if scale is None else scale
            found = _head(arrays, sees, factor, options.get("softcap"), torch.finfo(q.dtype))
            places: Any = row, row, row, column, column, head
            for total, place, (value, slack) in zip(totals, places, found, strict=False):
                total[0][place] += value
                total[1][place] += slack
    # Tokens after the last offset see no key.
    totals[1][0] = totals[1][0].where(is_in_sequence, sinks.detach().double())
    if incoming:
        totals[5][0] += (
            (incoming[1] * ~is_in_sequence * (sinks > -math.inf)).reshape(-1, heads).sum(0)
        )
    terms = max(q.shape[-3], k.shape[-3], 1)
    return [Reference(value, terms, slack=slack.sqrt()) for value, slack in totals]
