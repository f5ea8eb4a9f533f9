"""Which activation modules a fused kernel can stand in for."""

from typing import Any

from torch import nn

from .guards import has_hooks, is_untouched

SILU, GELUS = ("silu",), ("gelu", "gelu_tanh")

_TRANSFORMERS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def name_of(activation: Any) -> str | None:
    """Its name in `rl.math`, if it is one of those above."""
    kind = type(activation)
    if kind is nn.SiLU:
        return "silu"
    if kind is nn.GELU:
        return "gelu" if activation.approximate == "none" else "gelu_tanh"
    is_theirs = kind.__module__ == "transformers.activations"
    return _TRANSFORMERS.get(kind.__name__) if is_theirs else None


def activation_obstacle(activation: Any, expected: tuple[str, ...] = SILU) -> str | None:
    """Why the fused kernel cannot stand in for this module, if it cannot."""
    if name_of(activation) not in expected:
        wanted = "SiLU" if expected == SILU else "GELU"
        return f"its activation is {type(activation).__name__}, not {wanted}"
    if has_hooks(activation):
        return "its activation has hooks, which a fused kernel would skip"
    return None


def obstacle_to_call(activation: Any, expected: tuple[str, ...]) -> str | None:
    """Also what may come and go between calls, as a profiler's global hooks do."""
    if name_of(activation) in expected and is_untouched(activation):
        return None
    wrapped = "its activation is wrapped or watched, which a fused kernel would skip"
    return activation_obstacle(activation, expected) or wrapped
