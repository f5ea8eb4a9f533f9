"""Swaps kernels into a PyTorch model: Ridgeline's own, and those of packages."""

from .decide import kernelize, restore
from .mode import Mode
from .report import kernel_report

__all__ = ["Mode", "kernel_report", "kernelize", "restore"]
