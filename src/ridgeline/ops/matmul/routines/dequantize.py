"""A matrix from 4-bit indices into a table, as bitsandbytes stores NF4 and FP4."""

import math
from functools import cache
from typing import Any, NamedTuple

from ....arrays.library import library_of
from ....arrays.plan import Extents, Layout, Plan
from ....arrays.routine import CPU_PLAN, Routine
from ....errors import ArgumentValueError
from ....kernel import Cuda, Kernel
from ....spec import DType, Shape, Tensor, Var, ceil_div
from ....spec.interface import Struct
from ...operands import FLOATS, check_array, check_out_dtype
from ..planning.signature import DEVICE_FOLDER
from ..planning.thin import dense

NESTED_BLOCK = 256

_NAME, _VECTORS_A_THREAD = "dequantize", 8


class _Call(NamedTuple):
    codes: Any  # (rows, columns / 2), with the first of two in a byte's high half
    block: int  # how many values share a scale, in the order of the rows
    dtype: str
    table: Any
    scales: Any  # float32; or with the next three, indices into `scale_table`
    scale_table: Any
    scale_scales: Any  # for each NESTED_BLOCK scales
    offset: Any  # of every scale
    out: Any


@cache
def dequantize_kernel(is_nested: bool, is_wide: bool) -> Kernel:
    vectors, shift = Var("vectors", "int64"), Var("shift", "int64")

    def array(name: str, axes: int = 1, dtype: Any = "float32", **more: Any) -> Tensor:
        return Tensor(name, [Var(f"{name}{axis}", "int64") for axis in range(axes)], dtype, **more)

    arrays = [
        array("codes", 2, "uint8", data_alignment=4),
        array("table"),
        array("scales", 1, DType("S", ("uint8", "float32"))),
        *(array(name) if is_nested else None for name in _Call._fields[5:8]),
        array("out", 2, DType("T", FLOATS), access="write", data_alignment=16),
    ]
    grid = ceil_div(vectors, 256 * _VECTORS_A_THREAD)
    return Kernel(
        _NAME,
        [Shape("sizes", [vectors, shift]), *filter(None, arrays)],
        [Struct("params", "Params", (*arrays, vectors, shift))],
        cuda=Cuda(DEVICE_FOLDER / "dequantize.cuh", grid=grid, block=256, pdl=True),
        constants={"NESTED": is_nested, "IS_WIDE": is_wide, "VECTORS": _VECTORS_A_THREAD},
    )


def _outputs(call: _Call) -> dict[str, Layout]:
    check_array(_NAME, "codes", call.codes, dtypes=["uint8"])
    check_out_dtype(_NAME, call.dtype)
    rows, pairs = call.codes.shape
    if pairs % 4 or call.block < 8 or call.block & call.block - 1:
        raise ArgumentValueError(
            f"{_NAME}: expected columns in multiples of 8, and blocks of a power of two from 8 on, "
            f"got {2 * pairs} and {call.block}"
        )
    blocks, is_nested = -(-rows * pairs * 2 // call.block), call.scale_table is not None
    check_array(_NAME, "table", call.table, (16,), ["float32"])
    check_array(_NAME, "scales", call.scales, (blocks,), ["uint8" if is_nested else "float32"])
    shapes = (256,), (-(-blocks // NESTED_BLOCK),), ()
    for name, shape in zip(_Call._fields[5:8], shapes, strict=True) if is_nested else ():
        check_array(_NAME, name, getattr(call, name), shape, ["float32"])
    return {"out": Layout((rows, 2 * pairs), call.dtype)}


def _on_cpu(codes: Any, block: int, dtype: str, table: Any, scales: Any, *nested: Any) -> list[Any]:
    library = library_of([codes])

    def scaled(values: Any, factors: Any, sharers: int) -> Any:
        return values * factors.repeat_interleave(sharers)[: len(values)]

    if nested[0] is not None:
        scales = scaled(nested[0][scales.int()], nested[1], NESTED_BLOCK) + nested[2]
    values = table[library.module.stack([codes >> 4, codes & 15], -1).flatten().int()]
    return [library.cast(scaled(values, scales, block), dtype).view(len(codes), -1)]


def record_launch(plan: Plan, call: _Call) -> None:
    arrays = [dense(plan, x) for x in (call.codes, *call[3:7]) if x]
    arrays += [plan.reshape(call.offset, 1), call.out] if call.offset else [call.out]
    sizes = Extents((math.prod(call.out.shape) // 8, call.block.bit_length() - 1))
    kernel = dequantize_kernel(call.scale_table is not None, call.dtype == "float32")
    kernel.code.record(plan, sizes, *arrays)


def _record(plan: Plan, call: _Call) -> None:
    if plan.device.type == "cuda":
        record_launch(plan, call)
    else:
        plan.compute(_on_cpu, call[:-1], call.out)


# It takes the fields of `_Call`, of PyTorch's tensors, with None for `out`.
dequantize = Routine(_NAME, _Call, _outputs, _record, results=["out"], unkeyed=(), formula=CPU_PLAN)
