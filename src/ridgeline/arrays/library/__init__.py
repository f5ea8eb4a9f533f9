"""Each framework's own array functions, under one set of names. No framework is imported."""

from collections.abc import Sequence
from typing import Any

from ...errors import UnsupportedError
from ...system.modules import imported
from .. import dynamo_is_tracing, has_no_framework
from .of_cupy import CupyLibrary
from .of_jax import JaxLibrary
from .of_numpy import Library, is_array
from .of_torch import TorchLibrary
from .torch_rules import (
    allows_tf32,
    autocast,
    autocast_dtype,
    has_values,
    is_column_major,
    is_dtensor,
    may_need_gradient,
    must_repeat,
    needs_formula,
    vjp,
)

__all__ = [
    "Library",
    "allows_tf32",
    "autocast",
    "autocast_dtype",
    "has_values",
    "is_array",
    "is_column_major",
    "is_dtensor",
    "library_of",
    "may_need_gradient",
    "must_repeat",
    "needs_formula",
    "vjp",
]

_LIBRARIES = (
    ("torch", "Tensor", TorchLibrary, "torch"),
    ("jax", "Array", JaxLibrary, "jax.numpy"),
    ("cupy", "ndarray", CupyLibrary, "cupy"),
)


def library_of(values: Sequence[Any]) -> Library:
    """That of the first array among `values`. Plain numbers go to NumPy."""
    for value in values:
        for framework, array_type, library, module in _LIBRARIES:
            if isinstance(value, getattr(imported(framework), array_type, ())):
                return library(imported(module))
        if not dynamo_is_tracing() and has_no_framework(value):
            raise UnsupportedError(
                "an rl.DeviceArray has no arithmetic of its own: use rl.math in an epilogue, or "
                "hand the array to a framework's from_dlpack"
            )
    import numpy

    return Library(numpy)
