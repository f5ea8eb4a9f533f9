"""CuPy arrays, on CuPy's current stream."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy
import tvm_ffi

from ..spec.dtypes import ELEMENTS
from ..system import Device
from .adapter import EagerAdapter
from .numpy_adapter import _numpy_dtype
from .plan import VECTOR_BYTES, Array, Layout, Plan, dense_strides
from .routine import Routine

_ALLOCATOR_ALIGNMENT = 256
_NO_SYNC = -1  # DLPack's stream for a consumer that orders its own work


def _export(array: Any) -> Any:
    return tvm_ffi.from_dlpack(array.__dlpack__(stream=_NO_SYNC))


def _allocate(layout: Layout) -> Any:
    shape, dtype, size = layout.shape, _numpy_dtype(layout.dtype), ELEMENTS[layout.dtype].size
    if not math.prod(shape) or (not layout.strides and layout.alignment <= _ALLOCATOR_ALIGNMENT):
        return cupy.empty(shape, dtype)
    strides = [stride * size for stride in layout.strides or dense_strides(shape)]
    reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = cupy.cuda.alloc(reach + size + layout.alignment)
    return cupy.ndarray(shape, dtype, memory + -memory.ptr % layout.alignment, strides)


class CupyAdapter(EagerAdapter):
    name = "CuPy"
    array_type = cupy.ndarray

    def key(self, array: Any) -> Hashable:
        aligned = array.data.ptr % VECTOR_BYTES == 0
        return array.shape, array.strides, array.dtype, array.device.id, aligned

    def guard(self, arrays: Mapping[str, Any], name_of: Callable[[Any], str]) -> str:
        """TVM-FFI does not know CuPy's stream, so every call has to come through `call`."""
        return "False"

    def describe(self, array: Any, slot: int) -> Array:
        size = array.itemsize
        return Array(
            slot,
            array.shape,
            tuple(stride // size for stride in array.strides),
            array.dtype.name,
            Device("cuda", array.device.id),
            aligned=array.data.ptr % VECTOR_BYTES == 0,
            addressable=not any(stride % size for stride in array.strides),
        )

    def allocation(self, layout: Layout, plan: Plan, name_of: Callable[[Any], str]) -> str:
        return f"{name_of(partial(_allocate, layout))}()"

    def copy(self, target: Any, source: Any, swapped_axis: int) -> None:
        cupy.copyto(target, source if swapped_axis == -1 else source.swapaxes(swapped_axis, -1))

    def exporter(self, array: Array) -> Callable[[Any], Any]:
        return _export

    def call(self, routine: Routine, args: Sequence[Any]) -> Any:
        ordinal = next(arg.device.id for arg in args if isinstance(arg, cupy.ndarray))
        with cupy.cuda.Device(ordinal):
            stream = cupy.cuda.get_current_stream().ptr
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", ordinal), stream):
                return super().call(routine, args)


ADAPTER = CupyAdapter()
