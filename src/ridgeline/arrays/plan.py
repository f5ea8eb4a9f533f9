"""A call worked out from descriptions of its arguments: allocations, copies and launches.

Values are numbered slots; the call's arguments come first. A plan holds no framework and no data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from ..system import Device

# What the widest load needs, and what every framework's allocator gives.
VECTOR_BYTES = 16


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def has_distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each axis steps past all that the finer axes reach."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return 0 in shape
        reach += (extent - 1) * stride
    return True


def span_of(shape: Sequence[int], strides: Sequence[int]) -> range:
    """The offsets, from an array's first element, of its lowest element up to its highest."""
    if 0 in shape:
        return range(0)
    steps = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return range(sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + 1)


class Layout(NamedTuple):
    """An array to allocate. With no strides it is dense."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    alignment: int = VECTOR_BYTES


@dataclass(frozen=True, eq=False)
class Array:
    """All that a plan may know of an array. Strides count elements."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: Device
    aligned: bool = True  # to VECTOR_BYTES
    addressable: bool = True  # false where only a copy holds the values, as for a negated view
    writable: bool = True


@dataclass(frozen=True)
class Number:
    """An argument whose value may change from call to call without a new plan."""

    slot: int
    type: type


class Extents(tuple[int, ...]):
    """The value of a `Shape` parameter that a plan has fixed, so it is converted only once."""


class Host(Enum):
    """Launch arguments that the adapter supplies on each call, for threaded CPU kernels."""

    THREAD_COUNT = "thread count"
    THREAD_POOL = "thread pool"


class Allocate(NamedTuple):
    target: Array
    layout: Layout


class Copy(NamedTuple):
    """The source is broadcast, after `swapped_axis` has changed places with its last."""

    target: Array
    source: Array
    swapped_axis: int = -1


class Inspect(NamedTuple):
    """Hands a small CPU array, as a list, to a function that may raise. A trace leaves it out."""

    array: Array
    check: Callable[[list[Any]], None]


class Compute(NamedTuple):
    """Fills `targets` with what `function` makes of the arguments by the framework's own ops.

    A target may be an argument too, for the function to fill in place and return. It arrives as
    None where the framework cannot do that.
    """

    function: Callable[..., Sequence[Any]]
    args: tuple[Any, ...]
    targets: tuple[Array, ...]


class Launch(NamedTuple):
    # Takes where each parameter will be among the arguments, or None for "in order".
    load: Callable[[Sequence[int] | None], Callable[..., Any]]
    args: tuple[Any, ...]
    written: tuple[Array, ...]


Step: TypeAlias = Allocate | Copy | Inspect | Compute | Launch


class Plan:
    def __init__(self, args: Sequence[Any], device: Device, is_listing: bool = False) -> None:
        self.args = tuple(args)
        self.is_listing = is_listing  # for a pack: it will not run, so it may hold alternatives
        self.device = device
        self.slot_count = len(args)
        self.steps: list[Step] = []
        self.results: tuple[Array | None, ...] = ()
        self.overwritten: tuple[Array, ...] = ()  # among the arguments

    def allocate(self, layout: Layout) -> Array:
        strides = layout.strides or dense_strides(layout.shape)
        target = Array(self.slot_count, layout.shape, strides, layout.dtype, self.device)
        self.slot_count += 1
        self.steps.append(Allocate(target, layout))
        return target

    def only_load_last(self) -> None:
        """Drops the last launch but compiles its kernel, which another batch size will need."""
        step = self.steps.pop()
        assert isinstance(step, Launch)
        step.load(None)

    def dense_copy(self, source: Array) -> Array:
        target = self.allocate(Layout(source.shape, source.dtype))
        self.steps.append(Copy(target, source))
        return target


def as_result(values: Sequence[Any]) -> Any:
    """None, one array, or a tuple of them."""
    return tuple(values) if len(values) > 1 else values[0] if values else None
