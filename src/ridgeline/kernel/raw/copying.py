"""A strided, broadcasting copy between device arrays."""

from functools import cache, reduce
from operator import mul
from pathlib import Path

from ...spec import DType, Tensor, Var, ceil_div
from ...spec.expr import IntLike
from ..cuda import Cuda
from ..kernel import Kernel
from . import views
from .array import DeviceArray, view_of

_AXES, _BLOCK, _ITEMS = 5, 256, 4


@cache
def copy_kernel() -> Kernel:
    extents, reads, writes = (
        [Var(f"{role}{axis}", "int64") for axis in range(_AXES)]
        for role in ("extent", "read", "write")
    )
    word = DType("Word", ["uint8", "uint16", "uint32", "uint64"])
    source = Tensor("source", extents, word, strides=reads)
    target = Tensor("target", extents, word, strides=writes, access="write")
    count: IntLike = reduce(mul, extents[1:], extents[0] * 1)
    return Kernel(
        "strided_copy",
        [source, target],
        [source, target, count, *extents[1:], *reads, *writes],
        cuda=Cuda(
            Path(__file__).with_suffix(".cuh"), grid=ceil_div(count, _BLOCK * _ITEMS), block=_BLOCK
        ),
        constants={"BLOCK": _BLOCK, "ITEMS": _ITEMS},
    )


def copy(target: DeviceArray, source: DeviceArray, swapped_axis: int = -1) -> None:
    """As a plan's `Copy`. The dtypes are the same."""
    if not target.size:
        return
    given = list(zip(source.shape, source.strides, strict=True))
    if swapped_axis != -1:
        given[swapped_axis], given[-1] = given[-1], given[swapped_axis]
    reads = [0] * target.ndim + [0 if extent == 1 else stride for extent, stride in given]
    axes = zip(target.shape, reads[len(given) :], target.strides, strict=True)
    # Neighbouring threads write neighbouring elements.
    ordered = sorted(axes, key=lambda axis: -abs(axis[2])) or [(1, 0, 0)]
    walked = views.merged(*zip(*ordered, strict=True))
    shape, read, write = zip(*[(1, 0, 0)] * (_AXES - len(walked)), *walked, strict=True)
    word = f"uint{8 * target.itemsize}"
    _launch(view_of(target, shape, write, 0, word), view_of(source, shape, read, 0, word))


def _launch(target: DeviceArray, source: DeviceArray) -> None:
    if target.ndim == _AXES:
        copy_kernel()(source, target)
        return
    for index in range(len(target)):
        _launch(target[index], source[index])
