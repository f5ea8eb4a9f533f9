"""Operands that neither TMA nor cp.async can read are copied once, into aligned lines."""

import math
from collections.abc import Sequence
from functools import cache

from ....arrays.plan import VECTOR_BYTES, Layout, Plan
from ....kernel import Cuda, Kernel
from ....spec import DType, Tensor, Var, ceil_div, minimum
from ....spec.interface import Struct
from ..dtypes import LINE_BYTES, OPERAND_DTYPES, Math
from ..shapes import Groups
from .im2col import Unfolding
from .problem import GemmProblem, Matrix, Operand
from .signature import DEVICE_FOLDER, view
from .traits import OperandTraits

_BLOCK, _VECTORS_A_THREAD, _SLAB = 256, 4, 64


@cache
def repack_kernel(vector: int) -> Kernel:
    """`vector` elements make 16 bytes."""
    element = DType("T", OPERAND_DTYPES)
    lines, length, across = (Var(name, "int64") for name in ("lines", "pitch", "across"))
    source = view("source", [None] * 4, element, "read")
    target = Tensor("target", [lines, length], element, access="write", data_alignment=16)
    fields = (source, *(source.strides or ()), *source.shape[1:])
    runs = minimum(ceil_div(length, across * vector * _VECTORS_A_THREAD), 65535)
    return Kernel(
        "repack",
        [source.layout, source, target, across],
        [Struct("source", "Source", fields), target, lines, length // vector],
        cuda=Cuda(
            DEVICE_FOLDER / "repack.cuh",
            grid=(ceil_div(lines, _BLOCK // across), runs),
            block=(across, _BLOCK // across),
            pdl=True,
        ),
        constants={"BLOCK": _BLOCK, "VECTORS_A_THREAD": _VECTORS_A_THREAD},
    )


def _side_of(given: Sequence[Operand], problem: GemmProblem, is_a: bool) -> OperandTraits:
    """The way in which they can be read as they are, or else the way that the first one lies."""
    first, matrices = given[0], [matrix for operand in given for matrix in operand.matrices]
    reading = first.sharers, first.gathers, first.is_unfolded, first.diagonal
    side = OperandTraits(len(first.matrices), False, first.math, *reading)
    sums_pixels = problem.unfolding is Unfolding.OF_K
    # wgmma transposes only 16-bit elements, and only a whole line can start at any row.
    turns = first.math is Math.HALF or (sums_pixels and first.math in (Math.TF32, Math.TRIPLE_TF32))
    is_ragged = first.gathers or (problem.groups is Groups.OF_ROWS and is_a)
    if is_ragged or not turns:
        return side
    if first.is_unfolded or (problem.window and not (problem.window.by_tma or sums_pixels)):
        return side._replace(transposed=sums_pixels)  # cp.async takes a filter's taps along K
    is_filter = problem.window and not sums_pixels
    if is_filter and not (matrices[0].transposed().suits_tma and matrices[0].shape[2] >= _SLAB):
        return side  # transposed, each step would load 64 lines however few its rows are
    if all(x.suits_tma for x in matrices):
        return side
    row_stride, k_stride = matrices[0].strides[2:]
    fits = all(x.transposed().suits_tma for x in matrices)
    return side._replace(transposed=fits or 0 < row_stride < k_stride)


def operand_traits(problems: Sequence[GemmProblem]) -> tuple[OperandTraits, OperandTraits]:
    """For problems that share a kernel."""
    a, b = [problem.a for problem in problems], [problem.b for problem in problems]
    return _side_of(a, problems[0], True), _side_of(b, problems[0], False)


def repacked(plan: Plan, source: Matrix, multiple_bytes: int = VECTOR_BYTES) -> Matrix:
    """A dense copy, whose lines are padded with zeros."""
    vector, multiple = (size // source.element_bytes for size in (VECTOR_BYTES, multiple_bytes))
    padded = (*source.shape[:3], -(-source.shape[3] // multiple) * multiple)
    target = plan.allocate(Layout((math.prod(padded[:3]), padded[3]), source.array.dtype))
    # To turn a matrix, a warp takes a few vectors of many lines: it reads and writes whole sectors.
    turns = 0 < source.strides[2] < source.strides[3]
    most = max(2, source.element_bytes) if turns else _BLOCK
    across = min(most, 1 << (padded[3] // vector - 1).bit_length())
    repack_kernel(vector).code.record(plan, *source.args, target, across)
    return Matrix.dense(target, padded)


def _readable(plan: Plan, matrix: Matrix, side: OperandTraits) -> Matrix:
    lying = matrix.transposed() if side.transposed else matrix
    # cp.async reads all of a ragged vector, which in a lone line lies past the array's end.
    if side.unfolded or (lying.suits_tma and (lying.shape[2] > 1 or lying.has_vectors)):
        return matrix
    is_long = lying.shape[3] * matrix.element_bytes > 4 * LINE_BYTES
    # A box's line is then the cache's.
    copy = repacked(plan, lying.distinct(), LINE_BYTES if is_long else VECTOR_BYTES)
    packed = lying.like(copy.array, copy.shape)
    return packed.transposed() if side.transposed else packed


def readable(plan: Plan, operand: Operand, side: OperandTraits) -> Operand:
    matrices, *further = (
        tuple(_readable(plan, x, side) for x in sources)
        for sources in (operand.matrices, *operand.further)
    )
    return operand._replace(matrices=matrices, further=tuple(further))
