"""Ridgeline's norms and gated activations, with their gradients.

The arrays of one call share a dtype: float16, bfloat16 or float32.
"""

from importlib.util import find_spec

from .functions import (
    add_layer_norm,
    add_rms_norm,
    geglu,
    gelu_and_mul,
    gelu_tanh_and_mul,
    layer_norm,
    rms_norm,
    silu_and_mul,
    swiglu,
)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "geglu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "layer_norm",
    "rms_norm",
    "silu_and_mul",
    "swiglu",
]

if find_spec("torch"):  # the functions need no PyTorch
    from . import layers

    __all__ += ["layers"]
