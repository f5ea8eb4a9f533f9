"""A product on a CPU: the framework's own, and then the epilogue by its ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...arrays.library import Library, library_of
from ...arrays.plan import Array, Compute, Plan
from ...fusion.evaluation import evaluate
from .arithmetic import FLOAT8S, INTEGERS
from .groups import group_of_each, is_per_group, multiply_groups
from .moving import take_on_cpu
from .request import Request
from .scales import times_scale

_LARGEST = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 2**7 - 1, "int32": 2**31 - 1}


def _narrowed(library: Library, value: Any, dtype: str) -> Any:
    """As words.cuh does it: the frameworks' own casts would wrap round, or give NaN."""
    if dtype in INTEGERS:
        rounded = library.module.nan_to_num(value).round()
        value = library.module.clip(rounded, -1 - _LARGEST[dtype], _LARGEST[dtype])
    elif dtype in FLOAT8S:
        value = library.module.clip(value, -_LARGEST[dtype], _LARGEST[dtype])
    return library.cast(value, dtype)


@dataclass(frozen=True)
class _Product:
    """Takes the factors or the partials, the scales, the indices, the inputs and the targets."""

    request: Request
    summed: str  # the dtype of the product
    real: str  # and that of the epilogue
    saturates: bool
    multiply: Callable[..., Any] | None  # in place of a product of matrices

    def _rows_by_k(
        self, position: int, factor: Any, scales: Sequence[Any], indices: Mapping[str, Any]
    ) -> Any:
        library, k_is_last = library_of([factor]), self.request.is_linear or not position
        factor = library.cast(factor, self.summed)
        if factor.ndim == 1:
            factor, k_is_last = factor[None], True
        factor = factor if k_is_last else factor.swapaxes(-1, -2)
        for scale, value in zip(self.request.scales, scales, strict=True):
            if scale.factor == position:
                factor = times_scale(library, factor, value, scale.sharers, k_is_last)
        index = indices.get("gather_b" if position else "gather_a")
        return factor if index is None else take_on_cpu(factor, index)

    def _sums(self, library: Library, factors: Sequence[Any], offsets: Any) -> list[Any]:
        shapes = self.request.shapes
        if shapes.groups:
            return [multiply_groups(library, shapes, factors[0], b, offsets) for b in factors[1:]]
        return [(factors[0] @ b.swapaxes(-1, -2)).reshape(shapes.result) for b in factors[1:]]

    def _by_row(self, library: Library, operand: Any, offsets: Any) -> Any:
        shapes = self.request.shapes
        if not is_per_group(shapes, operand):
            return operand
        group = group_of_each(library, offsets, shapes.rows[0])
        return operand[library.module.clip(group, 0, len(operand) - 1), 0]

    def __call__(self, *args: Any) -> list[Any]:
        request, library, rest = self.request, library_of(args), iter(args)
        partials = [next(rest)] if request.partials else []
        factors, scales, given, inputs = (
            list(islice(rest, len(part)))
            for part in (request.factors, request.scales, request.indices, request.inputs)
        )
        indices = dict(zip(request.indices, given, strict=True))
        stored, offsets = [result.dtype for result in request.results], indices.get("offsets")
        results = tuple(
            (at, self.real if dtype in _LARGEST else dtype)
            for (at, _), dtype in zip(request.graph.results, stored, strict=True)
        )
        with library.allowing(self.summed):
            if self.multiply:
                sums = [self.multiply(library, *(library.cast(x, self.summed) for x in factors))]
            elif partials:
                sums = [library.cast(partials[0], self.summed).sum(0)]
            else:
                factors = [self._rows_by_k(*item, scales, indices) for item in enumerate(factors)]
                sums = self._sums(library, factors, offsets)
            if self.saturates:
                sums = [library.module.clip(x, -(2.0**31), 2.0**31 - 1) for x in sums]
            sums = [library.cast(x, self.real) for x in sums]
            inputs = [self._by_row(library, x, offsets) for x in inputs]
            graph = request.graph._replace(results=results)
            values = evaluate(graph, [*sums, *inputs], self.real, request.shapes.result)
            values = [_narrowed(library, *item) for item in zip(values, stored, strict=True)]
        for at, target in zip(request.scattered, rest, strict=True):
            values[at] = library.put_rows(target, indices["scatter"], values[at])
        return values


def record_on_cpu(plan: Plan, request: Request, multiply: Callable[..., Any] | None = None) -> None:
    leading = (request.partials,) if request.partials else request.factors
    scales, results = [scale.value for scale in request.scales], tuple(request.results)
    given = (*leading, *scales, *request.indices.values(), *request.inputs)
    is_wide = any(isinstance(x, Array) and x.dtype == "float64" for x in (*given, *results))
    real = "float64" if is_wide or any(x.dtype == "int32" for x in results) else "float32"
    is_whole = bool(leading) and leading[0].dtype in INTEGERS  # which float64 sums exactly
    summed = "float64" if is_whole else real
    function = _Product(request, summed, real, is_whole and not scales, multiply)
    targets = [results[at] for at in request.scattered]
    plan.steps.append(Compute(function, (*given, *targets), results))
