"""GPU kernels at the hardware's limit, from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CompileError as CompileError
from .errors import RidgelineError as RidgelineError
from .errors import RidgelineWarning as RidgelineWarning
from .system import forking as _forking  # noqa: F401 (before any import that a fork must wait for)

if TYPE_CHECKING:
    from . import math as math
    from . import nn as nn
    from . import optim as optim
    from . import spec as spec
    from .bench.ready_made import GeluAndMulBenchmark as GeluAndMulBenchmark
    from .bench.ready_made import LayerNormBenchmark as LayerNormBenchmark
    from .bench.ready_made import RMSNormBenchmark as RMSNormBenchmark
    from .bench.ready_made import SiluAndMulBenchmark as SiluAndMulBenchmark
    from .bench.workloads import Benchmark as Benchmark
    from .fusion.once import epilogue as epilogue
    from .hub.api import get_kernel as get_kernel
    from .hub.api import get_local_kernel as get_local_kernel
    from .hub.api import get_locked_kernel as get_locked_kernel
    from .hub.api import has_kernel as has_kernel
    from .hub.api import install_kernel as install_kernel
    from .hub.api import load_kernel as load_kernel
    from .hub.builds import RepoInfo as RepoInfo
    from .hub.importer import LoadedKernel as LoadedKernel
    from .hub.importer import get_loaded_kernels as get_loaded_kernels
    from .hub.metadata import Metadata as Metadata
    from .hub.stand_in import get_kernel_dep as get_kernel_dep
    from .hub.survey import get_kernel_variants as get_kernel_variants
    from .hub.variants import VariantAccepted as VariantAccepted
    from .hub.variants import VariantRejected as VariantRejected
    from .kernel import Cuda as Cuda
    from .kernel import Kernel as Kernel
    from .kernel import Op as Op
    from .kernel.raw import DeviceArray as DeviceArray
    from .kernel.raw import MemoryPool as MemoryPool
    from .ops import GemmConfig as GemmConfig
    from .ops import add_layer_norm as add_layer_norm
    from .ops import add_rms_norm as add_rms_norm
    from .ops import attention as attention
    from .ops import conv2d as conv2d
    from .ops import conv2d_dgrad as conv2d_dgrad
    from .ops import conv2d_wgrad as conv2d_wgrad
    from .ops import cross_entropy as cross_entropy
    from .ops import geglu as geglu
    from .ops import gelu_and_mul as gelu_and_mul
    from .ops import gemm as gemm
    from .ops import grouped_gemm as grouped_gemm
    from .ops import layer_norm as layer_norm
    from .ops import linear as linear
    from .ops import linear_cross_entropy as linear_cross_entropy
    from .ops import linear_divergence as linear_divergence
    from .ops import linear_log_probs as linear_log_probs
    from .ops import log_softmax as log_softmax
    from .ops import moe as moe
    from .ops import rms_norm as rms_norm
    from .ops import rotary as rotary
    from .ops import sample as sample
    from .ops import silu_and_mul as silu_and_mul
    from .ops import softmax as softmax
    from .ops import split_k_reduce as split_k_reduce
    from .ops import swiglu as swiglu
    from .ops import topk as topk
    from .swap import Mode as Mode
    from .swap import kernel_report as kernel_report
    from .swap import kernelize as kernelize
    from .swap import restore as restore
    from .swap.devices import CUDAProperties as CUDAProperties
    from .swap.devices import Device as Device
    from .swap.devices import ROCMProperties as ROCMProperties
    from .swap.functions import use_kernelized_func as use_kernelized_func
    from .swap.mapping import register_kernel_mapping as register_kernel_mapping
    from .swap.mapping import use_kernel_mapping as use_kernel_mapping
    from .swap.marks import replace_kernel_forward_from_hub as replace_kernel_forward_from_hub
    from .swap.marks import use_kernel_forward_from_hub as use_kernel_forward_from_hub
    from .swap.marks import use_kernel_func_from_hub as use_kernel_func_from_hub
    from .swap.mode import KernelizeFallback as KernelizeFallback
    from .swap.report import KernelizedFunc as KernelizedFunc
    from .swap.report import KernelizedLayer as KernelizedLayer
    from .swap.report import KernelizedLayers as KernelizedLayers
    from .swap.report import get_kernelized_layers as get_kernelized_layers
    from .swap.repositories import FuncRepository as FuncRepository
    from .swap.repositories import LayerRepository as LayerRepository
    from .swap.repositories import LocalFuncRepository as LocalFuncRepository
    from .swap.repositories import LocalLayerRepository as LocalLayerRepository
    from .swap.repositories import LockedFuncRepository as LockedFuncRepository
    from .swap.repositories import LockedLayerRepository as LockedLayerRepository

__version__ = "0.1.0"

# Names load on first use, so that `import ridgeline` costs next to nothing.
_NAMES_IN = {
    ".bench.ready_made": """
        GeluAndMulBenchmark LayerNormBenchmark RMSNormBenchmark SiluAndMulBenchmark
    """,
    ".bench.workloads": "Benchmark",
    ".fusion.once": "epilogue",
    ".hub.api": """
        get_kernel get_local_kernel get_locked_kernel has_kernel install_kernel load_kernel
    """,
    ".hub.builds": "RepoInfo",
    ".hub.importer": "LoadedKernel get_loaded_kernels",
    ".hub.metadata": "Metadata",
    ".hub.stand_in": "get_kernel_dep",
    ".hub.survey": "get_kernel_variants",
    ".hub.variants": "VariantAccepted VariantRejected",
    ".kernel": "Cuda Kernel Op",
    ".kernel.raw": "DeviceArray MemoryPool",
    ".ops": """
        GemmConfig add_layer_norm add_rms_norm attention conv2d conv2d_dgrad conv2d_wgrad
        cross_entropy geglu gelu_and_mul gemm grouped_gemm layer_norm linear
        linear_cross_entropy linear_divergence linear_log_probs log_softmax moe rms_norm rotary
        sample silu_and_mul softmax split_k_reduce swiglu topk
    """,
    ".swap": "Mode kernel_report kernelize restore",
    ".swap.devices": "CUDAProperties Device ROCMProperties",
    ".swap.functions": "use_kernelized_func",
    ".swap.mapping": "register_kernel_mapping use_kernel_mapping",
    ".swap.marks": """
        replace_kernel_forward_from_hub use_kernel_forward_from_hub use_kernel_func_from_hub
    """,
    ".swap.mode": "KernelizeFallback",
    ".swap.report": "KernelizedFunc KernelizedLayer KernelizedLayers get_kernelized_layers",
    ".swap.repositories": """
        FuncRepository LayerRepository LocalFuncRepository LocalLayerRepository LockedFuncRepository
        LockedLayerRepository
    """,
}
_HOMES = {name: home for home, names in _NAMES_IN.items() for name in names.split()}
# Not math, nn and optim, which would hide Python's and PyTorch's. Type checkers go by the imports.
_EXPORTS = sorted([*_HOMES, "CompileError", "RidgelineError", "RidgelineWarning", "spec"])
globals()["__all__"] = _EXPORTS


def __getattr__(name: str) -> object:
    if name in ("math", "nn", "optim", "spec"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*_EXPORTS, "math", "nn", "optim", "__version__"]
