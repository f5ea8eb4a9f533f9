"""The calls that a pack is planned for, besides the one that was seen.

Each lists every config for its size, so these only have to reach each thin tile and each alignment.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from ....arrays.plan import Array
from ....arrays.resizing import with_extents
from ..planning.indices import MANY_USES

FURTHER_A = "further a"  # how the names of the left operands after the first begin
_EXTENTS = (1, 2, 3, 8, 10, 11, 16, 18, 19, 32, 64, 66, 67)


def resized(arg: Any, axis: int | None, old: int, new: int) -> Any:
    if axis is None or not isinstance(arg, Array) or len(arg.shape) < -axis:
        return arg
    return with_extents(arg, {len(arg.shape) + axis: new}) if arg.shape[axis] == old else arg


def other_gemms(
    operands: int, is_linear: bool, extras: Sequence[str], *args: Any
) -> Iterator[Sequence[Any]]:
    """M follows the batch. If B has batch axes it is no weight, and N and K may follow too."""
    a, b = args[:2]
    if len(a.shape) < 2 or len(b.shape) < 2:
        return
    n_in_b, k_in_b = (-2, -1) if is_linear else (-1, -2)
    # An extent, and where it is in A, in B and in what has the result's shape.
    axes: list[Any] = [(a.shape[-2], -2, None, -2)]
    if "gather_a" in extras:
        axes = [(args[operands + extras.index("gather_a")].shape[0], None, None, -2)]
    if len(b.shape) > 2 and "offsets" not in extras:
        axes += [(b.shape[n_in_b], None, n_in_b, -1), (a.shape[-1], -1, k_in_b, None)]
    for old, in_a, in_b, in_result in axes:
        of_rows = -1 if in_result == -2 else None
        own = {"gather_a": of_rows, "scatter": of_rows, "scale_a": in_a}
        own |= {name: in_a for name in extras if name.startswith(FURTHER_A)}
        places = [in_a, *[in_b] * (operands - 1), *map(own.get, extras)]
        leading = len(places)
        places += [in_result] * (len(args) - leading)
        for new in _EXTENTS + (MANY_USES,) * any(name.startswith("gather") for name in extras):
            call = [resized(arg, axis, old, new) for arg, axis in zip(args, places, strict=True)]
            yield call
            yield [*call[:leading], *args[leading:]]  # an extent of 1 may have been a broadcast


def other_epilogues(shape: Sequence[int], *args: Any) -> Iterator[Sequence[Any]]:
    """For an epilogue alone, whose kernel differs only between one row and several."""
    for new in (1, 8) if len(shape) > 1 else ():
        others = (resized(arg, -2, shape[-2], new) for arg in args)
        yield [(*shape[:-2], new, shape[-1]), *others]
