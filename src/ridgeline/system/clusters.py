"""Asks the driver how many clusters a GPU runs at once. Even cards of one model differ."""

import ctypes
from contextlib import ExitStack

SIZES = range(2, 9)  # larger ones are not portable

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"
_MAX_DYNAMIC_SHARED, _LAUNCH_CLUSTER, _INVALID_CLUSTER_SIZE = 8, 4, 912


class _Attribute(ctypes.Structure):  # CUlaunchAttribute
    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def resident(driver: ctypes.CDLL, ordinal: int, shared_bytes: int) -> dict[int, int]:
    """By their size, for blocks that take `shared_bytes`. Empty if the driver does not say."""
    context, library, kernel, function = (ctypes.c_void_p() for _ in range(4))
    to, no_options, counts = ctypes.byref, (None, None, 0), {}
    if driver.cuDevicePrimaryCtxRetain(to(context), ordinal) or driver.cuCtxPushCurrent_v2(context):
        return {}
    with ExitStack() as stack:
        stack.callback(driver.cuCtxPopCurrent_v2, to(context))
        if (
            driver.cuLibraryLoadData(to(library), _EMPTY_KERNEL, *no_options, *no_options)
            or driver.cuLibraryGetKernel(to(kernel), library, b"empty")
            or driver.cuKernelGetFunction(to(function), kernel)
            or driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED, shared_bytes)
        ):
            return {}
        for size in SIZES:
            count, cluster = ctypes.c_int(), _Attribute(_LAUNCH_CLUSTER, 0, (size, 1, 1))
            config = _Config((size, 1, 1), (128, 1, 1), shared_bytes, 0, ctypes.pointer(cluster), 1)
            status = driver.cuOccupancyMaxActiveClusters(to(count), function, to(config))
            if status not in (0, _INVALID_CLUSTER_SIZE):
                return {}
            counts[size] = 0 if status else count.value
    return counts if counts[2] else {}  # SMs come in pairs
