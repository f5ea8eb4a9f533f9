"""Factors that neither TMA nor cp.async can read are copied once, into aligned lines."""

import math
from collections.abc import Sequence
from functools import cache

from ...arrays.plan import Layout, Plan, dense_strides
from ...kernel import Cuda, Kernel
from ...spec import DType, Tensor, Var, ceil_div, minimum
from ...spec.interface import Struct
from .job import Matrix
from .signature import FOLDER, HALVES, view
from .skeleton import Side

_BLOCK, _VECTOR = 256, 8
_LINE_MULTIPLE = 64  # elements, so that a box's line is one line of the cache
_VECTORS_A_THREAD = 4


@cache
def repack_kernel() -> Kernel:
    element = DType("T", HALVES)
    lines, length, across = (Var(name, "int64") for name in ("lines", "pitch", "across"))
    source = view("source", [None] * 4, element, "read")
    target = Tensor("target", [lines, length], element, access="write", data_alignment=16)
    fields = (source, *(source.strides or ()), *source.shape[1:])
    runs = minimum(ceil_div(length, across * _VECTOR * _VECTORS_A_THREAD), 65535)
    return Kernel(
        "repack",
        [source.layout, source, target, across],
        [Struct("source", "Source", fields), target, lines, length // _VECTOR],
        cuda=Cuda(
            FOLDER / "repack.cuh",
            grid=(ceil_div(lines, _BLOCK // across), runs),
            block=(across, _BLOCK // across),
            pdl=True,
        ),
        constants={"BLOCK": _BLOCK},
    )


def side_of(factors: Sequence[Matrix]) -> Side:
    """The way in which they can be read as they are, or else the way that the first one lies."""
    for transposed in (False, True):
        if all((x.transposed() if transposed else x).suits_tma for x in factors):
            return Side(len(factors), transposed)
    row_stride, k_stride = factors[0].strides[2:]
    return Side(len(factors), 0 < row_stride < k_stride)


def readable(plan: Plan, factor: Matrix, side: Side) -> Matrix:
    lying = factor.transposed() if side.transposed else factor
    if lying.suits_tma:
        return factor
    batch = zip(lying.shape[:2], lying.strides, strict=False)
    source = lying._replace(shape=(*(n if stride else 1 for n, stride in batch), *lying.shape[2:]))
    multiple = _LINE_MULTIPLE if source.shape[3] > 4 * _LINE_MULTIPLE else _VECTOR
    padded = (*source.shape[:3], -(-source.shape[3] // multiple) * multiple)
    target = plan.allocate(Layout((math.prod(padded[:3]), padded[3]), factor.array.dtype))
    across = min(_BLOCK, 1 << (padded[3] // _VECTOR - 1).bit_length())
    repack_kernel().code.record(plan, *source.args, target, across)
    strides = (stride * (n > 1) for n, stride in zip(padded, dense_strides(padded), strict=True))
    packed = Matrix(target, lying.shape, tuple(strides))
    return packed.transposed() if side.transposed else packed
