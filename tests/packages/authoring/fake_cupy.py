"""As much of CuPy as its adapter uses, over host memory, for the stand-in driver."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import numpy

_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
stream = SimpleNamespace(ptr=0)
cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda: stream)


class ndarray:
    device = SimpleNamespace(id=0)

    def __init__(self, host):
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data)
        self.shape, self.strides = host.shape, host.strides
        self.dtype, self.itemsize = host.dtype, host.itemsize

    def __getitem__(self, index):
        return ndarray(self.host[index])

    def ravel(self):
        return ndarray(self.host.ravel())

    def reshape(self, shape):
        return ndarray(self.host.reshape(shape))

    def __dlpack__(self, *, stream):
        assert stream == -1
        capsule = self.host.__dlpack__()
        (ctypes.c_int * 2).from_address(_address_of(capsule, b"dltensor") + 8)[:] = 2, 0
        return capsule


def empty(shape, dtype):
    return ndarray(numpy.empty(shape, dtype))


def copyto(target, source):
    numpy.copyto(target.host, source.host)
