"""How a kernel walks over an image. im2col.cuh says what the fields mean."""

import math
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeVar

from ....arrays.plan import Extents
from ....spec.params import MAX_RANK

# TMA keeps the corners and the taps' offsets in 8 bits each.
_CORNERS, _MOST_OFFSET, _MOST_TMA_STRIDE = range(-128, 128), 254, 8


def _with_magic(*names: str) -> list[str]:
    return [f"{name}{part}" for name in names for part in ("", "_multiplier", "_shift")]


_AXIS_FIELDS = (
    *("size", "stride", "lower", "upper", "taps", "dilation", "spacing", "slack", "extent"),
    *_with_magic("phases", "period", "positions"),
)
FIELDS = (
    *(f"{axis}_{name}" for axis in ("down", "across") for name in _AXIS_FIELDS),
    *("images", "channels", "group_stride", "flips", "pixels", *_with_magic("pitch", "phase_rows")),
)
_Field = TypeVar("_Field")


def in_shapes(fields: Sequence[_Field]) -> list[Sequence[_Field]]:
    """A launcher takes them as shapes, whose length is limited."""
    return [fields[start : start + MAX_RANK] for start in range(0, len(fields), MAX_RANK)]


class Unfolding(IntEnum):
    """As in im2col.cuh."""

    NONE, OF_ROWS, OF_PHASES, OF_K = range(4)


def _divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, -(-(1 << 31 + shift) // value), shift


class Axis(NamedTuple):
    """An image of `size` gives a result of `extent`."""

    size: int
    extent: int
    taps: int
    stride: int
    lower: int
    dilation: int
    phases: int = 1
    slack: int = 0
    run: int = 1  # the positions are rounded up to a multiple of it

    def reversed(self) -> "Axis":
        """From the result's gradient to the image's. The filter has to be flipped as well."""
        # In an image with stride - 1 zeros between its elements, it would start here.
        start = -self.lower - (self.taps - 1) * self.dilation
        # With one position any stride will do, and phases past the image would be empty tiles.
        phases = self.stride if self.extent > 1 else min(self.stride, max(1, self.size))
        lower = -(-start // phases)
        slack = lower * phases - start
        return Axis(self.extent, self.size, self.taps, 1, lower, self.dilation, phases, slack)

    @property
    def positions(self) -> int:
        return -(-self.extent // (self.phases * self.run)) * self.run

    @property
    def period(self) -> int:
        return self.phases // math.gcd(self.phases, self.dilation)

    @property
    def spacing(self) -> int:
        return self.dilation // math.gcd(self.phases, self.dilation)

    @property
    def upper(self) -> int:
        """How far the last position's corner is past the image's last element."""
        return self.lower + (self.positions - 1) * self.stride - (self.size - 1)

    @property
    def suits_tma(self) -> bool:
        reach = ((self.taps - 1) * self.dilation + self.phases - 1) // self.phases
        fits = self.lower in _CORNERS and self.upper in _CORNERS
        return fits and reach <= _MOST_OFFSET and self.stride <= _MOST_TMA_STRIDE

    @property
    def fields(self) -> tuple[int, ...]:
        corners = self.lower % 2**32, self.upper % 2**32  # an int's bits: a shape has no signs
        walk = self.size, self.stride, *corners, self.taps, self.dilation
        divisors = *_divisor(self.phases), *_divisor(self.period), *_divisor(self.positions)
        return *walk, self.spacing, self.slack, self.extent, *divisors


class Window(NamedTuple):
    unfolding: Unfolding
    down: Axis
    across: Axis
    images: int
    channels: int
    group_stride: int
    flips: bool
    pitch: int
    by_tma: bool
    headers: Path  # the folder of the main loops that have its loaders and its scheduler

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def phases(self) -> int:
        return self.down.phases * self.across.phases

    def pixels(self, matrices: int = 1) -> int:
        """In a phase. The images are the rows of one matrix, or each has its own."""
        return self.images // matrices * self.down.positions * self.across.positions

    def phase_rows(self, matrices: int, multiple: int) -> int:
        return -(-self.pixels(matrices) // multiple) * multiple

    def fields(self, matrices: int, multiple: int) -> list[Extents]:
        own = self.images, self.channels, self.group_stride, int(self.flips), self.pixels(matrices)
        divisors = *_divisor(self.pitch), *_divisor(self.phase_rows(matrices, multiple))
        return [*map(Extents, in_shapes((*self.down.fields, *self.across.fields, *own, *divisors)))]
