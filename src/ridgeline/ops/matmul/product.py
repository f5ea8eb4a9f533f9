"""A product with a fused epilogue, as a routine. With no accumulators it is the epilogue alone."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ...arrays.library import library_of
from ...arrays.plan import Array, Compute, Layout, Plan, has_distinct_elements
from ...arrays.routine import Routine
from ...errors import ArgumentTypeError, ArgumentValueError, UnsupportedError
from ...fusion.evaluation import evaluate
from ...fusion.graph import MASK, REDUCTIONS, Graph
from ...spec.dtypes import ELEMENTS
from ...system import cuda
from ..operands import FLOATS, check_array, check_number, check_out
from .choice import choose
from .config import GemmConfig
from .folding import folded
from .job import Job, Matrix, Reduction
from .launches import launch_pointwise, launch_product
from .reduce import finish
from .resizing import other_epilogues, other_products
from .shapes import (
    Shapes,
    check_broadcasts,
    reduced_axes,
    reduced_shape,
    shapes_of_product,
    shapes_of_result,
)
from .signature import HALVES
from .skeleton import Side, skeleton_of

MAX_EXTENT = 2**31 - 2**12  # rows and columns are 32-bit, and a cluster's tiles may overhang

_FACTOR_DTYPES = (*FLOATS, "float64")
_INPUT_DTYPES = tuple(
    name for name, element in ELEMENTS.items() if element.kind in ("float", "int", "uint", "bool")
)


class Options(NamedTuple):
    op: str = "gemm"  # or "linear", whose second factor is (N, K)
    out_dtype: str | None = None
    split_k: int | None = None
    config: GemmConfig | None = None


def wide_dtype(dtype: str) -> str:
    """What a product of `dtype` is summed in."""
    return "float64" if dtype == "float64" else "float32"


class Product:
    """`routine` takes the factors, or else the result's shape; then the inputs and the outputs."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        if options.config:
            skeleton_of(options.config, Side(), Side())  # what no GPU could run fails on a CPU too
        self.is_linear = options.op == "linear"
        first, second = ("x", "weight") if self.is_linear else ("a", "b")
        self._leading = (
            ["shape"],
            [first, second],
            [first, f"{second}[0]", f"{second}[1]"],
        )[graph.accumulators]
        outs = [f"out{index or ''}" for index in range(len(graph.results))]
        names = [*self._leading, *graph.inputs, *outs]
        self.inputs = slice(len(self._leading), len(names) - len(outs))
        truths = (graph.nodes[node[1][0]] for node in graph.nodes if node[2] == MASK)
        self._masks = {node[2] for node in truths if node[0] == "input"}
        self.no_outputs = (None,) * len(outs)
        resized = partial(other_products, len(self._leading), self.is_linear)
        self.routine = Routine(
            options.op,
            names,
            self._outputs,
            self._record,
            results=range(self.inputs.stop, len(names)),
            # A model multiplies one activation by weights of several shapes.
            lead=1,
            second=0 if graph.accumulators else None,
            resized=resized if graph.accumulators else other_epilogues,
        )

    def shapes(self, args: Sequence[Any]) -> Shapes:
        if not self.graph.accumulators:
            return shapes_of_result(tuple(args[0]))
        a, b = (tuple(factor.shape) for factor in args[:2])
        return shapes_of_product(self.options.op, self._leading, a, b, self.is_linear)

    def _check_factors(self, factors: Sequence[Any]) -> None:
        op = self.options.op
        for name, factor in zip(self._leading, factors, strict=False):
            check_array(op, name, factor, dtypes=_FACTOR_DTYPES)
            if factor.dtype != factors[0].dtype:
                raise ArgumentTypeError(
                    f"{op}: {name}.dtype: expected {factors[0].dtype}, like {self._leading[0]}, "
                    f"got {factor.dtype}"
                )
        if len(factors) == 3:
            check_array(op, self._leading[2], factors[2], factors[1].shape, _FACTOR_DTYPES)
        if factors[0].device.type == "cuda" and factors[0].dtype not in HALVES:
            raise UnsupportedError(
                f"{op}: {self._leading[0]}.dtype: expected float16 or bfloat16 on a GPU, "
                f"got {factors[0].dtype}"
            )

    def _result_layout(self, index: int, shape: tuple[int, ...], dtype: str) -> Layout:
        op, (position, stored_as) = self.options.op, self.graph.results[index]
        operation, _, detail = self.graph.nodes[position]
        if operation not in REDUCTIONS:
            return Layout(shape, stored_as or self.options.out_dtype or dtype)
        axes = reduced_axes(op, detail[0], len(shape))
        if operation in ("max", "min") and any(shape[axis] == 0 for axis in axes):
            raise ArgumentValueError(
                f"{op}: epilogue: expected elements to take the {operation} of, "
                f"got a result of shape {list(shape)}"
            )
        return Layout(reduced_shape(shape, axes, detail[1]), stored_as or wide_dtype(dtype))

    def _outputs(self, *args: Any) -> dict[int, Layout]:
        op, dtype = self.options.op, "float32"
        if self.graph.accumulators:
            self._check_factors(args[: self.inputs.start])
            dtype = args[0].dtype
        shape = self.shapes(args).result
        for name, given in zip(self.graph.inputs, args[self.inputs], strict=True):
            if isinstance(given, Array):
                check_array(
                    op, name, given, dtypes=("bool",) if name in self._masks else _INPUT_DTYPES
                )
                check_broadcasts(op, name, given.shape, shape)
            else:
                check_number(op, name, given)
        layouts = {}
        for index, out in enumerate(args[self.inputs.stop :]):
            layouts[self.inputs.stop + index] = layout = self._result_layout(index, shape, dtype)
            check_out(op, out, layout, _INPUT_DTYPES)
        return layouts

    def _record(self, plan: Plan, *args: Any) -> None:
        op, shapes, results = self.options.op, self.shapes(args), args[self.inputs.stop :]
        factors = args[: self.inputs.start] if self.graph.accumulators else ()
        for result in results:
            if not has_distinct_elements(result.shape, result.strides):
                raise ArgumentValueError(
                    f"{op}: out: expected distinct elements to write, got strides of "
                    f"{list(result.strides)}"
                )
        if plan.device.type != "cuda":
            given = (*factors, *args[self.inputs])
            wide = any(isinstance(x, Array) and x.dtype == "float64" for x in (*given, *results))
            stored = zip(self.graph.results, results, strict=True)
            graph = self.graph._replace(results=tuple((at, x.dtype) for (at, _), x in stored))
            dtype = "float64" if wide else "float32"
            compute = partial(_compute, graph, self.is_linear, shapes.result, dtype)
            plan.steps.append(Compute(compute, given, results))
            return
        operands = factors, args[self.inputs], results
        with folded(plan, self.graph, shapes, self.is_linear, *operands) as job:
            self._launch(plan, job)

    def _launch(self, plan: Plan, job: Job) -> None:
        op, config = self.options.op, self.options.config
        if (largest := max(*job.shape, job.k)) > MAX_EXTENT:
            raise ArgumentValueError(f"{op}: expected extents up to {MAX_EXTENT}, got {largest}")
        # A reduction over batch axes alone has all its work still to do.
        whole = {
            index: Matrix.dense(plan.allocate(Layout(job.shape, "float32")), job.shape)
            for index, output in enumerate(job.outputs)
            if isinstance(output, Reduction) and not (output.over_rows or output.over_columns)
        }
        stored = job._replace(outputs=tuple(whole.get(*item) for item in enumerate(job.outputs)))
        if not (job.k and math.prod(job.shape)):
            launch_pointwise(plan, stored)
        elif config:
            launch_product(plan, stored, config)
        else:
            gpu = cuda.gpu(plan.device.ordinal)
            for chosen in choose(stored, gpu, self.options.split_k, plan.is_listing):
                launch_product(plan, stored, chosen)
        for index, output in enumerate(job.outputs):
            if isinstance(output, Reduction) and index in whole:
                finish(plan, output, whole[index])


def _compute(
    graph: Graph, is_linear: bool, shape: tuple[int, ...], dtype: str, *args: Any
) -> list[Any]:
    """On a CPU: the framework's own product, in `dtype`, and then the epilogue."""
    library, count = library_of(args), graph.accumulators and graph.accumulators + 1
    factors = [library.cast(factor, dtype) for factor in args[:count]]
    sums = [
        factors[0] @ (b.swapaxes(-1, -2) if is_linear and b.ndim > 1 else b) for b in factors[1:]
    ]
    given = [*(library.like(total, args[0], dtype) for total in sums), *args[count:]]
    return evaluate(graph, given, dtype, shape)


@cache
def product(graph: Graph, options: Options) -> Product:
    return Product(graph, options)


def run(graph: Graph, options: Options, *args: Any) -> tuple[Any, ...]:
    """With no gradient. `args` are the factors, or the result's shape, and then the inputs."""
    chosen = product(graph, options)
    results = chosen.routine(*args, *chosen.no_outputs)
    return results if isinstance(results, tuple) else (results,)
