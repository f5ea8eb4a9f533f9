"""Records the launches of problems on a GPU. Those of a list share their launches."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from .... import settings
from ....arrays.plan import Array, Extents, Layout, Plan
from ....fusion.graph import extract
from ....system import cuda
from ..config import GemmConfig
from ..dtypes import Math
from ..errors import PlanningError, UnfitConfig
from ..shapes import Groups
from . import reduce
from .epilogue_io import epilogue_io
from .heuristics import choose
from .poison import check_results
from .problem import GemmProblem, Matrix, Operand, Reduction
from .repack import operand_traits, readable
from .signature import gemm_kernel
from .traits import PARALLEL, KernelTraits, pointwise_traits, traits_of

_MOST_TILES = 2**31 - 2**16
_MOST_PROBLEMS = 32


def _clusters(problem: GemmProblem, traits: KernelTraits) -> int:
    rows = problem.tiled_rows(traits.cluster_rows)
    return traits.clusters(problem.batches, rows, problem.shape[3])


def _launch(
    plan: Plan,
    problems: Sequence[GemmProblem],
    traits: KernelTraits,
    blocks: int,
    splits: int,
    band: int,
    partials: Matrix | None = None,
    arrivals: Array | None = None,
) -> None:
    if sum(_clusters(problem, traits) for problem in problems) * splits > _MOST_TILES:
        raise PlanningError(f"expected at most {_MOST_TILES} tiles, got more")
    args, unfinished = list[Any](), list[Any]()
    for problem in problems:
        outputs = [
            reduce.allocate_parts(plan, problem, traits, x) if isinstance(x, Reduction) else x
            for x in problem.outputs
        ]
        unfinished += zip(problem.outputs, outputs, strict=True)
        arrays = [*problem.inputs, *outputs]
        if problem.groups is Groups.OF_ROWS:
            arrays = [
                x.first() if isinstance(x, Matrix) and not (x.shape[1] > 1 and x.strides[1]) else x
                for x in arrays
            ]
        down = -(-problem.tiled_rows(traits.cluster_rows) // traits.cluster_rows)
        rows = max(1, min(down, band // traits.cluster[0]))
        args.append(Extents((*problem.shape, problem.k, splits, rows, blocks)))
        scales = problem.a.scales + problem.b.scales
        optional = filter(None, (partials, arrivals, *problem.indices, problem.owners))
        for arg in (*problem.operand_matrices, *scales, *arrays, *optional):
            args += arg.args if isinstance(arg, Matrix) else [arg]
        args += [x.source_rows for x in (problem.a, problem.b) if x.gather]
        if problem.window:
            args += problem.window.fields(problem.shape[0], traits.cluster_rows)
        if problem.a.further:
            args.append(Extents(problem.first_steps[:-1]))
            for left, right in zip(problem.a.further, problem.b.further, strict=True):
                args += [arg for matrix in (*left, *right) for arg in matrix.args]
    io, window = epilogue_io(problems, traits, partials), problems[0].window
    kernel = gemm_kernel(traits, problems[0].graph, io, window.headers if window else None)
    kernel.code.record(plan, *args)
    for output, parts in unfinished:
        if isinstance(output, Reduction):
            reduce.finish(plan, output, parts)


def _launch_pointwise(plan: Plan, problem: GemmProblem, partials: Matrix | None = None) -> None:
    """The epilogue alone, on the sums of `partials` or on zeros."""
    summed = Math.FLOAT64 if problem.int8_parts > 1 else problem.a.math
    a, b = (
        Operand(math=summed, gather=x.gather, source_rows=x.source_rows)
        for x in (problem.a, problem.b)
    )
    groups = problem.groups if problem.offsets else Groups.NONE
    alone = problem._replace(a=a, b=b, window=None, groups=groups)
    traits = pointwise_traits(problem.graph.accumulators, partials is not None, summed)
    traits = traits._replace(groups=groups)
    splits = partials.shape[0] // problem.graph.accumulators if partials else 1
    _launch(plan, [alone], traits, _clusters(problem, traits), splits, 1, partials)


def without_epilogue(problem: GemmProblem) -> GemmProblem:
    graph = extract(problem.graph.nodes, (), keep=problem.graph.positions("accumulator"))
    return problem._replace(
        graph=graph, inputs=(), outputs=(), scatter=None, scattered=(), owners=None
    )


def _launch_gemm(plan: Plan, problems: Sequence[GemmProblem], config: GemmConfig) -> None:
    gpu = cuda.gpu(plan.device.ordinal)
    if config.kind != "portable" and gpu.capability != 90:
        raise UnfitConfig(
            f"a {config.kind} kernel needs sm_90, and {gpu.name} is {gpu.architecture}"
        )
    if config.kind == "portable" and problems[0].a.further:
        raise UnfitConfig("kind: expected 'cooperative' or 'pingpong' for a sum of products")
    if config.swap and not problems[0].can_swap:
        beside = "for this gradient" if problems[0].window else "beside a scatter or groups of rows"
        raise UnfitConfig(f"swap: expected False {beside}, got True")
    if (parts := max(problem.int8_parts for problem in problems)) > 1:
        splits = max(parts, config.split_k)
        config = replace(config, split_k=splits, split_mode="parallel", cluster=(1, 1))
    problems = [problem.swapped() if config.swap else problem for problem in problems]
    a, b = operand_traits(problems)
    first = problems[0]
    traits = traits_of(config, a, b, gpu.block_shared_bytes, first.groups, first.unfolding)
    problems = [x._replace(a=readable(plan, x.a, a), b=readable(plan, x.b, b)) for x in problems]
    traits = traits._replace(split=PARALLEL) if first.then else traits
    traits = traits._replace(further_pairs=len(first.a.further))
    has_room = first.groups is not Groups.LIST  # in the registers
    if a.math is Math.FLOAT32 and gpu.has_fast_doubles and has_room and not settings.portable():
        traits = traits._replace(a=a._replace(math=Math.WIDENED), b=b._replace(math=Math.WIDENED))
    splits = min(config.split_k, -(-first.k // a.math.tile_k))
    launch_in_parts(plan, problems, traits, splits, config.band)


def _partials_for(then: GemmProblem, partials: Matrix, pitch: int) -> Matrix:
    """A filter's gradient has a row for each tap, which is a run of the GEMM's columns."""
    rows, columns = then.shape[2:]
    strides = partials.strides[0], rows * pitch, pitch, 1
    return Matrix(partials.array, (partials.shape[0], then.batches, rows, columns), strides)


def launch_in_parts(
    plan: Plan, problems: Sequence[GemmProblem], traits: KernelTraits, splits: int, band: int
) -> None:
    """The operands have to be readable."""
    problem, mode = problems[0], traits.split_mode  # a list is never split
    gpu = cuda.gpu(plan.device.ordinal)
    count, size = sum(_clusters(x, traits) for x in problems) * splits, math.prod(traits.cluster)
    if not gpu.resident_clusters(together := splits if mode == "cluster" else size):
        raise UnfitConfig(f"a cluster of {together} blocks is too large for this {gpu.name}")
    is_persistent = traits.source == "hopper" and mode != "cluster"
    blocks = min(count, gpu.resident_clusters(size)) * size if is_persistent else count
    if mode in (None, "cluster"):
        return _launch(plan, problems, traits, blocks, splits, band)

    m, n = problem.shape[2:]
    if problem.then and problem.window:  # of merged groups, a tap keeps one group's columns
        n = problem.window.taps * (problem.b.diagonal or problem.window.pitch)
    shape = (splits * problem.graph.accumulators, problem.batches, m, n + n % 2)
    partials = Matrix.dense(plan.allocate(Layout(shape, traits.a.math.accumulator)), shape)
    if mode == "parallel":
        _launch(plan, [without_epilogue(problem)], traits, blocks, splits, band, partials)
        if problem.then and problem.window:
            partials = _partials_for(problem.then, partials, n // problem.window.taps)
        return _launch_pointwise(plan, problem.then or problem, partials)
    warps = _clusters(problem, traits) * traits.warps_m * traits.warps_n
    arrivals = plan.allocate(Layout((warps,), "int32"))
    return _launch(plan, problems, traits, blocks, splits, band, partials, arrivals)


def _kind(problem: GemmProblem) -> Hashable:
    """Equal for problems that can share a kernel."""
    arrays = (*problem.operand_matrices, *problem.inputs, *problem.outputs)
    return (
        problem.graph,
        problem.input_kinds,
        tuple(x.array.dtype if isinstance(x, Matrix) else None for x in arrays),
        tuple((x.over_rows, x.over_columns) for x in problem.outputs if isinstance(x, Reduction)),
        tuple((x.sharers, x.gathers) for x in (problem.a, problem.b)),
        tuple(index and index.dtype for index in problem.indices),
    )


def _most_in_a_launch(problem: GemmProblem, gpu: cuda.Gpu) -> int:
    """A bound from the sizes of `Params` and `TensorMap` in tile.cuh."""
    maps = len(problem.operand_matrices) + len(problem.outputs)
    words = 61 + sum(5 if isinstance(x, Matrix) else 1 for x in problem.inputs)
    words += 5 * len(problem.outputs)
    return max(1, min(_MOST_PROBLEMS, (gpu.argument_bytes - 64) // (8 * words + 128 * maps)))


def _is_left_whole(problem: GemmProblem, output: Reduction) -> bool:
    """Whether a reduction has all its work still to do after the kernel."""
    # How many parts the groups of rows would leave is known only to the device.
    return problem.groups is Groups.OF_ROWS if output.over_rows else not output.over_columns


def launch(
    plan: Plan, problems: Sequence[GemmProblem], config: GemmConfig | None, split_k: int | None
) -> None:
    kinds, unfinished = defaultdict(list), []
    for problem in problems:
        outputs = list(problem.outputs)
        for at, output in enumerate(problem.outputs):
            if isinstance(output, Reduction) and _is_left_whole(problem, output):
                array = plan.allocate(Layout(problem.result, problem.real))
                outputs[at] = whole = Matrix.dense(array, problem.result)
                unfinished.append((output, whole))
        stored = problem._replace(outputs=tuple(outputs))
        if problem.k and math.prod(problem.shape):
            kinds[_kind(stored)].append(stored)
        else:
            _launch_pointwise(plan, stored, problem.partials)
    for alike in kinds.values():
        gpu = cuda.gpu(plan.device.ordinal)
        launches = -(-len(alike) // _most_in_a_launch(alike[0], gpu))
        for share in (alike[start::launches] for start in range(launches)):
            for chosen in [config] if config else choose(share, gpu, split_k, plan.is_listing):
                _launch_gemm(plan, share, chosen)
    for output, whole in unfinished:
        reduce.finish(plan, output, whole)
    for problem in problems:
        check_results(plan, problem)
