"""An attention mask as ranges of keys, in a tensor whose matrix is built only if it is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arrays.opaque import constant, opaque
from .host import on_device
from .lazy import Cell, LazyTensor, Source


class Ranges(NamedTuple):
    """Which keys each query sees, in the arguments of `attention`."""

    causal: bool = False
    window: int | None = None
    offsets: Tensor | None = None  # into the batch's rows, laid end to end
    key_start: Tensor | None = None
    key_end: Tensor | None = None
    query_start: Tensor | None = None
    has_blind_queries: bool = False  # that see no key


def padded_ranges(
    causal: bool, window: int | None, keys: Any, first: int, last: Any, device: torch.device
) -> Ranges:
    """For queries from position `first` to `last`, and each item's start and end of its `keys`."""
    start, end = keys
    reach = np.inf if window is None else window - 1
    is_blind = (start == end) | (first + (0 if causal else reach) < start) | (last - reach >= end)
    key_start, key_end, query_start = on_device([start, end, np.full_like(start, first)], device)
    has_blind_queries = bool((is_blind & (last >= first)).any())
    return Ranges(causal, window, None, key_start, key_end, query_start, has_blind_queries)


class _Matrix(Source):
    def __init__(self, build: Callable[[], Tensor]) -> None:
        self._build = build

    def compute(self) -> Tensor:
        return self._build().contiguous()


class _RangedCell(Cell):
    ranges: Ranges
    build: Callable[[], Tensor]


class LazyMask(LazyTensor):
    """Code that knows nothing of ranges finds the matrix in it."""

    def detach(self) -> Any:
        """A reentrant checkpoint detaches its arguments, and has to do the same again."""
        return self

    def _plain(self) -> Any:
        return self._value()

    # A layer that is compiled on its own takes the matrix as an input.

    untyped_storage = Tensor.untyped_storage

    @property
    def matrix(self) -> Any:
        return self._value()

    def __tensor_flatten__(self) -> Any:
        return ["matrix"], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, _: Any, shape: Any, strides: Any) -> Any:
        matrix = inner["matrix"]
        return LazyMask(Cell(None, matrix), shape, matrix.dtype, matrix.device)


def lazy_mask(
    build: Callable[[], Tensor], ranges: Ranges | None, shape: Any, dtype: Any, device: Any
) -> Tensor:
    """A tensor of this layout that holds `ranges`, and has the values that `build` gives."""
    cell: Any = _RangedCell(_Matrix(build))
    cell.ranges, cell.build = ranges, build
    with torch.inference_mode(False):  # so that it counts the writes to it
        return LazyMask(cell, shape, dtype, device)


def builder_of(mask: Any) -> Callable[[], Tensor | None]:
    """For a mask with ranges, or None. It gives the matrix as it is now, whatever is written."""
    return (lambda: None) if mask is None else mask.cell.build


@constant
def _graph_name() -> str:
    return str(torch._guards.CompileContext.current_compile_id())


def with_ranges(matrix: Tensor, causal: bool, window: int | None) -> Tensor:
    """For torch.compile, which can make no lazy tensor, but drops a matrix that nothing reads."""
    matrix._ridgeline_ranges = _graph_name(), causal, window  # type: ignore[attr-defined]
    return matrix


@opaque
def _as_long_as_its_writes(x: Tensor) -> Tensor:
    """torch.compile can branch on a shape, but not on a version."""
    return x.new_empty(0 if x.is_inference() else x._version)


def ranges_of(mask: Any) -> Ranges | None:
    """Those that a mask was made with, unless something has written to it since."""
    if torch.compiler.is_compiling():
        held = getattr(mask, "_ridgeline_ranges", None)
        if held is None or held[0] != _graph_name():  # what happened between graphs is not known
            return None
        return None if _as_long_as_its_writes(mask).shape[0] else Ranges(*held[1:])
    if type(mask) is not LazyMask or type(cell := mask.cell) is not _RangedCell or mask._version:
        return None
    return cell.ranges if cell.value is None or not cell.value._version else None
