"""How rows are spread over a GPU's threads. Pure functions; layout.cuh explains the fields.

No config depends on the number of rows, so a new batch size never compiles. Widths share one
up to each power of two. The thresholds come from benchmarks/sweep_rows.py on an H100.
"""

from dataclasses import asdict, dataclass
from enum import Enum
from typing import NamedTuple

_SM_REGISTERS = 65536
_SMALLEST_BLOCK = 128
_PORTABLE_CLUSTER = 8
_SMALLEST_RAGGED_TEAM = 8


class Vectors(NamedTuple):
    """What the operands' layouts allow."""

    length: int
    ragged: bool = False  # rows may start or end inside a vector
    shifts: bool = False  # and the operands' rows may start at different places in one


class Work(Enum):
    """What a thread has to keep in registers."""

    ONE = "one operand"
    TWO = "two operands"
    SUMMARY = "one operand, which is not needed again"
    WALK = "two operands, and a sum over the rows"
    HEAVY_WALK = "a third operand or a second sum as well"


@dataclass(frozen=True)
class RowConfig:
    vec: int
    ragged: bool
    shifts: bool
    vecs: int
    threads: int
    rows: int = 1
    cluster: int = 1
    blocks_per_sm: int = 1  # caps the registers, so that this many blocks fit
    streams: bool = False
    tiles: bool = False  # each team takes one span, for ops with no reduction
    holds_weight: int = 0  # loads it with the row, so that nothing waits later; 2: the bias too
    prefetches: bool = False

    @property
    def span(self) -> int:
        return self.vec * self.vecs * self.threads * self.cluster

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in asdict(self).items()}


def _power_of_two_from(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


def _config(
    vectors: Vectors, vecs: int, team: int, cluster: int, registers: int, block: int, **fields: int
) -> RowConfig:
    threads = team // cluster
    rows = max(1, block // threads)
    blocks = _SM_REGISTERS // registers // (threads * rows)
    return RowConfig(*vectors, vecs, threads, rows, cluster, blocks, **fields)  # type: ignore[arg-type]


def _split(count: int, vectors: Vectors, most_vecs: int) -> tuple[int, int]:
    """Vectors a thread, and threads, for a power of two of vectors."""
    least = _SMALLEST_RAGGED_TEAM if vectors.ragged else 1
    team = max(least, count // (4 if vectors.length == 1 else most_vecs))
    return max(1, count // team), team


def row_config(work: Work, width: int, vectors: Vectors, has_clusters: bool) -> RowConfig:
    """For ops with a reduction."""
    count = _power_of_two_from(-(-width // vectors.length))
    most_blocks = _PORTABLE_CLUSTER if has_clusters else 1
    if work in (Work.WALK, Work.HEAVY_WALK):
        is_heavy = work is Work.HEAVY_WALK
        vecs, team = _split(count, vectors, 2)
        if team > 256:
            vecs, team = _split(count, vectors, 2 if is_heavy or vectors.shifts else 4)
        if team > 512 * most_blocks:
            return _config(vectors, 2, 256, 1, 128, 256, streams=True)
        return _config(vectors, vecs, team, max(1, team // 512), 128, 256, prefetches=True)
    vecs, team = _split(count, vectors, 2)
    if team <= 512:
        return _config(vectors, vecs, team, 1, 64, _SMALLEST_BLOCK, holds_weight=1)
    if work is Work.SUMMARY:
        return _config(vectors, 4, 256, 1, 64, 256, streams=True)
    vecs, team = _split(count, vectors, 2 if work is Work.TWO and vectors.shifts else 4)
    if team > 1024 * most_blocks:
        return _config(vectors, 2, 512 * most_blocks, most_blocks, 64, 512, streams=True)
    # Small blocks, so that an SM always has some that load while others reduce or store.
    cluster = max(1, min(team // 256, most_blocks))
    holds = not vectors.ragged
    return _config(vectors, vecs, team, cluster, 64, _SMALLEST_BLOCK, holds_weight=holds)


def tile_config(width: int | None, vectors: Vectors, most_vecs: int = 1) -> RowConfig:
    """For ops with no reduction. No width stands for one row of any length."""
    widest = _SMALLEST_BLOCK * most_vecs
    count = widest if width is None else _power_of_two_from(-(-width // vectors.length))
    team = max(_SMALLEST_RAGGED_TEAM if vectors.ragged else 1, min(count, widest) // most_vecs)
    return RowConfig(*vectors, most_vecs, team, _SMALLEST_BLOCK // team, tiles=True)


TOTAL_CONFIG = _config(Vectors(4), 8, 512, 1, 64, 512, streams=True)
