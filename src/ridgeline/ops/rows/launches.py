"""Launches row kernels: picks the config, and cuts wide rows into pieces to fill the GPU.

Absent arguments are None. A config is None on the CPU.
"""

import math
from collections.abc import Sequence
from typing import Any

from ... import settings
from ...arrays.plan import Allocate, Array, Host, Layout, Plan
from ...arrays.routine import GENERAL
from ...kernel import Kernel
from ...system import cuda
from . import config as configs
from .config import ANY_WIDTH, OLDER_CHIP, Chip, RowConfig, Walk, Work
from .layouts import Operands

_NOTHING = Layout((0, 0), "float32")
_WIDEST_PIECE = 2**30  # its columns are 32-bit
_MOST_UNCUT_SPANS = 4  # so few take less time than a second launch
_CPU_GROUPS, _CPU_GROUP_ELEMENTS = 64, 32768
_MOST_PARTIAL_COLUMNS = 2**25  # of all groups together, unless the fewest that work have more


def reducing_config(
    plan: Plan, work: Work | Walk, shape: Sequence[int], operands: Operands
) -> RowConfig | None:
    if plan.device.type != "cuda":
        return None
    width = math.prod(shape[-1:])
    if GENERAL.get():
        general = configs.general_vectors(operands.full_length)
        return configs.row_config(work, ANY_WIDTH, general, OLDER_CHIP)
    gpu = cuda.gpu(plan.device.ordinal)
    chip = OLDER_CHIP if settings.portable() else Chip(gpu.largest_cluster, gpu.block_shared_bytes)
    return configs.row_config(work, width, operands.vectors(width), chip)


def tile_config(
    plan: Plan, shape: Sequence[int], operands: Operands, inputs: int, is_flat: bool = False
) -> RowConfig | None:
    if plan.device.type != "cuda":
        return None
    if GENERAL.get():
        general = configs.general_vectors(operands.full_length, is_flat)
        return configs.tile_config(None, general, inputs)
    width = math.prod(shape[-1:])
    return configs.tile_config(None if is_flat else width, operands.vectors(width, is_flat), inputs)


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
    pieces = -(-_resident_teams(plan, config) * 3 // (4 * max(1, rows)))
    if width <= _MOST_UNCUT_SPANS * config.span:
        pieces = 1
    return min(_WIDEST_PIECE, max(1, -(-width // (pieces * config.span))) * config.span)


def _nothing(plan: Plan) -> Array:
    """Stands for the parts that a launch neither finds nor leaves. One serves the whole plan."""
    found = (s.target for s in plan.steps if isinstance(s, Allocate) and s.layout is _NOTHING)
    return next(found, None) or plan.allocate(_NOTHING)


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
    nothing = _nothing(plan)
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
        spans = 4 * resident * config.span // max(config.span, width)
        return _whole_phases(config, rows, min(most, spans))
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
    nothing = _nothing(plan)
    parts = _allocate_parts(plan, rows, width, piece_width, summary_floats)
    one_for_each_row = _whole_phases(config, rows, rows + config.vec)
    launch(plan, kernel, *args, one_for_each_row, nothing, parts, piece_width)
    return launch(plan, kernel, *args, groups, parts, nothing, config.span)
