"""The built-in ops. Each is written once, with no framework in it."""

from .rows.gated import silu_and_mul, swiglu
from .rows.norm import rms_norm

__all__ = ["rms_norm", "silu_and_mul", "swiglu"]
