"""The sizes that follow from a config and the operands' layouts, and whether they fit a GPU."""

import math
from functools import lru_cache
from typing import NamedTuple

from ..config import MOST_ACCUMULATORS, MOST_STAGES, SPLIT_MODES, TOO_LARGE, GemmConfig
from ..dtypes import LINE_BYTES, Math
from ..errors import UnfitConfig
from ..shapes import Groups
from .im2col import Unfolding

_BARRIER_BYTES, _MOST_SHARED_BYTES = 16, 227 * 1024
PARALLEL = 1 + SPLIT_MODES.index("parallel")


class OperandTraits(NamedTuple):
    """An operand as a kernel sees it."""

    sources: int = 1
    transposed: bool = False  # its rows are contiguous, not its K
    math: Math = Math.HALF
    scales: int = 0  # the rows that share a scale, if there is one for each step
    gathered: bool = False
    unfolded: bool = False
    diagonal: int = 0  # as in `Operand`


class KernelTraits(NamedTuple):
    """A kernel's constants, apart from its epilogue. tile.cuh says what they mean."""

    source: str  # the main loop's header: "hopper", "portable", "pointwise", or a window's own
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    a: OperandTraits = OperandTraits()
    b: OperandTraits = OperandTraits()
    split: int = 0
    stages: int = 0
    buffers: int = 1
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    strip: int = 1
    groups: Groups = Groups.NONE
    unfolding: Unfolding = Unfolding.NONE
    further_pairs: int = 0
    own: tuple[tuple[str, int], ...] = ()  # the constants of a window's own main loop

    @property
    def split_mode(self) -> str | None:
        return (None, *SPLIT_MODES)[self.split]

    @property
    def gathers(self) -> bool:
        return self.a.gathered or self.b.gathered

    @property
    def clips(self) -> bool:
        """Whether TMA loads only the rows of a tile that exist."""
        is_plain = not (self.groups or self.unfolding or self.further_pairs or self.gathers)
        return self.source == "hopper" and is_plain

    @property
    def wgmma_n(self) -> int:
        return self.b.diagonal if self.b.diagonal and not self.b.unfolded else self.tile_n

    @property
    def producer_registers(self) -> int:
        """What each thread that loads keeps. The consumers share the rest."""
        return 56 if self.gathers else 40 if self.groups or self.unfolding else 24

    @property
    def out_tile(self) -> tuple[int, int]:
        return self.tile_m // self.a.sources, self.tile_n // self.b.sources

    @property
    def cluster_rows(self) -> int:
        return self.out_tile[0] * self.cluster[0]

    @property
    def math_warps(self) -> int:
        return self.warps_m * self.warps_n * (1 + self.pingpong)

    @property
    def accumulators(self) -> int:
        """In one thread's registers."""
        count = self.tile_m * self.tile_n // (32 * self.warps_m * self.warps_n)
        return count * (2 if self.a.math is Math.FLOAT64 else 1)

    @property
    def busy_registers(self) -> int:
        """In the main loop. With FP8, a slab's sums for one step need their own."""
        promotes = self.source == "hopper" and self.a.math.is_float8
        return self.accumulators + promotes * self.tile_n // 2

    @property
    def threads(self) -> int:
        if self.source != "hopper":
            return 32 * self.math_warps
        needs_registers = self.math_warps == 8 and self.busy_registers > 64
        return 32 * self.math_warps + (128 if needs_registers or self.gathers else 32)

    @property
    def spare_registers(self) -> int:
        """What a thread can hold of an epilogue's inputs, beside the accumulators."""
        if self.source == "pointwise":
            return 64 - self.accumulators * bool(self.split)
        return max(0, min(64, 216 - self.producer_registers - self.busy_registers))

    @property
    def stage_rows(self) -> int:
        """A transposed operand comes in whole slabs of 64 rows."""
        return self.tile_m + self.tile_n + -self.tile_n % 64 * self.b.transposed

    @property
    def stage_bytes(self) -> int:
        return self.stage_rows * LINE_BYTES

    @property
    def buffer_bytes(self) -> int:
        """16 lines of staged output. They are half as long if whole ones do not divide a patch."""
        return 16 * (LINE_BYTES if self.out_tile[1] // self.warps_n % 64 == 0 else LINE_BYTES // 2)

    @property
    def shared_bytes(self) -> int:
        if self.source != "hopper":
            return self.stages * self.stage_bytes
        buffers = self.math_warps * self.buffers * self.buffer_bytes
        return self.stages * (self.stage_bytes + _BARRIER_BYTES) + buffers

    def clusters(self, batches: int, m: int, n: int) -> int:
        """How many it takes to cover a result. With groups of rows, it is the most that it may."""
        rows, columns = self.out_tile
        down = -(-m // (rows * self.cluster[0]))
        down = min(m, down + batches) if self.groups is Groups.OF_ROWS else batches * down
        return down * -(-n // (columns * self.cluster[1]))


def pointwise_traits(accumulators: int, sums_splits: bool, summed: Math) -> KernelTraits:
    """Adding up splits takes small patches, to spread few tiles over many SMs."""
    rows, columns = (64, 16) if sums_splits else (64, 256)
    sources = max(1, accumulators)
    warps = (4, 1) if sums_splits else (2, 4)
    sides = OperandTraits(math=summed), OperandTraits(sources, math=summed)
    return KernelTraits(
        "pointwise", rows, columns * sources, *warps, *sides, PARALLEL * sums_splits
    )


def _portable_traits(config: GemmConfig, a: OperandTraits, b: OperandTraits) -> KernelTraits:
    # The other types need the registers for their fragments.
    columns = 64 if a.math in (Math.HALF, Math.INT8, Math.TF32) else 32
    warps = max(2, config.tile_m // 64), max(2, config.tile_n // columns)
    if math.prod(warps) > 8:
        raise UnfitConfig(TOO_LARGE.format(config.tile_m, config.tile_n))
    for name, side, count in (("tile_m", a, warps[0]), ("tile_n", b, warps[1])):
        line = side.math.tile_k * side.transposed
        least = max(16 * count, 4 * math.prod(warps), line) * side.sources
        if getattr(config, name) < least:
            raise UnfitConfig(f"{name}: expected at least {least} for these operands")
    return KernelTraits("portable", config.tile_m, config.tile_n, *warps, a, b)


def _hopper_traits(config: GemmConfig, a: OperandTraits, b: OperandTraits) -> KernelTraits:
    if not a.math.has_wgmma:
        raise UnfitConfig(
            f"kind: expected 'portable' for this dtype and precision, got {config.kind!r}"
        )
    pingpong = config.kind == "pingpong"
    for name, side, sharers, least in (
        ("tile_m", a, config.cluster[1], 64),
        ("tile_n", b, config.cluster[0], 8),
    ):
        multiple = max(least, 8 * sharers, 16 * side.gathered) * side.sources
        if side.transposed:
            multiple = 128 if side.sources > 1 else 64 if side.unfolded else max(least, 16)
        if getattr(config, name) % multiple:
            raise UnfitConfig(f"{name}: expected a multiple of {multiple} for these operands")
    if b.diagonal and not b.unfolded and config.tile_n != b.math.tile_k:
        raise UnfitConfig(f"tile_n: expected {b.math.tile_k} for merged groups")
    warps = 4 if pingpong or config.tile_m % (128 * a.sources) else 8
    shape = config.tile_m, config.tile_n, warps, 1
    traits = KernelTraits(
        "hopper", *shape, a, b, buffers=2, cluster=config.cluster, pingpong=pingpong
    )
    if traits.busy_registers > MOST_ACCUMULATORS:
        raise UnfitConfig(TOO_LARGE.format(config.tile_m, config.tile_n))
    return traits


@lru_cache(maxsize=1024)
def traits_of(
    config: GemmConfig,
    a: OperandTraits,
    b: OperandTraits,
    shared_bytes: int = _MOST_SHARED_BYTES,
    groups: Groups = Groups.NONE,
    unfolding: Unfolding = Unfolding.NONE,
) -> KernelTraits:
    """`a` and `b` are the kernel's operands, after any swap."""
    if groups and config.split_k > 1:
        raise UnfitConfig(f"split_k: expected 1 for groups, got {config.split_k}")
    if groups is Groups.LIST and config.kind == "pingpong":
        raise UnfitConfig("kind: expected 'cooperative' or 'portable' for lists, got 'pingpong'")
    is_portable = config.kind == "portable"
    traits = (_portable_traits if is_portable else _hopper_traits)(config, a, b)
    fixed = traits.shared_bytes  # with no stages yet
    of_stage = traits._replace(stages=1).shared_bytes - fixed
    if (needed := fixed + (config.stages or 2) * of_stage) > shared_bytes:
        raise UnfitConfig(
            f"it needs {needed} bytes of shared memory, and a block has {shared_bytes}"
        )
    fitting = (shared_bytes - fixed) // of_stage
    traits = traits._replace(
        strip=config.strip,
        groups=groups,
        unfolding=unfolding,
        stages=config.stages or min(fitting, 3 if is_portable else MOST_STAGES),
        split=1 + SPLIT_MODES.index(config.split_mode) if config.split_k > 1 else 0,
    )
    if config.split_mode == "cluster" and config.split_k > 1:
        if config.tile_m * config.tile_n * 4 > traits.stages * traits.stage_bytes:
            raise UnfitConfig("stages: a split over a cluster needs room for a tile's sums in them")
    elif not (config.stages or is_portable) and traits.tile_n > 128:
        roomier = traits._replace(buffers=4)
        traits = roomier if roomier.shared_bytes <= shared_bytes else traits
    return traits
