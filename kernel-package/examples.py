"""The calls that the package is built for. Nothing runs, since these tensors have no data.

Each call gets the kernel that is tuned for its width, and one that serves every width and layout.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import ridgeline_kernels as kernels
import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Each stands for the widths above the one before it that are multiples of 8.
NORM_WIDTHS = (64, 128, 256, 512, 1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384)
GATED_WIDTHS = (512, 1024, 4096)
USUAL_WIDTH = 4096


def call(function: Callable[..., Any], dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
    """Without gradients, and with them for the rows and for each choice among the weights."""
    arrays = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    function(*arrays)
    for trained in product(*([True] if array.ndim > 1 else [True, False] for array in arrays)):
        leaves = [a.detach().requires_grad_(t) for a, t in zip(arrays, trained, strict=True)]
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        for used in (results[:1], results):
            sum(result.sum() for result in used).backward(retain_graph=True)


def norms(dtype: torch.dtype) -> None:
    for width in NORM_WIDTHS:
        rows, weight = (2, width), (width,)
        call(kernels.rms_norm, dtype, rows, weight)
        call(kernels.add_rms_norm, dtype, rows, rows, weight)
        call(kernels.layer_norm, dtype, rows, weight, weight)
    rows, weight = (2, USUAL_WIDTH), (USUAL_WIDTH,)
    call(kernels.rms_norm, dtype, rows)
    call(kernels.layer_norm, dtype, rows)
    call(kernels.layer_norm, dtype, rows, weight)
    call(kernels.add_layer_norm, dtype, rows, rows, weight, weight)


def gated(dtype: torch.dtype) -> None:
    for function in (kernels.swiglu, kernels.geglu, partial(kernels.geglu, approximate="tanh")):
        call(function, dtype, (2, USUAL_WIDTH), (2, USUAL_WIDTH))
    for function in (kernels.silu_and_mul, kernels.gelu_and_mul, kernels.gelu_tanh_and_mul):
        for width in GATED_WIDTHS:
            call(function, dtype, (2, 2 * width))


if __name__ == "__main__":
    for dtype in DTYPES:
        norms(dtype)
        gated(dtype)
