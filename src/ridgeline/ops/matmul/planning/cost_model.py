"""A model of how long a config takes on Hopper. It only has to rank them.

Times are in microseconds, and rates are in bytes a microsecond. The constants were fitted to
sweeps of 1700 GEMMs and 100 convolutions on an H100, so they are what ranks best rather than
the hardware's limits.
"""

import math
from typing import NamedTuple

from ....system.cuda import Gpu
from ..config import GemmConfig
from ..dtypes import LINE_BYTES, Math
from ..shapes import Groups
from .im2col import Unfolding
from .traits import KernelTraits, OperandTraits

CLOCK = 1600  # the tensor cores pull it down this far
MEMORY_RATE = 2.9e6
OVERLAP = 0.25  # of the shorter of arithmetic and memory traffic, which the longer does not hide

L2_RATE = 1.6e7
# What a load costs if blocks share it, and if it is transposed.
MULTICAST_LOAD, TRANSPOSED_LOAD = 0.55, 0.9
# And by the alignment of its rows. In a convolution, either operand's slows both.
ALIGNED_LOAD, UNALIGNED_CONV_LOAD = {16: 2.76, 32: 1.26, 64: 1.26, 128: 1}, 1.8
SPLIT_LOAD = 1.25  # in a small GEMM, whose blocks share no lines across parts of K
STRADDLING_LOAD = 1.7  # of a transposed tile that starts within a line
CONV_LOAD, MULTICAST_FILTER = 1.35, 2.2  # all blocks read the same filter, so sharing it only binds
STALLS, MOST_STALLS = 0.23, 1.3
SHORTEST_STEP = 0.054
LONE_PROMOTION = 1.5  # not fitted: the slowdown where no second warpgroup fills in meanwhile
SHARPNESS = 4.7  # of the change from one limit to another

TILE_GAP = 0.15
PHASE_GAP = 0.5  # between two warpgroups' tiles, whose lengths then differ
STORE_WORK, MATRIX_WORK = 4.7, 8.6  # in instructions an element
HIDDEN_SLOWDOWN = 1.3  # of an epilogue that runs under the other warpgroup's math
SWAPPED_STORES = 1.01  # the slowdown of a large tile whose result is stored transposed

CLUSTER_START = 0.41
CLUSTER_SUM, CLUSTER_SUM_RATE = 1.7, 2.9e4
SECOND_LAUNCH, PARTIAL_RATE = 0.52, 1.5e6
FILTER_SPLIT = 0.1  # a filter has too few tiles to hide the latency of each of its many parts


class Workload(NamedTuple):
    """All that the choice of a config depends on."""

    batches: int
    m: int
    n: int
    k: int
    a: OperandTraits = OperandTraits()
    b: OperandTraits = OperandTraits()
    work: int = 1  # the epilogue's instructions for each element
    matrices: int = 1  # that the epilogue reads or writes
    alignments: tuple[int, int] = (LINE_BYTES, LINE_BYTES)  # of the rows of A and B, up to a line
    may_swap: bool = True  # TMA can store its results transposed, and it reads no matrix
    groups: Groups = Groups.NONE  # which are the batches; the sizes are then those of a usual one
    can_swap: bool = True  # at any price
    unfolding: Unfolding = Unfolding.NONE
    taps: int = 1  # that read each element of an unfolded operand

    @property
    def is_dense(self) -> bool:
        """A plain 16-bit GEMM."""
        return self.a.math is Math.HALF and not (self.groups or self.unfolding)

    @property
    def is_bare(self) -> bool:
        """A dense one with no pair, and no more of an epilogue than a bias."""
        is_single = self.matrices == self.a.sources == self.b.sources == 1
        return self.is_dense and is_single and self.work <= 2

    @property
    def is_small(self) -> bool:
        """A bare one that is not thin, and no more than two waves of large tiles."""
        return self.results <= 2**23 and min(self.m, self.n) > 128 and self.is_bare

    @property
    def steps(self) -> int:
        return -(-self.k // self.a.math.tile_k)

    @property
    def results(self) -> int:
        return self.batches * self.m * self.n

    @property
    def memory(self) -> float:
        """The time that its traffic takes."""
        sides, size = ((self.m, self.a), (self.n, self.b)), self.a.math.element_bytes
        operands = self.k * sum(n * x.sources / (self.taps if x.unfolded else 1) for n, x in sides)
        moved = size * self.batches * operands + max(2, size) * self.results * self.matrices
        return moved / MEMORY_RATE


def _load_costs(kind: Workload, traits: KernelTraits, swaps: bool) -> list[float]:
    """Of a line of A and of B, beside a plain one."""
    sharing = (traits.cluster[1], traits.cluster[0])
    alignments = [ALIGNED_LOAD[x] for x in kind.alignments[:: -1 if swaps else 1]]
    if kind.unfolding and max(alignments) > 1:
        alignments = [UNALIGNED_CONV_LOAD] * 2
    costs = [
        (TRANSPOSED_LOAD if side.transposed else 1)
        * alignment
        * (MULTICAST_LOAD if sharers > 1 and not side.gathered else 1)
        for side, sharers, alignment in zip((traits.a, traits.b), sharing, alignments, strict=True)
    ]
    costs[1] *= STRADDLING_LOAD if traits.b.transposed and traits.tile_n % 64 else 1
    filter_at = int(traits.a.unfolded)
    if sharing[filter_at] > 1 and kind.unfolding not in (Unfolding.NONE, Unfolding.OF_K):
        costs[filter_at] *= MULTICAST_FILTER
    return [CONV_LOAD * cost for cost in costs] if kind.unfolding else costs


class Candidate:
    """A config for a kind of workload, with all of its cost that does not depend on the sizes."""

    def __init__(self, kind: Workload, config: GemmConfig, traits: KernelTraits, gpu: Gpu) -> None:
        self.config, self.traits = config, traits
        self._in_cluster = config.split_mode == "cluster"
        self._size = config.split_k if self._in_cluster else math.prod(traits.cluster)
        self._resident = gpu.resident_clusters(self._size)
        self._span = traits.cluster_rows, traits.out_tile[1] * traits.cluster[1]
        self._lines = traits.tile_m, traits.stage_rows - traits.tile_m
        self._load_costs = _load_costs(kind, traits, config.swap)
        # A narrow wgmma waits for its A to come out of shared memory.
        cycles = traits.tile_m / 16 * max(traits.tile_n / 2, 16 + traits.tile_n / 4)
        is_lone = traits.a.math.is_float8 and traits.warps_m == 4
        self._math = cycles * (LONE_PROMOTION if is_lone else 1) / CLOCK
        work = kind.work + STORE_WORK + MATRIX_WORK * (kind.matrices - 1)
        self._epilogue = math.prod(traits.out_tile) * work / (128 * CLOCK)

    def clusters(self, workload: Workload) -> int:
        """A group of rows leaves half a tile empty, and a small one takes a whole tile."""
        m, n = (workload.n, workload.m) if self.config.swap else (workload.m, workload.n)
        rows, columns = self._span
        down = max(1, m / rows + 0.5) if workload.groups is Groups.OF_ROWS else -(-m // rows)
        return math.ceil(workload.batches * down) * -(-n // columns)

    def _step(self, workload: Workload, blocks: int) -> float:
        """One line of K, with so many blocks running."""
        (rows, columns), (of_a, of_b) = self._lines, self._load_costs
        if not workload.unfolding:  # or else zeros cost too
            m, n = workload.m * workload.a.sources, workload.n * workload.b.sources
            m, n = (n, m) if self.config.swap else (m, n)
            rows, columns = min(rows, m), min(columns, n)
        from_l2 = LINE_BYTES * (rows * of_a + columns * of_b) * blocks / L2_RATE
        from_l2 *= SPLIT_LOAD if self.config.split_k > 1 and workload.is_small else 1
        # The more a tile loads for its arithmetic, the more often some stage comes late.
        stalled = self._math * min(1 + STALLS * (from_l2 / self._math) ** 2, MOST_STALLS)
        limits = stalled**SHARPNESS + from_l2**SHARPNESS + SHORTEST_STEP**SHARPNESS
        return float(limits ** (1 / SHARPNESS))

    def microseconds(self, workload: Workload, steps: int, memory: float) -> float:
        """Less what all configs have in common. `steps` and `memory` are the workload's."""
        config, traits, epilogue = self.config, self.traits, self._epilogue
        splits = config.split_k
        tiles = self.clusters(workload) * (1 if self._in_cluster else splits)
        waves = -(-tiles // self._resident)
        main = -(-steps // splits) * self._step(workload, self._size * -(-tiles // waves))
        if traits.pingpong:
            main += PHASE_GAP * (workload.unfolding is Unfolding.OF_PHASES)
            busy = waves * max(main, (main + HIDDEN_SLOWDOWN * epilogue) / 2)
        else:
            busy = waves * (main + TILE_GAP) + (waves - 1) * epilogue
        total = max(busy, memory) + OVERLAP * min(busy, memory) + epilogue
        total += CLUSTER_START * (traits.cluster != (1, 1))
        total *= SWAPPED_STORES if config.swap and config.tile_n > 64 else 1
        if splits == 1:
            return total + FILTER_SPLIT * (workload.unfolding is Unfolding.OF_K)
        if self._in_cluster:
            sums = 4 * traits.tile_m * traits.tile_n
            return total + waves * (CLUSTER_SUM + sums / CLUSTER_SUM_RATE)
        partials = 4 * workload.results * splits * workload.a.sources * workload.b.sources
        total += FILTER_SPLIT * splits * (workload.unfolding is Unfolding.OF_K)
        return total + SECOND_LAUNCH + partials / PARTIAL_RATE
