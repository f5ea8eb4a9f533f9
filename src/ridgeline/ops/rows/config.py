"""How rows are spread over a GPU's threads. Pure functions; skeleton.cuh explains the fields.

No choice depends on the number of rows, so a new batch size never compiles and a row's result
does not depend on its batch. The thresholds come from benchmarks/sweep_rows.py on an H100.
"""

from dataclasses import asdict, dataclass

_SM_REGISTERS = 65536
_SMALLEST_BLOCK = 128
_PORTABLE_CLUSTER = 8


@dataclass(frozen=True)
class RowConfig:
    vec: int
    vecs: int
    threads: int
    rows: int = 1
    cluster: int = 1
    streams: bool = False
    holds_weight: bool = False  # loads it with the row, so that nothing waits after the reduction
    blocks_per_sm: int = 1  # caps the registers, so that this many blocks fit

    @property
    def span(self) -> int:
        return self.vec * self.vecs * self.threads * self.cluster

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in asdict(self).items()}


def _power_of_two_from(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


def _team(width: int, vec: int, most_vecs: int) -> tuple[int, int]:
    """Vectors a thread, and threads, to hold a row. Spans come in 2 and 3 times a power of two."""
    vectors = max(1, -(-width // vec))
    threads = _power_of_two_from(-(-vectors // most_vecs))
    vecs = -(-vectors // threads)
    return vecs if vecs <= 4 else _power_of_two_from(vecs), threads


def _held(
    vec: int, vecs: int, team: int, cluster: int, registers: int, holds_weight: bool
) -> RowConfig:
    threads = team // cluster
    rows = max(1, _SMALLEST_BLOCK // threads)
    blocks = _SM_REGISTERS // registers // (threads * rows)
    return RowConfig(vec, vecs, threads, rows, cluster, False, holds_weight, blocks)


def _streaming(vec: int, most_blocks: int) -> RowConfig:
    return RowConfig(vec, 2, 512, cluster=most_blocks, streams=True)


def forward_config(width: int, vec: int, has_clusters: bool) -> RowConfig:
    """For one reduction over one operand."""
    most_blocks = _PORTABLE_CLUSTER if has_clusters else 1
    vecs, team = _team(width, vec, 2 if vec > 1 else 4)
    if team <= 512:
        return _held(vec, vecs, team, 1, registers=64, holds_weight=True)
    vecs, team = _team(width, vec, 4 if vec > 1 else 16)
    if team > 1024 * most_blocks:
        return _streaming(vec, most_blocks)
    # Small blocks, so that an SM always has some that load while others reduce or store.
    cluster = max(1, min(team // 256, most_blocks))
    return _held(vec, vecs, team, cluster, registers=64, holds_weight=vec > 1)


def backward_config(width: int, vec: int, has_clusters: bool, is_heavy: bool) -> RowConfig:
    """For two operands and a sum over the rows. `is_heavy`: a second sum, or a wider operand."""
    most_blocks = _PORTABLE_CLUSTER if has_clusters else 1
    vecs, team = _team(width, vec, 2 if vec > 1 else 4)
    if team <= 256:
        return _held(vec, vecs, team, 1, registers=128 if is_heavy else 80, holds_weight=False)
    vecs, team = _team(width, vec, 8 if vec == 1 else 2 if is_heavy else 4)
    if team > 512 * most_blocks:
        return _streaming(vec, most_blocks)
    return _held(vec, vecs, team, max(1, team // 512), registers=128, holds_weight=False)


def tile_config(width: int | None, vec: int) -> RowConfig:
    """For ops with no reduction. No width stands for one row of any length."""
    vecs = 1 if vec > 1 else 4
    threads = (
        _SMALLEST_BLOCK
        if width is None
        else min(_SMALLEST_BLOCK, _power_of_two_from(-(-width // (vec * vecs))))
    )
    return RowConfig(vec, vecs, threads, _SMALLEST_BLOCK // threads)
