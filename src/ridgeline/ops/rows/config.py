"""How rows are spread over a GPU's threads. Pure functions; skeleton.cuh explains the fields.

No choice depends on the number of rows, so a new batch size never compiles and a row's result
does not depend on its batch. The thresholds come from benchmarks/sweep_rows.py on an H100.
"""

from dataclasses import asdict, dataclass

_SM_THREADS = 1024  # what every supported GPU holds at 64 registers a thread
_PORTABLE_CLUSTER = 8


@dataclass(frozen=True)
class RowConfig:
    vec: int
    vecs: int
    threads: int
    rows: int = 1
    cluster: int = 1
    streams: bool = False
    holds_weight: bool = False
    blocks_per_sm: int = 1  # caps the registers, so that this many blocks fit

    @property
    def span(self) -> int:
        return self.vec * self.vecs * self.threads * self.cluster

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in asdict(self).items()}


def _power_of_two_from(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


def _spread(width: int, vec: int, most_vecs: int, most_threads: int) -> tuple[int, int, int]:
    """Vectors a thread, threads a block, and blocks, for a row that is held in registers."""
    vectors = max(1, -(-width // vec))
    team = _power_of_two_from(-(-vectors // most_vecs))
    vecs = -(-vectors // team)
    if vecs > 4:
        vecs = _power_of_two_from(vecs)
    return vecs, min(team, most_threads), max(1, team // most_threads)


def _streaming(vec: int, has_clusters: bool) -> RowConfig:
    return RowConfig(vec, 2, 512, cluster=_PORTABLE_CLUSTER if has_clusters else 1, streams=True)


def forward_config(width: int, vec: int, has_clusters: bool) -> RowConfig:
    """For one reduction over one operand."""
    most_vecs = 4 if vec > 1 else 16
    vecs, threads, cluster = _spread(width, vec, most_vecs, 512 if has_clusters else 1024)
    if cluster == 2 * _PORTABLE_CLUSTER:
        threads, cluster = 2 * threads, _PORTABLE_CLUSTER
    if cluster > (_PORTABLE_CLUSTER if has_clusters else 1):
        return _streaming(vec, has_clusters)
    rows = max(1, 128 // threads)
    return RowConfig(
        vec, vecs, threads, rows, cluster, blocks_per_sm=_SM_THREADS // (threads * rows)
    )


def backward_config(width: int, vec: int, has_clusters: bool) -> RowConfig:
    """For two operands and up to two sums over the rows, all in registers."""
    vecs, threads, cluster = _spread(width, vec, 2 if vec > 1 else 8, 512)
    if cluster > (_PORTABLE_CLUSTER if has_clusters else 1):
        return _streaming(vec, has_clusters)
    rows = max(1, 256 // threads)
    return RowConfig(vec, vecs, threads, rows, cluster, blocks_per_sm=512 // (threads * rows))


def tile_config(width: int | None, vec: int) -> RowConfig:
    """For ops with no reduction. No width stands for one row of any length."""
    vecs = 1 if vec > 1 else 4
    threads = 128 if width is None else min(128, _power_of_two_from(-(-width // (vec * vecs))))
    return RowConfig(vec, vecs, threads, 128 // threads)
