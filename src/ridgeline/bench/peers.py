"""Each op as PyTorch, Liger and QuACK offer it. A peer's package is imported when it is called."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..accuracy.references import top_values

_RMS_EPS, _LAYER_EPS = 1e-6, 1e-5


def _liger(name: str) -> Any:
    return getattr(import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def _quack(name: str) -> Any:
    return getattr(import_module("quack"), name)


def _liger_gated(name: str) -> Callable[[Tensor, Tensor], Any]:
    def gated(gate: Tensor, up: Tensor) -> Any:
        if gate.requires_grad:
            raise NotImplementedError(
                "its backward overwrites its inputs, so it cannot be repeated"
            )
        return _liger(name)(gate, up)

    return gated


def _liger_cross_entropy(logits: Tensor, target: Tensor) -> Any:
    raise NotImplementedError("it waits for the GPU, so it cannot be captured in a graph")


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, _RMS_EPS)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, _LAYER_EPS)


def _after_adding(norm: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def added(x: Tensor, residual: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, *affine), total

    return added


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _gelu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.gelu(gate) * up


BY_OP: dict[str, dict[str, Callable[..., Any]]] = {
    "rms_norm": {
        "eager": _rms_norm,
        "liger": lambda x, weight: _liger("rms_norm")(x, weight, _RMS_EPS, in_place=False),
        "quack": lambda x, weight: _quack("rmsnorm")(x, weight, eps=_RMS_EPS),
    },
    "layer_norm": {
        "eager": _layer_norm,
        "liger": lambda *args: _liger("layer_norm")(*args, _LAYER_EPS),
    },
    "add_rms_norm": {
        "eager": _after_adding(_rms_norm),
        "liger": lambda *args: _liger("fused_add_rms_norm")(*args, _RMS_EPS, in_place=False),
    },
    "add_layer_norm": {"eager": _after_adding(_layer_norm)},
    "softmax": {
        "eager": lambda x: torch.softmax(x, -1),
        "liger": lambda x: _liger("softmax")(x),
        "quack": lambda x: _quack("softmax")(x),
    },
    "log_softmax": {"eager": lambda x: torch.log_softmax(x, -1)},
    "cross_entropy": {
        "eager": lambda logits, target: functional.cross_entropy(logits, target),
        "liger": _liger_cross_entropy,
        "quack": lambda logits, target: _quack("cross_entropy")(logits, target, reduction="mean"),
    },
    "topk": {"eager": partial(top_values, torch.topk)},
    "rotary": {"eager": _rotary},
    "silu_and_mul": {"eager": lambda x: _swiglu(*x.chunk(2, -1))},
    "gelu_and_mul": {"eager": _gelu_and_mul},
    "swiglu": {"eager": _swiglu, "liger": _liger_gated("swiglu")},
    "geglu": {
        "eager": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        "liger": _liger_gated("geglu"),
    },
}
