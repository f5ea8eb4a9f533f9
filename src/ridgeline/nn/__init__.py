"""Subclasses of `torch.nn` modules that run Ridgeline's kernels, and otherwise behave alike."""

from .loss import CrossEntropyLoss
from .norms import LayerNorm, RMSNorm

__all__ = ["CrossEntropyLoss", "LayerNorm", "RMSNorm"]
