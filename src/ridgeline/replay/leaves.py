"""A segment's inputs and outputs: their tensors, and a key for all else about them."""

from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from ..arrays.plan import VECTOR_BYTES
from ..blocks.masks import LazyMask, Ranges, lazy_mask, ranges_of

_VALUES = frozenset(
    (
        *(type(None), bool, int, str, type, FunctionType, BuiltinFunctionType),
        *(torch.Size, torch.dtype, torch.device),
    )
)
HOLE: Any = object()  # in an outline, where a tensor was


class Untraceable(Exception):
    """A trace would not stand for the other calls that have its key."""


class NeedsMatrix(Untraceable):
    """A lazy mask has to be built first."""


class _Mask(NamedTuple):
    ranges: Ranges
    layout: tuple[Any, ...]


def _parts_of(mask: LazyMask) -> _Mask:
    if (ranges := ranges_of(mask)) is None:
        raise NeedsMatrix
    return _Mask(ranges, (mask.shape, mask.dtype, mask.device))


def _no_matrix() -> NoReturn:
    raise NeedsMatrix


def flatten(values: Iterable[Any], tensors: list[Tensor], key: list[Any]) -> None:
    """Appends to both. Values with equal keys differ only in the elements of their tensors."""
    for x in values:
        kind = type(x)
        if kind is Parameter or kind is Tensor:
            tensors.append(x)
            key += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % VECTOR_BYTES
            key += x.requires_grad, x.is_neg(), x.is_inference()
        elif kind in _VALUES:
            key += kind, x
        elif kind is float:  # -0.0 equals 0.0, and NaN not even itself
            key += kind, x.hex()
        elif kind is list or kind is tuple or (isinstance(x, tuple) and hasattr(x, "_make")):
            key += kind, len(x)
            flatten(x, tensors, key)
        elif kind is dict:
            key += kind, len(x)
            flatten((*x, *x.values()), tensors, key)
        elif kind is LazyMask:
            flatten((_parts_of(x),), tensors, key)
        else:
            raise Untraceable(f"it takes or gives a {kind.__name__}")


def _mapped(x: Any, change: Callable[[Any], Any]) -> Any:
    kind = type(x)
    if kind is list or kind is tuple:
        return kind([_mapped(item, change) for item in x])
    if kind is dict:
        return {name: _mapped(item, change) for name, item in x.items()}
    if isinstance(x, tuple) and hasattr(x, "_make"):
        x = x._make([_mapped(item, change) for item in x])
    return change(x)


def with_matrices(values: Any) -> Any:
    return _mapped(values, lambda x: x.matrix if type(x) is LazyMask else x)


def outline_of(values: Any) -> Any:
    """For what `flatten` takes: the same, with no tensor in it."""

    def emptied(x: Any) -> Any:
        if type(x) is LazyMask:
            return outline_of(_parts_of(x))
        return HOLE if isinstance(x, Tensor) else x

    return _mapped(values, emptied)


def filled(outline: Any, tensors: Iterable[Tensor]) -> Any:
    """With the tensors in the order of `flatten`."""
    rest = iter(tensors)

    def made(x: Any) -> Any:
        if type(x) is _Mask:
            return lazy_mask(_no_matrix, x.ranges, *x.layout)
        return next(rest) if x is HOLE else x

    return _mapped(outline, made)
