"""Indices that are out of range raise on the CPU. A GPU could not tell without a sync."""

from functools import cache
from typing import Any

from ...arrays.plan import Array, Inspect, Layout, Plan
from ...errors import ArgumentIndexError
from ...kernel import Kernel
from .launches import launch
from .signature import Operand, RowSignature, dense, scalar


@cache
def bounds_kernel() -> Kernel:
    row = RowSignature(None)
    operands = [
        Operand(None, row.grid(width=1)),
        row.per_row("indices", "T"),
        scalar("length", "int64"),
        scalar("ignored", "int64"),
        dense("found", [2], "int64", "write"),
    ]
    return row.kernel("find_outside", "bounds", operands, {}, teams=1)


def check_bounds(plan: Plan, what: str, indices: Array, length: int, ignored: Any = None) -> None:
    def check(found: list[Any]) -> None:
        if found[0]:
            other = "" if ignored is None else " or ignore_index"
            raise ArgumentIndexError(f"{what}: expected 0 to {length - 1}{other}, got {found[1]}")

    if plan.device.type == "cpu":
        found = plan.allocate(Layout((2,), "int64"))
        # With none to ignore, one that is in range will do, or any if all are refused.
        stand_in = 0 if length else -(2**63)
        launch(
            plan, bounds_kernel(), indices, length, stand_in if ignored is None else ignored, found
        )
        plan.steps.append(Inspect(found, check))
