"""The CUDA driver and its GPUs, through ctypes so that running a kernel needs no CUDA package."""

import ctypes
from dataclasses import dataclass
from functools import cache, cached_property

from ..errors import LaunchError, SetupError
from . import clusters

# Library management (cuLibraryLoadData) came with CUDA 12.
OLDEST_DRIVER = (12, 0)
# A kernel's parameters may take more than 4 KiB from CUDA 12.1 (driver 530) on.
_FIRST_WITH_LARGE_ARGUMENTS, _SMALL_ARGUMENT_BYTES, _LARGE_ARGUMENT_BYTES = (12, 1), 4096, 32764
# The GEMM's cost model was fitted on these capability and SMs, with this estimate of their groups.
_TUNED_ON, _GROUP_OF_SMS = (90, 132), 16

_NON_BLOCKING = 1  # a flag of streams
_NOT_INITIALIZED = 3
_FORK_ADVICE = (
    "A process that was forked after CUDA had started cannot use it: start it with "
    'multiprocessing\'s "spawn" method'
)

# CUdevice_attribute
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR, _BLOCK_SHARED_BYTES = 16, 38, 75, 76, 97


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 10 * major + minor
    multiprocessors: int
    l2_bytes: int
    block_shared_bytes: int
    argument_bytes: int = _LARGE_ARGUMENT_BYTES  # of one launch
    ordinal: int | None = None  # of a real one

    @property
    def architecture(self) -> str:
        # Hopper's own instructions (wgmma, setmaxnreg) need the "a" target.
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90

    @property
    def has_fast_doubles(self) -> bool:
        """On tensor cores, above the rate of floats. Only its name tells an H100 from an H800."""
        return self.capability == 90 and ("H100" in self.name or "H200" in self.name)

    @cached_property
    def _reported_clusters(self) -> dict[int, int]:
        if self.ordinal is None or (self.capability, self.multiprocessors) == _TUNED_ON:
            return {}
        return clusters.resident(library(), self.ordinal, self.block_shared_bytes)

    def resident_clusters(self, size: int) -> int:
        """How many run at once, with an SM for each block. 0 if one does not fit."""
        if size > 1 and self.has_clusters and size in self._reported_clusters:
            return self._reported_clusters[size]
        if size <= 2 or size > self.multiprocessors:
            return self.multiprocessors // size
        # A cluster stays within one group of SMs, which leaves some over.
        whole, rest = divmod(self.multiprocessors * 10 // 11, _GROUP_OF_SMS)
        return max(1, whole * (_GROUP_OF_SMS // size) + rest // size)

    @cached_property
    def largest_cluster(self) -> int:
        """A power of two. It is below the portable 8 on a small GPU or MIG slice."""
        sizes = (8, 4, 2) if self.has_clusters else ()
        return next((size for size in sizes if self.resident_clusters(size)), 1)


def _model(name: str, capability: int, multiprocessors: int, l2_mib: int, shared_kib: int) -> Gpu:
    return Gpu(name, capability, multiprocessors, l2_mib << 20, shared_kib << 10)


# What a pack is planned for. Their ordinals are negative, so that no real GPU has one.
MODELS = {
    -1 - index: model
    for index, model in enumerate(
        [
            _model("A100", 80, 108, 40, 163),
            _model("A30", 80, 56, 24, 163),
            _model("A10", 86, 72, 6, 99),
            _model("A40", 86, 84, 6, 99),
            _model("Jetson AGX Orin", 87, 16, 4, 163),
            _model("L4", 89, 58, 48, 99),
            _model("L40S", 89, 142, 96, 99),
            _model("H100 SXM", 90, 132, 50, 227),
            _model("H100 PCIe", 90, 114, 50, 227),
            _model("H20", 90, 78, 60, 227),
            _model("B200", 100, 148, 126, 227),
            _model("B300", 103, 148, 126, 227),
            _model("Jetson Thor", 110, 20, 32, 227),
            _model("RTX 5090", 120, 170, 96, 99),
            _model("GB10", 121, 48, 24, 99),
        ]
    )
}


@cache
def library() -> ctypes.CDLL:
    try:
        # Launchers leave the driver's symbols undefined and find them here.
        return ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise SetupError(
            f"no NVIDIA driver was found ({error}). Install one for CUDA 12 or later; "
            "in a container, pass the GPU in (docker run --gpus all)"
        ) from None


def _error_text(status: int) -> str:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, ctypes.byref(text))
    return f"{(text.value or b'unknown error').decode()} (error {status})"


def _fork_advice(status: int) -> str:
    return f". {_FORK_ADVICE}" if status == _NOT_INITIALIZED else ""


def check(step: str, status: int, title: str = "") -> None:
    if status:
        failure = f"the CUDA driver failed to {step}: {_error_text(status)}{_fork_advice(status)}"
        raise LaunchError(f"{title}: {failure}" if title else failure)


def load_kernel(cubin: bytes, symbol: str, title: str) -> int:
    """A handle that serves every context. It is never unloaded: a captured graph may hold it."""
    loaded, kernel, driver = ctypes.c_void_p(), ctypes.c_void_p(), library()
    no_options = None, None, 0
    status = driver.cuLibraryLoadData(ctypes.byref(loaded), cubin, *no_options, *no_options)
    check("load the kernel", status, title)
    status = driver.cuLibraryGetKernel(ctypes.byref(kernel), loaded, symbol.encode())
    check("find the kernel", status, title)
    return kernel.value or 0


def new_stream() -> int:
    """In the current context. It does not wait for the default stream, and is never destroyed."""
    stream = ctypes.c_void_p()
    check("make a stream", library().cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING))
    return stream.value or 0


def _call(function: str, *args: object) -> None:
    if status := getattr(library(), function)(*args):
        raise SetupError(
            f"the NVIDIA driver answered {function} with: {_error_text(status)}. "
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES{_fork_advice(status)}"
        )


def _query(function: str, *args: object) -> int:
    value = ctypes.c_int()
    _call(function, ctypes.byref(value), *args)
    return value.value


def driver_version() -> tuple[int, int]:
    """The newest CUDA version that the driver runs."""
    major, rest = divmod(_query("cuDriverGetVersion"), 1000)
    return major, rest // 10


@cache
def initialize() -> None:
    if (version := driver_version()) < OLDEST_DRIVER:
        raise SetupError(
            f"the NVIDIA driver runs CUDA {version[0]}.{version[1]}, and Ridgeline needs 12.0 or "
            "later: install driver 525 or newer"
        )
    _call("cuInit", 0)


def gpu_count() -> int:
    initialize()
    return _query("cuDeviceGetCount")


def current_ordinal() -> int:
    """The GPU of this thread's context, or the first."""
    initialize()
    ordinal = ctypes.c_int()
    return 0 if library().cuCtxGetDevice(ctypes.byref(ordinal)) else ordinal.value


@cache
def gpu(ordinal: int) -> Gpu:
    if ordinal in MODELS:
        return MODELS[ordinal]
    initialize()
    device = _query("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major, minor, multiprocessors, l2_bytes, shared_bytes = (
        _query("cuDeviceGetAttribute", attribute, device)
        for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _L2_BYTES, _BLOCK_SHARED_BYTES)
    )
    takes_large = driver_version() >= _FIRST_WITH_LARGE_ARGUMENTS
    argument_bytes = _LARGE_ARGUMENT_BYTES if takes_large else _SMALL_ARGUMENT_BYTES
    sizes = multiprocessors, l2_bytes, shared_bytes, argument_bytes
    return Gpu(name.value.decode(), 10 * major + minor, *sizes, ordinal)
