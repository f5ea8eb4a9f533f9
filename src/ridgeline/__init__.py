"""GPU kernels at the hardware's limit, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CompileError, RidgelineError, RidgelineWarning

if TYPE_CHECKING:
    from . import nn, spec
    from .kernel import Cuda, Kernel, Op
    from .ops import (
        add_layer_norm,
        add_rms_norm,
        cross_entropy,
        geglu,
        gelu_and_mul,
        layer_norm,
        log_softmax,
        rms_norm,
        rotary,
        silu_and_mul,
        softmax,
        swiglu,
    )
    from .swap import Mode, kernel_report, kernelize, restore

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Cuda",
    "Kernel",
    "Mode",
    "Op",
    "RidgelineError",
    "RidgelineWarning",
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "geglu",
    "gelu_and_mul",
    "kernel_report",
    "kernelize",
    "layer_norm",
    "log_softmax",
    "nn",
    "restore",
    "rms_norm",
    "rotary",
    "silu_and_mul",
    "softmax",
    "spec",
    "swiglu",
]

# Names load on first use, so that `import ridgeline` costs next to nothing.
_HOMES = {
    **dict.fromkeys(("Cuda", "Kernel", "Op"), ".kernel"),
    **dict.fromkeys(("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"), ".ops"),
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy", "rotary"), ".ops"),
    **dict.fromkeys(("swiglu", "geglu", "silu_and_mul", "gelu_and_mul"), ".ops"),
    **dict.fromkeys(("Mode", "kernel_report", "kernelize", "restore"), ".swap"),
}


def __getattr__(name: str) -> object:
    if name in ("nn", "spec"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
