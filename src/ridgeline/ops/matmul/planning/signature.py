"""Declares the kernel of some traits and an epilogue. tile.cuh has the types of its args."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from ....fusion.graph import Graph
from ....kernel import Cuda, Kernel
from ....spec import DType, Shape, Tensor, Var
from ....spec.expr import IntLike
from ....spec.interface import Arg, Struct, TensorMap
from ....spec.params import Access, Param, View
from ..dtypes import OPERAND_DTYPES, Math
from ..shapes import Groups
from .codegen import chunk_of, constants_of, source_of
from .epilogue_io import EpilogueIO, Reader, Writer
from .im2col import FIELDS, Unfolding, in_shapes
from .traits import KernelTraits, OperandTraits

DEVICE_FOLDER = Path(__file__).parents[1] / "device"
HALVES = ("float16", "bfloat16")

# Inputs of these names are int32 scalars on the device, for the scheduler of a persistent kernel
# that is not swapped. It skips the tiles past so many rows, or the steps past so much of K; with
# none of K left it writes nothing. Other kernels do all the work.
ROW_LIMIT, K_LIMIT = "row limit", "k limit"
# With inputs of these names, an int64 array and a float, the last pair's product meets the dropout
# of `low_rank`. That pair has to be one step of K, in a kernel that is neither swapped nor split.
DROPOUT_SEED, DROPOUT_THRESHOLD = "dropout seed", "dropout threshold"

_SIZES = ("outer", "inner", "m", "n", "k", "splits", "band", "blocks")
_INDICES = ("gather_left", "gather_right", "scatter", "offsets")


def view(name: str, shape: Sequence[IntLike | None], dtype: str | DType, access: Access) -> View:
    """An extent that is None is the view's own."""
    extents = [Var(f"{name}_extent{i}", "int64") if n is None else n for i, n in enumerate(shape)]
    strides = [Var(f"{name}_stride{axis}", "int64") for axis in range(4)]
    return View(name, extents, dtype, strides=strides, access=access)


def matrix_fields(matrices: Sequence[View | None], count: int) -> Iterator[Arg]:
    """Those of `count` of matrix.cuh's `Matrix`."""
    for matrix in matrices:
        yield from (matrix, *(matrix.strides or ())) if matrix else [None] * 5
    yield from [None] * 5 * (count - len(matrices))


def _operand_maps(
    operands: Sequence[View], side: OperandTraits, rows: int, sharers: int, corners: tuple[Var, ...]
) -> list[TensorMap]:
    lines = (side.math.tile_k if side.transposed else rows // side.sources) // sharers
    box, as_tf32 = (lines, side.math.tile_k), side.math is Math.TF32
    if side.unfolded:
        return [TensorMap(operands[0], box, False, as_tf32, corners)]
    return [TensorMap(operand, box, side.transposed, as_tf32) for operand in operands]


def _last_box(whole: TensorMap) -> TensorMap:
    """The same map, with the box that ends where the rows do."""
    lines, length = whole.box
    return replace(whole, box=((whole.tensor.shape[2] - 1) % lines + 1, length))


def window_params() -> list[Shape]:
    """Those of a convolution's `Window`."""
    fields = [Var(name, "int64") for name in FIELDS]
    return [Shape(f"window{at}", part) for at, part in enumerate(in_shapes(fields))]


def _corners() -> tuple[Var, ...]:
    """The fields of a window that TMA needs."""
    walk = product(("lower", "upper", "stride"), ("across", "down"))
    return tuple(Var(f"{axis}_{name}", "int64") for name, axis in walk)


def _named_inputs(traits: KernelTraits, graph: Graph, io: EpilogueIO) -> dict[str, int]:
    """The place of each that the main loop reads, among the arrays or the numbers, or -1."""
    pairs = [*zip(graph.inputs, io.readers, strict=True)] * (traits.source == "hopper")
    arrays, numbers = ([name for name, x in pairs if bool(x) is kind] for kind in (True, False))
    places = {name: at for names in (arrays, numbers) for at, name in enumerate(names)}
    named = ROW_LIMIT, K_LIMIT, DROPOUT_SEED, DROPOUT_THRESHOLD
    return {name.upper().replace(" ", "_"): places.get(name, -1) for name in named}


class _ProblemSignature:
    """One of a launch's problems: its parameters, and its fields of `Params` and of `Maps`.

    The parameters are the sizes, the operands, their scales, the inputs, the outputs, the
    workspaces, the indices, a scatter's owners, the gathers' bounds, a convolution's window, and
    any further pairs of operands.
    """

    def __init__(self, traits: KernelTraits, graph: Graph, io: EpilogueIO, suffix: str) -> None:
        self._traits, self._suffix = traits, suffix
        self.sizes = [Var(name + suffix, "int64") for name in _SIZES]
        self._outer, self._inner, self._m, self._n, self._k = self.sizes[:5]
        left = self._operands("left", traits.a, self._m, DType("T", OPERAND_DTYPES))
        right = self._operands("right", traits.b, self._n, DType("U", OPERAND_DTYPES))
        scales = [
            view(f"{operand.name}_scale", [None] * 4, "float32", "read") if side.scales else None
            for operands, side in ((left, traits.a), (right, traits.b))
            for operand in operands
        ]
        inputs = [
            self._input(
                re.sub(r"\W", "", name) + suffix, reader, "int64" if at in io.exact else io.real
            )
            for at, name, reader in zip(
                graph.positions("input"), graph.inputs, io.readers, strict=True
            )
        ]
        outputs = [self._output(*item) for item in enumerate(io.writers)]
        partials, arrivals = self._workspaces(io)
        indices = [
            self._index(name + suffix, dtype) if dtype else None
            for name, dtype in zip(_INDICES, io.indices, strict=True)
        ]
        scattered = [x for x, writer in zip(outputs, io.writers, strict=True) if writer.scatters]
        sources = [Var(f"{x.name}_bound", "int64") if x else None for x in indices[:2]]
        targets = scattered[0].shape[2] if scattered else 0
        bounds = [*sources, targets, self._k if traits.groups is Groups.OF_K else self._m]
        owners = [Tensor(f"owners{suffix}", [targets], "int32", access="scratch")] * bool(scattered)

        self.params: list[Param] = [Shape("sizes" + suffix, self.sizes)]
        of_indices = (*indices, *owners, *sources)
        for param in (*left, *right, *scales, *inputs, *outputs, partials, arrivals, *of_indices):
            if isinstance(param, Tensor | Var):
                self.params += [param.layout, param] if isinstance(param, View) else [param]
        arrays = [x for x in (*inputs, *outputs) if isinstance(x, View)]
        numbers = [x for x in inputs if isinstance(x, Var)]
        self.fields: list[Arg] = [
            *self.sizes[:-1],
            *matrix_fields([*left, *right], 3),
            *matrix_fields([partials], 1),
            arrivals,
            *matrix_fields(arrays, max(1, len(arrays))),
            *numbers,
            *[None] * (not numbers),
            *matrix_fields(scales, 3),
        ]
        for index, bound in zip(indices, bounds, strict=True):
            self.fields += (
                [index, *(index.strides or ()), int(index.dtype == "int64"), bound]
                if index
                else [None] * 4
            )
        first_steps = [Var(f"first_step{at}", "int64") for at in range(traits.further_pairs)]
        self.fields += *first_steps, *owners
        window, corners = window_params(), _corners()
        if traits.unfolding:
            self.params += window
            self.fields += [field for part in window for field in part.dims]
        chunk = chunk_of(traits, io)
        self.maps = [
            *_operand_maps(left, traits.a, traits.tile_m, traits.cluster[1], corners),
            *_operand_maps(right, traits.b, traits.tile_n, traits.cluster[0], corners),
            *(
                TensorMap(output, (16, chunk))
                if writer.storer == "tma"
                else TensorMap(output, (chunk, 16), transposed=True)
                for output, writer in zip(outputs, io.writers, strict=True)
                if writer.uses_tma
            ),
        ]
        if traits.clips:
            self.maps += [_last_box(x) for x in self.maps[: len(left + right)] if not x.transposed]
        self.params += [Shape("first_steps", first_steps)] if first_steps else []
        for pair in range(traits.further_pairs):
            left = self._operands(f"further{pair}_left", traits.a, self._m, left[0].dtype)
            right = self._operands(f"further{pair}_right", traits.b, self._n, right[0].dtype)
            self.params += [param for x in (*left, *right) for param in (x.layout, x)]
            self.maps += _operand_maps(left, traits.a, traits.tile_m, traits.cluster[1], ())
            self.maps += _operand_maps(right, traits.b, traits.tile_n, traits.cluster[0], ())

    def _operands(self, name: str, side: OperandTraits, rows: Var, dtype: Any) -> list[View]:
        k = None if self._traits.further_pairs else self._k
        shape = [self._outer, self._inner, None if side.gathered else rows, k]
        if side.unfolded or self._traits.unfolding in (Unfolding.OF_ROWS, Unfolding.OF_PHASES):
            shape = [None] * 4  # an image or a filter
        count = side.sources * (self._traits.source != "pointwise")
        return [view(name + "2" * i + self._suffix, shape, dtype, "read") for i in range(count)]

    def _input(self, name: str, reader: Reader | None, of_number: str) -> View | Var:
        if not reader:
            return Var(name, of_number)
        shape = self._outer, 1 if reader.is_shared else self._inner, self._m, self._n
        return view(name, shape, reader.dtype, "read")

    def _output(self, index: int, writer: Writer) -> View:
        groups = self._traits.groups
        shape = (
            self._outer,
            1 if groups is Groups.OF_ROWS else self._inner,
            None if writer.over_rows or writer.scatters else self._m,
            None if writer.over_columns else self._n,
        )
        # A list's results are new, so the launcher need not compare each with every input.
        access: Access = "scratch" if groups is Groups.LIST else "write"
        return view(f"out{index or ''}{self._suffix}", shape, writer.dtype, access)

    def _workspaces(self, io: EpilogueIO) -> tuple[View | None, Tensor | None]:
        traits, mode = self._traits, self._traits.split_mode
        if mode not in ("serial", "parallel"):
            return None, None
        dtype = io.single_partials or traits.a.math.accumulator
        access: Access = "read" if traits.source == "pointwise" else "write"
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
def gemm_kernel(traits: KernelTraits, graph: Graph, io: EpilogueIO, headers: Path | None) -> Kernel:
    """A main loop in the folder `headers` takes the place of ours of the same name."""
    suffixes = ["", *(f"_of_{number}" for number in range(1, io.problems))]
    problems = [_ProblemSignature(traits, graph, io, suffix) for suffix in suffixes]
    maps = Struct("maps", "Maps", tuple(x for problem in problems for x in problem.maps))
    fields = Struct(
        "problems", "Problems", tuple(x for problem in problems for x in problem.fields)
    )
    checks = {"A_INDEXED": bool(io.indices[0]), "B_INDEXED": bool(io.indices[1])}
    *_, splits, _, blocks = problems[0].sizes
    return Kernel(
        "gemm",
        [param for problem in problems for param in problem.params],
        [maps, fields] if traits.source == "hopper" else [fields],
        cuda=Cuda(
            source_of(traits, graph, io),
            grid=blocks,
            block=traits.threads,
            cluster=splits if traits.split_mode == "cluster" else math.prod(traits.cluster),
            shared_memory=traits.shared_bytes,
            pdl=True,
        ),
        constants=constants_of(traits, graph, io) | _named_inputs(traits, graph, io) | checks,
        include_dirs=[headers, DEVICE_FOLDER] if headers else [DEVICE_FOLDER],
    )
