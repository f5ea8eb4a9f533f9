"""The record of a linear layer. Blocks multiply only through it, so they serve every kind."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from ..arrays.library import autocast, autocast_dtype
from .backward import as_now, blank, takes_own_backward


class Format(Protocol):
    """How a weight is stored, if not as its values."""

    def dequantize(self, weight: Tensor, *scales: Tensor) -> Tensor:
        """The (outputs, inputs) matrix, in any floating dtype."""


class Rounded(NamedTuple):
    """Of a trained float32 weight under autocast: it is a `blank`, and its scale is the cast."""

    def dequantize(self, weight: Tensor, *scales: Tensor) -> Tensor:
        (cast,) = scales
        return cast + weight if torch.is_grad_enabled() else cast


class Adapter(NamedTuple):
    """LoRA's `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float = 1.0
    dropout: float = 0.0  # the chance of each element, which is 0 in evaluation
    mask: Tensor | None = None  # what an earlier draw has kept of the rows, to use in its place

    def reduced(self, x: Tensor) -> Tensor:
        """In the dtype of the factors."""
        x = x.to(self.a.dtype)
        if self.mask is not None:
            return x * self.mask.view(x.shape) @ self.a.T
        return functional.dropout(x, self.dropout) @ self.a.T

    def term(self, x: Tensor) -> Tensor:
        return self.reduced(x) @ self.b.T * self.scale


class Linear(NamedTuple):
    """`x @ matrix.T + bias`, plus each adapter's term.

    Args:
        weight: (outputs, inputs), with any strides. With a format, only its first axis is fixed.
        bias: (outputs,), or None.
        format: Makes the matrix from `weight` and `scales`. With None, `weight` is the matrix.
        scales: The other tensors that the format reads.
        adapters: Low-rank terms.
        is_float8: Whether blocks may multiply in float8. Then it has no format and no adapter.
        has_idle_adapters: Whether it has some that are switched off. It then takes the kernels that
            they would, so that a policy with new adapters has its reference's bits.
    """

    weight: Tensor
    bias: Tensor | None = None
    format: Format | None = None
    scales: tuple[Tensor, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    is_float8: bool = False
    has_idle_adapters: bool = False

    @property
    def is_adapted(self) -> bool:
        return len(self.adapters) > 0 or self.has_idle_adapters

    @property
    def is_plain(self) -> bool:
        return self.format is None and not self.is_adapted

    def matrix(self, dtype: torch.dtype) -> Tensor:
        """A weight with no format keeps its own dtype."""
        if self.format is None:
            return self.weight
        return self.format.dequantize(self.weight, *self.scales).to(dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """In ops that autograd can follow. With a residual, `x` has two axes."""
        matrix, bias, format, _, adapters = self[:5]
        if format is not None:
            matrix = self.matrix(x.dtype)
        if residual is None:
            y = functional.linear(x, matrix, bias)
        else:
            y = residual.addmm(x, matrix.t())
            y = y if bias is None else y.add_(bias)
        for adapter in adapters:
            y = (y + adapter.term(x)).to(y.dtype)
        return y

    def dgrad(self, dy: Tensor, total: Tensor | None = None) -> Tensor:
        """The matrix's part of the gradient of the input's rows, added into any `total`."""
        matrix = self.matrix(dy.dtype)
        return dy.mm(matrix) if total is None else total.addmm_(dy, matrix)

    def wgrad(self, dy: Tensor, x: Tensor, wanted: Iterator[bool]) -> list[Tensor | None]:
        """For the weight, the bias and each scale, it takes a flag and gives a gradient or None."""
        dweight = None
        if next(wanted):  # in the weight's own layout, or autograd would copy it
            is_wide = type(self.format) is Rounded
            product = _in_float32 if is_wide else Tensor.mm
            is_turned = (self.scales[0] if is_wide else self.weight).stride(1) != 1
            dweight = product(x.t(), dy).t() if is_turned else product(dy.t(), x)
        found = [dweight, dy.sum(0) if next(wanted) else None]
        for _ in self.scales:  # `flatten` has left only frozen ones
            next(wanted)
            found.append(None)
        return found


def _in_float32(a: Tensor, b: Tensor) -> Tensor:
    """The sums of a 16-bit product, which a GPU need not round first."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.mm(b).float()


def rows_of(x: Any) -> Any:
    return None if x is None else x.reshape(-1, x.shape[-1])


def shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    """With the leading axes of `x`."""
    return rows.view(*x.shape[:-1], rows.shape[1])


def product_dtype(x: Tensor) -> torch.dtype:
    """That of a layer's result for this input, which autocast may lower."""
    cast = autocast_dtype(x)
    return getattr(torch, cast) if cast else x.dtype


def needs_input(layers: Sequence[Linear]) -> bool:
    """Whether a gradient of theirs depends on the values of their input."""
    for weight, _, _, scales, adapters, _, _ in layers:
        for x in (weight, *scales, *[factor for adapter in adapters for factor in adapter[:2]]):
            if x.requires_grad:
                return True
    return False


# A layer less its tensors: the format, the count of scales, each adapter's scale and dropout, and
# whether it has idle ones.
Outline: TypeAlias = tuple[Format | None, int, list[tuple[float, float]], bool] | None


def _takes_float32_gradient(weight: Tensor) -> bool:
    return weight.dtype is torch.float32 and takes_own_backward(weight)


def flatten(x: Tensor, layers: Sequence[Linear]) -> tuple[list[Outline], list[Any]]:
    """Lists `x` and the layers' tensors, since autograd follows only arguments that are tensors.

    What no block differentiates is done here, in autograd's sight: autocast's casts, and the
    dequantising of a weight that is trained. The adapters' factors stay as they are.
    """
    cast = autocast_dtype(x)
    outlines: list[Outline] = []
    tensors: list[Any] = [*autocast((x,))] if cast else [x]
    for layer in layers:
        weight, bias, format, scales, adapters, _, is_idle = layer
        if format is not None and any(part.requires_grad for part in (weight, *scales)):
            weight, format, scales = layer.matrix(tensors[0].dtype), None, ()
        if cast and format is None and _takes_float32_gradient(weight):
            scales = (weight.detach().to(product_dtype(x)),)
            weight, format = blank(weight), Rounded()
        if cast:
            _, bias, matrix = autocast((tensors[0], bias, weight if format is None else None))
            weight = matrix if format is None else weight
        tensors += as_now(weight), bias, *scales
        for adapter in adapters:
            tensors += adapter.a, adapter.b
        is_plain = format is None and not layer.is_adapted
        settings = [(adapter.scale, adapter.dropout) for adapter in adapters]
        outlines.append(None if is_plain else (format, len(scales), settings, is_idle))
    return outlines, tensors


def counts_of(outlines: Sequence[Outline]) -> list[int]:
    """How many tensors `flatten` has listed for each layer."""
    return [2 + (x[1] + 2 * len(x[2]) if x else 0) for x in outlines]


def unflatten(outlines: Sequence[Outline], tensors: Sequence[Any]) -> list[Linear]:
    """`tensors` are those that follow `x`. Any after the layers' own are ignored."""
    layers, rest = [], iter(tensors)
    for outline in outlines:
        layer = Linear(next(rest), next(rest))
        if outline is not None:
            format, count, settings, is_idle = outline
            scales = tuple([next(rest) for _ in range(count)])
            adapters = tuple([Adapter(next(rest), next(rest), *own) for own in settings])
            layer = Linear(layer.weight, layer.bias, format, scales, adapters, False, is_idle)
        layers.append(layer)
    return layers
