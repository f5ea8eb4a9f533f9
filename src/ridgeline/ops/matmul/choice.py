"""Picks a config. It is a pure function of the problem and the GPU: nothing is timed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from ... import settings
from ...fusion.source import instructions
from ...system import Device, cuda
from ...system.cuda import Gpu
from .config import MAX_CLUSTER_SPLITS, MAX_SPLITS, GemmConfig
from .estimate import Problem, microseconds, resident_clusters
from .job import Job, Matrix
from .repack import side_of
from .skeleton import Misfit, Side, Skeleton, skeleton_of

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
SPLIT_MENU = (
    _tile(128, 256, 2),
    _tile(128, 128, 4),
    _tile(64, 256, 2),
    _tile(64, 128, 2),
    _tile(64, 64, 4),
)
# Largest first.
PORTABLE_MENU = tuple(
    GemmConfig(kind="portable", tile_m=m, tile_n=n, split_mode="parallel")
    for m, n in ((128, 256), (128, 128), (64, 128), (64, 64))
)


def is_tuned_for(device: Device) -> bool:
    """Where it is not, code that has the choice multiplies by the framework's own product."""
    is_hopper = device.type == "cuda" and cuda.gpu(device.ordinal).capability == 90
    return is_hopper and not settings.portable()


def thin_configs(rows: int, swap: bool) -> list[GemmConfig]:
    """For a few rows, which become wgmma's N. The job is then to stream the other factor."""
    widths = [width for width in (8, 16, _THIN) if width >= rows][:2]
    return [
        _tile(m, width, 1, swap=swap, stages=stages)
        for width in widths
        for m, stages in ((64, 8), (128, None))
    ]


def problem_of(job: Job) -> Problem:
    read = [x for x in job.inputs if isinstance(x, Matrix) and all(x.strides[2:])]
    stored = (x for x in job.outputs if isinstance(x, Matrix))
    factors = (*job.left, *job.right)
    return Problem(
        job.batches,
        job.shape[2],
        job.shape[3],
        job.k,
        side_of(job.left),
        side_of(job.right),
        instructions(job.graph),
        len([*read, *job.outputs]),
        # A factor that is repacked gets whole lines.
        not any(max(x.strides[2:]) % 64 > 0 and max(x.strides[2:]) % 8 == 0 for x in factors),
        not read and all(x.element_bytes == 2 and x.has_vectors and x.suits_tma for x in stored),
    )


@cache
def _fitted(config: GemmConfig, a: Side, b: Side, shared_bytes: int) -> Skeleton | None:
    try:
        return skeleton_of(config, *((b, a) if config.swap else (a, b)), shared_bytes)
    except Misfit:
        return None


def _skeleton(problem: Problem, config: GemmConfig, gpu: Gpu) -> Skeleton | None:
    skeleton = _fitted(config, problem.a, problem.b, gpu.block_shared_bytes)
    # Beside more than 128 accumulators, the matrices of such an epilogue would spill.
    return None if skeleton and skeleton.accumulators > 128 and problem.matrices > 2 else skeleton


@cache
def _split(config: GemmConfig, splits: int, mode: Any) -> GemmConfig:
    return replace(config, split_k=splits, split_mode=mode)


def _splits(problem: Problem, config: GemmConfig, gpu: Gpu) -> Iterator[GemmConfig]:
    """Those that leave each block a few steps, and that run in one wave."""
    if not (skeleton := _skeleton(problem, config, gpu)):
        return
    tiles = (problem.swapped() if config.swap else problem).clusters(skeleton)
    most = min(gpu.multiprocessors // tiles, problem.steps // _FEWEST_STEPS, MAX_SPLITS)
    for splits in sorted({most, most // 2} - {0, 1}):
        yield _split(config, splits, "parallel")
    for splits in (2, 3, 4, 6, MAX_CLUSTER_SPLITS):
        if splits <= most and tiles <= resident_clusters(gpu, splits) and skeleton.math_warps == 4:
            yield _split(config, splits, "cluster")


def candidates(
    problem: Problem, gpu: Gpu, split_k: int | None = None, is_portable: bool = False
) -> list[GemmConfig]:
    """The configs that can serve `problem`."""
    if is_portable or gpu.capability != 90:
        splits = {1, _portable(problem, gpu, split_k).split_k}
        found = [replace(config, split_k=count) for config in PORTABLE_MENU for count in splits]
        return [config for config in found if _skeleton(problem, config, gpu)]
    thin = thin_configs(problem.m, True) + thin_configs(problem.n, False)
    if split_k and split_k > 1:
        modes = ("parallel", "cluster")[: 1 + (split_k <= MAX_CLUSTER_SPLITS)]
        found = [_split(x, split_k, mode) for x in (*SPLIT_MENU, *thin) for mode in modes]
    else:
        found = [*MENU, *SWAPPED_MENU * problem.may_swap, *thin]
    if split_k is None:
        found += [split for x in (*SPLIT_MENU, *thin) for split in _splits(problem, x, gpu)]
    return [config for config in found if _skeleton(problem, config, gpu)]


def _portable(problem: Problem, gpu: Gpu, split_k: int | None) -> GemmConfig:
    """The largest tile that gives every SM one, or else the smallest, with K split."""
    for config in PORTABLE_MENU:
        skeleton = _skeleton(problem, config, gpu)
        if skeleton and skeleton.stages > 2:
            chosen, tiles = config, problem.clusters(skeleton)
            if tiles >= gpu.multiprocessors and problem.m > config.tile_m // 2:
                break
    splits = min(2 * gpu.multiprocessors // tiles, problem.steps // _FEWEST_STEPS, MAX_SPLITS)
    return replace(chosen, split_k=split_k or max(1, splits * (tiles < gpu.multiprocessors)))


@lru_cache(maxsize=4096)
def best(problem: Problem, gpu: Gpu, split_k: int | None, is_portable: bool) -> GemmConfig:
    if is_portable or gpu.capability != 90:
        return _portable(problem, gpu, split_k)

    def estimate(config: GemmConfig) -> float:
        seen = problem.swapped() if config.swap else problem
        skeleton = _skeleton(problem, config, gpu)
        return microseconds(seen, config, skeleton, gpu) if skeleton else math.inf

    return min(candidates(problem, gpu, split_k), key=estimate)


def _of_any_size(
    problem: Problem, gpu: Gpu, split_k: int | None, is_portable: bool
) -> list[GemmConfig]:
    """A config for each kernel that `best` could pick. The number of splits is not compiled in."""
    counts = [split_k] if split_k else [1, 2]
    return [config for count in counts for config in candidates(problem, gpu, count, is_portable)]


def choose(job: Job, gpu: Gpu, split_k: int | None, lists_all: bool = False) -> list[GemmConfig]:
    """The best config, or with `lists_all`, those for larger and smaller products too."""
    # A column-major result is stored fastest as the rows of the transposed product.
    first = next((output for output in job.outputs if isinstance(output, Matrix)), None)
    flips = bool(first and first.strides[2] == 1 and first.strides[3] > 1)
    given = problem_of(job.swapped() if flips else job), gpu, split_k, settings.portable()
    configs = _of_any_size(*given) if lists_all else [best(*given)]
    return [replace(config, swap=not config.swap) for config in configs] if flips else configs
