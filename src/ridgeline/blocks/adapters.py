"""The adapters of the layers that share an input, stacked so that one thin product serves all.

Their factors are rounded to the dtype of the layers' products, and no activation is cast. Each
layer's term is then a further pair of operands for its own product. Nothing here is tracked.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.library import autocast_dtype
from ..arrays.opaque import opaque, specialized
from ..ops.matmul.dtypes import Math
from ..ops.matmul.planning.signature import DROPOUT_SEED, DROPOUT_THRESHOLD
from ..ops.matmul.routines import low_rank
from .linear import Adapter, Linear, product_dtype
from .products import Pair, pays_to_fuse, summed

_RANKS_IN_A_STEP = Math.HALF.tile_k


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
    return chance == 0 or (width % low_rank.WIDTH_MULTIPLE == 0 and drops_in_kernels(x))


def _threshold(adapter: Adapter) -> int:
    return round(adapter.dropout * low_rank.LEVELS)


def _gain(threshold: int) -> float:
    """Of what dropout keeps."""
    return low_rank.LEVELS / (low_rank.LEVELS - threshold) if threshold < low_rank.LEVELS else 0.0


class Stack(NamedTuple):
    """What a backward needs of `low_rank.stack`. With no adapter, all are None."""

    a: Any = None
    turned: Any = None
    reduced: Any = None  # `dropout(x) @ a.T`
    seed: Any = None  # of the masks


def _adapters(layers: Sequence[Linear]) -> list[Adapter]:
    return [adapter for layer in layers for adapter in layer.adapters]


def _form(layers: Sequence[Linear]) -> tuple[Any, ...]:
    """The fields of a `low_rank.Form`, as the plain tuples that torch.compile can pass on."""
    fields, threshold = [], 0
    for at, layer in enumerate(layers):
        for adapter in layer.adapters:
            threshold = _threshold(adapter)
            fields.append((at, adapter.a.shape[0], adapter.scale * _gain(threshold)))
    return tuple([layer.weight.shape[0] for layer in layers]), tuple(fields), threshold


@opaque
def _run(name: str, form: Any, settings: Any, results: int, *arrays: Any) -> Any:
    if type(arrays[0]) is not Tensor:  # a trace, in which a scale or a chance may be symbolic
        form = specialized(form)
    routine = getattr(low_rank, name)(low_rank.Form(*form), *settings)
    found = routine(*arrays, *[None] * results)
    return found if results > 1 else (found,)


def stacked(x: Tensor, layers: Sequence[Linear]) -> tuple[Stack, Sequence[Tensor]]:
    """For rows `x` that `can_stack` accepts. Each layer's term is `reduced @ b.T`, for its `b`."""
    if len(adapters := _adapters(layers)) == 0:
        return Stack(), ()
    seed = torch.randint(2**63 - 1, (1,), device=x.device) if adapters[0].dropout else None
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    a, turned, reduced, *bs = _run("stack", _form(layers), (), 3 + len(layers), x, seed, *factors)
    return Stack(a, turned, reduced, seed), bs


def outputs(
    x: Tensor, layers: Sequence[Linear], residual: Tensor | None = None
) -> tuple[list[Tensor], Stack]:
    """Each layer's, for the rows `x`."""
    (stack, bs), found = stacked(x, layers), []
    for at, layer in enumerate(layers):
        terms = [(stack.reduced, bs[at])] if len(layer.adapters) > 0 else []
        weight = layer.weight if layer.format is None else x
        if layer.is_adapted and pays_to_fuse(x, weight, layer.weight.shape[0]):
            y = summed([(x, layer.matrix(x.dtype)), *terms], layer.bias, residual)
        else:
            y = (layer._replace(adapters=()) if len(terms) > 0 else layer).forward(x, residual)
            for reduced, b in terms:
                y.addmm_(reduced, b.T)
        found.append(y)
    return found, stack


class Backward:
    """The gradients of layers that share an input, from the rows `dys` of each one's output."""

    def __init__(self, layers: Sequence[Linear], stack: Stack, dys: Sequence[Tensor]) -> None:
        self.layers, self.stack, self.dys = layers, stack, dys
        if stack.a is not None:
            self.form = _form(layers)
            (self.dreduced,) = _run("dreduced", self.form, (), 1, stack.reduced, stack.turned, *dys)

    def _products(self) -> list[Pair]:
        given = zip(self.layers, self.dys, strict=True)
        return [(dy, layer.matrix(dy.dtype).t()) for layer, dy in given]

    def terms(self) -> tuple[list[Pair], Tensor | None]:
        """Of the input's gradient: products, and an addend."""
        pairs, (a, _, _, seed) = self._products(), self.stack
        if a is None:
            return pairs, None
        if seed is None:
            return [*pairs, (self.dreduced, a.t())], None
        return pairs, _run("dropped_dx", self.form, (), 1, self.dreduced, a, seed)[0]

    def terms_by_name(self) -> tuple[list[Pair], dict[str, Any]]:
        """As `terms`, with the inputs of a GEMM that can apply one adapter's dropout itself."""
        a, _, _, seed = self.stack
        if seed is None or seed.is_cpu or len(self.form[1]) > 1 or len(a) > _RANKS_IN_A_STEP:
            pairs, addend = self.terms()
            return pairs, {} if addend is None else {"addend": addend}
        named = {DROPOUT_SEED: seed, DROPOUT_THRESHOLD: float(self.form[2])}
        return [*self._products(), (self.dreduced, a.t())], named

    def of_input(self) -> Tensor:
        if self.stack.a is not None:
            return summed(*self.terms())
        dx = self.layers[0].dgrad(self.dys[0])
        for layer, dy in zip(self.layers[1:], self.dys[1:], strict=True):
            dx = layer.dgrad(dy, dx)
        return dx

    def of_layers(self, x: Tensor, wanted: Iterator[bool]) -> list[Tensor | None]:
        """For each tensor that `flatten` lists, it takes a flag and gives a gradient or None."""
        found: list[Any] = []
        flags, places = [], []
        for layer, dy in zip(self.layers, self.dys, strict=True):
            found += layer.wgrad(dy, x, wanted)
            for _ in range(2 * len(layer.adapters)):
                flags.append(next(wanted))
                places += [len(found)] * flags[-1]
                found.append(None)
        if places:
            arrays = x, self.stack.reduced, self.dreduced, self.stack.seed, *self.dys
            gradients = _run("dfactors", self.form, (tuple(flags),), len(places), *arrays)
            for at, gradient in zip(places, gradients, strict=True):
                found[at] = gradient
        return found


def with_masks(layers: Sequence[Linear], seed: Tensor | None, rows: int) -> list[Linear]:
    """With the masks that a forward drew from that seed, for autograd to go over it again."""
    if seed is None:
        return [*layers]
    numbers = iter(range(len(_adapters(layers))))

    def masked(adapter: Adapter) -> Adapter:
        kept = low_rank.kept(seed, next(numbers), rows, adapter.a.shape[1], _threshold(adapter))
        return adapter._replace(scale=adapter.scale * _gain(_threshold(adapter)), mask=kept)

    return [layer._replace(adapters=tuple(map(masked, layer.adapters))) for layer in layers]
