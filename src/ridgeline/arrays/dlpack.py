"""DLPack capsules, read and made through ctypes."""

import ctypes
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy

from ..spec.dtypes import ELEMENTS
from .plan import Array

CUDA, CUDA_MANAGED = 2, 13
VERSION = (1, 0)

_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
READ_ONLY, COPIED = 1, 2
_FFI_OBJECT_BYTES = 24  # the header that comes before a TVM-FFI tensor's DLTensor

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def _versioned(capsule: Any) -> _Versioned | None:
    if not _capsule_is(capsule, _VERSIONED):
        return None
    return _Versioned.from_address(_capsule_address(capsule, _VERSIONED))


def can_read(capsule: Any) -> bool:
    managed = _versioned(capsule)
    return bool(managed.major == VERSION[0] if managed else _capsule_is(capsule, _PLAIN))


def tensor_in(capsule: Any) -> Tensor:
    """It is valid for as long as the capsule lives."""
    managed = _versioned(capsule)
    return managed.tensor if managed else Tensor.from_address(_capsule_address(capsule, _PLAIN))


def flags_of(capsule: Any) -> int:
    managed = _versioned(capsule)
    return managed.flags if managed else 0


def gpu_capsule(
    pointer: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: str,
    ordinal: int,
    *,
    owner: object = None,
    readonly: bool = False,
    versioned: bool = True,
) -> Any:
    """NumPy makes it, for an array that is never read, and its fields are then put right.

    NumPy's deleter is C, so a consumer may call it from any thread, or as Python shuts down.
    """
    element = ELEMENTS[dtype]
    interface = {
        "version": 3,
        "data": (element.size, readonly),
        "shape": tuple(shape),
        "strides": tuple([stride * element.size for stride in strides]),
        "typestr": f"<u{element.size}",
    }
    holder = SimpleNamespace(__array_interface__=interface, owner=owner)
    capsule = numpy.asarray(holder).__dlpack__(max_version=VERSION if versioned else None)
    tensor = tensor_in(capsule)
    tensor.data, tensor.byte_offset = pointer, 0
    tensor.device_type, tensor.device_id = CUDA, ordinal
    tensor.code, tensor.bits, tensor.lanes = element.dlpack_code, element.bits, element.lanes
    return capsule


class StandIn(threading.local):
    """A TVM-FFI tensor with a planned layout, which is pointed at each call's data.

    That is many times quicker than an export. Each thread has its own, as a launch drops the GIL.
    """

    def __init__(self, array: Array) -> None:
        import tvm_ffi

        self.tensor = tvm_ffi.from_dlpack(
            gpu_capsule(0, array.shape, array.strides, array.dtype, array.device.ordinal)
        )
        self.data = ctypes.c_uint64.from_address(self.tensor.__chandle__() + _FFI_OBJECT_BYTES)
