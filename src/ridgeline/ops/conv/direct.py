"""The launches of the direct kernels, which serve groups of few channels."""

from functools import cache
from pathlib import Path

from ...arrays.plan import Extents, Layout, Plan
from ...kernel import Cuda, Kernel
from ...spec import DType, Shape, Tensor, Var
from ...spec.interface import Struct
from ...spec.params import Param
from ...system import cuda
from ..matmul.dtypes import OPERAND_DTYPES
from ..matmul.planning import reduce
from ..matmul.planning.im2col import Unfolding, Window
from ..matmul.planning.launches import launch, launch_in_parts
from ..matmul.planning.problem import GemmProblem, Matrix, Reduction
from ..matmul.planning.signature import matrix_fields, view, window_params
from ..matmul.planning.traits import KernelTraits, OperandTraits
from .direct_config import Direct, rounded

HEADERS = Path(__file__).parent / "device"
_MOST_SERIAL_PARTS = 32  # an epilogue's launch adds them one after another


def launch_over_taps(plan: Plan, problem: GemmProblem, direct: Direct, is_reversed: bool) -> None:
    """A convolution, or its input's gradient."""
    rows = direct.warps * 32 * direct.run * direct.vector // direct.columns
    sides = OperandTraits(math=problem.a.math, unfolded=True), OperandTraits(math=problem.a.math)
    traits = KernelTraits("direct", rows, direct.columns, direct.warps, 1, *sides)
    own = *direct.constants.items(), ("REVERSED", is_reversed)
    launch_in_parts(plan, [problem], traits._replace(unfolding=problem.unfolding, own=own), 1, 1)


@cache
def wgrad_kernel(direct: Direct, tasks: int, padding: int, real: str) -> Kernel:
    element = DType("T", OPERAND_DTYPES)
    images = [view(name, [None] * 4, element, "read") for name in ("image", "gradient")]
    inputs, outputs, pitch, splits, rows, blocks = (
        Var(name, "int64") for name in ("inputs", "outputs", "columns", "splits", "rows", "blocks")
    )
    partials = Tensor("partials", [splits, rows, pitch], DType("Real", [real]), access="write")
    window = window_params()
    fields = *matrix_fields(images, 2), partials, inputs, outputs, pitch, splits
    threads, sides = 32 * direct.warps, {"A_UNFOLDED": True, "B_UNFOLDED": False}
    params: list[Param] = [param for image in images for param in (image.layout, image)]
    return Kernel(
        "direct_wgrad",
        [*params, partials, Shape("sizes", [inputs, outputs, blocks]), *window],
        [Struct("params", "Params", (*fields, *(x for part in window for x in part.dims)))],
        cuda=Cuda(HEADERS / "direct_wgrad.cuh", grid=blocks, block=threads, pdl=True),
        constants=direct.constants
        | {
            "TASKS": tasks,
            "PADDING": padding,
            "THREADS": threads,
            "UNFOLDING": Unfolding.OF_K,
            **sides,
        },
    )


def launch_over_pixels(
    plan: Plan,
    result: GemmProblem,
    images: tuple[Matrix, Matrix],
    window: Window,
    direct: Direct,
    split_k: int | None,
) -> None:
    """A filter's gradient, from the input and the output's gradient. `result` is its epilogue."""
    teams = direct.warps * (1 if direct.uses_mma else 32 * direct.vector // direct.columns)
    tasks = window.down.taps * -(-window.across.taps // direct.taps)
    batches = -(-tasks // teams)
    in_block = -(-tasks // batches)
    rows, outputs = window.channels * window.taps, result.shape[3]
    in_split = batches * -(-outputs // direct.columns)
    room = cuda.gpu(plan.device.ordinal).multiprocessors * direct.blocks
    splits = split_k or max(1, room // in_split)
    at_once = teams // in_block * (4 if direct.uses_mma else 1) * direct.run
    splits = min(splits, -(-window.pixels() // at_once))

    real, pitch = result.a.math.accumulator, rounded(outputs, 2)
    parts = plan.allocate(Layout((splits, rows, pitch), real))
    sizes = Extents((images[0].shape[3], outputs, splits * in_split))
    args = *images[0].args, *images[1].args, parts, sizes, *window.fields(1, 1)
    padding = window.across.positions - window.across.extent
    wgrad_kernel(direct, in_block, padding, real).code.record(plan, *args)
    if splits > _MOST_SERIAL_PARTS or plan.is_listing:  # as a larger batch would
        total = plan.allocate(Layout((1, rows, pitch), real))
        reduction = Reduction("sum", total, (), True, False, splits)
        reduce.finish(plan, reduction, Matrix.dense(parts, (1, 1, splits, rows * pitch)))
        parts = total
    partials = Matrix.dense(parts, (parts.shape[0], result.batches, result.shape[2], pitch))
    launch(plan, [result._replace(partials=partials)], None, None)
