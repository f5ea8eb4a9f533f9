"""Arguments for `rl.moe`."""

import torch

import ridgeline as rl
from ridgeline.accuracy import experts as references

GPT_OSS = {"interleaved": True, "limit": 1.5, "gate_scale": 1.702, "up_offset": 1.0}


def draw(
    device="cpu",
    dtype=torch.bfloat16,
    *,
    tokens=70,
    hidden=64,
    inner=48,
    experts=5,
    k=2,
    bias=False,
    transposed=False,
    **options,
):
    """The arguments by name, and a gradient for the result."""

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    def weight(outputs, inputs):
        found = normal(experts, outputs, inputs, scale=max(1, inputs) ** -0.5)
        return found.mT.contiguous().mT if transposed else found

    shares, ids = torch.rand(tokens, experts, device=device).topk(k)
    arguments = {
        "x": normal(tokens, hidden),
        "gate_up_weight": weight(2 * inner, hidden),
        "down_weight": weight(hidden, inner),
        "expert_ids": ids,
        "expert_weights": shares.to(dtype),
    }
    if bias:
        arguments |= {
            "gate_up_bias": normal(experts, 2 * inner),
            "down_bias": normal(experts, hidden),
        }
    return arguments | options, normal(tokens, hidden)


def check(arguments, dy, function=None):
    found = references.results(function or rl.moe, arguments, dy)
    references.check(found, arguments, dy)
    return found
