"""Picks a config. It is a pure function of the problem and the GPU: nothing is timed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from .... import settings
from ....arrays.plan import VECTOR_BYTES
from ....fusion.source import instructions
from ....system import Device, cuda
from ....system.cuda import Gpu
from ..config import MAX_CLUSTER_SPLITS, MAX_SPLITS, GemmConfig
from ..dtypes import LINE_BYTES, Math
from ..errors import UnfitConfig
from ..shapes import Groups
from .cost_model import Candidate, Workload
from .im2col import Unfolding
from .problem import GemmProblem, Matrix, Operand
from .repack import operand_traits
from .traits import KernelTraits, traits_of

_THIN, _FEWEST_STEPS = 32, 4


def _tile(m: int, n: int, strip: int, cluster: tuple[int, int] = (1, 1), **more: Any) -> GemmConfig:
    band = 2048 // max(m, 128)
    return GemmConfig(tile_m=m, tile_n=n, cluster=cluster, band=band, strip=strip, **more)


# Many sizes, so that one of them fills the last wave of SMs.
MENU = (
    _tile(128, 256, 1, (2, 1)),
    _tile(128, 256, 1),
    _tile(128, 224, 1, (2, 1)),
    _tile(128, 192, 1, (2, 1)),
    _tile(128, 160, 1),
    _tile(128, 112, 1, (1, 2)),
    _tile(128, 96, 4),
    _tile(128, 64, 4),
    _tile(256, 176, 4),
    _tile(256, 160, 2, (1, 2)),
    _tile(256, 160, 4),
    _tile(256, 144, 4),
    _tile(256, 128, 2, (1, 2)),
    _tile(192, 128, 1, (1, 2), kind="pingpong"),
    _tile(192, 128, 4, kind="pingpong"),
    _tile(128, 192, 1, (2, 1), kind="pingpong"),
    _tile(128, 192, 1, kind="pingpong"),
    _tile(128, 128, 4, kind="pingpong"),
    _tile(64, 256, 1, kind="pingpong"),
    _tile(64, 128, 2, kind="pingpong"),
    _tile(64, 64, 4, kind="pingpong"),
    _tile(64, 32, 4, kind="pingpong"),
)
# Swapped, the sizes that are no multiple of 64 divide M instead of N.
SWAPPED_MENU = tuple(replace(x, swap=True) for x in MENU if x.tile_n % 64 and x.tile_n > 128)
# For plain 16-bit GEMMs, on which they were measured. Clusters of four serve unaligned rows,
# and one wave of small tiles.
DENSE_MENU = (
    _tile(256, 192, 2, (1, 2)),
    _tile(256, 144, 2, (1, 2)),
    _tile(128, 160, 1, (2, 1), kind="pingpong"),
    _tile(128, 256, 1, (2, 2)),
    _tile(256, 128, 1, (2, 2)),
    *(_tile(128, n, 1, (2, 2)) for n in (64, 96, 128)),
    _tile(128, 96, 1, (2, 2), swap=True),
    _tile(128, 192, 1, (2, 2), kind="pingpong"),
    *(_tile(256, n, 2, (1, 2), swap=True) for n in (176, 144)),
    *(_tile(128, n, 1, (2, 1), swap=True) for n in (208, 160)),
    _tile(128, 96, 4, swap=True),
)
# For small, bare GEMMs, on which they were measured. The model would pick them for others too.
SMALL_MENU = (
    _tile(128, 128, 1, (2, 1)),
    _tile(128, 128, 1, (4, 1)),
    _tile(256, 128, 4),
    _tile(128, 112, 1, (2, 2)),
    _tile(256, 160, 1, (2, 2)),
    _tile(128, 128, 1, (2, 2), kind="pingpong"),
    *(_tile(128, n, 1, (2, 2), swap=True) for n in (112, 160)),
    *(_tile(128, n, 4, swap=True) for n in (112, 144)),
)
_ONLY_IF_SMALL = frozenset(SMALL_MENU)
_UNLESS_SMALL = frozenset([_tile(128, 112, 1, (1, 2))])  # there it is slower than the model says
# For FP8 and groups, whose registers rule out some of those.
FURTHER_MENU = (
    _tile(256, 128, 2),
    _tile(128, 128, 2, (2, 1)),
    _tile(128, 128, 4),
)
SPLIT_MENU = (
    _tile(128, 256, 2),
    _tile(128, 128, 4),
    _tile(64, 256, 2),
    _tile(64, 128, 2),
    _tile(64, 64, 4),
)
# Convolutions often have few channels, and millions of pixels.
CONV_MENU = (
    *(_tile(256, n, 1) for n in (16, 32, 64, 128)),
    *(_tile(128, n, 4) for n in (128, 192)),
    *(_tile(m, 64, 1, kind="pingpong") for m in (128, 192, 256)),
    *(_tile(128, n, 1, kind="pingpong") for n in (96, 160)),
)
SWAPPED_CONV_MENU = (
    _tile(128, 256, 1, swap=True),
    *(_tile(m, n, 1, kind="pingpong", swap=True) for m, n in ((64, 256), (128, 192))),
)
# A filter's gradient has few tiles and a long K, so it is nearly always split.
FILTER_MENU = (
    *SPLIT_MENU,
    *(_tile(m, n, 2) for m, n in ((64, 192), (128, 64), (128, 192), (192, 128), (256, 128))),
    *(_tile(m, 160, 2, swap=True) for m in (128, 256)),
)
# Largest first.
PORTABLE_MENU = tuple(
    GemmConfig(kind="portable", tile_m=m, tile_n=n, split_mode="parallel")
    for m, n in ((128, 256), (128, 128), (128, 64), (128, 32), (64, 128), (64, 64))
)


def is_tuned_for(device: Device) -> bool:
    """Where it is not, code that may choose multiplies by the framework's own GEMM."""
    is_hopper = device.type == "cuda" and cuda.gpu(device.ordinal).capability == 90
    return is_hopper and not settings.portable()


def thin_configs(rows: int, swap: bool) -> list[GemmConfig]:
    """For a few rows, which become wgmma's N. The problem is then to stream the other operand."""
    widths = [width for width in (8, 16, _THIN) if width >= rows][:2]
    return [
        _tile(m, width, 1, swap=swap, stages=stages)
        for width in widths
        for m, stages in ((64, 8), (128, None))
    ]


def _usual_sizes(problems: Sequence[GemmProblem]) -> tuple[int, int, int, int]:
    """The batches, M, N and K. Only the device knows how offsets share them out."""
    batches = sum(problem.batches for problem in problems)
    sizes = zip(*((*problem.shape[2:], problem.k) for problem in problems), strict=True)
    m, n, k = (-(-sum(extents) // len(problems)) for extents in sizes)
    if problems[0].window:
        k = -(-k // problems[0].window.phases)
    if problems[0].groups is Groups.OF_ROWS:
        return min(batches, m), -(-m // batches), n, k
    return batches, m, n, -(-k // batches) if problems[0].groups is Groups.OF_K else k


def _alignment(operand: Operand) -> int:
    """Of its rows, as the kernel reads them. An operand that is repacked gets whole lines."""
    pitches = (max(x.strides[2:]) * x.element_bytes for x in operand.matrices)
    return math.gcd(LINE_BYTES, *(pitch for pitch in pitches if pitch % VECTOR_BYTES == 0))


def _workload(problems: Sequence[GemmProblem]) -> Workload:
    problem = problems[0]
    read = [x for x in problem.inputs if isinstance(x, Matrix) and all(x.strides[2:])]
    stored = (x for x in problem.outputs if isinstance(x, Matrix))
    return Workload(
        *_usual_sizes(problems),
        *operand_traits(problems),
        instructions(problem.graph),
        max(1, len([*read, *problem.outputs])),
        (_alignment(problem.a), _alignment(problem.b)),
        not read and all(x.element_bytes == 2 and x.has_vectors and x.suits_tma for x in stored),
        problem.groups,
        problem.can_swap,
        problem.unfolding,
        -(-problem.window.taps // problem.window.phases) if problem.window else 1,
    )


def _would_spill(traits: KernelTraits, matrices: int, gpu: Gpu) -> bool:
    """By what ptxas reports for the menus."""
    kind, busy = traits.a.math, traits.busy_registers
    if traits.source == "portable":
        promotes = kind.is_float8 or kind is Math.TRIPLE_TF32
        # From sm_100 on, ptxas takes more registers for an image's loader.
        is_tight = traits.groups is Groups.LIST or (traits.unfolding and gpu.capability >= 100)
        if traits.a.transposed and kind.element_bytes == 4 and traits.math_warps > 4:
            return True
        return busy > (32 if promotes else 64 if is_tight else 128)
    if kind.is_float8:
        has_column_scales = traits.b.scales % traits.out_tile[1] > 0
        return busy > (128 if has_column_scales else 160 if traits.gathers else 192)
    is_crowded = matrices > (1 if kind is Math.TF32 else 2)
    if traits.unfolding in (Unfolding.OF_ROWS, Unfolding.OF_K):
        return busy > (128 if is_crowded else 176 if matrices > 1 else 192)
    return busy > 128 and (is_crowded or traits.producer_registers > 24)


@lru_cache(maxsize=8192)
def _candidate(kind: Workload, config: GemmConfig, gpu: Gpu) -> Candidate | None:
    """None if the config does not suit workloads of this kind."""
    if (config.swap and not kind.can_swap) or not gpu.resident_clusters(math.prod(config.cluster)):
        return None
    if kind.groups is Groups.OF_ROWS and config.cluster != (1, 1):
        return None  # they measure 2% to 6% slower
    a, b = (kind.b, kind.a) if config.swap else (kind.a, kind.b)
    try:
        traits = traits_of(config, a, b, gpu.block_shared_bytes, kind.groups, kind.unfolding)
    except UnfitConfig:
        return None
    spills = _would_spill(traits, kind.matrices, gpu)
    return None if spills else Candidate(kind, config, traits, gpu)


def _fitting(kind: Workload, configs: Iterable[GemmConfig], gpu: Gpu) -> list[Candidate]:
    return [found for config in configs if (found := _candidate(kind, config, gpu))]


@lru_cache(maxsize=1024)
def _menus(kind: Workload, gpu: Gpu) -> tuple[list[Candidate], list[Candidate]]:
    """The candidates that take all of K, and those that split-K starts from."""
    thin = thin_configs(kind.m, True) + thin_configs(kind.n, False)
    whole = [*MENU, *SWAPPED_MENU * kind.may_swap, *thin]
    dense = (*DENSE_MENU * kind.is_dense, *SMALL_MENU * kind.is_bare)
    whole += [config for config in dense if kind.may_swap or not config.swap]
    whole += FURTHER_MENU * bool(kind.a.math.is_float8 or kind.groups)
    whole += (*CONV_MENU, *SWAPPED_CONV_MENU * kind.may_swap) if kind.unfolding else ()
    splittable = *(FILTER_MENU if kind.unfolding is Unfolding.OF_K else SPLIT_MENU), *thin
    return _fitting(kind, whole, gpu), _fitting(kind, splittable, gpu)


def _kind_of(workload: Workload) -> Workload:
    """Without its sizes, apart from which thin tiles they allow."""
    m, n = (min(-(-size // 8) * 8, _THIN + 1) for size in (workload.m, workload.n))
    return workload._replace(batches=1, m=m, n=n, k=1)


@lru_cache(maxsize=8192)
def _split(config: GemmConfig, splits: int, mode: Any) -> GemmConfig:
    return replace(config, split_k=splits, split_mode=mode)


def _splits(workload: Workload, whole: Candidate, gpu: Gpu) -> Iterator[GemmConfig]:
    """Those that leave each block a few steps, and that run in one wave, or a filter's in two."""
    config, traits, tiles = whole.config, whole.traits, whole.clusters(workload)
    if tiles > gpu.multiprocessors:
        return
    allowed = min(workload.steps // _FEWEST_STEPS, MAX_SPLITS)
    most = min(gpu.multiprocessors // tiles, allowed)
    in_two_waves = min(2 * gpu.multiprocessors // tiles, allowed)
    counts = {most, most // 2, in_two_waves * (workload.unfolding is Unfolding.OF_K)}
    for splits in sorted(counts - {0, 1}):
        yield _split(config, splits, "parallel")
    for splits in (2, 3, 4, 6, MAX_CLUSTER_SPLITS):
        if splits <= most and tiles <= gpu.resident_clusters(splits) and traits.math_warps == 4:
            yield _split(config, splits, "cluster")


def _on_hopper(workload: Workload, gpu: Gpu, split_k: int | None) -> list[Candidate]:
    kind = _kind_of(workload)
    whole, splittable = _menus(kind, gpu)
    if split_k is None:
        splits = [split for x in splittable for split in _splits(workload, x, gpu)]
        return whole + _fitting(kind, splits, gpu)
    fits_a_cluster = split_k <= MAX_CLUSTER_SPLITS and gpu.resident_clusters(split_k) > 0
    modes = ("parallel", "cluster")[: 1 + fits_a_cluster]
    splits = [_split(x.config, split_k, mode) for x in splittable for mode in modes]
    return _fitting(kind, splits, gpu) if split_k > 1 else whole


def _has_wgmma(workload: Workload, gpu: Gpu) -> bool:
    return gpu.capability == 90 and workload.a.math.has_wgmma


def candidates(
    workload: Workload, gpu: Gpu, split_k: int | None = None, is_portable: bool = False
) -> list[GemmConfig]:
    """The configs that can serve `workload`."""
    if _has_wgmma(workload, gpu) and not is_portable:
        return [x.config for x in _on_hopper(workload, gpu, split_k)]
    splits = {1, _portable(workload, gpu, split_k).split_k}
    found = [_split(config, count, "parallel") for config in PORTABLE_MENU for count in splits]
    return [x.config for x in _fitting(_kind_of(workload), found, gpu)]


def _portable(workload: Workload, gpu: Gpu, split_k: int | None) -> GemmConfig:
    """The largest tile that gives every SM one, or else the smallest, with K split."""
    for candidate in _fitting(_kind_of(workload), PORTABLE_MENU, gpu):
        if candidate.traits.stages > 2:
            chosen, tiles = candidate.config, candidate.clusters(workload)
            is_filled = max(workload.m, 33) > chosen.tile_m // 2
            is_filled &= max(workload.n, 32) > chosen.tile_n // 2
            if is_filled and (tiles >= gpu.multiprocessors or workload.unfolding is Unfolding.OF_K):
                break
    splits = min(2 * gpu.multiprocessors // tiles, workload.steps // _FEWEST_STEPS, MAX_SPLITS)
    may_split = tiles < gpu.multiprocessors and not workload.groups
    return _split(chosen, split_k or max(1, splits * may_split), "parallel")


@lru_cache(maxsize=4096)
def best(workload: Workload, gpu: Gpu, split_k: int | None, is_portable: bool) -> GemmConfig:
    if is_portable or not _has_wgmma(workload, gpu):
        return _portable(workload, gpu, split_k)
    left_out = _UNLESS_SMALL if workload.is_small else _ONLY_IF_SMALL
    found = [x for x in _on_hopper(workload, gpu, split_k) if x.config not in left_out]
    steps, memory = workload.steps, workload.memory
    return min(found, key=lambda x: x.microseconds(workload, steps, memory)).config


def choose(
    problems: Sequence[GemmProblem], gpu: Gpu, split_k: int | None, lists_all: bool = False
) -> list[GemmConfig]:
    """The best config, or with `lists_all`, those for larger and smaller GEMMs too."""
    # A column-major result is stored fastest as the rows of the transposed GEMM.
    first = next((output for output in problems[0].outputs if isinstance(output, Matrix)), None)
    flips = bool(first and first.strides[2] == 1 and first.strides[3] > 1 and problems[0].can_swap)
    workload = _workload([problem.swapped() if flips else problem for problem in problems])
    is_portable = not window.by_tma if (window := problems[0].window) else settings.portable()
    if lists_all:  # the number of splits is not compiled in
        counts = [split_k] if split_k else [1, 2]
        configs = [x for count in counts for x in candidates(workload, gpu, count, is_portable)]
    else:
        configs = [best(workload, gpu, split_k, is_portable)]
    return [replace(config, swap=not config.swap) for config in configs] if flips else configs
