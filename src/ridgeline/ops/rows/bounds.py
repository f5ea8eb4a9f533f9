"""Indices that are out of range raise on the CPU. A GPU could not tell without a sync."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from ...arrays.plan import Array, Inspect, Layout, Plan
from ...errors import ArgumentIndexError
from ...kernel import Kernel
from .launches import launch
from .layouts import as_rows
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


def record_check(plan: Plan, what: str, indices: Array, length: int, ignored: Any) -> None:
    def check(found: list[Any]) -> None:
        if found[0]:
            within = f"0 to {length - 1}" if length else "an index into an axis that is empty"
            other = "" if ignored is None else " or ignore_index"
            raise ArgumentIndexError(f"{what}: expected {within}{other}, got {found[1]}")

    found, indices = plan.allocate(Layout((2,), "int64")), as_rows(plan, indices, row_axes=0)
    # With none to ignore, one that is in range will do.
    stand_in = 0 if length else -(2**63)
    launch(plan, bounds_kernel(), indices, length, stand_in if ignored is None else ignored, found)
    plan.steps.append(Inspect(found, check))


@contextmanager
def within_bounds(
    plan: Plan, what: str, indices: Array | None, length: int, ignored: Any, out: Array
) -> Iterator[None]:
    """Surrounds the launches that write `out`, which are safe with any index.

    The check comes first if `out` is the caller's. Otherwise it comes last, so that the first
    launch sees every argument, as the warm path needs.
    """
    if not indices or plan.device.type != "cpu":
        yield
    elif out in plan.args:
        record_check(plan, what, indices, length, ignored)
        yield
    else:
        yield
        record_check(plan, what, indices, length, ignored)
