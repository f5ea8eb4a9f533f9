"""A layer of routed experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays.interception import current_tracer
from ..ops.mixture.api import moe
from ..ops.mixture.gate import Gate
from .backward import as_now
from .products import is_tuned

# On a CPU the op visits every expert, and widens its weights. With fewer rows each, that shows.
_FEWEST_ROWS = 16


class Experts(NamedTuple):
    """The arguments of `moe` that have these names. The weights may be transposed views."""

    gate_up_weight: Tensor
    down_weight: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate: Gate = Gate()


def suits_a_step(experts: Experts, ids: Tensor) -> bool:
    """Whether a step of decoding has kernels of its own, which read only the chosen experts."""
    first, second, bias, down_bias, gate = experts
    is_plain = gate == Gate(gate.activation) and bias is None and down_bias is None
    return is_plain and first.stride(2) == second.stride(2) == 1 and ids.numel() <= len(second)


def pays_to_mix(experts: Experts, ids: Tensor, dtype: torch.dtype, is_training: bool) -> bool:
    """Whether `mixture` in that dtype is expected to be no slower than PyTorch's own products."""
    is_fused = bool(current_tracer()) and suits_a_step(experts, ids)
    if ids.is_cuda:
        return dtype is not torch.float32 and (is_fused or bool(is_tuned(ids.device)))
    has_rows = ids.numel() >= _FEWEST_ROWS * len(experts.down_weight)
    return bool(is_fused or has_rows or (is_training and dtype is torch.float32))


def mixture(x: Tensor, experts: Experts, ids: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum over its experts.

    Args:
        x: (tokens, hidden).
        experts: In the dtype of `x`, unless autocast is on.
        ids: The experts that each token chose, (tokens, k).
        weights: Their weights, (tokens, k).

    Returns:
        (tokens, hidden), in the dtype of `x`.
    """
    first, second, bias, down_bias, (activation, interleaved, limit, scale, offset) = experts
    return moe(
        x,
        as_now(first),
        as_now(second),
        ids,
        weights,
        activation=activation,
        gate_up_bias=bias,
        down_bias=down_bias,
        interleaved=interleaved,
        limit=limit,
        gate_scale=scale,
        up_offset=offset,
    ).to(x.dtype)
