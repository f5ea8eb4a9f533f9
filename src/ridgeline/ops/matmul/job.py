"""A product as a kernel sees it: matrices with two batch axes."""

import math
from typing import Any, NamedTuple

from ...arrays.plan import VECTOR_BYTES, Array, Extents, dense_strides
from ...fusion.graph import Graph
from ...spec.dtypes import ELEMENTS
from .arithmetic import INTEGERS, Math


class Matrix(NamedTuple):
    """A view of `array` as (outer, inner, rows, columns). A broadcast axis has a stride of 0."""

    array: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, array: Array, shape: tuple[int, ...]) -> "Matrix":
        return cls(array, shape, dense_strides(shape))

    @property
    def element_bytes(self) -> int:
        return ELEMENTS[self.array.dtype].size

    @property
    def args(self) -> tuple[Extents, Array]:
        """For a `View` and its layout."""
        return Extents(self.shape + self.strides), self.array

    def transposed(self) -> "Matrix":
        shape, strides = ((*axes[:2], axes[3], axes[2]) for axes in (self.shape, self.strides))
        return Matrix(self.array, shape, strides)

    def has_lines(self, alignment: int = VECTOR_BYTES) -> bool:
        """Whether its rows are contiguous, and each starts on a multiple of so many bytes."""
        steps = zip(self.shape[:3], self.strides, strict=False)
        return (
            (self.strides[3] == 1 or self.shape[3] == 1)
            and (self.array.aligned or alignment == self.element_bytes)
            and all(stride * self.element_bytes % alignment == 0 for n, stride in steps if n > 1)
        )

    @property
    def has_vectors(self) -> bool:
        """Whether its rows are whole, aligned vectors. A store, by TMA too, writes nothing less."""
        return self.has_lines() and self.shape[3] * self.element_bytes % VECTOR_BYTES == 0

    @property
    def suits_tma(self) -> bool:
        return self.has_lines() and (self.shape[2] == 1 or self.strides[2] >= self.shape[3])


class Reduction(NamedTuple):
    """A result that the kernel leaves in parts."""

    operation: str
    result: Array
    batch: tuple[tuple[int, bool], ...]  # each batch axis's extent, and whether it is reduced
    over_rows: bool
    over_columns: bool
    terms: int  # the elements behind each of the result's

    def transposed(self) -> "Reduction":
        return self._replace(over_rows=self.over_columns, over_columns=self.over_rows)


class Form(NamedTuple):
    """What is done with one side's factors."""

    math: Math = Math.HALF
    scales: tuple[Matrix, ...] = ()  # for each factor: (rows / sharers, steps)
    sharers: int = 0


class Job(NamedTuple):
    """`left` times `right` transposed: both are (rows, K), and one may have two matrices."""

    graph: Graph
    shape: tuple[int, ...]  # outer, inner, M, N
    k: int
    left: tuple[Matrix, ...]
    right: tuple[Matrix, ...]
    inputs: tuple[Any, ...]  # matrices and numbers
    outputs: tuple[Matrix | Reduction, ...]
    forms: tuple[Form, Form] = (Form(), Form())

    @property
    def real(self) -> str:
        """The dtype of the epilogue's values. A float32 could not hold every int32."""
        stored = {(x.array if isinstance(x, Matrix) else x.result).dtype for x in self.outputs}
        summed, count = self.forms[0].math.accumulator, self.graph.accumulators
        if summed == "int32" and stored <= {*INTEGERS} and len(self.graph.nodes) == count:
            return summed
        read = {x.array.dtype for x in self.inputs if isinstance(x, Matrix) and not count}
        return (
            "float64" if "int32" in stored or "float64" in {summed, *stored, *read} else "float32"
        )

    @property
    def batches(self) -> int:
        return math.prod(self.shape[:2])

    def swapped(self) -> "Job":
        """The same job as the transposed product."""
        outer, inner, m, n = self.shape
        return self._replace(
            shape=(outer, inner, n, m),
            left=self.right,
            right=self.left,
            forms=(self.forms[1], self.forms[0]),
            inputs=tuple(x.transposed() if isinstance(x, Matrix) else x for x in self.inputs),
            outputs=tuple(output.transposed() for output in self.outputs),
        )
