"""This process, in the terms that decide which build of a package it can load."""

import ctypes
import ctypes.util
import platform
import re
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..errors import ArgumentValueError, SetupError
from . import cuda


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Backend(NamedTuple):
    name: str
    version: Release | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name


@dataclass(frozen=True)
class Host:
    backend: Backend
    cpu: str
    os: str
    python: Release
    free_threaded: bool = False
    torch: Release | None = None
    cxx11_abi: bool | None = None
    tvm_ffi: Release | None = None
    macos: Release | None = None
    has_mlx: bool = False

    def __str__(self) -> str:
        torch = f"PyTorch {self.torch}" if self.torch else "no PyTorch"
        return f"{self.backend}, {torch}, Python {self.python}, {self.cpu}-{self.os}"


def release(text: str) -> Release | None:
    found = re.match(r"(\d+)(?:\.(\d+))?", text)
    return Release(int(found[1]), int(found[2] or 0)) if found else None


def has_module(name: str) -> bool:
    return sys.modules[name] is not None if name in sys.modules else find_spec(name) is not None


def _torch() -> Any:
    return import_module("torch") if has_module("torch") else None


def _torch_backend(torch: Any) -> Backend:
    """It follows PyTorch's build and not the hardware, since that is what a variant links to."""
    if getattr(torch.accelerator.current_accelerator(), "type", None) == "tpu":
        return Backend("tpu")
    if hasattr(torch, "neuron"):
        return Backend("neuron")
    if torch.version.cuda:
        return Backend("cuda", release(torch.version.cuda))
    if torch.version.hip:
        return Backend("rocm", release(getattr(torch.version, "rocm", None) or torch.version.hip))
    if torch.backends.mps.is_available():
        return Backend("metal")
    if xpu := getattr(torch.version, "xpu", None):  # such as 20250300
        return Backend("xpu", Release(int(xpu[:4]), int(xpu[4:6])))
    if torch._C._get_privateuse1_backend_name() == "npu":
        version = import_module("torch_npu.utils.collect_env").get_cann_version()
        return Backend("cann", release(version))
    return Backend("cpu")


@cache
def _cuda_version() -> Release | None:
    """The CUDA runtime's if there is one. Ridgeline's own builds need only the driver."""
    if name := ctypes.util.find_library("cudart"):
        version = ctypes.c_int()
        with suppress(OSError):
            if ctypes.CDLL(name).cudaRuntimeGetVersion(ctypes.byref(version)) == 0:
                return Release(version.value // 1000, version.value % 1000 // 10)
    with suppress(SetupError):
        return Release(*cuda.driver_version())
    return None


def _backend_without_torch() -> Backend:
    if version := _cuda_version():
        return Backend("cuda", version)
    if has_module("mlx") and import_module("mlx.core").metal.is_available():
        return Backend("metal")
    return Backend("cpu")


@cache
def installed_tvm_ffi() -> Release | None:
    """Importing it would take far longer than loading a package."""
    from importlib import metadata

    return next((release(d.version) for d in metadata.distributions(name="apache-tvm-ffi")), None)


def _tvm_ffi() -> Release | None:
    if "tvm_ffi" in sys.modules:
        return release(getattr(sys.modules["tvm_ffi"], "__version__", ""))
    return installed_tvm_ffi()


def detect(backend: str | None = None) -> Host:
    """`backend` may be "cpu", or the one that is detected."""
    torch = _torch()
    detected = _torch_backend(torch) if torch else _backend_without_torch()
    if backend not in (None, "cpu", detected.name):
        choices = " or ".join(map(repr, dict.fromkeys(("cpu", detected.name))))
        raise ArgumentValueError(f"backend: expected {choices} on this system, got {backend!r}")
    os, cpu = platform.system().lower(), platform.machine()
    return Host(
        backend=Backend("cpu") if backend == "cpu" else detected,
        cpu={"arm64": "aarch64", "AMD64": "x86_64"}.get(cpu, cpu),
        os=os,
        python=Release(*sys.version_info[:2]),
        free_threaded=bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        torch=release(torch.__version__) if torch else None,
        cxx11_abi=torch.compiled_with_cxx11_abi() if torch and os == "linux" else None,
        tvm_ffi=_tvm_ffi(),
        macos=release(platform.mac_ver()[0]) if os == "darwin" else None,
        has_mlx=has_module("mlx"),
    )


def gpu_architecture(backend: str) -> str | None:
    """Of the current GPU, such as "9.0" or "gfx942". Asking starts the driver, so do it late."""
    if torch := _torch():
        if not torch.cuda.is_available():
            return None
        if backend == "rocm":
            properties = torch.cuda.get_device_properties(torch.cuda.current_device())
            return str(properties.gcnArchName).partition(":")[0]
        return str(Release(*torch.cuda.get_device_capability()))
    with suppress(SetupError):
        return str(Release(*divmod(cuda.gpu(cuda.current_ordinal()).capability, 10)))
    return None
