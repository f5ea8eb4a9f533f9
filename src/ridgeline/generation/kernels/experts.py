"""A mixture of experts on a few tokens. Each token reads the weights of its own choices."""

import torch
from torch import Tensor

from .launching import dense, has_kernels, launch
from .products import Choices, Ending, Layer, launch_product

MOST_CHOICES, MOST_EXPERTS = 32, 1024


def route(logits: Tensor, count: int, is_renormalized: bool) -> tuple[Tensor, Tensor]:
    """The shares and the numbers of each token's likeliest experts, both (tokens, count)."""
    if not has_kernels(logits):
        shares, ids = logits.float().softmax(-1).topk(count)
        return shares / shares.sum(-1, keepdim=True) if is_renormalized else shares, ids
    (tokens, experts), logits = logits.shape, logits.contiguous()
    shares, ids = (logits.new_empty(tokens, count, dtype=x) for x in (torch.float32, torch.int64))
    constants = {"EXPERTS": experts, "CHOICES": count, "IS_RENORMALIZED": is_renormalized}
    launch("route", logits, tokens, {"THREADS": 32, **constants}, logits, ids, shares)
    return shares, ids


def mix(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor, activation: str
) -> tuple[Tensor]:
    """As `rl.moe`, for ids that are all in range."""
    ending = Ending(activation, is_gated=True)
    if not has_kernels(x):
        each = [
            down[expert] @ ending.formula(*(gate_up[expert] @ row).chunk(2))
            for row, chosen in zip(x, ids.tolist(), strict=True)
            for expert in chosen
        ]
        rows = torch.stack(each).unflatten(0, ids.shape)
        return ((rows * shares.float()[..., None]).sum(1).to(x.dtype),)
    choices = Choices(ids.contiguous(), shares.float().contiguous(), gate_up.stride(0))
    inner, _ = launch_product(dense(x), Layer(gate_up[0]).halves(), ending, choices=choices)
    choices = choices._replace(stride=down.stride(0), are_summed=True)
    y, _ = launch_product(inner, [Layer(down[0])], Ending(), choices=choices)
    return (y,)
