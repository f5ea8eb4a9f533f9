"""A product on a CPU: the framework's own, and then the epilogue by its ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...arrays.library import Library, library_of
from ...arrays.plan import Array, Compute, Plan
from ...fusion.evaluation import evaluate
from ...fusion.graph import Graph
from .arithmetic import FLOAT8S, INTEGERS
from .scales import Scale, times_scale
from .shapes import Shapes

_LARGEST = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 2**7 - 1, "int32": 2**31 - 1}


def _narrowed(library: Library, value: Any, dtype: str) -> Any:
    """As words.cuh does it: the frameworks' own casts would wrap round, or give NaN."""
    if dtype in INTEGERS:
        rounded = library.module.nan_to_num(value).round()
        value = library.module.clip(rounded, -1 - _LARGEST[dtype], _LARGEST[dtype])
    elif dtype in FLOAT8S:
        value = library.module.clip(value, -_LARGEST[dtype], _LARGEST[dtype])
    return library.cast(value, dtype)


class _Product(NamedTuple):
    """Takes the factors, the scales and the inputs."""

    graph: Graph
    shapes: Shapes
    is_linear: bool
    scales: Sequence[Scale]
    summed: str  # the dtype of the product
    real: str  # and that of the epilogue
    stored: Sequence[str]

    def _rows_by_k(
        self, library: Library, position: int, factor: Any, scales: Sequence[Any]
    ) -> Any:
        k_is_last = self.is_linear or not position or factor.ndim == 1
        factor = library.cast(factor, self.summed)
        factor = (
            factor[None] if factor.ndim == 1 else factor if k_is_last else factor.swapaxes(-1, -2)
        )
        for scale, value in zip(self.scales, scales, strict=False):
            if scale.factor == position:
                factor = times_scale(library, factor, value, scale.sharers, k_is_last)
        return factor

    def __call__(self, *args: Any) -> list[Any]:
        library, count = library_of(args), self.graph.accumulators and self.graph.accumulators + 1
        with library.allowing(self.summed):
            factors = [
                self._rows_by_k(library, *item, args[count:]) for item in enumerate(args[:count])
            ]
            sums = [
                (factors[0] @ b.swapaxes(-1, -2)).reshape(self.shapes.result) for b in factors[1:]
            ]
            given = [*(library.cast(x, self.real) for x in sums), *args[count + len(self.scales) :]]
            results = evaluate(self.graph, given, self.real, self.shapes.result)
            return [_narrowed(library, *item) for item in zip(results, self.stored, strict=True)]


def record_on_cpu(
    plan: Plan,
    graph: Graph,
    shapes: Shapes,
    is_linear: bool,
    factors: Sequence[Array],
    inputs: Sequence[Any],
    results: Sequence[Array],
    scales: Sequence[Scale],
) -> None:
    given = (*factors, *(scale.value for scale in scales), *inputs)
    stored = [result.dtype for result in results]
    is_wide = any(isinstance(x, Array) and x.dtype == "float64" for x in (*given, *results))
    real = "float64" if is_wide or "int32" in stored else "float32"
    summed = "float64" if factors and factors[0].dtype in INTEGERS else real  # in which it is exact
    pairs = zip(graph.results, stored, strict=True)
    graph = graph._replace(
        results=tuple((at, real if x in _LARGEST else x) for (at, _), x in pairs)
    )
    function = _Product(graph, shapes, is_linear, scales, summed, real, stored)
    plan.steps.append(Compute(function, given, tuple(results)))
