"""What an attention kernel is compiled for."""

from enum import Enum
from typing import NamedTuple


class Work(Enum):
    """Its value is the kernel's name."""

    FORWARD = "attention"
    QUERIES = "attention_dq"
    KEYS = "attention_dkv"
    FUSED = "attention_backward"  # the keys' work, which also adds to the queries' gradient

    @property
    def of_keys(self) -> bool:
        return self in (Work.KEYS, Work.FUSED)


class Head(NamedTuple):
    width: int
    value_width: int
    softcap: bool = False
    prescales: bool = False

    @property
    def summed(self) -> tuple[int, ...]:
        """The columns that the registers hold for each width."""
        return tuple(-(-width // 32) * 32 for width in self[:2])

    @property
    def widest(self) -> int:
        return max(self.width, self.value_width)


class Config(NamedTuple):
    """A job's `rows` stay on the SM while it takes a step for each tile of `columns`."""

    work: Work
    is_hopper: bool
    rows: int
    columns: int
    pack: int = 1  # the query heads in a tile of rows
    splits: bool = False  # whether the forward can leave partial results
    roles: bool = False  # whether different warps make the keys' gradient and the values'
    # On Hopper: the stages of the rows, of the columns, and in a tile of queries of the values.
    stages: tuple[int, int, int] = (1, 2, 2)
    turns: bool = False  # whether the warpgroups take turns, which keeps them out of step
    prefetched: int = 0  # the steps that are sent for before the kernel before has ended
    warp_rows: int = 16  # on other GPUs
    blocks_per_sm: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.rows // self.warp_rows * (1 + self.roles) + 128 * self.is_hopper

    def shared_bytes(self, head: Head) -> int:
        """The sources check it against their own layouts."""
        of_k, of_v = (128 * -(-width // 64) for width in head[:2])
        row_stages, stages, value_stages = self.stages
        size = self.rows * row_stages * (of_k + of_v * (self.work is not Work.FORWARD))
        size += self.columns * (stages * of_k + value_stages * of_v)
        size += self.columns * 8 * stages * self.work.of_keys
        if self.work is Work.FUSED:  # the logits' gradients, and on Hopper the staged shares
            size += 4 * self.rows * self.columns + 2**15 if self.is_hopper else 128 * self.rows
        if self.is_hopper:  # the weights that change hands, and the barriers and jobs
            size += 8 * self.rows * self.columns * self.roles + 640
        return -(-size // 1024) * 1024
