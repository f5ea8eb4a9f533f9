"""A GEMM on a CPU: the framework's own, and then the epilogue by its ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ....arrays.library import Library, library_of
from ....arrays.library.assertions import is_inspected, require
from ....arrays.plan import Array, Compute, Plan
from ....errors import ArgumentValueError
from ....fusion.evaluation import evaluate
from ....fusion.integers import is_integer, kind_of
from ..dtypes import FLOAT8S, INTEGERS
from ..groups import group_of_each, is_per_group, multiply_groups
from ..planning.move_rows import take_on_cpu
from ..planning.request import Request
from ..planning.scales import times_scale
from .poison import poisoned, poisoned_by_scatter

_LARGEST = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 2**7 - 1, "int32": 2**31 - 1}


def _check_fits_int32(value: Any) -> None:
    fits = ~((value >= 2**31 - 0.5) | (value < -(2**31) - 0.5)).any()
    message = "a GEMM's result does not fit an int32; pass a float as out_dtype"
    if not is_inspected(value):
        require(fits, message)
    elif not fits:
        raise ArgumentValueError(message)


def _narrowed(library: Library, value: Any, dtype: str) -> Any:
    """As words.cuh does it: the frameworks' own casts would wrap round, or give NaN."""
    if dtype in INTEGERS:
        rounded = library.module.nan_to_num(value).round()
        value = library.module.clip(rounded, -1 - _LARGEST[dtype], _LARGEST[dtype])
    elif dtype in FLOAT8S:
        value = library.module.clip(value, -_LARGEST[dtype], _LARGEST[dtype])
    return library.cast(value, dtype)


@dataclass(frozen=True)
class _Gemm:
    """Takes the operands or the partials, the scales, the indices, the inputs and the targets."""

    request: Request
    summed: str  # the dtype of the GEMM
    real: str  # and that of the epilogue
    multiply: Callable[..., Any] | None  # in place of a GEMM of matrices

    def _rows_by_k(
        self, position: int, operand: Any, scales: Sequence[Any], indices: Mapping[str, Any]
    ) -> Any:
        library, k_is_last = library_of([operand]), self.request.is_linear or not position
        operand = library.cast(operand, self.summed)
        if operand.ndim == 1:
            operand, k_is_last = operand[None], True
        operand = operand if k_is_last else operand.swapaxes(-1, -2)
        for scale, value in zip(self.request.scales, scales, strict=True):
            if scale.operand == position:
                operand = times_scale(library, operand, value, scale.sharers, k_is_last)
        index = indices.get("gather_b" if position else "gather_a")
        return operand if index is None else take_on_cpu(operand, index)

    def _sums(self, library: Library, operands: Sequence[Any], offsets: Any) -> list[Any]:
        shapes = self.request.shapes
        if shapes.groups:
            return [multiply_groups(library, shapes, operands[0], b, offsets) for b in operands[1:]]
        return [(operands[0] @ b.swapaxes(-1, -2)).reshape(shapes.result) for b in operands[1:]]

    def _by_row(self, library: Library, given: Any, offsets: Any) -> Any:
        shapes = self.request.shapes
        if not is_per_group(shapes, given):
            return given
        group = group_of_each(library, offsets, shapes.rows[0])
        return given[library.module.clip(group, 0, len(given) - 1), 0]

    def __call__(self, *args: Any) -> list[Any]:
        request, library, rest = self.request, library_of(args), iter(args)
        partials = [next(rest)] if request.partials else []
        operands, scales, given, inputs = (
            list(islice(rest, len(part)))
            for part in (request.operands, request.scales, request.indices, request.inputs)
        )
        indices = dict(zip(request.indices, given, strict=True))
        stored, offsets = [result.dtype for result in request.results], indices.get("offsets")
        results = tuple(
            (at, self.real if dtype in _LARGEST else dtype)
            for (at, _), dtype in zip(request.graph.results, stored, strict=True)
        )
        with library.allowing(self.summed):
            if self.multiply:
                sums = [self.multiply(library, *(library.cast(x, self.summed) for x in operands))]
            elif partials:
                sums = [library.cast(partials[0], self.summed).sum(0)]
            else:
                operands = [self._rows_by_k(*item, scales, indices) for item in enumerate(operands)]
                sums = self._sums(library, operands, offsets)
            sums = [library.cast(x, self.real) for x in sums]
            inputs = [self._by_row(library, x, offsets) for x in inputs]
            graph = request.graph._replace(results=results)
            values = evaluate(graph, [*sums, *inputs], self.real, request.shapes.result)
            if is_unchecked := any(not is_inspected(x) for x in given):
                values = poisoned(library, request, indices, values)
            if len(graph.nodes) > 1 or partials or scales:  # K alone shows that a bare sum fits
                for value in (
                    x for x, dtype in zip(values, stored, strict=True) if dtype == "int32"
                ):
                    _check_fits_int32(value)
            values = [_narrowed(library, *item) for item in zip(values, stored, strict=True)]
        for at, target in zip(request.scattered, rest, strict=True):
            values[at] = library.put_rows(target, indices["scatter"], values[at])
            if is_unchecked:
                values[at] = poisoned_by_scatter(library, indices["scatter"], values[at])
        return values


def record_on_cpu(plan: Plan, request: Request, multiply: Callable[..., Any] | None = None) -> None:
    leading = (request.partials,) if request.partials else request.operands
    scales, results = [scale.value for scale in request.scales], tuple(request.results)
    given = (*leading, *scales, *request.indices.values(), *request.inputs)
    is_wide = any(isinstance(x, Array) and x.dtype == "float64" for x in (*given, *results))
    is_whole = bool(leading) and leading[0].dtype in INTEGERS  # which float64 sums exactly
    is_wide = is_wide or (is_whole and any(is_integer(kind_of(x)) for x in request.inputs))
    real = "float64" if is_wide or any(x.dtype == "int32" for x in results) else "float32"
    summed = "float64" if is_whole else real
    function = _Gemm(request, summed, real, multiply)
    targets = [results[at] for at in request.scattered]
    plan.steps.append(Compute(function, (*given, *targets), results))
