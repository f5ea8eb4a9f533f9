"""Subclasses of `torch.nn` modules that run Ridgeline's kernels, and otherwise behave alike."""

from .conv import Conv2d
from .loss import CrossEntropyLoss
from .norms import LayerNorm, RMSNorm

__all__ = ["Conv2d", "CrossEntropyLoss", "LayerNorm", "RMSNorm"]
