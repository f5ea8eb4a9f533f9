"""Declares the kernel of a skeleton and an epilogue. tile.cuh has the types of its args."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path

from ...fusion.graph import Graph
from ...kernel import Cuda, Kernel
from ...spec import DType, Shape, Tensor, Var
from ...spec.expr import IntLike
from ...spec.interface import Arg, Struct, TensorMap
from ...spec.params import Access, Param, View
from .access import Operands, Reader, Writer
from .arithmetic import FACTOR_DTYPES, FLOAT8S, Math
from .conv.window import FIELDS, Unfolding, in_shapes
from .shapes import Groups
from .skeleton import Side, Skeleton
from .source import chunk_of, constants_of, source_of

FOLDER = Path(__file__).parent
HALVES = ("float16", "bfloat16")

# Inputs of these names are int32 scalars on the device, for the scheduler of a persistent kernel
# that is not swapped. It skips the tiles past so many rows, or the steps past so much of K; with
# none of K left it writes nothing. Other kernels do all the work.
ROW_LIMIT, K_LIMIT = "row limit", "k limit"

_SIZES = ("outer", "inner", "m", "n", "k", "splits", "band", "blocks")
_INDICES = ("gather_left", "gather_right", "scatter", "offsets")


def view(name: str, shape: Sequence[IntLike | None], dtype: str | DType, access: Access) -> View:
    """An extent that is None is the view's own."""
    extents = [Var(f"{name}_extent{i}", "int64") if n is None else n for i, n in enumerate(shape)]
    strides = [Var(f"{name}_stride{axis}", "int64") for axis in range(4)]
    return View(name, extents, dtype, strides=strides, access=access)


def _fields(matrices: Sequence[View | None], count: int) -> Iterator[Arg]:
    """Those of `count` of tile.cuh's `Matrix`."""
    for matrix in matrices:
        yield from (matrix, *(matrix.strides or ())) if matrix else [None] * 5
    yield from [None] * 5 * (count - len(matrices))


def _factor_maps(
    factors: Sequence[View], side: Side, rows: int, sharers: int, corners: tuple[Var, ...]
) -> list[TensorMap]:
    lines = (side.math.tile_k if side.transposed else rows // side.sources) // sharers
    box, as_tf32 = (lines, side.math.tile_k), side.math is Math.TF32
    if side.unfolded:
        return [TensorMap(factors[0], box, False, as_tf32, corners)]
    return [TensorMap(factor, box, side.transposed, as_tf32) for factor in factors]


def _window() -> tuple[list[Shape], tuple[Var, ...]]:
    """The parameters of a convolution's `Window`, and those of their fields that TMA needs."""
    fields = [Var(name, "int64") for name in FIELDS]
    shapes = [Shape(f"window{at}", part) for at, part in enumerate(in_shapes(fields))]
    walk = product(("lower", "upper", "stride"), ("across", "down"))
    return shapes, tuple(Var(f"{axis}_{name}", "int64") for name, axis in walk)


def _limits(skeleton: Skeleton, graph: Graph, readers: Sequence[Reader | None]) -> dict[str, int]:
    arrays = [name for name, reader in zip(graph.inputs, readers, strict=True) if reader]
    return {
        constant: arrays.index(name) if name in arrays and skeleton.source == "hopper" else -1
        for constant, name in (("ROW_LIMIT", ROW_LIMIT), ("K_LIMIT", K_LIMIT))
    }


class _Problem:
    """One of a launch's problems: its parameters, and its fields of `Params` and of `Maps`.

    The parameters are the sizes, the factors, their scales, the inputs, the outputs, the
    workspaces, the indices and a convolution's window.
    """

    def __init__(self, skeleton: Skeleton, graph: Graph, operands: Operands, suffix: str) -> None:
        self._skeleton, self._suffix = skeleton, suffix
        self.sizes = [Var(name + suffix, "int64") for name in _SIZES]
        self._outer, self._inner, self._m, self._n, self._k = self.sizes[:5]
        element = DType("T", FACTOR_DTYPES)
        of_b = DType("U", FLOAT8S) if skeleton.b.math.is_float8 else element
        left = self._factors("left", skeleton.a, self._m, element)
        right = self._factors("right", skeleton.b, self._n, of_b)
        scales = [
            view(f"{factor.name}_scale", [None] * 4, "float32", "read") if side.scales else None
            for factors, side in ((left, skeleton.a), (right, skeleton.b))
            for factor in factors
        ]
        inputs = [
            self._input(re.sub(r"\W", "", name) + suffix, reader, operands.real)
            for name, reader in zip(graph.inputs, operands.readers, strict=True)
        ]
        outputs = [self._output(*item) for item in enumerate(operands.writers)]
        partials, arrivals = self._workspaces(operands)
        indices = [
            self._index(name + suffix, dtype) if dtype else None
            for name, dtype in zip(_INDICES, operands.indices, strict=True)
        ]
        scattered = [
            x for x, writer in zip(outputs, operands.writers, strict=True) if writer.scatters
        ]
        bounds = [views[0].shape[2] if views else 0 for views in (left, right, scattered)]
        bounds.append(self._k if skeleton.groups is Groups.OF_K else self._m)

        self.params: list[Param] = [Shape("sizes" + suffix, self.sizes)]
        for param in (*left, *right, *scales, *inputs, *outputs, partials, arrivals, *indices):
            if isinstance(param, Tensor | Var):
                self.params += [param.layout, param] if isinstance(param, View) else [param]
        arrays = [x for x in (*inputs, *outputs) if isinstance(x, View)]
        numbers = [x for x in inputs if isinstance(x, Var)]
        self.fields: list[Arg] = [
            *self.sizes[:-1],
            *_fields([*left, *right], 3),
            *_fields([partials], 1),
            arrivals,
            *_fields(arrays, max(1, len(arrays))),
            *numbers,
            *[None] * (not numbers),
            *_fields(scales, 3),
        ]
        for index, bound in zip(indices, bounds, strict=True):
            self.fields += (
                [index, *(index.strides or ()), int(index.dtype == "int64"), bound]
                if index
                else [None] * 4
            )
        window, corners = _window()
        if skeleton.unfolding:
            self.params += window
            self.fields += [field for part in window for field in part.dims]
        chunk = chunk_of(skeleton, operands)
        self.maps = [
            *_factor_maps(left, skeleton.a, skeleton.tile_m, skeleton.cluster[1], corners),
            *_factor_maps(right, skeleton.b, skeleton.tile_n, skeleton.cluster[0], corners),
            *(
                TensorMap(output, (16, chunk))
                if writer.storer == "tma"
                else TensorMap(output, (chunk, 16), transposed=True)
                for output, writer in zip(outputs, operands.writers, strict=True)
                if writer.uses_tma
            ),
        ]

    def _factors(self, name: str, side: Side, rows: Var, dtype: DType) -> list[View]:
        shape = [self._outer, self._inner, None if side.gathered else rows, self._k]
        if side.unfolded or self._skeleton.unfolding in (Unfolding.OF_ROWS, Unfolding.OF_PHASES):
            shape = [None] * 4  # an image or a filter
        count = side.sources * (self._skeleton.source != "pointwise")
        return [view(name + "2" * i + self._suffix, shape, dtype, "read") for i in range(count)]

    def _input(self, name: str, reader: Reader | None, real: str) -> View | Var:
        if not reader:
            return Var(name, real)
        shape = self._outer, 1 if reader.is_shared else self._inner, self._m, self._n
        return view(name, shape, reader.dtype, "read")

    def _output(self, index: int, writer: Writer) -> View:
        groups = self._skeleton.groups
        shape = (
            self._outer,
            1 if groups is Groups.OF_ROWS else self._inner,
            None if writer.over_rows or writer.scatters else self._m,
            None if writer.over_columns else self._n,
        )
        # A list's results are new, so the launcher need not compare each with every input.
        access: Access = "scratch" if groups is Groups.LIST else "write"
        return view(f"out{index or ''}{self._suffix}", shape, writer.dtype, access)

    def _workspaces(self, operands: Operands) -> tuple[View | None, Tensor | None]:
        skeleton, mode = self._skeleton, self._skeleton.split_mode
        if mode not in ("serial", "parallel"):
            return None, None
        dtype = operands.single_partials or skeleton.a.math.accumulator
        access: Access = "read" if skeleton.source == "pointwise" else "write"
        arrivals = Tensor(
            "arrivals", [Var("warps", "int64")], "int32", access="scratch", zeroed=True
        )
        partials = view("partials", (None, None, self._m, None), dtype, access)
        return partials, arrivals if mode == "serial" else None

    @staticmethod
    def _index(name: str, dtype: str) -> Tensor:
        count, stride = Var(f"{name}_count", "int64"), Var(f"{name}_stride", "int64")
        return Tensor(name, [count], dtype, strides=[stride])


@lru_cache(maxsize=1024)
def gemm_kernel(skeleton: Skeleton, graph: Graph, operands: Operands) -> Kernel:
    suffixes = ["", *(f"_of_{number}" for number in range(1, operands.problems))]
    problems = [_Problem(skeleton, graph, operands, suffix) for suffix in suffixes]
    maps = Struct("maps", "Maps", tuple(x for problem in problems for x in problem.maps))
    fields = Struct(
        "problems", "Problems", tuple(x for problem in problems for x in problem.fields)
    )
    *_, splits, _, blocks = problems[0].sizes
    return Kernel(
        "gemm",
        [param for problem in problems for param in problem.params],
        [maps, fields] if skeleton.source == "hopper" else [fields],
        cuda=Cuda(
            source_of(skeleton, graph, operands),
            grid=blocks,
            block=skeleton.threads,
            cluster=splits if skeleton.split_mode == "cluster" else math.prod(skeleton.cluster),
            shared_memory=skeleton.shared_bytes,
            pdl=True,
        ),
        constants=constants_of(skeleton, graph, operands)
        | _limits(skeleton, graph, operands.readers),
        include_dirs=[FOLDER],
    )
