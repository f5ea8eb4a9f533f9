"""Gradients that sum over rows: each team of a backward kernel leaves one row of partial sums."""

import math
from functools import cache

from ...arrays.plan import Array, Plan
from ...kernel import Cuda, Kernel
from ...spec import DType, Tensor, Var, ceil_div
from ...system import cuda
from .config import RowConfig
from .operands import FLOATS
from .skeleton import FOLDER

_COLUMNS, _SLICES = 32, 16
_CPU_TEAMS, _CPU_TEAM_ELEMENTS = 64, 32768
_MOST_PARTIAL_COLUMNS = 2**25  # of all teams together, unless one row is wider still


def team_count(plan: Plan, config: RowConfig | None, shape: tuple[int, ...]) -> int:
    """Enough to fill the device. It never depends on the thread count, so results do not either."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    if config:
        blocks = cuda.gpu(plan.device.ordinal).multiprocessors * config.blocks_per_sm
        if config.cluster > 2:
            blocks -= blocks // 8  # a cluster stays within one group of SMs, which leaves some over
        useful = min(blocks // config.cluster, -(-rows // config.rows))
    else:
        useful = min(_CPU_TEAMS, rows, rows * width // _CPU_TEAM_ELEMENTS)
    return max(1, min(useful, _MOST_PARTIAL_COLUMNS // max(1, width)))


@cache
def column_sum_kernel(has_second: bool) -> Kernel:
    teams, width = Var("teams", "int64"), Var("width", "int64")
    columns = width * (1 + has_second)
    partials = Tensor("partials", [teams, columns], "float32")
    first = Tensor("first", [width], DType("F", FLOATS), access="write")
    second = Tensor("second", [width], DType("S", FLOATS), access="write") if has_second else None
    return Kernel(
        "column_sum",
        [param for param in (partials, first, second) if param],
        [partials, first, second, teams, width],
        cuda=Cuda(
            FOLDER / "column_sum.cuh",
            grid=ceil_div(columns, _COLUMNS),
            block=(_COLUMNS, _SLICES),
            pdl=True,
        ),
        cpu=FOLDER / "column_sum.c",
        constants={"HAS_SECOND": has_second, "COLUMNS": _COLUMNS, "SLICES": _SLICES},
    )


def sum_columns(plan: Plan, partials: Array, totals: list[Array]) -> None:
    if totals:
        column_sum_kernel(len(totals) == 2).code.record(plan, partials, *totals)
