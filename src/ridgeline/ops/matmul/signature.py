"""Declares the kernel of a skeleton and an epilogue. tile.cuh has the types of its args."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from ...fusion.graph import Graph
from ...fusion.source import function_source
from ...kernel import Cuda, Kernel
from ...spec import DType, Shape, Tensor, Var
from ...spec.dtypes import ELEMENTS
from ...spec.expr import IntLike
from ...spec.interface import Arg, Struct, TensorMap
from ...spec.params import Access, Param, View
from .config import SPLIT_MODES
from .skeleton import TILE_K, Side, Skeleton

FOLDER = Path(__file__).parent
HALVES = ("float16", "bfloat16")

# Inputs of these names are int32 scalars on the device, for the scheduler of a persistent kernel
# that is not swapped. It skips the tiles past so many rows, or the steps past so much of K; with
# none of K left it writes nothing. Other kernels do all the work.
ROW_LIMIT, K_LIMIT = "row limit", "k limit"

_OUTER, _INNER, _M, _N, _K, _SPLITS, _BAND, _BLOCKS = (
    Var(name, "int64") for name in ("outer", "inner", "m", "n", "k", "splits", "band", "blocks")
)


class Reader(NamedTuple):
    """An input of inputs.cuh."""

    dtype: str
    by_row: bool
    by_column: bool
    width: int  # the elements of a row that can come in one load: 1, 2 or 8


class Writer(NamedTuple):
    """A storer of storers.cuh. A reducer is named for its reduction."""

    dtype: str
    storer: Literal["tma", "tma transposed", "vectors", "lines", "elements", "Sum", "Max", "Min"]
    over_rows: bool = False
    over_columns: bool = False

    @property
    def uses_tma(self) -> bool:
        return self.storer.startswith("tma")

    @property
    def is_staged(self) -> bool:
        return self.uses_tma or self.storer in ("vectors", "lines")


def view(name: str, shape: Sequence[IntLike | None], dtype: str | DType, access: Access) -> View:
    """An extent that is None is the view's own."""
    extents = [Var(f"{name}_extent{i}", "int64") if n is None else n for i, n in enumerate(shape)]
    strides = [Var(f"{name}_stride{axis}", "int64") for axis in range(4)]
    return View(name, extents, dtype, strides=strides, access=access)


def _fields(matrices: Sequence[View], count: int) -> Iterator[Arg]:
    """Those of `count` of tile.cuh's `Matrix`."""
    for matrix in matrices:
        yield from (matrix, *(matrix.strides or ()))
    yield from [None] * 5 * (count - len(matrices))


def _reader_type(index: int, reader: Reader, chunk: int) -> str:
    head = f"{index}, {ELEMENTS[reader.dtype].c_type}"
    if not reader.by_column:
        return f"ColumnInput<{head}, {reader.by_row:d}>"
    if not reader.by_row:
        return f"RowInput<{head}>"
    if reader.width == 8 and chunk >= 16:
        return f"LineInput<{head}>"
    return f"MatrixInput<{head}, {reader.width > 1:d}>"


def _writer_type(index: int, writer: Writer, earlier_maps: int) -> str:
    element = ELEMENTS[writer.dtype]
    axes = f"{writer.over_rows:d}, {writer.over_columns:d}"
    return {
        "tma": f"TmaStorer<{index}, {element.c_type}, {earlier_maps}, false>",
        "tma transposed": f"TmaStorer<{index}, {element.c_type}, {earlier_maps}, true>",
        "vectors": f"LineStorer<{index}, {element.c_type}, {16 // element.size}>",
        "lines": f"LineStorer<{index}, {element.c_type}, 1>",
        "elements": f"ElementStorer<{index}, {element.c_type}>",
    }.get(writer.storer, f"Reducer<{index}, {writer.storer}, {axes}>")


def _source(
    skeleton: Skeleton,
    graph: Graph,
    readers: Sequence[Reader | None],
    writers: Sequence[Writer],
    chunk: int,
) -> str:
    inputs = [_reader_type(*item, chunk) for item in enumerate(filter(None, readers))]
    outputs = [
        _writer_type(len(inputs) + i, writer, sum(other.uses_tma for other in writers[:i]))
        for i, writer in enumerate(writers)
    ]
    return "\n".join(
        [
            '#include "epilogue.cuh"',
            function_source(graph, [reader is not None for reader in readers]),
            f"using Epilogue = Fused<Function, List<{', '.join(inputs)}>,",
            f"                       List<{', '.join(outputs)}>>;",
            f'#include "{skeleton.source}.cuh"\n',
        ]
    )


def _factor_maps(factors: Sequence[View], side: Side, rows: int, sharers: int) -> list[TensorMap]:
    lines = (TILE_K if side.transposed else rows // side.sources) // sharers
    return [TensorMap(factor, (lines, TILE_K), side.transposed) for factor in factors]


def _constants(skeleton: Skeleton) -> dict[str, int]:
    named = (
        "tile_m",
        "tile_n",
        "warps_m",
        "warps_n",
        "split",
        "stages",
        "buffers",
        "pingpong",
        "strip",
    )
    return {
        **{
            name.upper(): getattr(skeleton, name)
            for name in (*named, "threads", "shared_bytes", "stage_bytes", "buffer_bytes")
        },
        **{f"A_{name.upper()}": value for name, value in skeleton.a._asdict().items()},
        **{f"B_{name.upper()}": value for name, value in skeleton.b._asdict().items()},
        "CLUSTER_M": skeleton.cluster[0],
        "CLUSTER_N": skeleton.cluster[1],
    }


def _limits(skeleton: Skeleton, graph: Graph, readers: Sequence[Reader | None]) -> dict[str, int]:
    arrays = [name for name, reader in zip(graph.inputs, readers, strict=True) if reader]
    return {
        constant: arrays.index(name) if name in arrays and skeleton.source == "hopper" else -1
        for constant, name in (("ROW_LIMIT", ROW_LIMIT), ("K_LIMIT", K_LIMIT))
    }


@cache
def gemm_kernel(
    skeleton: Skeleton,
    graph: Graph,
    readers: tuple[Reader | None, ...],
    writers: tuple[Writer, ...],
) -> Kernel:
    """`readers` has an item for each input of the graph, and None stands for a number.

    The parameters are the sizes, the factors, the inputs, the outputs and the workspaces.
    """
    element, mode = DType("T", HALVES), (None, *SPLIT_MODES)[skeleton.split]
    has_factors, shape = skeleton.source != "pointwise", (_OUTER, _INNER, _M, _N)
    left, right = (
        [
            view(name + "2" * source, (_OUTER, _INNER, rows, _K), element, "read")
            for source in range(side.sources * has_factors)
        ]
        for name, rows, side in (("left", _M, skeleton.a), ("right", _N, skeleton.b))
    )
    names = [re.sub(r"\W", "", name) for name in graph.inputs]
    inputs = [
        view(name, shape, reader.dtype, "read") if reader else Var(name, "float32")
        for name, reader in zip(names, readers, strict=True)
    ]
    outputs = [
        view(
            f"out{index or ''}",
            (_OUTER, _INNER, None if writer.over_rows else _M, None if writer.over_columns else _N),
            writer.dtype,
            "write",
        )
        for index, writer in enumerate(writers)
    ]
    partials = [
        view("partials", (None, None, _M, None), "float32", "write" if has_factors else "read")
    ]
    partials *= mode in ("serial", "parallel")
    arrivals = [Tensor("arrivals", [Var("warps", "int64")], "int32", access="scratch", zeroed=True)]
    arrivals *= mode == "serial"

    arrays = [x for x in (*inputs, *outputs) if isinstance(x, View)]
    numbers = [x for x in inputs if isinstance(x, Var)]
    widest = max((ELEMENTS[writer.dtype].size for writer in writers if writer.is_staged), default=2)
    matrices = sum(bool(x and x.by_row and x.by_column) for x in readers) + len(writers)
    chunk = skeleton.chunk(widest, matrices)
    stored = [
        TensorMap(output, (16, chunk))
        if writer.storer == "tma"
        else TensorMap(output, (chunk, 16), transposed=True)
        for output, writer in zip(outputs, writers, strict=True)
        if writer.uses_tma
    ]
    maps = (
        *_factor_maps(left, skeleton.a, skeleton.tile_m, skeleton.cluster[1]),
        *_factor_maps(right, skeleton.b, skeleton.tile_n, skeleton.cluster[0]),
        *stored,
    )
    sizes = Shape("sizes", [*shape, _K, _SPLITS, _BAND, _BLOCKS])
    fields = (
        *sizes.dims[:-1],
        *_fields([*left, *right], 3),
        *_fields(partials, 1),
        arrivals[0] if arrivals else None,
        *_fields(arrays, max(1, len(arrays))),
        *numbers,
        *[None] * (not numbers),
    )
    params: list[Param] = [sizes]
    for param in (*left, *right, *inputs, *outputs, *partials, *arrivals):
        params += [param.layout, param] if isinstance(param, View) else [param]
    return Kernel(
        "gemm",
        params,
        [Struct("maps", "Maps", maps)] * (skeleton.source == "hopper")
        + [Struct("params", "Params", fields)],
        cuda=Cuda(
            _source(skeleton, graph, readers, writers, chunk),
            grid=_BLOCKS,
            block=skeleton.threads,
            cluster=_SPLITS if mode == "cluster" else math.prod(skeleton.cluster),
            shared_memory=skeleton.shared_bytes,
            pdl=True,
        ),
        constants={
            **_constants(skeleton),
            **_limits(skeleton, graph, readers),
            "CHUNK": chunk,
            "SPARE_REGISTERS": max(0, skeleton.spare_registers - 8 * max(0, len(arrays) - 2)),
            "FREED_REGISTERS": graph.accumulators * chunk // 2 * has_factors,
            "IS_ROUGH": all(ELEMENTS[writer.dtype].size <= 2 for writer in writers),
            "ARRAYS": max(1, len(arrays)),
            "NUMBERS": max(1, len(numbers)),
            "STORED_BY_TMA": len(stored),
        },
        include_dirs=[FOLDER],
    )
