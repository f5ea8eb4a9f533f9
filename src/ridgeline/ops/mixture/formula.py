"""The op in PyTorch's own ops, one expert after another."""

import math
from typing import Any

from ...arrays.library import has_values, is_dtensor, library_of
from .forward import check_ids
from .gate import Gate


def mixture(
    x: Any, first: Any, second: Any, ids: Any, weights: Any, bias: Any, down_bias: Any, options: Any
) -> Any:
    """Where the ids cannot be read, each expert gets every token, and zeros for another's."""
    gate, torch, wide = Gate(*options), library_of([x]).module, x.float()
    picks = has_values(ids) and not is_dtensor(ids)
    if picks and ids.is_cpu and ids.numel():
        check_ids(ids.tolist())
    total = torch.zeros_like(wide)
    absent = [None] * len(first)
    parts = (absent if y is None else y.float().unbind() for y in (first, second, bias, down_bias))
    with torch.autocast(x.device.type, enabled=False):
        for expert, (inward, outward, added, down_added) in enumerate(zip(*parts, strict=True)):
            is_own = (is_chosen := ids == expert).any(1, keepdim=True)
            share = torch.where(is_chosen, weights.float(), 0).sum(1, keepdim=True)
            own = is_own.nonzero()[:, 0] if picks else None
            halves = (wide[own] if picks else torch.where(is_own, wide, 0)) @ inward.T
            halves = halves if added is None else halves + added
            activated, up, _ = gate.factors(
                *(halves[:, at] for at in gate.columns(outward.shape[1]))
            )
            y = (activated * up) @ outward.T
            y = y if down_added is None else y + down_added
            if picks:
                total = total.index_add(0, own, y * share[own])
            else:
                total = total + torch.where(is_own, y, 0) * share
    return torch.where((ids < 0).any(1, keepdim=True), math.nan, total).to(x.dtype)
