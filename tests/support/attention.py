"""Calls of attention, checked in both directions against float64."""

import math
from itertools import accumulate

import torch

import ridgeline as rl
from ridgeline.accuracy import attention as references
from ridgeline.accuracy import check_close

VECTORS = ("offsets", "key_start", "key_end", "query_start")
NAMES = ("out", "lse", "dq", "dk", "dv", "dsinks")


def draw(
    where,
    *,
    batch=2,
    tokens=200,
    keys=None,
    heads=(4, 2),
    width=64,
    value_width=None,
    dtype=torch.bfloat16,
    lengths=None,
    spread=1.0,
    **options,
):
    """q, k, v and the options. With `lengths`, there are that many `tokens` after the last."""
    leading, keys = (batch,), tokens if keys is None else keys
    if lengths is not None:
        options["offsets"] = list(accumulate(lengths))
        leading, tokens = (), sum(lengths) + tokens
        keys = tokens
    shapes = (
        (tokens, heads[0], width),
        (keys, heads[1], width),
        (keys, heads[1], value_width or width),
    )
    q, k, v = (torch.randn(*leading, *shape, device=where) for shape in shapes)
    for at, name in enumerate(VECTORS):
        if name in options:
            kind = torch.int32 if at < 2 else torch.int64
            options[name] = torch.tensor(options[name], dtype=kind, device=where)
    if options.get("sinks"):
        options["sinks"] = (2 * torch.randn(heads[0], device=where)).to(options["sinks"])
    return (q * spread).to(dtype), k.to(dtype), v.to(dtype), options


def spoil_free_memory(like):
    """The allocator is likely to hand these blocks out next, as results or as scratch."""
    if like.is_cuda:
        sizes = [2**power for power in range(7, 23) for _ in range(4)]
        blocks = [like.new_full((size,), math.nan) for size in (*sizes, *[4 * like.numel()] * 4)]
        del blocks


def run(q, k, v, options, incoming=None, function=rl.attention):
    """The results and the gradients, and the incoming gradients."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, options.get("sinks")) if x is not None]
    options = options | dict(zip(["sinks"], leaves[3:], strict=False))
    spoil_free_memory(q)
    results = function(*leaves[:3], **options)
    results = results if options.get("return_lse") else (results,)
    incoming = incoming or tuple(torch.randn_like(x) for x in results)
    spoil_free_memory(q)
    gradients = torch.autograd.grad(results, leaves, incoming)
    names = NAMES if options.get("return_lse") else NAMES[:1] + NAMES[2:]
    return dict(zip(names, (*results, *gradients), strict=False)), incoming


def check(q, k, v, options, function=rl.attention):
    found, incoming = run(q, k, v, options, function=function)
    expected = references.attention(
        q, k, v, dy=incoming if incoming[1:] else incoming[0], **options
    )
    for name, reference in zip(NAMES, expected, strict=True):
        if name in found:
            check_close(found[name], reference, name)
    return found
