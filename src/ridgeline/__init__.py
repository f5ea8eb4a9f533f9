"""GPU kernels at the hardware's limit, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CompileError, RidgelineError, RidgelineWarning

if TYPE_CHECKING:
    from . import spec
    from .kernel import Cuda, Kernel, Op
    from .ops import rms_norm, silu_and_mul, swiglu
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
    "kernel_report",
    "kernelize",
    "restore",
    "rms_norm",
    "silu_and_mul",
    "spec",
    "swiglu",
]

# Names load on first use, so that `import ridgeline` costs next to nothing.
_HOMES = {
    **dict.fromkeys(("Cuda", "Kernel", "Op"), ".kernel"),
    **dict.fromkeys(("rms_norm", "silu_and_mul", "swiglu"), ".ops"),
    **dict.fromkeys(("Mode", "kernel_report", "kernelize", "restore"), ".swap"),
}


def __getattr__(name: str) -> object:
    if name == "spec":
        return import_module(".spec", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
