"""The record of a linear layer. Blocks multiply only through it, so they serve every kind."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from ..arrays.library import autocast, autocast_dtype


class Format(Protocol):
    """How a weight is stored, if not as its values."""

    def dequantize(self, weight: Tensor, *scales: Tensor) -> Tensor:
        """The (outputs, inputs) matrix, in any floating dtype."""


class Adapter(NamedTuple):
    """LoRA's `scale * dropout(x) @ a.T @ b.T`, computed in the dtype of `a` and `b`."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float = 1.0
    dropout: float = 0.0  # the chance of each element, which is 0 in evaluation

    def reduced(self, x: Tensor) -> Tensor:
        return functional.dropout(x.to(self.a.dtype), self.dropout) @ self.a.T * self.scale

    def reduced_gradient(self, dy: Tensor) -> Tensor:
        return dy.to(self.b.dtype) @ self.b * self.scale


class Linear(NamedTuple):
    """`x @ matrix.T + bias`, plus each adapter's term.

    Args:
        weight: (outputs, inputs), with any strides. With a format, only its first axis is fixed.
        bias: (outputs,), or None.
        format: Makes the matrix from `weight` and `scales`. With None, `weight` is the matrix.
        scales: The other tensors that the format reads.
        adapters: Low-rank terms.
    """

    weight: Tensor
    bias: Tensor | None = None
    format: Format | None = None
    scales: tuple[Tensor, ...] = ()
    adapters: tuple[Adapter, ...] = ()

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """A weight with no format keeps its own dtype."""
        if self.format is None:
            return self.weight
        return self.format.dequantize(self.weight, *self.scales).to(dtype)

    def addend(self, x: Tensor) -> Tensor | None:
        """What `forward` adds to the product with the matrix."""
        total = self.bias
        for adapter in self.adapters:
            total = _plus(total, adapter.reduced(x) @ adapter.b.T)
        return total

    def dgrad_addend(self, dy: Tensor) -> Tensor | None:
        """What `dgrad` adds to the product with the matrix."""
        total = None
        for adapter in self.adapters:
            total = _plus(total, adapter.reduced_gradient(dy) @ adapter.a)
        return total

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """In ops that autograd can follow. With a residual, `x` has two axes."""
        matrix, bias, format, _, adapters = self
        if format is not None:
            matrix = self.matrix(x.dtype)
        if residual is None and len(adapters) == 0:
            return functional.linear(x, matrix, bias)
        y = functional.linear(x, matrix) if residual is None else residual.addmm(x, matrix.t())
        addend = self.addend(x)
        return y if addend is None else y.add_(addend)

    def dgrad(self, dy: Tensor, total: Tensor | None = None) -> Tensor:
        """The gradient of the input's rows. It is added into `total`, if there is one."""
        matrix = self.matrix(dy.dtype)
        dx = dy.mm(matrix) if total is None else total.addmm_(dy, matrix)
        addend = self.dgrad_addend(dy)
        return dx if addend is None else dx.add_(addend)

    def wgrad(self, dy: Tensor, x: Tensor, wanted: Iterator[bool]) -> list[Tensor | None]:
        """For each tensor that `flatten` lists, it takes a flag and gives a gradient or None."""
        dweight = None
        if next(wanted):  # in the weight's own layout, or autograd would copy it
            dweight = dy.t().mm(x) if self.weight.stride(1) == 1 else x.t().mm(dy).t()
        found = [dweight, dy.sum(0) if next(wanted) else None]
        for _ in self.scales:  # `flatten` has left only frozen ones
            next(wanted)
            found.append(None)
        for adapter in self.adapters:
            dtype = adapter.a.dtype
            found.append(adapter.reduced_gradient(dy).T @ x.to(dtype) if next(wanted) else None)
            found.append(dy.to(dtype).T @ adapter.reduced(x) if next(wanted) else None)
        return found


def product_dtype(x: Tensor) -> torch.dtype:
    """That of a layer's result for this input, which autocast may lower."""
    cast = autocast_dtype(x)
    return getattr(torch, cast) if cast else x.dtype


def _plus(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total + term


# A layer less its tensors: the format, the count of scales, and each adapter's scale.
Outline: TypeAlias = tuple[Format | None, int, list[float]] | None


def flatten(x: Tensor, layers: Sequence[Linear]) -> tuple[list[Outline], list[Any]]:
    """Lists `x` and the layers' tensors, since autograd follows only arguments that are tensors.

    What no block differentiates is done here, in autograd's sight: autocast's casts, and the
    dequantising of a weight that is trained.
    """
    cast = autocast_dtype(x)
    outlines: list[Outline] = []
    tensors: list[Any] = [*autocast((x,))] if cast else [x]
    for layer in layers:
        weight, bias, format, scales, adapters = layer
        if format is not None and any(part.requires_grad for part in (weight, *scales)):
            weight, format, scales = layer.matrix(tensors[0].dtype), None, ()
        if cast:
            _, bias, matrix = autocast((tensors[0], bias, weight if format is None else None))
            weight = matrix if format is None else weight
        tensors += weight, bias, *scales
        for adapter in adapters:
            tensors += autocast(adapter[:2])
        is_plain = format is None and len(adapters) == 0
        outlines.append(None if is_plain else (format, len(scales), [a.scale for a in adapters]))
    return outlines, tensors


def unflatten(outlines: Sequence[Outline], tensors: Sequence[Any]) -> list[Linear]:
    """`tensors` are those that follow `x`. Any after the layers' own are ignored."""
    layers, rest = [], iter(tensors)
    for outline in outlines:
        layer = Linear(next(rest), next(rest))
        if outline is not None:
            format, count, factors = outline
            scales = tuple([next(rest) for _ in range(count)])
            adapters = tuple([Adapter(next(rest), next(rest), scale) for scale in factors])
            layer = Linear(layer.weight, layer.bias, format, scales, adapters)
        layers.append(layer)
    return layers
