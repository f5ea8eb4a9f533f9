"""What PyTorch and TVM-FFI each add to a build: a name, headers, flags and libraries."""

from pathlib import Path
from typing import NamedTuple

from ...system.host import Release, release
from ..schema import Torch
from ..variant import Skipped, check_bounds, compact, tvm_ffi_name
from . import toolchain
from .toolchain import Nvcc

_FIRST_CXX20_TORCH = Release(2, 12)


class Framework(NamedTuple):
    name: str  # its part of the variant's
    version: str
    macro: str  # by which sources may know the build's id
    ops_template: str
    includes: list[Path]
    flags: list[str]  # for every compiler
    cuda_flags: list[str]
    link: list[str]


def _stable_name(wanted: str, torch: toolchain.Torch) -> tuple[str, str]:
    """Also the flag that hides every later part of the ABI."""
    version = release(wanted)
    assert version
    if version > torch.release:
        raise Skipped(f"torch.stable-abi is {wanted}, and PyTorch is {torch.release}")
    target = version.major << 56 | version.minor << 48
    return f"torch-stable-abi{compact(version)}", f"-DTORCH_TARGET_VERSION={target:#x}"


def torch_framework(table: Torch, backend: str, nvcc: Nvcc | None) -> Framework:
    torch = toolchain.torch()
    check_bounds("PyTorch", torch.release, "torch", table.minver, table.maxver)
    name = f"torch{compact(torch.release)}-cxx11"
    flags = [f"-std=c++{20 if torch.release >= _FIRST_CXX20_TORCH else 17}", "-DPy_LIMITED_API=3"]
    if stable := table.stable_abi.get(backend):
        name, target = _stable_name(stable, torch)
        flags.append(target)
    elif nvcc and (not torch.cuda or torch.cuda.major != nvcc.release.major):
        raise Skipped(
            f"nvcc is for CUDA {nvcc.release}, and PyTorch {torch.version} is not. Install one "
            "that is, or use [torch.stable-abi], which builds with any"
        )
    libraries = ["torch_cpu", "c10", *["torch_cuda", "c10_cuda"] * bool(nvcc and torch.cuda)]
    return Framework(
        name,
        torch.version,
        "TORCH_EXTENSION_NAME",
        "torch_ops.py",
        [torch.folder / "include", torch.folder / "include/torch/csrc/api/include"],
        [*flags, *["-DUSE_CUDA=1"] * bool(nvcc)],
        ["--expt-relaxed-constexpr", "-DENABLE_FP8"],
        [
            f"-L{torch.folder / 'lib'}",
            # It brings in whichever back ends the user's PyTorch has.
            *("-Wl,--no-as-needed", "-ltorch", "-Wl,--as-needed"),
            *(f"-l{library}" for library in libraries),
            *["-lcudart"] * bool(nvcc),
        ],
    )


def tvm_ffi_framework(nvcc: Nvcc | None) -> Framework:
    name, folder = tvm_ffi_name(), toolchain.package_folder("tvm_ffi")
    assert folder
    # The framework that calls it may not have loaded a CUDA runtime.
    runtime = ["-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"] * bool(nvcc)
    return Framework(
        name,
        (folder / "_version.py").read_text(),
        "TVM_FFI_EXTENSION_NAME",
        "tvm_ffi_ops.py",
        [folder / "include"],
        ["-std=c++17"],
        ["--expt-relaxed-constexpr"],
        [f"-L{folder / 'lib'}", "-Wl,--as-needed", "-ltvm_ffi", *runtime],
    )
