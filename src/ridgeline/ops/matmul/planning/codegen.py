"""The generated part of a kernel: its epilogue, and the constants that the headers read."""

import math

from ....fusion.graph import Graph
from ....fusion.source import function_source
from ....spec.dtypes import ELEMENTS
from ..dtypes import FLOAT8S
from .epilogue_io import EpilogueIO, Reader, Writer
from .traits import KernelTraits

_STORED_FLOAT8S = dict(zip(FLOAT8S, ("E4m3", "E5m2"), strict=True))


def chunk_of(traits: KernelTraits, io: EpilogueIO) -> int:
    """The columns that an epilogue takes at a time: a line of its widest staged output.

    Half as many where the matrices that it reads and writes would crowd the registers.
    """
    readers, writers = io[:2]
    widest = max((ELEMENTS[writer.dtype].size for writer in writers if writer.is_staged), default=2)
    matrices = sum(bool(x and x.by_row and x.by_column) for x in readers) + len(writers)
    room = 1 if traits.accumulators > 128 else 2 if traits.source == "pointwise" else 3
    most = 16 if io.real == "float64" or io.exact else 32 if matrices > room else 64
    return math.gcd(traits.out_tile[1] // traits.warps_n, most, traits.buffer_bytes // 16 // widest)


def _reader_type(index: int, reader: Reader, is_exact: bool, chunk: int) -> str:
    head = f"{index}, {ELEMENTS[reader.dtype].c_type}, {'int64_t' if is_exact else 'Real'}"
    if not reader.by_column:
        return f"ColumnInput<{head}, {reader.by_row:d}>"
    if not reader.by_row:
        return f"RowInput<{head}>"
    if reader.width == 8 and chunk >= 16:
        return f"LineInput<{head}>"
    return f"MatrixInput<{head}, {reader.width > 1:d}>"


def _writer_type(index: int, writer: Writer, earlier_maps: int) -> str:
    element = ELEMENTS[writer.dtype]
    c_type = _STORED_FLOAT8S.get(writer.dtype, element.c_type)
    axes = f"{writer.over_rows:d}, {writer.over_columns:d}"
    return {
        "tma": f"TmaStorer<{index}, {c_type}, {earlier_maps}, false>",
        "tma transposed": f"TmaStorer<{index}, {c_type}, {earlier_maps}, true>",
        "vectors": f"LineStorer<{index}, {c_type}, {16 // element.size}, {writer.scatters:d}>",
        "lines": f"LineStorer<{index}, {c_type}, 1, {writer.scatters:d}>",
        "elements": f"ElementStorer<{index}, {c_type}, {writer.scatters:d}>",
    }.get(writer.storer, f"Reducer<{index}, {writer.storer}<Real>, {axes}>")


def source_of(traits: KernelTraits, graph: Graph, io: EpilogueIO) -> str:
    (readers, writers), chunk = io[:2], chunk_of(traits, io)
    arrays = [
        (x, at in io.exact) for at, x in zip(graph.positions("input"), readers, strict=True) if x
    ]
    inputs = [_reader_type(index, *item, chunk) for index, item in enumerate(arrays)]
    outputs = [
        _writer_type(len(inputs) + i, writer, sum(other.uses_tma for other in writers[:i]))
        for i, writer in enumerate(writers)
    ]
    single = io.single_partials
    return "\n".join(
        [
            f"using Accumulator = {ELEMENTS[traits.a.math.accumulator].c_type};",
            f"using Real = {ELEMENTS[io.real].c_type};",
            '#include "epilogue.cuh"',
            f"using Partial = {ELEMENTS[single].c_type if single else 'void'};",
            function_source(graph, [reader is not None for reader in readers], io.exact),
            f"using Epilogue = Fused<Function, List<{', '.join(inputs)}>,",
            f"                       List<{', '.join(outputs)}>>;",
            f'#include "{traits.source}.cuh"\n',
        ]
    )


def constants_of(traits: KernelTraits, graph: Graph, io: EpilogueIO) -> dict[str, int]:
    named = (
        *("tile_m", "tile_n", "warps_m", "warps_n", "split", "groups", "pingpong", "strip"),
        *("unfolding", "further_pairs", "clips", "wgmma_n"),
        *("stages", "buffers", "shared_bytes", "stage_bytes", "buffer_bytes"),
        *("threads", "producer_registers"),
    )
    (readers, writers), chunk = io[:2], chunk_of(traits, io)
    numbers = readers.count(None)
    arrays = len(readers) - numbers + len(writers)
    return {
        **{name.upper(): getattr(traits, name) for name in named},
        **{f"A_{name.upper()}": value for name, value in traits.a._asdict().items()},
        **{f"B_{name.upper()}": value for name, value in traits.b._asdict().items()},
        **dict(traits.own),
        "TILE_K": traits.a.math.tile_k,
        "CLUSTER_M": traits.cluster[0],
        "CLUSTER_N": traits.cluster[1],
        "CHUNK": chunk,
        "SPARE_REGISTERS": max(0, traits.spare_registers - 8 * max(0, arrays - 2)),
        "FREED_REGISTERS": graph.accumulators * chunk // 2 * (traits.source != "pointwise"),
        "IS_ROUGH": all(ELEMENTS[writer.dtype].size <= 2 for writer in writers),
        # A bare sum is known to fit an int32, unless its parts are the caller's.
        "MAY_OVERFLOW": len(graph.nodes) > graph.accumulators or traits.source == "pointwise",
        "ARRAYS": max(1, arrays),
        "NUMBERS": max(1, numbers),
        "STORED_BY_TMA": sum(writer.uses_tma for writer in writers),
        "SCATTERS": any(writer.scatters for writer in writers),
        "PROBLEMS": io.problems,
    }
