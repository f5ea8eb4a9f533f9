"""When a block's product runs our GEMM, and sums of products."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..arrays.interception import current_tracer
from ..arrays.library import autocast_dtype
from ..arrays.opaque import constant, opaque
from ..arrays.routine import Routine
from ..arrays.torch_autograd import is_transformed
from ..fusion.tracing import graph_of
from ..ops.matmul.planning.heuristics import is_tuned_for
from ..ops.matmul.planning.signature import HALVES
from ..ops.matmul.routines.sums import sum_of_products
from ..spec.dtypes import dtype_name
from ..system import Device

# Smaller results do not fill the SMs a few times over, and then the framework's tiles fit better.
FEWEST_ROWS, FEWEST_RESULTS = 256, 2**22

Pair: TypeAlias = tuple[Tensor, Tensor]  # stands for `first @ second.T`


@constant
def is_tuned(device: torch.device) -> bool:
    """Whether our GEMM is tuned for it. Tensors with no data count, so that a pack lists it."""
    return device.type == "meta" or is_tuned_for(Device(device.type, device.index or 0))


def pays_to_fuse(x: Tensor, weight: Tensor, width: int) -> bool:
    """Whether a product of `x` and `weight`, with rows of `width` results, runs our GEMM."""
    rows = x.numel() // max(1, x.shape[-1])
    if rows < FEWEST_ROWS or rows * width < FEWEST_RESULTS:
        return False
    cast = autocast_dtype(x)
    return bool(
        (cast or dtype_name(x.dtype)) in HALVES
        and (cast or x.dtype == weight.dtype)
        and x.shape[-1] % 8 == width % 8 == 0
        and type(x) is Tensor
        and is_tuned(x.device)
        and not (is_transformed() or current_tracer())
    )


@cache
def _summing_gemm(pairs: int, addends: int) -> Routine:
    names = [f"addend{at}" for at in range(addends)]
    return sum_of_products(graph_of(lambda acc, *rest: [sum(rest, acc)], 1, names), pairs)


@opaque
def _run_sum(pairs: int, *arrays: Tensor) -> Any:
    return _summing_gemm(pairs, len(arrays) - 2 * pairs)(*arrays, None)


def summed(pairs: Sequence[Pair], *addends: Tensor | None) -> Tensor:
    """The pairs' products, largest first, plus what broadcasts against those. It tracks nothing."""
    given, (x, matrix) = [addend for addend in addends if addend is not None], pairs[0]
    if pays_to_fuse(x, matrix, matrix.shape[0]):
        total: Tensor = _run_sum(len(pairs), *[y for pair in pairs for y in pair], *given)
        return total
    x, matrix = pairs[-1]  # the smallest terms are rounded before they meet the large ones
    total = given.pop().addmm(x, matrix.T) if given else x.mm(matrix.T)
    for x, matrix in reversed(pairs[:-1]):
        total.addmm_(x, matrix.T)
    for addend in given:
        total.add_(addend)
    return total
