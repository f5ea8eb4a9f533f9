"""GPU kernels at the hardware's limit, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CompileError, RidgelineError, RidgelineWarning

if TYPE_CHECKING:
    # These two are not in __all__, where they would hide Python's math and torch.nn.
    from . import math as math
    from . import nn as nn
    from . import spec
    from .fusion.once import epilogue
    from .kernel import Cuda, Kernel, Op
    from .kernel.raw import DeviceArray, MemoryPool
    from .ops import (
        GemmConfig,
        add_layer_norm,
        add_rms_norm,
        conv2d,
        conv2d_dgrad,
        conv2d_wgrad,
        cross_entropy,
        geglu,
        gelu_and_mul,
        gemm,
        grouped_gemm,
        layer_norm,
        linear,
        linear_cross_entropy,
        log_softmax,
        rms_norm,
        rotary,
        silu_and_mul,
        softmax,
        split_k_reduce,
        swiglu,
    )
    from .swap import Mode, kernel_report, kernelize, restore

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "Cuda",
    "DeviceArray",
    "GemmConfig",
    "Kernel",
    "MemoryPool",
    "Mode",
    "Op",
    "RidgelineError",
    "RidgelineWarning",
    "add_layer_norm",
    "add_rms_norm",
    "conv2d",
    "conv2d_dgrad",
    "conv2d_wgrad",
    "cross_entropy",
    "epilogue",
    "geglu",
    "gelu_and_mul",
    "gemm",
    "grouped_gemm",
    "kernel_report",
    "kernelize",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "restore",
    "rms_norm",
    "rotary",
    "silu_and_mul",
    "softmax",
    "spec",
    "split_k_reduce",
    "swiglu",
]

# Names load on first use, so that `import ridgeline` costs next to nothing.
_HOMES = {
    **dict.fromkeys(("Cuda", "Kernel", "Op"), ".kernel"),
    **dict.fromkeys(("DeviceArray", "MemoryPool"), ".kernel.raw"),
    **dict.fromkeys(("rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm"), ".ops"),
    **dict.fromkeys(("softmax", "log_softmax", "cross_entropy", "rotary"), ".ops"),
    **dict.fromkeys(("swiglu", "geglu", "silu_and_mul", "gelu_and_mul"), ".ops"),
    **dict.fromkeys(("gemm", "linear", "linear_cross_entropy", "GemmConfig"), ".ops"),
    **dict.fromkeys(("grouped_gemm", "split_k_reduce"), ".ops"),
    **dict.fromkeys(("conv2d", "conv2d_dgrad", "conv2d_wgrad"), ".ops"),
    "epilogue": ".fusion.once",
    **dict.fromkeys(("Mode", "kernel_report", "kernelize", "restore"), ".swap"),
}

# Kernel packages, under the names that Hugging Face `kernels` uses.
if TYPE_CHECKING:
    from .bench.ready_made import (
        GeluAndMulBenchmark,
        LayerNormBenchmark,
        RMSNormBenchmark,
        SiluAndMulBenchmark,
    )
    from .bench.workloads import Benchmark
    from .hub.api import (
        get_kernel,
        get_local_kernel,
        get_locked_kernel,
        has_kernel,
        install_kernel,
        load_kernel,
    )
    from .hub.builds import RepoInfo
    from .hub.importer import LoadedKernel, get_loaded_kernels
    from .hub.metadata import Metadata
    from .hub.stand_in import get_kernel_dep
    from .hub.survey import get_kernel_variants
    from .hub.variants import VariantAccepted, VariantRejected
    from .swap.devices import CUDAProperties, Device, ROCMProperties
    from .swap.functions import use_kernelized_func
    from .swap.mapping import register_kernel_mapping, use_kernel_mapping
    from .swap.marks import (
        replace_kernel_forward_from_hub,
        use_kernel_forward_from_hub,
        use_kernel_func_from_hub,
    )
    from .swap.mode import KernelizeFallback
    from .swap.report import (
        KernelizedFunc,
        KernelizedLayer,
        KernelizedLayers,
        get_kernelized_layers,
    )
    from .swap.repositories import (
        FuncRepository,
        LayerRepository,
        LocalFuncRepository,
        LocalLayerRepository,
        LockedFuncRepository,
        LockedLayerRepository,
    )

__all__ += [
    "Benchmark",
    "CUDAProperties",
    "Device",
    "FuncRepository",
    "GeluAndMulBenchmark",
    "KernelizeFallback",
    "KernelizedFunc",
    "KernelizedLayer",
    "KernelizedLayers",
    "LayerNormBenchmark",
    "LayerRepository",
    "LoadedKernel",
    "LocalFuncRepository",
    "LocalLayerRepository",
    "LockedFuncRepository",
    "LockedLayerRepository",
    "Metadata",
    "RMSNormBenchmark",
    "ROCMProperties",
    "RepoInfo",
    "SiluAndMulBenchmark",
    "VariantAccepted",
    "VariantRejected",
    "get_kernel",
    "get_kernel_dep",
    "get_kernel_variants",
    "get_kernelized_layers",
    "get_loaded_kernels",
    "get_local_kernel",
    "get_locked_kernel",
    "has_kernel",
    "install_kernel",
    "load_kernel",
    "register_kernel_mapping",
    "replace_kernel_forward_from_hub",
    "use_kernel_forward_from_hub",
    "use_kernel_func_from_hub",
    "use_kernel_mapping",
    "use_kernelized_func",
]

_HOMES |= {
    **dict.fromkeys(("GeluAndMulBenchmark", "LayerNormBenchmark"), ".bench.ready_made"),
    **dict.fromkeys(("RMSNormBenchmark", "SiluAndMulBenchmark"), ".bench.ready_made"),
    "Benchmark": ".bench.workloads",
    **dict.fromkeys(("get_kernel", "get_local_kernel", "get_locked_kernel"), ".hub.api"),
    **dict.fromkeys(("has_kernel", "install_kernel", "load_kernel"), ".hub.api"),
    "RepoInfo": ".hub.builds",
    **dict.fromkeys(("LoadedKernel", "get_loaded_kernels"), ".hub.importer"),
    "Metadata": ".hub.metadata",
    "get_kernel_dep": ".hub.stand_in",
    "get_kernel_variants": ".hub.survey",
    **dict.fromkeys(("VariantAccepted", "VariantRejected"), ".hub.variants"),
    **dict.fromkeys(("CUDAProperties", "Device", "ROCMProperties"), ".swap.devices"),
    "use_kernelized_func": ".swap.functions",
    **dict.fromkeys(("register_kernel_mapping", "use_kernel_mapping"), ".swap.mapping"),
    "replace_kernel_forward_from_hub": ".swap.marks",
    **dict.fromkeys(("use_kernel_forward_from_hub", "use_kernel_func_from_hub"), ".swap.marks"),
    "KernelizeFallback": ".swap.mode",
    **dict.fromkeys(("KernelizedFunc", "KernelizedLayer", "KernelizedLayers"), ".swap.report"),
    "get_kernelized_layers": ".swap.report",
    **dict.fromkeys(("FuncRepository", "LayerRepository"), ".swap.repositories"),
    **dict.fromkeys(("LocalFuncRepository", "LocalLayerRepository"), ".swap.repositories"),
    **dict.fromkeys(("LockedFuncRepository", "LockedLayerRepository"), ".swap.repositories"),
}


def __getattr__(name: str) -> object:
    if name in ("math", "nn", "spec"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "math", "nn", "__version__"]
