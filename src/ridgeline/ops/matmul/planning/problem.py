"""A GEMM as a kernel sees it: matrices with two batch axes."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

from ....arrays.plan import VECTOR_BYTES, Array, Extents, dense_strides
from ....fusion.graph import Graph
from ....fusion.integers import deciding_inputs, is_integer, kind_of
from ....spec.dtypes import ELEMENTS
from ..dtypes import EXACT_INT8_K, INTEGERS, Math
from ..shapes import Groups
from .im2col import Unfolding, Window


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

    def with_rows(self, rows: int) -> "Matrix":
        return self._replace(shape=(*self.shape[:2], rows, self.shape[3]))

    def first(self) -> "Matrix":
        """The first matrix, for any place in the batch."""
        return Matrix(self.array, (1, 1, *self.shape[2:]), (0, 0, *self.strides[2:]))

    def distinct(self) -> "Matrix":
        """Without the repeats along batch axes."""
        batch = (
            n if stride else 1 for n, stride in zip(self.shape[:2], self.strides, strict=False)
        )
        return self._replace(shape=(*batch, *self.shape[2:]))

    def like(self, array: Array, shape: tuple[int, ...]) -> "Matrix":
        """A view of `array`, which is dense in `shape`, with this one's batch axes."""
        strides = (stride * (n > 1) for n, stride in zip(shape, dense_strides(shape), strict=True))
        return Matrix(array, self.shape, tuple(strides))

    def has_lines(self, alignment: int = VECTOR_BYTES) -> bool:
        """Whether its rows are contiguous, and each starts on a multiple of so many bytes."""
        (outer, inner, rows, columns), strides, size = self.shape, self.strides, self.element_bytes
        step = math.gcd(strides[0] * (outer > 1), strides[1] * (inner > 1), strides[2] * (rows > 1))
        is_aligned = (self.array.aligned or alignment == size) and step * size % alignment == 0
        return is_aligned and (strides[3] == 1 or columns == 1)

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


class Operand(NamedTuple):
    """A or B, as (rows, K). Its storage dtype is its matrices' own, whatever the other's is."""

    matrices: tuple[Matrix, ...] = ()  # two if it is a pair, and none for an epilogue alone
    math: Math = Math.HALF
    scales: tuple[Matrix, ...] = ()  # for each matrix: (rows / sharers, steps)
    sharers: int = 0
    gather: Array | None = None  # picks the rows
    source_rows: int = 0  # that it picks among
    is_picked: bool = False  # beforehand, so that the kernel only checks the gather
    is_unfolded: bool = False  # it is an image: (image, y, x, channel)
    # Of a B whose line merges a convolution's groups: the channels of each. A filter then holds
    # only the blocks on its diagonal. With an image, only those of the result are kept.
    diagonal: int = 0
    further: tuple[tuple[Matrix, ...], ...] = ()  # like `matrices`; each continues K, from a step

    @property
    def gathers(self) -> bool:
        return bool(self.gather) and not self.is_picked


class GemmProblem(NamedTuple):
    """`a` times `b` transposed, over `k`. A record holds all that is particular to each."""

    graph: Graph
    shape: tuple[int, ...]  # outer, inner, M, N
    k: int
    a: Operand
    b: Operand
    inputs: tuple[Any, ...]  # matrices and numbers
    outputs: tuple[Matrix | Reduction, ...]
    groups: Groups = Groups.NONE
    offsets: Array | None = None
    scatter: Array | None = None
    scattered: tuple[int, ...] = ()  # among the outputs
    owners: Array | None = None  # see check_indices.cuh
    keeps_rows: bool = False  # that the scatter does not reach
    partials: Matrix | None = None  # in place of operands: (parts, batch, M, N), to add up
    window: Window | None = None  # of a convolution; a filter is (group, tap, rows, channel)
    then: "GemmProblem | None" = None  # adds up the parts of this one, which has no epilogue

    @property
    def result(self) -> tuple[int, ...]:
        """Its shape. Groups of rows share one matrix."""
        return (1, 1, *self.shape[2:]) if self.groups is Groups.OF_ROWS else self.shape

    @property
    def indices(self) -> tuple[Array | None, ...]:
        return self.a.gather, self.b.gather, self.scatter, self.offsets

    @property
    def operand_matrices(self) -> tuple[Matrix, ...]:
        return self.a.matrices + self.b.matrices

    @property
    def first_steps(self) -> tuple[int, ...]:
        """Of each further pair of operands, and of what would follow the last."""
        extents = (x[0].shape[3] for x in (self.a.matrices, *self.a.further))
        return tuple(accumulate(-(-k // self.a.math.tile_k) for k in extents))

    @property
    def int8_parts(self) -> int:
        """The fewest parts of K whose int32 sums cannot overflow."""
        return -(-self.k // EXACT_INT8_K) if self.a.math is Math.INT8 else 1

    @property
    def can_swap(self) -> bool:
        moves_rows = self.scatter or self.unfolding is Unfolding.OF_PHASES
        return not (moves_rows or self.groups is Groups.OF_ROWS or self.then or self.b.diagonal)

    @property
    def unfolding(self) -> Unfolding:
        return self.window.unfolding if self.window else Unfolding.NONE

    def tiled_rows(self, multiple: int) -> int:
        """What the scheduler deals out. Each phase is padded to a multiple of so many rows."""
        if not self.window or self.unfolding is not Unfolding.OF_PHASES:
            return self.shape[2]
        return self.window.phases * self.window.phase_rows(self.shape[0], multiple)

    @property
    def real(self) -> str:
        """The dtype of the epilogue's values. A float32 could not hold every int32."""
        stored = {(x.array if isinstance(x, Matrix) else x.result).dtype for x in self.outputs}
        summed, count = self.a.math.accumulator, self.graph.accumulators
        if summed == "int32" and stored <= {*INTEGERS} and len(self.graph.nodes) == count:
            return summed
        given = zip(self.graph.inputs, self.inputs, strict=False)  # it may have none yet
        wide = {name for name, x in given if isinstance(x, Matrix) and x.array.dtype == "float64"}
        reads_wide = wide and (not count or wide & deciding_inputs(self.graph))
        is_whole = "int32" in stored or (
            summed == "int32" and any(map(is_integer, self.input_kinds))
        )
        return "float64" if is_whole or reads_wide or "float64" in {summed, *stored} else "float32"

    @property
    def input_kinds(self) -> tuple[str, ...]:
        return tuple(kind_of(x.array if isinstance(x, Matrix) else x) for x in self.inputs)

    @property
    def batches(self) -> int:
        return math.prod(self.shape[:2])

    def swapped(self) -> "GemmProblem":
        """The same problem as the transposed GEMM."""
        outer, inner, m, n = self.shape
        return self._replace(
            shape=(outer, inner, n, m),
            a=self.b,
            b=self.a,
            inputs=tuple(x.transposed() if isinstance(x, Matrix) else x for x in self.inputs),
            outputs=tuple(output.transposed() for output in self.outputs),
        )
