"""The adapters of the layers that share an input, stacked so that one thin product serves all.

Their factors are rounded to the dtype of the layers' products, and no activation is cast. Each
layer's term is then a further pair of operands for its own product. Nothing here is tracked.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..arrays.library import autocast_dtype
from ..ops.matmul.routines import dropped
from .linear import Adapter, Linear, product_dtype
from .products import Pair, over_rows, summed


def drops_in_kernels(x: Tensor) -> bool:
    """Elsewhere dropout is PyTorch's, with its stored masks."""
    return x.is_cuda and product_dtype(x).itemsize == 2


def can_round(x: Tensor, adapters: Sequence[Adapter]) -> bool:
    """float16 has too small a range for wider factors, unless autocast rounds them anyway."""
    is_narrow = x.dtype is torch.float16 and not autocast_dtype(x)
    return not is_narrow or all(adapter.a.dtype is x.dtype for adapter in adapters)


def can_stack(x: Tensor, layers: Sequence[Linear]) -> bool:
    if len(adapters := _adapters(layers)) == 0:
        return True
    chance, width = adapters[0].dropout, adapters[0].a.shape[1]
    if not (can_round(x, adapters) and all(adapter.dropout == chance for adapter in adapters)):
        return False
    return chance == 0 or (width % dropped.WIDTH_MULTIPLE == 0 and drops_in_kernels(x))


def _threshold(adapter: Adapter) -> int:
    return round(adapter.dropout * dropped.LEVELS)


def _gain(adapter: Adapter) -> float:
    """Of what dropout keeps."""
    kept = dropped.LEVELS - _threshold(adapter)
    return dropped.LEVELS / kept if kept else 0.0


class Stack(NamedTuple):
    """Each adapter has a span of the ranks, padded with zeros. With no adapter, all are None."""

    a: Tensor | None = None  # (ranks, inputs)
    b: Tensor | None = None  # (the layers' outputs, ranks), scaled; zero off each layer's spans
    reduced: Tensor | None = None  # `dropout(x) @ a.T`
    seed: Tensor | None = None  # of the masks


def _adapters(layers: Sequence[Linear]) -> list[Adapter]:
    return [adapter for layer in layers for adapter in layer.adapters]


def _span(adapters: Sequence[Adapter]) -> int:
    """The kernels take 16, 32 or 64 ranks at a time."""
    rank = max([adapter.a.shape[0] for adapter in adapters] or [0])
    return rank + -rank % (64 if rank > 32 else dropped.RANK_MULTIPLE)


def _places(layers: Sequence[Linear], span: int) -> list[tuple[slice, slice]]:
    """Each layer's rows and columns of `Stack.b`."""
    places, row, column = [], 0, 0
    for layer in layers:
        rows, columns = layer.weight.shape[0], span * len(layer.adapters)
        places.append((slice(row, row + rows), slice(column, column + columns)))
        row, column = row + rows, column + columns
    return places


def stacked(x: Tensor, layers: Sequence[Linear]) -> Stack:
    """For rows `x` that `can_stack` accepts, in the dtype of the products."""
    if len(adapters := _adapters(layers)) == 0:
        return Stack()
    span, count = _span(adapters), len(adapters)
    places = _places(layers, span)
    is_padded = any(adapter.a.shape[0] < span for adapter in adapters)
    a = (x.new_zeros if is_padded else x.new_empty)(count * span, x.shape[1])
    b = (x.new_zeros if is_padded or len(layers) > 1 else x.new_empty)(
        places[-1][0].stop, count * span
    )
    for layer, (rows, columns) in zip(layers, places, strict=True):
        for at, adapter in enumerate(layer.adapters):
            first, scale = columns.start + at * span, adapter.scale * _gain(adapter)
            own = slice(first, first + adapter.a.shape[0])
            a[own] = adapter.a
            b[rows, own] = adapter.b if scale == 1 else adapter.b * scale
    if adapters[0].dropout == 0:
        return Stack(a, b, x.mm(a.T))
    seed = torch.randint(2**63 - 1, (1,), device=x.device)
    return Stack(a, b, dropped.forward(x, None, a, seed, count, _threshold(adapters[0])), seed)


def outputs(
    x: Tensor, layers: Sequence[Linear], stack: Stack, residual: Tensor | None = None
) -> list[Tensor]:
    """Each layer's, for the rows `x`."""
    found = []
    for layer, (rows, columns) in zip(
        layers, _places(layers, _span(_adapters(layers))), strict=True
    ):
        if stack.b is None or stack.reduced is None or len(layer.adapters) == 0:
            found.append(layer.forward(x, residual))
        else:
            pairs = (x, layer.matrix(x.dtype)), (stack.reduced[:, columns], stack.b[rows, columns])
            found.append(summed(pairs, layer.bias, residual))
    return found


class Backward:
    """The gradients of layers that share an input, from the rows `dys` of each one's output."""

    def __init__(self, layers: Sequence[Linear], stack: Stack, dys: Sequence[Tensor]) -> None:
        self.layers, self.stack, self.dys = layers, stack, dys
        self.adapters = _adapters(layers)
        self.span = _span(self.adapters)
        self.places = _places(layers, self.span)
        self.dreduced = None
        if stack.b is not None:
            given = zip(layers, dys, self.places, strict=True)
            parts = [dy.mm(stack.b[place]) for layer, dy, place in given if len(layer.adapters)]
            self.dreduced = torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _masks(self) -> tuple[Tensor | None, int, int]:
        return self.stack.seed, len(self.adapters), _threshold(self.adapters[0])

    def terms(self) -> tuple[list[Pair], Tensor | None]:
        """Of the input's gradient: products, and an addend."""
        given, a = zip(self.layers, self.dys, strict=True), self.stack.a
        pairs = [(dy, layer.matrix(dy.dtype).T) for layer, dy in given]
        if a is None or self.dreduced is None:
            return pairs, None
        if self.stack.seed is None:
            return [*pairs, (self.dreduced, a.T)], None
        return pairs, dropped.dgrad(None, self.dreduced, a, *self._masks())

    def of_input(self) -> Tensor:
        if self.dreduced is not None:
            return summed(*self.terms())
        dx = self.layers[0].dgrad(self.dys[0])
        for layer, dy in zip(self.layers[1:], self.dys[1:], strict=True):
            dx = layer.dgrad(dy, dx)
        return dx

    def _of_a(self, x: Tensor, dreduced: Tensor) -> Tensor:
        if self.stack.seed is None:
            return over_rows(dreduced, x)
        da: Tensor = dropped.wgrad(x, dreduced, None, *self._masks())
        return da

    def of_layers(self, x: Tensor, wanted: Iterator[bool]) -> list[Tensor | None]:
        """For each tensor that `flatten` lists, it takes a flag and gives a gradient or None."""
        found, da, reduced, first = [], None, self.stack.reduced, 0
        for layer, dy in zip(self.layers, self.dys, strict=True):
            found += layer.wgrad(dy, x, wanted)
            for adapter in layer.adapters:
                assert reduced is not None
                assert self.dreduced is not None
                own, scale = slice(first, first + adapter.a.shape[0]), adapter.scale
                if (wants_a := next(wanted)) and da is None:
                    da = self._of_a(x, self.dreduced)
                found.append(da[own] if wants_a and da is not None else None)
                wants_b = next(wanted)
                found.append(
                    over_rows(dy, reduced[:, own], scale * _gain(adapter)) if wants_b else None
                )
                first += self.span
        return found


def with_masks(layers: Sequence[Linear], seed: Tensor | None, rows: int) -> list[Linear]:
    """With the masks that a forward drew from that seed, for autograd to go over it again."""
    if seed is None:
        return [*layers]
    numbers = iter(range(len(_adapters(layers))))

    def masked(adapter: Adapter) -> Adapter:
        kept = dropped.kept(seed, next(numbers), rows, adapter.a.shape[1], _threshold(adapter))
        return adapter._replace(scale=adapter.scale * _gain(adapter), mask=kept)

    return [layer._replace(adapters=tuple(map(masked, layer.adapters))) for layer in layers]
