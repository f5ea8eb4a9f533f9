"""A GEMM with a fused epilogue, as a routine. With no accumulators it is the epilogue alone."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ....arrays.plan import Array, Layout, Plan, has_distinct_elements
from ....arrays.routine import CPU_PLAN, Routine
from ....arrays.shards import broadcast
from ....errors import ArgumentTypeError, ArgumentValueError, UnsupportedError
from ....fusion.graph import REDUCTIONS, Graph
from ....spec.dtypes import ELEMENTS
from ....system import cuda
from ....system.targets import check_supported
from ...operands import check_array, check_number, check_out, check_out_dtype
from ..config import MAX_SPLITS, GemmConfig
from ..dtypes import (
    EXACT_INT8_K,
    FLOAT8S,
    INTEGERS,
    OPERAND_DTYPES,
    largest_whole,
    out_dtypes,
    wide_dtype,
)
from ..errors import naming
from ..groups import check_operand, grouped
from ..planning import partials
from ..planning.folding import folded
from ..planning.indices import (
    INDEX_NAMES,
    check_scale,
    check_vectors,
    indexed,
    record_checks,
    with_indices,
)
from ..planning.launches import launch
from ..planning.problem import GemmProblem
from ..planning.request import Request
from ..planning.scales import Scale, check_alike, checked_scale, with_scales
from ..planning.traits import OperandTraits, traits_of
from ..shapes import (
    Groups,
    Shapes,
    check_extents,
    reduced_axes,
    reduced_shape,
    shapes_of_gemm,
    shapes_of_result,
)
from .batching import as_one_gemm
from .on_cpu import record_on_cpu
from .resizing import other_epilogues, other_gemms
from .shards import axes_of_gemm

FIRST_WITH_FLOAT8 = 89
_SCALED_OPERANDS = {"scale_a": 0, "scale_b": 1, "scale_b[0]": 1, "scale_b[1]": 2}
_INPUT_DTYPES = tuple(
    name for name, element in ELEMENTS.items() if element.kind in ("float", "int", "uint", "bool")
)


class Options(NamedTuple):
    op: str = "gemm"  # as errors name it; the second operand of "linear" is (N, K)
    out_dtype: str | None = None
    split_k: int | None = None
    config: GemmConfig | None = None
    precision: str | None = None  # of float32, which is exact by default
    extras: tuple[str, ...] = ()  # the names of the arguments that follow the operands
    saved: int = 0  # how many of the last results are only for the backward
    keeps_rows: bool = False  # a scatter's result is the caller's, not a new array
    family: Any = None  # a subclass of `Gemm`, if it is no GEMM of matrices


def _scattered(graph: Graph, options: Options) -> tuple[int, ...]:
    """The results whose rows a scatter moves."""
    if "scatter" not in options.extras:
        return ()
    returned = graph.results[: len(graph.results) - options.saved]
    found = tuple(i for i, (at, _) in enumerate(returned) if graph.nodes[at][0] not in REDUCTIONS)
    if not found:
        raise ArgumentValueError(
            f"{options.op}: scatter: expected None, since the epilogue returns only reductions"
        )
    return found


class Gemm:
    """`routine` takes the operands and extras, or the result's shape; then inputs and outputs."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        if options.config:  # what no GPU could run fails on a CPU too
            with naming(options.op):
                traits_of(options.config, OperandTraits(), OperandTraits())
        self.is_linear, self.sums_partials = options.op == "linear", options.op == partials.OP
        self._leading = self._names_of_operands()
        self.scattered = _scattered(graph, options)
        self._outs = outs = [f"out{index or ''}" for index in range(len(graph.results))]
        names = [*self._leading, *options.extras, *graph.inputs, *outs]
        self.operands = len(self._leading)
        self.inputs = slice(self.operands + len(options.extras), len(names) - len(outs))
        self.no_outputs = (None,) * len(outs)
        self.routine = Routine(
            options.op,
            names,
            self.outputs,
            naming(options.op)(self._record),
            results=outs,
            # A model multiplies one activation by weights of several shapes.
            lead=0 if self.sums_partials else 1,
            second=0 if graph.accumulators else None,
            resized=self._resized(),
            batched=partial(as_one_gemm, self),
            shards=partial(axes_of_gemm, self),
            formula=CPU_PLAN,
        )

    def with_graph(self, graph: Graph) -> "Gemm":
        return gemm_of(graph, self.options)

    def _names_of_operands(self) -> list[str]:
        if self.sums_partials:
            return ["partials"]
        first, second = ("x", "weight") if self.is_linear else ("a", "b")
        pair = [first, f"{second}[0]", f"{second}[1]"]
        return (["shape"], [first, second], pair)[self.graph.accumulators]

    def _resized(self) -> Callable[..., Iterable[Sequence[Any]]] | None:
        if self.sums_partials:
            return None
        gemms = partial(other_gemms, self.operands, self.is_linear, self.options.extras)
        return gemms if self.graph.accumulators else other_epilogues

    def shapes(self, args: Sequence[Any]) -> Shapes:
        op, indices = self.options.op, self._indices(args)
        if self.sums_partials:
            return shapes_of_result(tuple(args[0].shape[1:]))
        if not self.graph.accumulators:
            shapes = shapes_of_result(tuple(args[0]))
            if indices:  # the offsets, for an operand that has a value for each group
                return shapes._replace(batch=tuple(args[1].shape), groups=Groups.OF_ROWS)
            return shapes
        a, b = (tuple(operand.shape) for operand in args[:2])
        shapes = shapes_of_gemm(op, self._leading, a, b, self.is_linear)
        if "offsets" in indices:
            shapes = grouped(op, self._leading, shapes, a, b, indices["offsets"].shape[0])
        return indexed(op, self._leading, shapes, (a, b), indices) if indices else shapes

    def operand_labels(
        self, args: Sequence[Any], result: Sequence[Hashable], k: Hashable
    ) -> dict[int, list[Hashable]]:
        """For `shards`, from the labels of the result and of K."""
        *_, m, n = result
        ends = [(m, k), *[(n, k) if self.is_linear else (k, n)] * (self.operands - 1)]
        return {at: [*broadcast(args[at].shape)[:-2], *end] for at, end in enumerate(ends)}

    def _check_operands(self, operands: Sequence[Any]) -> None:
        op = self.options.op
        for name, operand in zip(self._leading, operands, strict=False):
            check_array(op, name, operand, dtypes=OPERAND_DTYPES)
            dtypes = {operand.dtype, operands[0].dtype}
            if len(dtypes) > 1 and dtypes != {*FLOAT8S}:  # no main loop converts between others
                raise ArgumentTypeError(
                    f"{op}: {name}.dtype: expected {operands[0].dtype}, like {self._leading[0]}, "
                    f"got {operand.dtype}"
                )
        if len(operands) == 3:
            check_array(op, self._leading[2], operands[2], operands[1].shape, [operands[1].dtype])

    def extras(self, args: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.options.extras, args[self.operands :], strict=False))

    def _indices(self, args: Sequence[Any]) -> dict[str, Any]:
        return {name: value for name, value in self.extras(args).items() if name in INDEX_NAMES}

    def _scales(self, args: Sequence[Any], shapes: Shapes) -> list[Scale]:
        op, scales = self.options.op, []
        for name, value in self.extras(args).items():
            if (at := _SCALED_OPERANDS.get(name)) is not None:
                k_is_last = self.is_linear or not at or len(args[at].shape) == 1
                scales.append(checked_scale(op, Scale(name, at, value), args[at], k_is_last))
                check_scale(op, scales[-1], shapes, self._indices(args))
        check_alike(op, scales)
        return scales

    def _extents(self, args: Sequence[Any], shapes: Shapes) -> dict[str, int]:
        """What a kernel counts in 32 bits."""
        batch, rows, columns = map(math.prod, shapes[:3])
        has_batches = self.operands > 1 and len(args[1].shape) > 2
        counts = {"rows": rows if has_batches else batch * rows, "matrices": batch}
        counts |= {"columns": columns, "along K": shapes.k}
        if self._indices(args).keys() - {"offsets"}:  # which count in the arrays as they are
            outs = filter(None, (args[self.inputs.stop + at] for at in self.scattered))
            for x in (*args[:2], *outs):
                counts |= {f"in axis {axis} of {list(x.shape)}": x.shape[axis] for axis in (-2, -1)}
        return counts

    def check_int8_sums(self, shapes: Shapes, may_split: bool) -> None:
        """A longer K is split, and its parts are added in float64."""
        if shapes.k > (most := EXACT_INT8_K * (MAX_SPLITS if may_split else 1)):
            raise ArgumentValueError(
                f"{self.options.op}: expected sums of up to {most} int8 products, since more could "
                f"overflow, got {shapes.k}"
            )

    def _result_dtype(self, index: int, args: Sequence[Any], shapes: Shapes) -> str:
        """Sums of 8-bit operands would saturate in the operands' dtype, and so they stay wide."""
        dtype = args[0].dtype if self.graph.accumulators else "float32"
        named, out = self.options.out_dtype, args[self.inputs.stop + index]
        if dtype not in FLOAT8S + INTEGERS:
            return named or dtype
        if not named and isinstance(out, Array) and out.dtype in out_dtypes(dtype):
            named = out.dtype
        if named not in (None, "int32") or dtype in FLOAT8S:
            return named or "float32"
        given = zip(self.graph.inputs, args[self.inputs], strict=True)
        dtypes = {name: x.dtype if isinstance(x, Array) else None for name, x in given}
        largest = largest_whole(self.graph, self.graph.results[index][0], shapes.k, dtypes)
        if largest is None or not _SCALED_OPERANDS.keys().isdisjoint(self.options.extras):
            return named or "float32"
        if largest >= 2**31:
            raise ArgumentValueError(
                f"{self.options.op}: out_dtype: expected a float, since sums of {shapes.k} int8 "
                "products may not fit an int32"
            )
        return "int32"

    def _result_layout(self, index: int, args: Sequence[Any], shapes: Shapes, dtype: str) -> Layout:
        op, (position, stored_as) = self.options.op, self.graph.results[index]
        (operation, _, detail), shape = self.graph.nodes[position], shapes.result
        if operation not in REDUCTIONS:
            return Layout(shape, stored_as or self._result_dtype(index, args, shapes))
        axes = reduced_axes(op, detail[0], len(shape))
        if operation in ("max", "min") and any(shape[axis] == 0 for axis in axes):
            raise ArgumentValueError(
                f"{op}: epilogue: expected elements to take the {operation} of, "
                f"got a result of shape {list(shape)}"
            )
        return Layout(reduced_shape(shape, axes, detail[1]), stored_as or wide_dtype(dtype))

    def outputs(self, *args: Any) -> dict[str, Layout]:
        op, dtype = self.options.op, "float32"
        if self.graph.accumulators:
            if self.sums_partials:
                partials.check_partials(args[0])
            else:
                self._check_operands(args[: self.operands])
            dtype = args[0].dtype
            check_out_dtype(op, self.options.out_dtype, out_dtypes(dtype))
        check_vectors(op, self._indices(args))
        shapes = self.shapes(args)
        self._scales(args, shapes)
        if dtype == "int8":
            is_plain = self.operands == 2 and not (shapes.groups or self.options.family)
            self.check_int8_sums(shapes, may_split=is_plain)
        for name, given in zip(self.graph.inputs, args[self.inputs], strict=True):
            if isinstance(given, Array):
                dtypes = ("bool",) if name in self.graph.masks else _INPUT_DTYPES
                check_array(op, name, given, dtypes=dtypes)
                check_operand(op, name, shapes, given)
            else:
                check_number(op, name, given)
        layouts = {}
        for index, out in enumerate(args[self.inputs.stop :]):
            layout = self._result_layout(index, args, shapes, dtype)
            layouts[self._outs[index]] = layout
            if index in self.scattered and len(getattr(out, "shape", ())) == len(layout.shape):
                *batch, _, columns = layout.shape
                layout = layout._replace(shape=(*batch, out.shape[-2], columns))
            check_out(op, out, layout, _INPUT_DTYPES + FLOAT8S)
        check_extents(op, self._extents(args, shapes))
        return layouts

    def request(self, args: Sequence[Any]) -> Request:
        shapes, results = self.shapes(args), args[self.inputs.stop :]
        for result in results:
            if not has_distinct_elements(result.shape, result.strides):
                raise ArgumentValueError(
                    f"{self.options.op}: out: expected distinct elements to write, got strides of "
                    f"{list(result.strides)}"
                )
        return Request(
            self.graph,
            shapes,
            self.is_linear,
            self.options.precision,
            args[: self.operands] if self.operands > 1 else (),
            args[self.inputs],
            results,
            self._scales(args, shapes),
            self._indices(args),
            self.scattered,
            self.options.keeps_rows,
            args[0] if self.sums_partials else None,
        )

    @contextmanager
    def problem(self, plan: Plan, request: Request) -> Iterator[GemmProblem]:
        """To be launched inside."""
        self._check_gpu(cuda.gpu(plan.device.ordinal), request)
        with folded(plan, request) as (problem, scales):
            check_extents(self.options.op, {"rows": problem.shape[2]})  # which a batch may join
            if request.partials:
                problem = partials.with_partials(plan, problem, request.partials)
            yield with_scales(*with_indices(plan, request, problem, scales))

    def _record(self, plan: Plan, *args: Any) -> None:
        request = self.request(args)
        if plan.device.type != "cuda":
            record_checks(plan, self.options.op, request)
            return record_on_cpu(plan, request)
        with self.problem(plan, request) as problem:
            return launch(plan, [problem], self.options.config, self.options.split_k)

    def _check_gpu(self, gpu: cuda.Gpu, request: Request) -> None:
        check_supported(gpu.architecture)
        for array in (*request.operands, *request.results):
            if array.dtype in FLOAT8S and gpu.capability < FIRST_WITH_FLOAT8:
                raise UnsupportedError(
                    f"{self.options.op}: {array.dtype} needs sm_{FIRST_WITH_FLOAT8} or later, and "
                    f"{gpu.name} is {gpu.architecture}"
                )


@lru_cache(maxsize=256)
def gemm_of(graph: Graph, options: Options) -> Gemm:
    family: type[Gemm] = options.family or Gemm
    return family(graph, options)


def run(graph: Graph, options: Options, *args: Any) -> tuple[Any, ...]:
    """With no gradient. `args` are the operands, or the result's shape, and then the inputs."""
    chosen = gemm_of(graph, options)
    results = chosen.routine(*args, *chosen.no_outputs)
    return results if isinstance(results, tuple) else (results,)
