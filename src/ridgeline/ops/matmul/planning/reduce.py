"""Reductions: the parts that a kernel leaves, and the launches that finish them."""

import math
from functools import cache
from itertools import groupby

from ....arrays.plan import Array, Layout, Plan
from ....kernel import Cuda, Kernel
from ....spec import DType, Var, ceil_div
from ....spec.params import FoldedTensor
from .problem import GemmProblem, Matrix, Reduction
from .signature import DEVICE_FOLDER
from .traits import KernelTraits

_BLOCK, _TERMS_A_THREAD = 512, 8
_OPERATIONS = {"sum": 0, "mean": 0, "max": 1, "min": 2}


@cache
def reduce_kernel(operation: int, real: str, dtype: str) -> Kernel:
    names = ("terms", "count", "length", "inner", "slices")
    terms, count, length, inner, slices = (Var(name, "int64") for name in names)
    element = DType("Real", [real])
    parts = FoldedTensor("parts", [terms], element)
    result = FoldedTensor("result", [count], DType("R", [dtype]), access="write")
    divisor = Var("divisor", element)
    return Kernel(
        "reduce",
        [parts, result, length, inner, slices, divisor],
        [parts, result, count, length, inner, divisor],
        cuda=Cuda(
            DEVICE_FOLDER / "reduce.cuh",
            grid=ceil_div(count, _BLOCK // slices),
            block=(_BLOCK // slices, slices),
            pdl=True,
        ),
        constants={"BLOCK": _BLOCK, "REDUCTION": operation},
    )


def allocate_parts(
    plan: Plan, problem: GemmProblem, traits: KernelTraits, reduction: Reduction
) -> Matrix:
    """Along a reduced axis there is a part for each warp's patch. That axis comes first."""
    outer, inner, m, n = problem.result
    tile_m, tile_n = traits.out_tile
    down = -(-problem.tiled_rows(traits.cluster_rows) // tile_m)
    rows = down * traits.warps_m if reduction.over_rows else m
    columns = -(-n // tile_n) * traits.warps_n if reduction.over_columns else n
    parts = plan.allocate(Layout((outer * inner * rows * columns,), problem.real))
    if reduction.over_rows:
        return Matrix.dense(parts, (outer, inner, rows, columns))
    return Matrix.dense(parts, (outer, inner, columns, rows)).transposed()


def finish(plan: Plan, reduction: Reduction, parts: Matrix) -> None:
    """One launch for each run of reduced axes, the innermost first."""
    flags = reduction.over_rows, reduction.over_columns
    last = sorted(zip(parts.shape[2:], flags, strict=True), key=lambda axis: not axis[1])
    axes = [axis for axis in (*reduction.batch, *last) if axis[0] != 1]
    runs = [(math.prod(n for n, _ in run), flag) for flag, run in groupby(axes, lambda x: x[1])]
    reduced = [index for index, (_, flag) in enumerate(runs) if flag]
    extents, source = [extent for extent, _ in runs] + [1], parts.array
    for index in reversed(reduced or [len(runs)]):
        length, extents[index] = extents[index], 1
        is_last = not reduced or index == reduced[0]
        layout = Layout((math.prod(extents),), source.dtype)
        target = reduction.result if is_last else plan.allocate(layout)
        divisor = reduction.terms if is_last and reduction.operation == "mean" else 1
        inner = math.prod(extents[index:])
        _launch(plan, reduction.operation, source, target, length, inner, divisor)
        source = target


def _launch(
    plan: Plan, operation: str, source: Array, target: Array, length: int, inner: int, divisor: int
) -> None:
    useful = 1 << (max(1, length // _TERMS_A_THREAD) - 1).bit_length()
    side_by_side = min(16, 1 << max(0, inner - 1).bit_length())
    slices = min(useful, _BLOCK // side_by_side)
    kernel = reduce_kernel(_OPERATIONS[operation], source.dtype, target.dtype)
    kernel.code.record(plan, source, target, length, inner, slices, float(divisor))
