"""A sum of products in one accumulator: further pairs of matrices continue K.

It serves LoRA's term, and the gradient of an input that several layers share. On a GPU it needs
Hopper's main loop.
"""

from collections.abc import Sequence
from typing import Any

from ....arrays.library import library_of
from ....arrays.plan import Array, Layout, Plan
from ....arrays.routine import Routine
from ....errors import UnsupportedError
from ....fusion.graph import Graph
from ...operands import check_array
from ..config import GemmConfig
from ..planning.folding import broadcast_strides, is_usable
from ..planning.launches import launch
from ..planning.problem import Matrix
from ..planning.signature import DROPOUT_SEED, HALVES
from .gemm import Gemm, Options, gemm_of
from .on_cpu import record_on_cpu
from .resizing import FURTHER_A


def _side_by_side(*arrays: Any) -> list[Any]:
    return [library_of(arrays).module.concatenate(arrays, 1)]


def _matrix(plan: Plan, array: Array) -> Matrix:
    array = array if is_usable(array) else plan.dense_copy(array)
    return Matrix(array, (1, 1, *array.shape), broadcast_strides(array, 4))


class _Sum(Gemm):
    def _pairs(self, args: Sequence[Any]) -> list[Sequence[Any]]:
        starts = range(0, self.inputs.start, self.operands)
        return [args[start : start + self.operands] for start in starts]

    def outputs(self, *args: Any) -> dict[str, Layout]:
        layouts, (rows, columns) = super().outputs(*args), (x.shape[0] for x in args[:2])
        for at, operand in enumerate(args[: self.inputs.start]):
            left = args[at - at % self.operands]
            shape = rows if at % self.operands == 0 else columns, left.shape[-1]
            check_array(self.options.op, self.routine.names[at], operand, shape, [args[0].dtype])
        return layouts

    def _record(self, plan: Plan, *args: Any) -> None:
        request, pairs = self.request(args), self._pairs(args)
        if plan.device.type != "cuda":
            if DROPOUT_SEED in request.graph.inputs:
                raise UnsupportedError(f"{self.options.op}: a product's dropout needs a GPU")
            k, dtype = sum(pair[0].shape[1] for pair in pairs), args[0].dtype
            joined = [
                plan.compute(_side_by_side, parts, Layout((parts[0].shape[0], k), dtype))[0]
                for parts in zip(*pairs, strict=True)
            ]
            return record_on_cpu(plan, request._replace(operands=joined))
        check_array(self.options.op, self.routine.names[0], args[0], dtypes=HALVES)
        further = [[_matrix(plan, x) for x in pair] for pair in pairs[1:] if pair[0].shape[1]]
        with self.problem(plan, request) as problem:
            problem = problem._replace(
                a=problem.a._replace(further=tuple(tuple(pair[:1]) for pair in further)),
                b=problem.b._replace(further=tuple(tuple(pair[1:]) for pair in further)),
            )
            if further:
                problem = problem._replace(k=problem.first_steps[-1] * problem.a.math.tile_k)
            return launch(plan, [problem], self.options.config, self.options.split_k)


def sum_of_products(graph: Graph, pairs: int, config: GemmConfig | None = None) -> Routine:
    """Of `x @ weight.T` for several pairs of matrices, with an epilogue.

    Args:
        graph: The epilogue. With two accumulators, each `x` comes with two weights.
        pairs: How many products there are.
        config: A kernel to pin, or None.

    Returns:
        A routine that takes each `x` and its weights in turn, then the inputs and the outputs.
    """
    sides = [FURTHER_A, *(f"further b[{at}]" for at in range(graph.accumulators))]
    extras = tuple(f"{side} {pair}" for pair in range(1, pairs) for side in sides)
    options = Options("linear", config=config, extras=extras, family=_Sum if extras else None)
    return gemm_of(graph, options).routine
