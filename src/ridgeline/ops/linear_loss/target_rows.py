"""The targets' terms of the weight's gradient. They are its largest, so they stay in float32."""

from functools import cache
from pathlib import Path

from ...kernel import Cuda, Kernel
from ...spec import DType, Tensor, Var, ceil_div, maximum, minimum
from ..operands import FLOATS, INDICES

_BLOCK, _MOST_SLICES = 256, 8


@cache
def target_rows_kernel() -> Kernel:
    rows, width, classes = (Var(name, "int64") for name in ("rows", "width", "classes"))
    params = [
        Tensor("x", [rows, width], DType("T", FLOATS)),
        Tensor("targets", [rows], DType("I", INDICES)),
        Tensor("factors", [rows], "float32"),
        Tensor("total", [classes, width], "float32", access="update"),
    ]
    source, slices = Path(__file__), maximum(1, minimum(ceil_div(width, _BLOCK), _MOST_SLICES))
    return Kernel(
        "add_to_target_rows",
        params,
        [*params, rows, width, classes],
        cuda=Cuda(source.with_suffix(".cuh"), grid=(rows, slices), block=_BLOCK, pdl=True),
        cpu=source.with_suffix(".c"),
        constants={"BLOCK": _BLOCK},
    )
