"""Records the launches of jobs on a GPU. Several jobs are a list, and share their launches."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from ...arrays.plan import Array, Extents, Layout, Plan
from ...fusion.graph import extract
from ...system import cuda
from . import reduce
from .access import operands_of
from .choice import choose
from .config import GemmConfig
from .estimate import resident_clusters
from .job import Form, Job, Matrix, Reduction
from .refusals import Misfit, Refusal
from .repack import readable, sides_of
from .shapes import Groups
from .signature import gemm_kernel
from .skeleton import PARALLEL, Skeleton, pointwise_skeleton, skeleton_of

_MOST_JOBS = 2**31 - 2**16
_MOST_PROBLEMS, _MOST_ARGUMENT_BYTES = 32, 32764


def _clusters(job: Job, skeleton: Skeleton) -> int:
    return skeleton.clusters(job.batches, job.tiled_rows(skeleton.cluster_rows), job.shape[3])


def _launch(
    plan: Plan,
    jobs: Sequence[Job],
    skeleton: Skeleton,
    blocks: int,
    splits: int,
    band: int,
    partials: Matrix | None = None,
    arrivals: Array | None = None,
) -> None:
    if sum(_clusters(job, skeleton) for job in jobs) * splits > _MOST_JOBS:
        raise Refusal(f"expected at most {_MOST_JOBS} tiles, got more")
    args, unfinished = list[Any](), list[Any]()
    for job in jobs:
        outputs = [
            reduce.allocate_parts(plan, job, skeleton, x) if isinstance(x, Reduction) else x
            for x in job.outputs
        ]
        unfinished += zip(job.outputs, outputs, strict=True)
        arrays = [*job.inputs, *outputs]
        if job.groups is Groups.OF_ROWS:
            arrays = [
                x.first() if isinstance(x, Matrix) and not (x.shape[1] > 1 and x.strides[1]) else x
                for x in arrays
            ]
        down = -(-job.tiled_rows(skeleton.cluster_rows) // skeleton.cluster_rows)
        rows = max(1, min(down, band // skeleton.cluster[0]))
        args.append(Extents((*job.shape, job.k, splits, rows, blocks)))
        scales = (*job.forms[0].scales, *job.forms[1].scales)
        for arg in (
            *job.left,
            *job.right,
            *scales,
            *arrays,
            *filter(None, (partials, arrivals, *job.indices)),
        ):
            args += arg.args if isinstance(arg, Matrix) else [arg]
        args += job.window.fields(job.shape[0], skeleton.cluster_rows) if job.window else ()
    kernel = gemm_kernel(skeleton, jobs[0].graph, operands_of(jobs, skeleton, partials))
    kernel.code.record(plan, *args)
    for output, parts in unfinished:
        if isinstance(output, Reduction):
            reduce.finish(plan, output, parts)


def _launch_pointwise(plan: Plan, job: Job, partials: Matrix | None = None) -> None:
    """The epilogue alone, on the sums of `partials` or on zeros."""
    form, has_groups = Form(job.forms[0].math), job.groups is Groups.OF_ROWS
    alone = job._replace(left=(), right=(), forms=(form, form), window=None)
    alone = alone if has_groups else alone._replace(groups=Groups.NONE, offsets=None)
    skeleton = pointwise_skeleton(job.graph.accumulators, partials is not None, form.math)
    skeleton = skeleton._replace(groups=alone.groups)
    splits = partials.shape[0] // job.graph.accumulators if partials else 1
    _launch(plan, [alone], skeleton, _clusters(job, skeleton), splits, 1, partials)


def without_epilogue(job: Job) -> Job:
    graph = extract(job.graph.nodes, (), keep=job.graph.positions("accumulator"))
    return job._replace(graph=graph, inputs=(), outputs=(), scatter=None, scattered=())


def _launch_product(plan: Plan, jobs: Sequence[Job], config: GemmConfig) -> None:
    gpu = cuda.gpu(plan.device.ordinal)
    if config.kind != "portable" and gpu.capability != 90:
        raise Misfit(f"a {config.kind} kernel needs sm_90, and {gpu.name} is {gpu.architecture}")
    if config.swap and not jobs[0].can_swap:
        beside = "for this gradient" if jobs[0].window else "beside a scatter or groups of rows"
        raise Misfit(f"swap: expected False {beside}, got True")
    jobs = [job.swapped() if config.swap else job for job in jobs]
    a, b = sides_of(jobs)
    skeleton = skeleton_of(config, a, b, gpu.block_shared_bytes, jobs[0].groups, jobs[0].unfolding)
    jobs = [
        job._replace(
            left=tuple(readable(plan, factor, a) for factor in job.left),
            right=tuple(readable(plan, factor, b) for factor in job.right),
        )
        for job in jobs
    ]
    skeleton = skeleton._replace(split=PARALLEL) if jobs[0].then else skeleton
    splits = min(config.split_k, -(-jobs[0].k // a.math.tile_k))
    launch_in_parts(plan, jobs, skeleton, splits, config.band)


def _partials_for(then: Job, partials: Matrix, pitch: int) -> Matrix:
    """A filter's gradient has a row for each tap, which is a run of the product's columns."""
    rows, columns = then.shape[2:]
    strides = partials.strides[0], rows * pitch, pitch, 1
    return Matrix(partials.array, (partials.shape[0], then.batches, rows, columns), strides)


def launch_in_parts(
    plan: Plan, jobs: Sequence[Job], skeleton: Skeleton, splits: int, band: int
) -> None:
    """The factors have to be readable."""
    job, mode = jobs[0], skeleton.split_mode  # a list is never split
    gpu = cuda.gpu(plan.device.ordinal)
    count, size = sum(_clusters(x, skeleton) for x in jobs) * splits, math.prod(skeleton.cluster)
    is_persistent = skeleton.source == "hopper" and mode != "cluster"
    blocks = min(count, resident_clusters(gpu, size)) * size if is_persistent else count
    if mode in (None, "cluster"):
        return _launch(plan, jobs, skeleton, blocks, splits, band)

    m, n = job.shape[2:]
    shape = (splits * job.graph.accumulators, job.batches, m, n + n % 2)
    partials = Matrix.dense(plan.allocate(Layout(shape, skeleton.a.math.accumulator)), shape)
    if mode == "parallel":
        _launch(plan, [without_epilogue(job)], skeleton, blocks, splits, band, partials)
        if job.then and job.window:
            partials = _partials_for(job.then, partials, job.window.pitch)
        return _launch_pointwise(plan, job.then or job, partials)
    warps = _clusters(job, skeleton) * skeleton.warps_m * skeleton.warps_n
    arrivals = plan.allocate(Layout((warps,), "int32"))
    return _launch(plan, jobs, skeleton, blocks, splits, band, partials, arrivals)


def _kind(job: Job) -> Hashable:
    """Equal for jobs that can share a kernel."""
    operands = (*job.left, *job.right, *job.inputs, *job.outputs)
    return (
        job.graph,
        tuple(x.array.dtype if isinstance(x, Matrix) else None for x in operands),
        tuple((x.over_rows, x.over_columns) for x in job.outputs if isinstance(x, Reduction)),
        tuple(form.sharers for form in job.forms),
        tuple(index and index.dtype for index in job.indices),
    )


def _most_in_a_launch(job: Job) -> int:
    """A bound from the sizes of `Params` and `TensorMap` in tile.cuh."""
    maps = len((*job.left, *job.right, *job.outputs))
    words = 60 + sum(5 if isinstance(x, Matrix) else 1 for x in job.inputs) + 5 * len(job.outputs)
    return min(_MOST_PROBLEMS, (_MOST_ARGUMENT_BYTES - 64) // (8 * words + 128 * maps))


def _is_left_whole(job: Job, output: Reduction) -> bool:
    """Whether a reduction has all its work still to do after the kernel."""
    # How many parts the groups of rows would leave is known only to the device.
    return job.groups is Groups.OF_ROWS if output.over_rows else not output.over_columns


def launch(plan: Plan, jobs: Sequence[Job], config: GemmConfig | None, split_k: int | None) -> None:
    kinds, unfinished = defaultdict(list), []
    for job in jobs:
        outputs = list(job.outputs)
        for at, output in enumerate(job.outputs):
            if isinstance(output, Reduction) and _is_left_whole(job, output):
                outputs[at] = whole = Matrix.dense(
                    plan.allocate(Layout(job.result, job.real)), job.result
                )
                unfinished.append((output, whole))
        stored = job._replace(outputs=tuple(outputs))
        if job.k and math.prod(job.shape):
            kinds[_kind(stored)].append(stored)
        else:
            _launch_pointwise(plan, stored, job.partials)
    for alike in kinds.values():
        launches = -(-len(alike) // _most_in_a_launch(alike[0]))
        for share in (alike[start::launches] for start in range(launches)):
            gpu = cuda.gpu(plan.device.ordinal)
            for chosen in [config] if config else choose(share, gpu, split_k, plan.is_listing):
                _launch_product(plan, share, chosen)
    for output, whole in unfinished:
        reduce.finish(plan, output, whole)
