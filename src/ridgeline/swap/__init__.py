"""Swaps Ridgeline's kernels into a PyTorch model."""

from .decide import kernelize, restore
from .mode import Mode
from .report import kernel_report

__all__ = ["Mode", "kernel_report", "kernelize", "restore"]
