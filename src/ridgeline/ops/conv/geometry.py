"""The shapes of a convolution, checked as PyTorch would. Extents may be symbolic."""

import operator
from collections.abc import Sequence
from enum import IntEnum
from numbers import Integral
from typing import Any, NamedTuple

from ...arrays.library import is_array
from ...errors import ArgumentTypeError, ArgumentValueError
from ..matmul.planning.im2col import Axis
from ..matmul.shapes import Shape
from ..operands import check_choice, check_switch

MOST_STEP = 2**16  # of a stride, a dilation or a padding


class Role(IntEnum):
    """Each op makes one of the three from the other two."""

    INPUT, FILTER, OUTPUT = range(3)

    @property
    def others(self) -> list["Role"]:
        return [role for role in Role if role is not self]


RESULTS = {"conv2d_dgrad": Role.INPUT, "conv2d_wgrad": Role.FILTER, "conv2d": Role.OUTPUT}
# What each op calls the three. A gradient is told its own shape.
NAMES = {
    "conv2d": ("x", "weight", "result"),
    "conv2d_dgrad": ("input_size", "weight", "grad_output"),
    "conv2d_wgrad": ("input", "weight_size", "grad_output"),
}


class Geometry(NamedTuple):
    shapes: tuple[Shape, ...]  # by role; an image may lack its batch axis
    stride: Shape
    padding: tuple[Shape, ...]  # before and after, for each axis
    dilation: Shape
    groups: int
    flip: bool

    def batched(self, role: Role) -> Shape:
        return (1, *self.shapes[role])[-4:]

    @property
    def axes(self) -> list[Axis]:
        """Those of the forward."""
        size, taps, extent = (shape[-2:] for shape in self.shapes)
        lower = (-before for before, _ in self.padding)
        return [*map(Axis, size, extent, taps, self.stride, lower, self.dilation)]

    def extents(self, result: Role) -> dict[str, int]:
        """What the kernels for `result` count in 32 bits."""
        x, (outputs, _, *taps), y = map(self.batched, Role)
        images, _, height, width = x if result is Role.INPUT else y
        channels = x[1] if result is Role.OUTPUT else outputs
        return {
            "pixels in a batch": images * height * width,
            "channels in": x[1],
            "channels out": outputs,
            "taps times channels": taps[0] * taps[1] * channels,
            "pixels down": x[2] + sum(self.padding[0]),
            "pixels across": x[3] + sum(self.padding[1]),
        }


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not (isinstance(value, bool) or is_array(value))


def _are_integers(items: tuple[Any, ...]) -> bool:
    for item in items:  # noqa: SIM110 (each call comes here, and a generator is slower)
        if type(item) is not int and not _is_integer(item):
            return False
    return True


def _steps(op: str, name: str, value: Any) -> Any:
    if type(value) is tuple and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return value  # at once, since a module passes these on each call
    if isinstance(value, (tuple, list)):
        if 1 <= len(value := tuple(value)) <= 2 and _are_integers(value):
            return value
    elif (name == "padding" and isinstance(value, str)) or _is_integer(value):
        return value
    raise ArgumentTypeError(f"{op}: {name}: expected an int or a pair of ints, got {value!r}")


def window_of(
    op: str, stride: Any, padding: Any, dilation: Any, groups: Any, flip: Any
) -> tuple[Any, ...]:
    """One argument, which a warm call only compares with the plan's.

    To that comparison 1.0 and True are 1, so the types are checked here, and the values later.
    """
    if type(groups) is not int and not _is_integer(groups):
        raise ArgumentTypeError(f"{op}: groups: expected an int, got {groups!r}")
    if type(flip) is not bool:
        check_switch(op, "flip", flip)
    return (
        stride if type(stride) is int else _steps(op, "stride", stride),
        padding if type(padding) is int else _steps(op, "padding", padding),
        dilation if type(dilation) is int else _steps(op, "dilation", dilation),
        groups,
        flip,
    )


def size_of(op: str, size: Any) -> tuple[Shape]:
    """A gradient's shape as an argument, whose types are checked like the window's."""
    size = tuple(size) if isinstance(size, (tuple, list)) else size
    if not (isinstance(size, tuple) and _are_integers(size)):
        name = NAMES[op][RESULTS[op]]
        raise ArgumentTypeError(f"{op}: {name}: expected a sequence of ints, got {size!r}")
    return (size,)


def _pair(op: str, name: str, value: Any, least: int) -> Shape:
    items = value if isinstance(value, tuple) else (value,)
    if not all(least <= item <= MOST_STEP for item in items):
        raise ArgumentValueError(f"{op}: {name}: expected {least} to {MOST_STEP}, got {value!r}")
    return operator.index(items[0]), operator.index(items[-1])


def _padding(op: str, padding: Any, stride: Shape, spans: Sequence[int]) -> tuple[Shape, ...]:
    if not isinstance(padding, str):
        return tuple((size, size) for size in _pair(op, "padding", padding, 0))
    check_choice(op, "padding", padding, ("same", "valid"))
    if padding == "same" and stride != (1, 1):
        raise ArgumentValueError(f"{op}: stride: expected 1 beside padding='same', got {stride}")
    return tuple(((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans)


def _title(name: str) -> str:
    return name if name.endswith("_size") else f"{name}.shape"


def _check_shape(op: str, name: str, shape: Any, ranks: Shape, axes: str) -> None:
    if len(shape) not in ranks or any(extent < 0 for extent in shape):
        raise ArgumentValueError(f"{op}: {_title(name)}: expected {axes}, got {list(shape)}")


def _check_channels(op: str, x: Shape, weight: Shape, groups: Any) -> None:
    of_x, of_weight = map(_title, NAMES[op][:2])
    if groups < 1 or x[-3] % groups or weight[0] % groups:
        raise ArgumentValueError(
            f"{op}: groups: expected a divisor of the {x[-3]} channels in and the {weight[0]} "
            f"out, got {groups}"
        )
    if weight[1] * groups != x[-3]:
        raise ArgumentValueError(
            f"{op}: {of_weight}[1]: expected {x[-3] // groups} (the channels of a group, from "
            f"{of_x} = {list(x)}), got {weight[1]}"
        )
    if weight[2] == 0 or weight[3] == 0:
        raise ArgumentValueError(
            f"{op}: {of_weight}: expected a filter of at least 1 x 1, got {list(weight)}"
        )


def geometry_of(op: str, shapes: Sequence[Any], window: Sequence[Any]) -> Geometry:
    """`shapes` are by role, and may lack the output's. `window` is from `window_of`."""
    (x, weight, *output), (stride, padding, dilation, groups, flip) = shapes, window
    _check_shape(op, NAMES[op][0], x, (3, 4), "[N, C, H, W] or [C, H, W]")
    _check_shape(op, NAMES[op][1], weight, (4,), "[K, C / groups, R, S]")
    # NumPy's integers would wrap round, and lack some of int's methods. Symbols stay as they are.
    x, weight = (tuple(int(n) if isinstance(n, Integral) else n for n in s) for s in (x, weight))
    _check_channels(op, x, weight, groups)
    stride, dilation = _pair(op, "stride", stride, 1), _pair(op, "dilation", dilation, 1)
    spans = [(taps - 1) * step + 1 for taps, step in zip(weight[2:], dilation, strict=True)]
    padding = _padding(op, padding, stride, spans)
    padded = [size + sum(sides) for size, sides in zip(x[-2:], padding, strict=True)]
    if padded[0] < spans[0] or padded[1] < spans[1]:
        raise ArgumentValueError(
            f"{op}: {_title(NAMES[op][0])}: expected an image that holds the filter's span of "
            f"{spans[0]} x {spans[1]}, got {padded[0]} x {padded[1]} with its padding"
        )
    extents = ((padded[axis] - spans[axis]) // stride[axis] + 1 for axis in (0, 1))
    y = (*x[:-3], weight[0], *extents)
    if output and output[0] != y:
        raise ArgumentValueError(
            f"{op}: grad_output.shape: expected {list(y)}, got {list(output[0])}"
        )
    return Geometry((x, weight, y), stride, padding, dilation, operator.index(groups), flip)
