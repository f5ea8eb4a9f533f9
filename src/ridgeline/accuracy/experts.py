"""A mixture of experts as a loop over them. It rounds on the way, as a whole layer does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .checks import check_no_worse

# The arguments that take a gradient.
LEAVES = ("x", "gate_up_weight", "down_weight", "expert_weights", "gate_up_bias", "down_bias")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def moe(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    gate_scale: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """`rl.moe`, with every step in the dtype of `x`."""
    total, absent = torch.zeros_like(x), [None] * len(down_weight)
    arrays = gate_up_weight, down_weight, gate_up_bias, down_bias
    parts = zip(*(absent if y is None else y.unbind() for y in arrays), strict=True)
    for expert, (first, second, bias, second_bias) in enumerate(parts):
        tokens, slots = torch.where(expert_ids == expert)
        both = functional.linear(x[tokens], first, bias)
        gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.tensor_split(2, 1)
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        gated = _ACTIVATIONS[activation](gate * gate_scale) / gate_scale * (up + up_offset)
        y = functional.linear(gated, second, second_bias) * expert_weights[tokens, slots, None]
        total = total.index_add(0, tokens, y.to(x.dtype))
    return total


@torch.enable_grad()
def results(
    function: Callable[..., Tensor], arguments: dict[str, Any], dy: Tensor | None, dtype: Any = None
) -> list[Tensor]:
    """The result and, given `dy`, the gradient of each of `LEAVES` that is there."""
    given = {name: arguments[name] for name in LEAVES if arguments.get(name) is not None}
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in given.items()}
    y = function(**arguments | leaves)
    if dy is None:
        return [y.detach()]
    found = torch.autograd.grad(y, [*leaves.values()], dy.to(y.dtype), materialize_grads=True)
    return [y.detach(), *found]


def check(found: Sequence[Tensor], arguments: dict[str, Any], dy: Tensor | None) -> None:
    """Of what `results` gives. A row of the check is a token, an expert, or all the routing."""
    names = ["result", *(f"d{name}" for name in LEAVES if arguments.get(name) is not None)]
    others = (results(moe, arguments, dy, dtype) for dtype in (None, torch.float64))
    for name, arrays in zip(names, zip(found, *others, strict=False), strict=False):
        ours, theirs, exact = (x.flatten(0 if name == "dexpert_weights" else 1) for x in arrays)
        check_no_worse(ours, theirs, exact, name)
