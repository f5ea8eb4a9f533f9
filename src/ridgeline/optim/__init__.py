"""Optimizers for PyTorch whose steps run at the speed of the memory."""

from .adamw import AdamW

__all__ = ["AdamW"]
