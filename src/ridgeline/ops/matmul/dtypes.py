"""The operands' dtypes: how each is multiplied, what it is summed in, and what it may become."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from ...fusion.graph import COMPARISONS, Graph, ancestors
from ..operands import FLOATS

LINE_BYTES = 128  # of K, in each step
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
BYTES = (*FLOAT8S, "int8")
OPERAND_DTYPES = (*FLOATS, "float64", *BYTES)
INTEGERS = ("int8", "int32")
EXACT_INT8_K = 2**17 - LINE_BYTES  # so many products of int8 always fit an int32


class Math(IntEnum):
    """As in tile.cuh."""

    HALF, E4M3, E5M2, INT8, TF32, TRIPLE_TF32, FLOAT32, FLOAT64 = range(8)
    WIDENED = 8  # float32 operands, which the tensor cores multiply and sum as float64

    @property
    def element_bytes(self) -> int:
        return (2, 1, 1, 1, 4, 4, 4, 8, 4)[self]

    @property
    def tile_k(self) -> int:
        return LINE_BYTES // self.element_bytes

    @property
    def accumulator(self) -> str:
        return {Math.INT8: "int32", Math.FLOAT64: "float64"}.get(self, "float32")

    @property
    def is_float8(self) -> bool:
        return self in (Math.E4M3, Math.E5M2)

    @property
    def has_wgmma(self) -> bool:
        return self <= Math.TF32


PRECISIONS = {"exact": Math.FLOAT32, "tf32": Math.TF32, "3xtf32": Math.TRIPLE_TF32}
_MATHS = {
    "float8_e4m3fn": Math.E4M3,
    "float8_e5m2": Math.E5M2,
    "int8": Math.INT8,
    "int32": Math.FLOAT64,  # partial sums, whose total it holds exactly
    "float64": Math.FLOAT64,
}


def math_of(dtype: str, precision: str | None) -> Math:
    return PRECISIONS[precision or "exact"] if dtype == "float32" else _MATHS.get(dtype, Math.HALF)


def wide_dtype(dtype: str) -> str:
    """The floats that hold what is made of a GEMM of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


# How large each can be. An int32 could overflow beside anything, so its values have to tell.
_WHOLE_INPUTS = {
    "bool": 1,
    "int8": 2**7,
    "uint8": 2**8,
    "int16": 2**15,
    "uint16": 2**16,
    "int32": 0,
}
_PICKS = ("negative", "absolute", "maximum", "minimum", "where")


def largest_whole(graph: Graph, position: int, k: int, dtypes: Mapping[str, Any]) -> int | None:
    """How large a node can get from sums of `k` int8 products. A number has None in `dtypes`.

    None unless it only adds integers and picks among them.
    """
    largest: dict[int, int] = {}
    for at in sorted(ancestors(graph.nodes, [position])):
        operation, inputs, detail = graph.nodes[at]
        if operation == "accumulator":
            largest[at] = k * 2**14
        elif operation == "input" and dtypes[detail] in _WHOLE_INPUTS:
            largest[at] = _WHOLE_INPUTS[dtypes[detail]]
        elif operation == "constant" and detail.is_integer():
            largest[at] = abs(int(detail))
        elif operation in ("add", "subtract", *_PICKS):
            sizes = [largest[x] for x in inputs]
            largest[at] = max(sizes) if operation in _PICKS else sum(sizes)
        elif operation in COMPARISONS:
            largest[at] = 1
        else:
            return None
    return largest[position]


def out_dtypes(dtype: str) -> tuple[str, ...]:
    if dtype == "float64":
        return (*FLOATS, dtype)
    return FLOATS + INTEGERS * (dtype in INTEGERS) + FLOAT8S
