"""The vocabulary of kernel signatures."""

from .dtypes import DType
from .expr import Var, ceil_div, maximum, minimum
from .fp4 import packed_fp4
from .params import DataPointer, EnvStream, Shape, Stream, Tensor, default_device, signature

__all__ = [
    "DType",
    "DataPointer",
    "EnvStream",
    "Shape",
    "Stream",
    "Tensor",
    "Var",
    "ceil_div",
    "default_device",
    "maximum",
    "minimum",
    "packed_fp4",
    "signature",
]
