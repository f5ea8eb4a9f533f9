"""The ops, and the calls of the Hub's activation kernel, which take the output first.

Given one array, those return a new one and have a gradient.
"""

from typing import Any

import ridgeline as rl

rms_norm, layer_norm = rl.rms_norm, rl.layer_norm
add_rms_norm, add_layer_norm = rl.add_rms_norm, rl.add_layer_norm
swiglu, geglu = rl.swiglu, rl.geglu


def silu_and_mul(out: Any, x: Any = None) -> Any:
    return rl.silu_and_mul(out) if x is None else rl.silu_and_mul(x, out=out)


def gelu_and_mul(out: Any, x: Any = None) -> Any:
    return rl.gelu_and_mul(out) if x is None else rl.gelu_and_mul(x, out=out)


def gelu_tanh_and_mul(out: Any, x: Any = None) -> Any:
    if x is None:
        return rl.gelu_and_mul(out, approximate="tanh")
    return rl.gelu_and_mul(x, approximate="tanh", out=out)
