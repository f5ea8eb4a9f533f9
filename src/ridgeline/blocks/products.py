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
from ..fusion.graph import Graph
from ..fusion.tracing import graph_of
from ..ops import GemmConfig
from ..ops.matmul.planning.heuristics import is_tuned_for
from ..ops.matmul.planning.signature import HALVES
from ..ops.matmul.routines.sums import sum_of_products
from ..spec.dtypes import dtype_name
from ..system import Device, cuda

# Smaller results do not fill the SMs a few times over, and then the framework's tiles fit better.
FEWEST_ROWS, FEWEST_RESULTS = 256, 2**22
# Real batches differ in length, and each further config would stall a step to be compiled.
_WIDE = GemmConfig(tile_m=128, tile_n=256, cluster=(2, 1))
_NARROW = GemmConfig(kind="pingpong", tile_m=192, tile_n=128, cluster=(1, 2), band=10)
_COST_OF_NARROW = 1.05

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


def adding(addends: int) -> Graph:
    """The epilogue that adds so many arrays to a product."""
    names = [f"addend{at}" for at in range(addends)]
    return graph_of(lambda acc, *rest: [sum(rest, acc)], 1, names)


@cache
def _summing_gemm(pairs: int, addends: int, is_wide: bool) -> Routine:
    return sum_of_products(adding(addends), pairs, _WIDE if is_wide else _NARROW)


def _suits_wide_tiles(x: Tensor, matrix: Tensor) -> bool:
    """Unless the others waste less of the last wave of SMs."""
    rows, columns = x.shape[0], matrix.shape[0]
    if not (x.is_cuda and type(rows) is type(columns) is int):
        return True
    sms = cuda.gpu(x.device.index).multiprocessors

    def work(config: GemmConfig) -> int:
        tiles = -(-rows // config.tile_m) * -(-columns // config.tile_n)
        return -(-tiles // sms) * config.tile_m * config.tile_n

    return work(_WIDE) <= _COST_OF_NARROW * work(_NARROW)


@opaque
def _run_sum(pairs: int, *arrays: Tensor) -> Any:
    addends = len(arrays) - 2 * pairs
    return _summing_gemm(pairs, addends, _suits_wide_tiles(*arrays[:2]))(*arrays, None)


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
