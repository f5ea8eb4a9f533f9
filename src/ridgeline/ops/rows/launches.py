"""Launches row kernels: picks the config, and cuts wide rows into pieces to fill the GPU.

Absent arguments are None. A config is None on the CPU.
"""

import math
from collections.abc import Sequence
from typing import Any

from ... import settings
from ...arrays.plan import Array, Host, Layout, Plan
from ...kernel import Kernel
from ...system import cuda
from . import config as configs
from .config import RowConfig, Work
from .layouts import vectors_for

_WIDEST_PIECE = 2**30  # its columns are 32-bit
_FEWEST_PIECE_VECTORS = 4096  # for each block; fewer would not pay for a second launch
_CPU_GROUPS, _CPU_GROUP_ELEMENTS = 64, 32768
_MOST_PARTIAL_COLUMNS = 2**25  # of all groups together, unless the fewest that work have more


def reducing_config(
    plan: Plan, work: Work, rows: Sequence[Array | None], columns: Sequence[Array | None] = ()
) -> RowConfig | None:
    """`rows` and `columns` are the operands that are read or written a vector at a time."""
    if plan.device.type != "cuda":
        return None
    width = math.prod(next(array for array in rows if array).shape[-1:])
    has_clusters = cuda.gpu(plan.device.ordinal).has_clusters and not settings.portable()
    return configs.row_config(work, width, vectors_for(width, rows, columns), has_clusters)


def tile_config(
    plan: Plan,
    width: int,
    rows: Sequence[Array | None],
    columns: Sequence[Array | None] = (),
    *,
    is_flat: bool = False,
) -> RowConfig | None:
    if plan.device.type != "cuda":
        return None
    vectors = vectors_for(width, rows, columns, is_flat)
    operands = sum(map(bool, rows))
    vecs = 4 if vectors.length == 1 else 2 if operands < 3 else 1
    return configs.tile_config(None if is_flat else width, vectors, vecs)


def launch(plan: Plan, kernel: Kernel, *args: Any) -> None:
    host = (Host.THREAD_COUNT, Host.THREAD_POOL) if plan.device.type == "cpu" else ()
    kernel.code.record(plan, *(arg for arg in args if arg is not None), *host)


def _resident_teams(plan: Plan, config: RowConfig) -> int:
    blocks = cuda.gpu(plan.device.ordinal).multiprocessors * config.blocks_per_sm
    if config.cluster > 2:
        blocks -= blocks // 8  # a cluster stays within one group of SMs, which leaves some over
    return max(1, blocks // config.cluster)


def _piece_width(plan: Plan, config: RowConfig, rows: int, width: int) -> int:
    """A whole row, unless there are too few rows to keep every SM busy."""
    most = width // (_FEWEST_PIECE_VECTORS * config.vec * config.cluster)
    pieces = max(1, min(most, _resident_teams(plan, config) // max(1, rows)))
    return min(_WIDEST_PIECE, max(1, -(-width // (pieces * config.span))) * config.span)


def _allocate_parts(plan: Plan, rows: int, width: int, piece_width: int, floats: int) -> Array:
    return plan.allocate(Layout((rows, -(-width // piece_width) * floats), "float32"))


def launch_reduction(
    plan: Plan,
    kernel: Kernel,
    config: RowConfig | None,
    shape: Sequence[int],
    summary_floats: int,
    *args: Any,
) -> None:
    if not (config and config.streams):
        return launch(plan, kernel, *args)
    rows, width = math.prod(shape[:-1]), shape[-1]
    piece_width = _piece_width(plan, config, rows, width)
    nothing = plan.allocate(Layout((0, 0), "float32"))
    if piece_width >= width:
        return launch(plan, kernel, *args, nothing, nothing, piece_width)
    parts = _allocate_parts(plan, rows, width, piece_width, summary_floats)
    launch(plan, kernel, *args, nothing, parts, piece_width)
    return launch(plan, kernel, *args, parts, nothing, piece_width)


def _whole_phases(config: RowConfig, rows: int, groups: int) -> int:
    """The nearest count of groups that RowWalk can use: it keeps each to one alignment."""
    phases = config.vec if config.ragged else 1
    useful = -(-rows // (config.rows * phases))
    return max(1, min(rows, phases * max(1, min(useful, groups // phases))))


def walk_groups(plan: Plan, config: RowConfig | None, shape: Sequence[int]) -> int:
    """Enough to fill the device. It never depends on the thread count, so results do not either."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    most = _MOST_PARTIAL_COLUMNS // max(1, width)
    if not config:
        return max(1, min(_CPU_GROUPS, rows, rows * width // _CPU_GROUP_ELEMENTS, most))
    resident = _resident_teams(plan, config)
    if config.streams:
        return _whole_phases(config, rows, min(most, 4 * resident * config.span // width))
    # If rounding to whole phases would leave much of the GPU idle, the teams come in waves.
    for waves in range(1, 5):
        wanted = min(most, waves * resident)
        if not config.ragged or wanted % config.vec * 10 <= wanted:
            break
    return _whole_phases(config, rows, wanted)


def launch_walk(
    plan: Plan,
    kernel: Kernel,
    config: RowConfig | None,
    shape: Sequence[int],
    summary_floats: int,
    groups: int,
    *args: Any,
) -> None:
    """When streaming, the sums over rows need a launch in which each team keeps to one span."""
    if not (config and config.streams):
        return launch(plan, kernel, *args, groups)
    rows, width = math.prod(shape[:-1]), shape[-1]
    piece_width = _piece_width(plan, config, rows, width)
    nothing = plan.allocate(Layout((0, 0), "float32"))
    parts = _allocate_parts(plan, rows, width, piece_width, summary_floats)
    one_for_each_row = _whole_phases(config, rows, rows + config.vec)
    launch(plan, kernel, *args, one_for_each_row, nothing, parts, piece_width)
    return launch(plan, kernel, *args, groups, parts, nothing, config.span)
