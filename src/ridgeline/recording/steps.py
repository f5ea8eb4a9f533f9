"""Steps that a recording holds though the code called no function for them."""

from typing import Any

from torch import nn


def forward_of(module: nn.Module) -> Any:
    """Its class's, or None if it is TorchScript."""
    return getattr(type(module), "forward", None)


def as_shape(sizes: Any) -> Any:
    return sizes


def unpacked(sequence: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(sequence)) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items
