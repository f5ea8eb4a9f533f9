"""The devices that a mapping names."""

from dataclasses import dataclass
from typing import Any

import torch

from ..errors import ArgumentTypeError, ArgumentValueError

DEVICE_TYPES = ("cpu", "cuda", "mps", "neuron", "npu", "rocm", "tpu", "xpu")


@dataclass(frozen=True)
class _Capabilities:
    min_capability: int
    max_capability: int

    def __post_init__(self) -> None:
        name, low, high = type(self).__name__, self.min_capability, self.max_capability
        if type(low) is not int or type(high) is not int:
            raise ArgumentTypeError(
                f"{name}: expected integers, such as 90 for 9.0, got {low!r} and {high!r}"
            )
        if low > high:
            raise ArgumentValueError(
                f"{name}: expected min_capability <= max_capability, got {low} and {high}"
            )


class CUDAProperties(_Capabilities):
    """A range of compute capabilities, both ends included."""


class ROCMProperties(_Capabilities):
    """A range of compute capabilities, both ends included."""


@dataclass(frozen=True)
class Device:
    """A type of device, and optionally a range of its capabilities."""

    type: str
    properties: CUDAProperties | ROCMProperties | None = None

    def __post_init__(self) -> None:
        if self.type not in DEVICE_TYPES:
            raise ArgumentValueError(
                f"Device: type: expected one of {', '.join(DEVICE_TYPES)}, got {self.type!r}"
            )
        kind = {"cuda": CUDAProperties, "rocm": ROCMProperties}.get(self.type)
        if self.properties is not None and not (kind and isinstance(self.properties, kind)):
            raise ArgumentValueError(
                f"Device: properties: expected {kind.__name__ if kind else 'none'} for "
                f"{self.type}, got {self.properties!r}"
            )


def type_of(device: torch.device) -> str:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type


def capability_of(device: torch.device) -> int | None:
    try:
        major, minor = torch.cuda.get_device_capability(device.index)
    except (AssertionError, RuntimeError):  # the first is what a build with no CUDA raises
        return None
    return 10 * major + minor


def as_target(device: Any) -> tuple[str | None, torch.device | None]:
    """The type to look up in the mapping, and where to check. None stands for a layer's own."""
    if device is None:
        return None, None
    name = device if isinstance(device, str) and device in DEVICE_TYPES else None
    try:
        place = torch.device("cuda" if name == "rocm" else device)
    except (RuntimeError, TypeError):
        if name:  # PyTorch learns of it only from a plug-in
            return name, None
        raise ArgumentValueError(
            f'kernelize: device: expected a device such as "cuda" or "cpu", got {device!r}'
        ) from None
    return "rocm" if name == "rocm" else None, place
