"""Attention on heads that lie as PyTorch's own takes them: (batch, heads, tokens, width)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arrays.interception import current_tracer
from ..arrays.opaque import constant
from ..ops import attention
from ..ops.sdpa.arguments import WIDEST
from ..ops.sdpa.heuristics import beats_framework
from .lazy import Cell, LazyTensor, Source
from .linear import product_dtype
from .masks import Ranges

_HALVES = (torch.bfloat16, torch.float16)


def can_attend(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `attend` takes these heads."""
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4 or not (q.numel() and k.numel() and v.numel()):
        return False
    (batch, heads, _, width), keys, values = q.shape, k.shape, v.shape
    if keys[0] != batch or heads % keys[1] or keys[3] != width or keys[:3] != values[:3]:
        return False
    if width % 8 or values[3] % 8 or width > WIDEST or values[3] > WIDEST:
        return False
    dtype = product_dtype(q)
    is_alike = q.dtype == k.dtype == v.dtype or dtype == product_dtype(k) == product_dtype(v)
    return is_alike and (q.is_cpu or (q.is_cuda and (dtype in _HALVES or bool(current_tracer()))))


@constant
def _beats_framework(device_ordinal: int, tokens: int) -> bool:
    return beats_framework(device_ordinal, tokens)


def is_faster(q: Tensor, ranges: Ranges | None) -> bool:
    """Than PyTorch's own attention, which for `ranges` would get a matrix."""
    if current_tracer():
        return True
    if not q.is_cuda:  # ours calls that, and gains only by leaving out other sequences
        return ranges is not None and ranges.offsets is not None
    if ranges is not None:
        return True
    # One guard on a symbolic length, where its value would be a graph for each.
    return bool(_beats_framework(q.device.index, 2 if q.shape[2] > 1 else 1))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: Ranges,
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`attention`, in autocast's dtype if that is on.

    Args:
        q, k, v: (batch, heads, tokens, width), which `can_attend` has accepted.
        ranges: The keys that each query sees.
        scale, softcap, sinks: As for `attention`.

    Returns:
        (batch, tokens, heads, width of `v`).
    """
    if tracer := current_tracer():
        return tracer.call(attend, q, k, v, ranges, scale, softcap, sinks)  # type: ignore[no-any-return]
    causal, window, offsets, key_start, key_end, query_start, _ = ranges
    dtype, (batch, heads, tokens, _) = product_dtype(q), q.shape
    if q.dtype != dtype or k.dtype != dtype or v.dtype != dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if offsets is not None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    y: Tensor = attention(
        q,
        k,
        v,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        offsets=offsets,
        key_start=key_start,
        key_end=key_end,
        query_start=query_start,
    )
    return y if offsets is None else y.view(batch, tokens, heads, -1)


class _Weighing(Source):
    def __init__(self, weigh: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> None:
        self._weigh, self.inputs = weigh, inputs

    def compute(self) -> Tensor:
        return self._weigh(*self.inputs).contiguous()

    def gradients(self, dy: Tensor) -> tuple[Any, ...]:
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            leaves = [x.view_as(x).requires_grad_() for x in self.inputs]
            y = self._weigh(*leaves)
        return torch.autograd.grad(y, leaves, dy.to(y.dtype), create_graph=keeps_graph)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _Weighing, dtype: Any, q: Tensor, k: Tensor, *_: Any) -> Tensor:
        ctx.source = source
        return LazyTensor(Cell(source), (*q.shape[:3], k.shape[2]), dtype, q.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.source.gradients(dy)


def lazy_weights(weigh: Callable[..., Tensor], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    """`weigh(q, k, ...)`, of shape (batch, heads, tokens, keys), computed only if it is read."""
    weights: Tensor = _Weights.apply(_Weighing(weigh, inputs), dtype, *inputs)  # type: ignore[no-untyped-call]
    return weights
