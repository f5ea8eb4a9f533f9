"""How rows are spread over a GPU's threads. Pure functions; layout.cuh explains the fields.

No config depends on the number of rows, so a new batch size never compiles. Widths share one
up to a power of two. The thresholds come from benchmarks/sweep_rows.py on an H100.
"""

from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import NamedTuple

_SM_REGISTERS = 65536
_SMALLEST_RAGGED_TEAM = 8
_LARGE_STASH_BYTES = 2**17 + 2**15  # with the static shared memory


class Chip(NamedTuple):
    largest_cluster: int  # 1 with no clusters
    block_shared_bytes: int


OLDER_CHIP = Chip(1, 99 * 1024)
ANY_WIDTH = 2**40  # its config streams, which serves narrower rows too


class Vectors(NamedTuple):
    """What the operands' layouts allow."""

    length: int
    ragged: bool = False  # rows may start or end inside a vector
    shifts: bool = False  # and the operands' rows may start at different places in one
    folds: bool = True  # each operand's rows lie one stride apart


class Work(Enum):
    """What a kernel with a reduction asks of a thread."""

    ONE = "holds one operand"
    WEIGHTED = "holds one operand, and multiplies by a weight"
    MOMENTS = "holds one operand, and its reduction is slow"
    TWO = "holds two operands"
    SUMMARY = "has no second pass"
    RICH_SUMMARY = "has no second pass, and the first needs many registers"


class Walk(NamedTuple):
    """The work of a kernel that also sums over the rows."""

    operands: int
    sums: int


@dataclass(frozen=True)
class RowConfig:
    vec: int
    ragged: bool
    shifts: bool
    folds: bool
    vecs: int
    threads: int
    rows: int
    cluster: int
    blocks_per_sm: int  # caps the registers, so that this many blocks fit
    streams: bool = False
    tiles: bool = False  # each team takes one span, for ops with no reduction
    holds_weight: bool = False  # loads it with the row, so that nothing waits after the reduction
    holds_bias: bool = False
    ahead: int = 0  # vectors of a weight that is not held, loaded before their turn
    stashes_weight: bool = False  # a walk keeps it in shared memory
    stashes_sum: bool = False  # and its last sum too
    prefetches: bool = False  # a walk's next row

    @property
    def span(self) -> int:
        return self.vec * self.vecs * self.threads * self.cluster

    @property
    def shared_bytes(self) -> int:
        regions = self.stashes_weight + self.stashes_sum
        return 4 * self.vec * self.vecs * self.threads * self.rows * regions

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in asdict(self).items()}


def _vector_count(width: int, vectors: Vectors) -> int:
    """Rounded up to a power of two."""
    return 1 << max(0, -(-width // vectors.length) - 1).bit_length()


def _is_full(width: int, vectors: Vectors) -> bool:
    """Whether a row leaves few of its team's vectors idle."""
    return 8 * width > 7 * vectors.length * _vector_count(width, vectors)


def _spread(
    vectors: Vectors, count: int, vecs: int, registers: int, block: int = 128, cluster: int = 1
) -> RowConfig:
    """`count` vectors over threads that take up to `vecs` each, in blocks of `block` or more."""
    team = max(_SMALLEST_RAGGED_TEAM if vectors.ragged else 1, count // vecs)
    threads = team // cluster
    rows = max(1, block // threads)
    blocks = _SM_REGISTERS // registers // (threads * rows)
    return RowConfig(*vectors, max(1, count // team), threads, rows, cluster, blocks)


def _streaming(vectors: Vectors, vecs: int, threads: int, registers: int) -> RowConfig:
    return replace(_spread(vectors, vecs * threads, vecs, registers, threads), streams=True)


def _cluster(team: int, threads: int, chip: Chip) -> int:
    """Blocks of `threads` where there can be that many, and else larger ones."""
    return max(1, min(team // threads, chip.largest_cluster))


def _held(work: Work, width: int, vectors: Vectors, chip: Chip) -> RowConfig:
    count, is_aligned = _vector_count(width, vectors), not vectors.ragged
    if count <= 512:
        is_slow = work is Work.MOMENTS and not vectors.shifts
        vecs = 4 if is_slow or vectors.length == 1 else 2
        narrow = _spread(vectors, count, vecs, 80 if is_slow and is_aligned else 64)
        return replace(narrow, holds_weight=is_aligned, holds_bias=is_aligned)
    # Speed follows the bytes that an SM has in flight, so a wide row leaves no registers to its
    # weight unless it fills its own.
    has_room = work is Work.WEIGHTED and is_aligned and chip.largest_cluster > 1 and count <= 16384
    is_roomy = work is Work.TWO or count <= 2048 or (has_room and _is_full(width, vectors))
    vecs = (4 if is_roomy else 8) // (2 if vectors.shifts else 1)
    # Small blocks, so that an SM always has some that load while others reduce or store. Large
    # ones share more of their weights in the L1 cache.
    threads = 512 if count <= 2048 or work is Work.MOMENTS else 256
    cluster = _cluster(count // vecs, threads, chip)
    if count // vecs // cluster > 1024:
        is_heavy = work is Work.TWO or vectors.shifts
        streaming = _streaming(
            vectors, 2 if is_heavy else 4, 256, 128 if is_heavy and vectors.ragged else 80
        )
        return replace(streaming, ahead=3 if is_aligned else 0)
    wide = _spread(vectors, count, vecs, 64, cluster=cluster)
    return replace(
        wide, holds_weight=is_aligned and is_roomy, ahead=int(is_aligned and work is not Work.TWO)
    )


def _summary(work: Work, count: int, vectors: Vectors) -> RowConfig:
    registers = 80 if vectors.shifts else 40 if work is Work.SUMMARY else 64
    if count <= 256:
        return _spread(vectors, count, 2 if vectors.shifts else 4, 64)
    return _streaming(vectors, 2, 128 if count <= 1024 else 256, registers)


def _walk(walk: Walk, width: int, vectors: Vectors, chip: Chip) -> RowConfig:
    # One large block for each SM leaves the fewest partial sums.
    count, has_room = _vector_count(width, vectors), chip.block_shared_bytes >= _LARGE_STASH_BYTES
    is_wide = count > 512 and (walk.sums < 2 or has_room) and not vectors.shifts
    # A cluster holds twice as much if the sum takes the weight's place in shared memory.
    is_widest = count == 32768 and walk == (2, 1) and has_room and not vectors.ragged
    vecs, block, registers = 8 if is_widest else 4 if is_wide else 2, 512, 128
    if is_wide and vectors.ragged and walk.operands > 2:
        vecs, block, registers = 8, 256, 255
    elif is_wide and vectors.ragged and count > 2048:
        block = 256
    cluster = _cluster(count // vecs, block, chip)
    if count // vecs // cluster * registers > _SM_REGISTERS:
        streaming = _streaming(vectors, 2, 256, 255 if vectors.shifts else 128)
        return replace(streaming, holds_weight=True)
    held = _spread(vectors, count, vecs, registers, block, cluster)
    if is_widest:
        is_float32 = vectors.length == 4  # whose weight and sum take half the room
        return replace(held, stashes_weight=is_float32, stashes_sum=True, prefetches=True)
    # Where rows fill the registers, the loads alone keep the memory busy, and a prefetch hurts.
    is_full = is_wide and cluster < 4 and not vectors.ragged and _is_full(width, vectors)
    return replace(
        held,
        holds_weight=not (is_wide or vectors.ragged),
        stashes_weight=is_wide or vectors.ragged,
        stashes_sum=is_wide and walk.sums > 1,
        prefetches=not is_full,
    )


def row_config(work: Work | Walk, width: int, vectors: Vectors, chip: Chip) -> RowConfig:
    """For ops with a reduction."""
    if isinstance(work, Walk):
        return _walk(work, width, vectors, chip)
    if work in (Work.SUMMARY, Work.RICH_SUMMARY):
        return _summary(work, _vector_count(width, vectors), vectors)
    return _held(work, width, vectors, chip)


def tile_config(width: int | None, vectors: Vectors, inputs: int = 2) -> RowConfig:
    """For ops with no reduction. No width stands for one row of any length."""
    if vectors.length == 1:
        vecs, block = 4, 128
    elif inputs == 1:
        vecs, block = 2 if vectors.shifts else 4, 256
    else:
        vecs, block = 1 if width is None and not vectors.ragged else 2, 128
    count = vecs * block if width is None else min(vecs * block, _vector_count(width, vectors))
    return replace(_spread(vectors, count, vecs, 64, block), tiles=True)


def general_vectors(length: int, is_flat: bool = False) -> Vectors:
    """What every layout allows."""
    return Vectors(length, ragged=True, shifts=True, folds=is_flat)


def rotary_config(width: int, vec: int) -> RowConfig:
    """Its kernel takes one vector, or one pair of them, for each thread."""
    vectors = Vectors(vec, folds=False)
    return replace(_spread(vectors, min(128, _vector_count(width, vectors)), 1, 64), tiles=True)


def narrow_topk_config(width: int, vectors: Vectors) -> RowConfig:
    """For rows of up to `NARROW_WIDTH`, whose team has to lie within a warp."""
    count = _vector_count(width, vectors)
    return _spread(vectors, count, max(2, count // 32), 128)


NARROW_WIDTH = 1024
# These two kernels place their own loads, so any layout will do.
MAXIMA_CONFIG = _spread(Vectors(1, folds=False), 1024, 4, 64)
SELECT_CONFIGS = [_spread(Vectors(1, folds=False), kept, 4, 64) for kept in (512, 2048)]
TOTAL_CONFIG = _streaming(Vectors(4), 8, 512, 64)
