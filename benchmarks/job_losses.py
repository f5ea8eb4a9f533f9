"""The post-training losses as each contender offers them. A peer is imported when it is called.

Each gives the mean over the tokens, from x (tokens, width) and a head's weight (classes, width).
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

import ridgeline as rl

TRL_CHUNK = 32768  # the classes that its trainers take at once


def log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return -functional.cross_entropy((x @ weight.T).float(), target, reduction="none").mean()


def trl_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    options = 1.0, TRL_CHUNK, None, 1.0, (), None, None, None
    return ChunkedLogProbFunction.apply(x, weight, None, target, *options)[0].mean()


def liger_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    return -LigerFusedLinearScaledCrossEntropyFunction.apply(x, weight, target).mean()


def our_log_probs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return rl.linear_log_probs(x, weight, target).mean()


def divergence(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> Tensor:
    """Jensen and Shannon's, which is the generalized one at beta = 0.5."""
    pairs = (x, weight), (teacher_x, teacher_weight)
    sides = [(a @ b.T).log_softmax(-1, dtype=torch.float32) for a, b in pairs]
    mixture = torch.logaddexp(*sides) - math.log(2)
    return sum((side.exp() * (side - mixture)).sum(-1).mean() for side in sides) / 2


def trl_divergence(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    sides = x, weight, None, teacher_x, teacher_weight, None
    options = 0.5, 1.0, 1.0, None, 1.0, None, None
    return ChunkedDivergenceFunction.apply(*sides, *options)[0].mean()


def liger_divergence(
    x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor
) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(x, weight, teacher_x, teacher_weight, jsd_beta=0.5)


LOSSES = {
    "log-probabilities": {
        "stock": log_probs,
        "TRL": trl_log_probs,
        "Liger": liger_log_probs,
        "Ridgeline": our_log_probs,
    },
    "divergence": {
        "stock": divergence,
        "TRL": trl_divergence,
        "Liger": liger_divergence,
        "Ridgeline": rl.linear_divergence,
    },
}
