"""An interleaved gate as a pass of its own, on a GPU.

TMA cannot pick every other column, and an epilogue that reads and writes them singly takes three
times as long as its GEMM.
"""

from functools import lru_cache

from ...arrays.plan import Array, Plan
from ...fusion.source import function_source
from ...kernel import Cuda, Kernel
from ...spec import DType, Tensor, Var
from ..operands import FLOATS
from .gate import Gate, backward_graph, forward_graph
from .routing import DEVICE_FOLDER, as_vectors, vector_length

_BLOCK = 128
_SOURCE = """\
#include "../../../fusion/primitives.cuh"
using Real = float;
struct Number;
{}
#include "interleaved.cuh"
"""


def is_apart(plan: Plan, gate: Gate) -> bool:
    return gate.interleaved and plan.device.type == "cuda"


@lru_cache(maxsize=64)
def pairs_kernel(gate: Gate, length: int, backward: bool) -> Kernel:
    graph = backward_graph(gate, (True,) * 4) if backward else forward_graph(gate, 0, False, False)
    rows, inner, element = Var("rows", "int64"), Var("inner", "int64"), DType("T", FLOATS)
    params = [
        Tensor("halves", [rows, 2 * inner], element),
        Tensor("gated", [rows, inner], element, access="update" if backward else "write"),
        Tensor("shares", [rows], "float32"),
        Tensor("dhalves", [rows, 2 * inner], element, access="write"),
        Tensor("dshares", [rows, 1], "float32", access="write"),
    ][: 5 if backward else 2]
    source = _SOURCE.format(function_source(graph, [True] * len(graph.inputs), ()))
    return Kernel(
        "gate_pairs",
        params,
        [*params, *[None] * (5 - len(params)), inner // length],
        cuda=Cuda(source, grid=rows, block=_BLOCK, pdl=True),
        constants={"BLOCK": _BLOCK, "LENGTH": length, "BACKWARD": backward, "IS_ROUGH": False},
        include_dirs=[DEVICE_FOLDER],
    )


def record_pairs(plan: Plan, gate: Gate, halves: Array, gated: Array, *of_backward: Array) -> None:
    """`of_backward` are the shares, and the gradients of `halves` and of them."""
    kernel = pairs_kernel(gate, vector_length(gated), bool(of_backward))
    kernel.code.record(plan, as_vectors(plan, halves), gated, *of_backward)
