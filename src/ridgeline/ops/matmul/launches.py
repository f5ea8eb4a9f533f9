"""Records the launches of a job on a GPU."""

import math
from typing import Any, Literal

from ...arrays.plan import Extents, Layout, Plan
from ...errors import ArgumentValueError
from ...fusion.graph import extract
from ...system import cuda
from . import reduce
from .arithmetic import BYTES
from .config import GemmConfig
from .estimate import resident_clusters
from .job import Job, Matrix, Reduction
from .repack import readable, sides_of
from .signature import Reader, Writer, gemm_kernel
from .skeleton import Misfit, Skeleton, pointwise_skeleton, skeleton_of

_MOST_JOBS = 2**31 - 2**16
_REDUCERS: dict[str, Literal["Sum", "Max", "Min"]] = {
    "sum": "Sum",
    "mean": "Sum",
    "max": "Max",
    "min": "Min",
}


def _reader(operand: Any) -> Reader | None:
    if not isinstance(operand, Matrix):
        return None
    size, by_row, by_column = operand.element_bytes, *map(bool, operand.strides[2:])
    widths = [2, 8][: 1 + (size == 2)] if by_row and by_column else []
    fitting = (n for n in widths if operand.shape[3] % n == 0 and operand.has_lines(n * size))
    return Reader(operand.array.dtype, by_row, by_column, max(fitting, default=1))


def _writer(output: Matrix | Reduction, skeleton: Skeleton, real: str) -> Writer:
    if isinstance(output, Reduction):
        return Writer(real, _REDUCERS[output.operation], output.over_rows, output.over_columns)
    dtype, size = output.array.dtype, output.element_bytes
    has_tma, flipped = skeleton.source == "hopper", output.transposed()
    # A staged row has at least one vector.
    stages = size > 1 or (dtype in BYTES and skeleton.out_tile[1] // skeleton.warps_n % 16 == 0)
    if stages and output.has_vectors:
        return Writer(dtype, "tma" if has_tma and size < 8 and output.suits_tma else "vectors")
    if (
        has_tma
        and size == 2
        and flipped.has_vectors
        and flipped.suits_tma
        and skeleton.out_tile[1] % 16 == 0
    ):
        return Writer(dtype, "tma transposed")
    return Writer(dtype, "lines" if stages and output.has_lines(size) else "elements")


def _clusters(job: Job, skeleton: Skeleton) -> int:
    return skeleton.clusters(job.batches, *job.shape[2:])


def _launch(
    plan: Plan, job: Job, skeleton: Skeleton, blocks: int, splits: int, band: int, *workspace: Any
) -> None:
    if _clusters(job, skeleton) * splits > _MOST_JOBS:
        raise ArgumentValueError(f"gemm: expected at most {_MOST_JOBS} tiles, got more")
    outputs = [
        reduce.allocate_parts(plan, job, skeleton, x) if isinstance(x, Reduction) else x
        for x in job.outputs
    ]
    writers = tuple(_writer(output, skeleton, job.real) for output in job.outputs)
    kernel = gemm_kernel(skeleton, job.graph, tuple(map(_reader, job.inputs)), writers, job.real)
    down = -(-job.shape[2] // (skeleton.out_tile[0] * skeleton.cluster[0]))
    band = max(1, min(down, band // skeleton.cluster[0]))
    args: list[Any] = [Extents((*job.shape, job.k, splits, band, blocks))]
    scales = (*job.forms[0].scales, *job.forms[1].scales) if job.left else ()
    for arg in (*job.left, *job.right, *scales, *job.inputs, *outputs, *workspace):
        args += arg.args if isinstance(arg, Matrix) else [arg]
    kernel.code.record(plan, *args)
    for output, parts in zip(job.outputs, outputs, strict=True):
        if isinstance(output, Reduction):
            reduce.finish(plan, output, parts)


def launch_pointwise(plan: Plan, job: Job, partials: Matrix | None = None) -> None:
    """The epilogue alone, on the sums of `partials` or on zeros."""
    skeleton = pointwise_skeleton(job.graph.accumulators, partials is not None, job.forms[0].math)
    splits = partials.shape[0] // job.graph.accumulators if partials else 1
    alone = job._replace(left=(), right=())
    workspace = [partials] if partials else []
    _launch(plan, alone, skeleton, _clusters(job, skeleton), splits, 1, *workspace)


def _without_epilogue(job: Job) -> Job:
    graph = extract(job.graph.nodes, (), keep=job.graph.positions("accumulator"))
    return job._replace(graph=graph, inputs=(), outputs=())


def launch_product(plan: Plan, job: Job, config: GemmConfig) -> None:
    gpu = cuda.gpu(plan.device.ordinal)
    if config.kind != "portable" and gpu.capability != 90:
        raise Misfit(f"a {config.kind} kernel needs sm_90, and {gpu.name} is {gpu.architecture}")
    job = job.swapped() if config.swap else job
    a, b = sides_of(job)
    skeleton = skeleton_of(config, a, b, gpu.block_shared_bytes)
    job = job._replace(
        left=tuple(readable(plan, factor, a) for factor in job.left),
        right=tuple(readable(plan, factor, b) for factor in job.right),
    )
    splits = min(config.split_k, -(-job.k // a.math.tile_k))
    mode = config.split_mode if config.split_k > 1 else None
    jobs, size = _clusters(job, skeleton) * splits, math.prod(skeleton.cluster)
    is_persistent = skeleton.source == "hopper" and mode != "cluster"
    blocks = min(jobs, resident_clusters(gpu, size)) * size if is_persistent else jobs
    if mode in (None, "cluster"):
        return _launch(plan, job, skeleton, blocks, splits, config.band)

    m, n = job.shape[2:]
    shape = (splits * job.graph.accumulators, job.batches, m, n + n % 2)
    partials = Matrix.dense(plan.allocate(Layout(shape, a.math.accumulator)), shape)
    if mode == "parallel":
        _launch(plan, _without_epilogue(job), skeleton, blocks, splits, config.band, partials)
        return launch_pointwise(plan, job, partials)
    warps = _clusters(job, skeleton) * skeleton.warps_m * skeleton.warps_n
    arrivals = plan.allocate(Layout((warps,), "int32"))
    return _launch(plan, job, skeleton, blocks, splits, config.band, partials, arrivals)
