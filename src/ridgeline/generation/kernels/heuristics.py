"""Picks each kernel's config. `benchmarks/sweep_decoding.py` times the alternatives."""

from typing import NamedTuple

from ...system.cuda import Gpu

THREADS, _WARPS = 256, 8
_MOST_RESIDENT = 8192  # elements that a block normalises for itself
_MOST_PARTS, _FEWEST_STEPS = 8, 4
_MOST_SPLITS = 64
HEADS_A_BLOCK, _KEYS_A_TILE = 8, 16
WIDEST_HEAD = 256
_DRIVERS_BYTES, _STATIC_BYTES = 1024, 256  # of each block's shared memory


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _padded(tokens: int) -> int:
    return 1 << (tokens - 1).bit_length()


def most_tokens(gpu: Gpu | None, has_adapter: bool = False) -> int:
    """With more, the framework's GEMM is faster, or the stages do not fit."""
    return 64 if has_adapter and (gpu is None or gpu.block_shared_bytes >= 160 * 1024) else 32


def can_be_resident(tokens: int, width: int) -> bool:
    return tokens <= _WARPS and _padded(tokens) * width <= _MOST_RESIDENT


class Product(NamedTuple):
    """The constants of project.cuh, and how its work is cut."""

    tokens: int
    row_warps: int
    slice: int
    is_resident: bool
    blocks_per_sm: int  # of this kernel and the next ones, which load their weights meanwhile
    stages: int = 2
    parts: int = 1
    most_blocks: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.row_warps

    @property
    def columns(self) -> int:
        return self.slice * _WARPS // self.row_warps

    def blocks(self, jobs: int) -> int:
        return ceil_div(jobs, ceil_div(jobs, self.most_blocks))

    def shared_bytes(self, width: int) -> int:
        lines = self.stages * (self.rows + self.tokens * (not self.is_resident))
        lines += self.tokens * ceil_div(width, self.columns) * self.is_resident
        sums = _WARPS // self.row_warps * self.tokens * (self.rows + 4)
        return 2 * lines * self.columns + 4 * sums


def product(
    gpu: Gpu, tokens: int, width: int, rows: int, is_resident: bool, may_split: bool
) -> Product:
    """For weights of so many `rows` in all."""
    tokens, sms = _padded(tokens), gpu.multiprocessors
    # Each tile reads the tokens from L2, so more tokens want taller tiles, if those fill the SMs.
    row_warps = min(max(1, tokens // 8), 4)
    while not may_split and row_warps > 1 + (tokens > 16) and rows < 11 * row_warps * sms:
        row_warps //= 2
    # A short row should not end in a step that is half empty.
    is_ragged = row_warps == 1 and width < 2048 and 0 < width % 512 <= 256
    slice = 32 if is_ragged or tokens > 8 * row_warps else 64
    config = Product(
        tokens, row_warps, slice, is_resident, 3 if tokens <= 2 else 2 if tokens <= 32 else 1
    )
    room = (gpu.block_shared_bytes + _DRIVERS_BYTES) // config.blocks_per_sm - _DRIVERS_BYTES
    if gpu.block_shared_bytes < 200 * 1024:  # too little to share
        room = min(gpu.block_shared_bytes, 128 * 1024)
    room -= _STATIC_BYTES * is_resident
    while (deeper := config._replace(stages=config.stages + 1)).shared_bytes(width) <= room:
        config = deeper
    parts = min(sms // ceil_div(rows, config.rows), width // config.columns // _FEWEST_STEPS)
    parts = max(1, min(parts, _MOST_PARTS) * (may_split and row_warps > 1))
    # Where a block often stops to finish a job, a second one on its SM goes on loading.
    is_paired = 16 <= tokens <= 32 or (width <= 2048 and tokens <= 2)
    return config._replace(parts=parts, most_blocks=sms * (1 + is_paired))


class Attention(NamedTuple):
    """The constants of attend.cuh, and its most splits."""

    width: int
    warps: int
    stages: int
    splits: int
    alone_rounds: int = 3

    @property
    def shared_bytes(self) -> int:
        line, rows = 2 * (16 * ceil_div(self.width, 16) + 8), HEADS_A_BLOCK + 2
        stages = self.warps * self.stages * 2 * _KEYS_A_TILE * line
        return stages + rows * line + 4 * ((rows + 4) * self.width + 2 * HEADS_A_BLOCK)


def attention(gpu: Gpu, width: int, teams: int) -> Attention:
    """A team of heads is what one block takes."""
    splits = max(1, min(gpu.multiprocessors // teams, _MOST_SPLITS))
    for warps in (8, 4, 2)[(teams > 3 * gpu.multiprocessors) :]:
        config = Attention(width, warps, 2, splits)
        if config.shared_bytes <= min(gpu.block_shared_bytes, 160 * 1024):
            break
    return config
