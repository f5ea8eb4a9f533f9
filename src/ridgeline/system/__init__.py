"""What this machine has: back ends, devices and their architectures."""

from typing import NamedTuple


class Device(NamedTuple):
    type: str
    ordinal: int = 0

    def __str__(self) -> str:
        return self.type if self.type == "cpu" else f"{self.type}:{self.ordinal}"


CPU = Device("cpu")
