"""One new token's attention over the cache, to which it adds its key and value."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import blocks
from ...ops.rows import formulas
from ..cache import Cache, Parts
from . import heuristics
from .heuristics import HEADS_A_BLOCK, WIDEST_HEAD, ceil_div
from .launching import PIECE, floats, gpu_of, has_kernels, launch, norm_fields

_NO_WINDOW = 2**31 - 1


class Softmax(NamedTuple):
    """The layer's number in the cache, and the options of `rl.attention`."""

    layer: int
    dtype: torch.dtype
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Any = None
    up: Any = None  # if the cache holds latents, the weight that expands them; see latents.py


class Rotation(NamedTuple):
    cos: Any  # (items or 1, ..., entries), with no other axis longer than 1
    sin: Any
    is_interleaved: bool
    has_whole_tables: bool  # an entry for each column, and not for each pair


def has_kernel(heads: Any, softmax: Softmax) -> bool:
    q, k, v = heads
    width, sinks = q.shape[-1], softmax.sinks
    is_alike = q.dtype == k.dtype == v.dtype == softmax.dtype and v.shape[-1] == width
    is_alike &= softmax.up is None
    takes_sinks = sinks is None or sinks.dtype in (q.dtype, torch.float32)
    return (
        has_kernels(q) and is_alike and takes_sinks and width % PIECE == 0 and width <= WIDEST_HEAD
    )


def _prepared(q: Tensor, k: Tensor, norms: Any, rotation: Rotation | None) -> list[Tensor]:
    heads = [
        blocks.norm(x, blocks.Norm(*n)) if n else x for x, n in zip((q, k), norms, strict=True)
    ]
    if rotation is None:
        return heads
    cos, sin = (x.reshape(-1, 1, x.shape[-1]) for x in rotation[:2])
    options = None, rotation.is_interleaved, False
    turned = formulas.rotary(rotation.has_whole_tables, heads[0], heads[1], cos, sin, *options)
    return [x.to(like.dtype) for x, like in zip(turned, heads, strict=True)]


def _formula(cache: Cache, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
    """It reads the lengths on the device too, so that a graph can hold it."""
    keys, values = cache.layers[softmax.layer]
    for (_, tail), new in ((keys, k), (values, v)):
        tail.index_copy_(2, cache.in_tail, new[:, :, None])
    scale, of_values = softmax.scale or q.shape[-1] ** -0.5, None
    keys, values = (Parts(*(x.float() for x in parts)) for parts in (keys, values))
    q = q.unflatten(1, (k.shape[1], -1)).float() * scale
    if softmax.up is None:
        logits = torch.cat([q @ part.mT for part in keys], -1)
    else:  # the weight moves to the queries and the results
        q, turned = q.split([q.shape[3] - v.shape[2], v.shape[2]], 3)
        up = softmax.up.to(softmax.dtype).float().unflatten(0, (q.shape[2], -1))
        of_keys, of_values = up.tensor_split([q.shape[3]], 1)
        q = torch.einsum("ighw,hwr->ighr", q, of_keys)
        logits = torch.cat(
            [q @ x.mT + turned @ y.mT for x, y in zip(keys, values, strict=True)], -1
        )
        values = keys
    logits = softmax.softcap * (logits / softmax.softcap).tanh() if softmax.softcap else logits
    in_head = keys.head.shape[2]
    ages = cache.in_tail + in_head - torch.arange(logits.shape[-1], device=q.device)
    oldest = cache.earlier.clamp(max=(softmax.window or _NO_WINDOW) - 1).view(-1, 1, 1, 1)
    logits = logits.masked_fill((ages < 0) | (ages > oldest), -math.inf)
    if softmax.sinks is not None:
        sinks = softmax.sinks.float().view(1, *q.shape[1:3], 1).expand(len(q), -1, -1, -1)
        logits = torch.cat([logits, sinks], -1)
    weights = logits.softmax(-1)[..., : len(ages)]
    y = weights[..., :in_head] @ values.head + weights[..., in_head:] @ values.tail
    y = y if of_values is None else torch.einsum("ighr,hwr->ighw", y, of_values)
    return y.flatten(1, 2).to(softmax.dtype)


def _heads_fields(x: Tensor) -> tuple[Any, ...]:
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, *x.stride()[:2]


def _rotation_fields(rotation: Rotation | None) -> tuple[Any, ...]:
    if rotation is None:
        return floats(None), floats(None), 0, 0, False, False
    cos, sin = (x.contiguous() for x in rotation[:2])
    entries = cos.shape[-1]
    width = entries * (1 if rotation.has_whole_tables else 2)
    return floats(cos), floats(sin), entries * (cos.numel() > entries), width, *rotation[2:]


def attend(
    cache: Cache, heads: Any, softmax: Any, norms: Any = (None, None), rotation: Any = None
) -> tuple[Tensor]:
    """Gives (items, heads, width of the values).

    Args:
        cache: It says where the layer's keys and values are, and how many.
        heads: The queries, keys and values, each (items, heads, 1, width).
        softmax: The fields of a `Softmax`.
        norms: An RMSNorm with no bias, or None, for the queries and for the keys.
        rotation: The fields of a `Rotation`, or None.
    """
    (q, k, v), softmax = (x[:, :, 0] for x in heads), Softmax(*softmax)
    rotation = rotation and Rotation(*rotation)
    if not has_kernel(heads, softmax):
        q, k = _prepared(q, k, norms, rotation)
        return (_formula(cache, q, k, v, softmax),)
    (items, key_heads, width), group = k.shape, q.shape[1] // k.shape[1]
    teams = items * key_heads * ceil_div(group, HEADS_A_BLOCK)
    config = heuristics.attention(gpu_of(q), width, teams)  # type: ignore[arg-type]
    y, blocks = q.new_empty(q.shape), teams * config.splits
    partials = q.new_empty(
        blocks * (config.splits > 1), HEADS_A_BLOCK, width + 4, dtype=torch.float32
    )
    constants = {
        "THREADS": 32 * config.warps,
        "WIDTH": width,
        "QUERY_NORM": norms[0] is not None,
        "KEY_NORM": norms[1] is not None,
        "HAS_SOFTCAP": bool(softmax.softcap),
        "STAGES": config.stages,
        "ALONE_ROUNDS": config.alone_rounds,
        "SHARED_BYTES": config.shared_bytes,
    }
    sinks = None if softmax.sinks is None else softmax.sinks.contiguous()
    fields = (
        [*map(_heads_fields, (q, k, v)), y],
        [cache.table[softmax.layer], cache.earlier, cache.in_tail],
        [key_heads, group, config.splits, min(softmax.window or _NO_WINDOW, _NO_WINDOW)],
        [float(softmax.scale or width**-0.5), float(softmax.softcap or 0), floats(sinks)],
        [*map(norm_fields, norms), _rotation_fields(rotation), partials, cache.arrivals],
    )
    launch("attend", q, blocks, constants, *fields)
    return (y,)
