"""Compiled code, bound to whichever framework calls it."""

from .cuda import Cuda
from .kernel import Kernel
from .op import Op

__all__ = ["Cuda", "Kernel", "Op"]
