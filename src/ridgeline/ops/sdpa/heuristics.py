"""Picks each kernel's config, and divides its work. `benchmarks/sweep_attention.py` tunes it."""

from functools import partial
from typing import NamedTuple

from ... import settings
from ...system import cuda
from .config import Config, Head, Work

_MOST_PACKED = 16
_MOST_PARTS = 64
_FUSED_FROM = 24  # tokens for each of a head's columns
# Stages of the rows, the columns and the values, the best first.
_STAGES = ((2, 4, 4), (2, 3, 3), (2, 3, 2), (2, 2, 2), (1, 4, 4), (1, 3, 3), (1, 3, 2), (1, 2, 2))


class Problem(NamedTuple):
    gpu: cuda.Gpu
    head: Head
    items: int
    tokens: int
    keys: int
    key_heads: int
    group: int  # the query heads for each key head
    sequences: int | None  # if they are packed
    before: int  # the keys that a query sees on either side of its own position
    after: int
    has_ranges: bool

    @property
    def is_hopper(self) -> bool:
        """TMA cannot describe an empty array."""
        return _has_wgmma(self.gpu) and 0 not in (self.items, self.tokens, self.keys)

    def span(self, length: int) -> int:
        """The most columns that a row sees, if the sequences are alike and have so many in all."""
        return min(length // (self.sequences or 1), self.before + self.after + 1)


def _has_wgmma(gpu: cuda.Gpu) -> bool:
    return gpu.capability == 90 and not settings.portable()


def beats_framework(device_ordinal: int, tokens: int) -> bool:
    """For a call that needs no mask. With one query, cuDNN is a few percent ahead."""
    return tokens > 1 and _has_wgmma(cuda.gpu(device_ordinal))


def tiles_of(problem: Problem, config: Config, has_key_start: bool) -> int:
    """Of an item, or of all packed sequences, as schedule.cuh counts them."""
    length = problem.keys if config.work.of_keys else problem.tokens
    tile, spare = config.rows // config.pack, config.work.of_keys and has_key_start
    if problem.sequences is None:
        return -(-length // tile) + spare
    return length // tile + (problem.sequences + 1) * (1 + spare)


def jobs_of(problem: Problem, config: Config, has_key_start: bool = False) -> int:
    """For each part."""
    packs = 1 if config.work.of_keys else -(-problem.group // config.pack)
    return problem.items * problem.key_heads * packs * tiles_of(problem, config, has_key_start)


def fitted(problem: Problem, config: Config) -> Config:
    """With the most stages that fit, or on other GPUs the most columns."""
    if config.is_hopper:
        alike = (x for x in _STAGES if x[1] == x[2] or not config.work.of_keys)
        choices = [config._replace(stages=stages) for stages in alike]
    else:
        shapes = ((rows, n) for rows in (config.rows, 64) for n in (config.columns, 32, 16))
        choices = [config._replace(rows=rows, columns=n) for rows, n in shapes]
        choices = [x for x in choices if x.columns > 16 or x.work is not Work.FUSED]
    room = problem.gpu.block_shared_bytes
    return next(x for x in choices if x.shared_bytes(problem.head) <= room)


def _pack(problem: Problem) -> int:
    return min(problem.group & -problem.group, _MOST_PACKED)


def forward(problem: Problem) -> Config:
    """More warpgroups hide more of each other's latencies, so a tile has all that fit."""
    head, new = problem.head, partial(Config, Work.FORWARD, problem.is_hopper, pack=_pack(problem))
    if not problem.is_hopper and head.widest <= 128:
        config = new(128, 96 if head.widest <= 64 else 64, warp_rows=32, blocks_per_sm=2)
    elif not problem.is_hopper:
        config = new(128, 64)
    elif head.widest <= 64:
        config = new(256, 64)
    elif head.widest <= 128:
        config = new(192, 80, turns=True)
    elif head.widest <= 192:
        config = new(128, 128 if head.value_width <= 128 else 96, turns=True)
    else:
        config = new(128, 80, turns=True)
    is_thin = problem.tokens * problem.group <= 64
    is_small = 2 * jobs_of(problem, config) < problem.gpu.multiprocessors
    if problem.sequences is None and (is_thin or (is_small and problem.span(problem.keys) > 1024)):
        pack = min(1 << (problem.group - 1).bit_length(), _MOST_PACKED)
        columns = 128 if problem.is_hopper and head.widest <= 128 else 64
        config = new(64, columns, pack=pack, splits=True, prefetched=int(problem.is_hopper))
    return fitted(problem, config)


def forward_parts(problem: Problem, config: Config) -> int:
    """Split-KV: the parts of the keys that leave the fewest steps to the busiest SM."""
    if not config.splits:
        return 1
    jobs, steps = jobs_of(problem, config), -(-problem.span(problem.keys) // config.columns)

    def cost(parts: int) -> float:
        waves = -(-jobs * parts // problem.gpu.multiprocessors)
        return waves * (-(-steps // parts) + 0.5) + 2 * (parts > 1)

    return min(range(1, max(1, min(steps, _MOST_PARTS)) + 1), key=cost)


def of_queries(problem: Problem) -> Config:
    head, new = problem.head, partial(Config, Work.QUERIES, problem.is_hopper, pack=_pack(problem))
    if problem.is_hopper and head.widest <= 64:
        config = new(256, 48)
    elif problem.is_hopper:
        config = new(
            128, 128 if head.widest <= 128 else 64 if head.widest <= 192 else 48, turns=True
        )
    elif head.widest <= 128:
        config = new(128, 64 if head.widest <= 64 else 32, warp_rows=32, blocks_per_sm=2)
    else:
        config = new(128, 32)
    return fitted(problem, config)


def _fuses(problem: Problem) -> bool:
    """Whether five products and sums in any order beat seven that repeat, by 5% or more."""
    width, value_width = problem.head[:2]
    length = min(problem.span(problem.keys), problem.span(problem.tokens))
    return width == value_width in (64, 128) and length >= _FUSED_FROM * width


def of_keys(problem: Problem, repeats: bool) -> Config:
    head, work = problem.head, Work.FUSED if not repeats and _fuses(problem) else Work.KEYS
    new = partial(Config, work, problem.is_hopper)
    if sum(head.summed) > (320 if problem.is_hopper else 256):
        config = new(64, 64, roles=True)
    elif sum(head.summed) > 256:
        config = new(128, 48, turns=True)
    elif not problem.is_hopper:
        config = new(128, 32, warp_rows=32, blocks_per_sm=2) if head.widest <= 64 else new(128, 64)
    elif work is Work.FUSED:
        config = new(128, 8192 // head.width)
    elif problem.before + problem.after < 512:
        config = new(128, 64)
    else:
        config = new(192 if head.widest <= 64 else 128, 64, turns=True)
    return fitted(problem, config)


def group_parts(problem: Problem, config: Config) -> int:
    """One job sums over a whole group, unless SMs would idle or L2 would lose the queries."""
    jobs, span = jobs_of(problem, config), problem.span(problem.tokens)
    most = 2**20 // problem.head.width if config.work is Work.FUSED else 2**14
    for parts in range(1, problem.group):
        is_enough = jobs * parts >= 1.75 * problem.gpu.multiprocessors
        if problem.group % parts == 0 and is_enough and span * problem.group <= most * parts:
            return parts
    return problem.group


def is_uneven(problem: Problem, config: Config) -> bool:
    """Whether the jobs differ in length, so that blocks had better draw them from a counter."""
    is_level = problem.after >= problem.keys or problem.tokens <= config.rows // config.pack
    is_narrow = problem.before + problem.after < 2 * config.columns
    return (problem.has_ranges or not is_level) and not is_narrow
