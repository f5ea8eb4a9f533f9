"""Formats of quantised weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.matmul.routines.dequantize import dequantize
from ..spec.dtypes import dtype_name


class FourBits(NamedTuple):
    """bitsandbytes' NF4 and FP4. The weight is (outputs, inputs / 2) bytes.

    Its scales are the table of 16 values and each block's scale. With double quantisation, the
    latter are bytes, and their own table, scales and offset follow.

    Args:
        block: How many values share a scale.
        dtype: That of the matrix, in which the layer computes.
    """

    block: int
    dtype: torch.dtype

    def dequantize(self, weight: Tensor, *scales: Tensor) -> Tensor:
        absent = [None] * (6 - len(scales))
        matrix: Tensor = dequantize(weight, self.block, dtype_name(self.dtype), *scales, *absent)
        return matrix
