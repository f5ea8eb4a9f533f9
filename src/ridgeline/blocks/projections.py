"""Linear layers that share an input, with their adapters and formats, as one node of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..arrays.interception import Tracer, current_tracer
from ..arrays.library import needs_formula, vjp
from ..arrays.torch_autograd import is_transformed
from . import adapters, float8
from .adapters import Backward, Stack, can_round, can_stack, with_masks
from .backward import as_outputs, blank, needs_gradient, of_used, without_autocast
from .linear import (
    Adapter,
    Linear,
    counts_of,
    flatten,
    needs_input,
    product_dtype,
    rows_of,
    shaped_like,
    unflatten,
)

_LINE = 64  # elements; the GEMM is fastest on rows of whole lines of the cache


def values_and_place(x: Tensor, layers: Sequence[Linear]) -> tuple[Tensor | None, Tensor]:
    """For a node's forward: the values of `x` if it need not save them, and what it does save."""
    if needs_input(layers) or torch.compiler.is_compiling():
        return None, x
    return x.detach(), blank(x)


def with_values(y: Tensor, values: Tensor) -> Tensor:
    """An output of frozen layers that was made from a blank has the right derivatives."""
    return values.view(y.shape) + (y - y.detach())


def project(x: Tensor, layers: Sequence[Linear]) -> tuple[list[Tensor], Stack]:
    """Untracked, for what `flatten` has listed."""
    ys, stack = adapters.outputs(rows_of(x), layers)
    return [shaped_like(x, y) for y in ys], stack


class _Projected(torch.autograd.Function):
    """It keeps no dequantised matrix, and `x` only if a weight or a factor is trained."""

    @staticmethod
    def forward(ctx: Any, outlines: Any, values: Any, x: Tensor, *parts: Any) -> Any:
        with torch.no_grad():  # autograd does this itself, but not while it is traced
            ys, stack = project(x if values is None else values, unflatten(outlines, parts))
        ctx.save_for_backward(*stack, x, *parts)
        ctx.outlines = outlines
        return as_outputs(ctx, ys)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *dys: Tensor) -> Any:
        if any(dy is None for dy in dys) and not needs_formula(*dys):
            return tuple(of_used(_Projected, ctx, dys, counts_of(ctx.outlines), 3))
        a, turned, reduced, seed, x, *parts = ctx.saved_tensors
        wants = ctx.needs_input_grad
        if needs_formula(*dys):

            def formula(x: Tensor, *parts: Any) -> list[Tensor]:
                layers = with_masks(unflatten(ctx.outlines, parts), seed, len(rows_of(x)))
                return [layer.forward(x) for layer in layers]

            return None, None, *vjp(formula, (x, *parts), dys)
        layers, rows = unflatten(ctx.outlines, parts), [rows_of(dy.contiguous()) for dy in dys]
        gradients = Backward(layers, Stack(a, turned, reduced, seed), rows)
        dx = gradients.of_input().view(x.shape) if wants[2] else None
        return None, None, dx, *gradients.of_layers(rows_of(x), iter(wants[3:]))


def adapted(x: Tensor, weight: Tensor, bias: Any, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """A layer with one adapter, which a traced step has as one operation."""
    return Linear(weight, bias, adapters=(Adapter(a, b, scale),)).forward(x)


def _traced(tracer: Tracer, x: Tensor, layer: Linear) -> Tensor:
    if layer.format is not None or [each.dropout for each in layer.adapters] != [0]:
        return layer.forward(x)
    y: Tensor = tracer.call(adapted, x, layer.weight, layer.bias, *layer.adapters[0][:3])
    return y


def projected(x: Tensor, layers: Sequence[Linear]) -> Sequence[Tensor]:
    """Each layer's output for one input.

    Args:
        x: (..., inputs).
        layers: With any formats and adapters.

    Returns:
        For each layer (..., outputs), in the dtype of its product.
    """
    if float8.takes(x, layers):
        return float8.projected(x, layers)
    if all(layer.is_plain for layer in layers) or is_transformed() or not x.shape[-1]:
        return [layer.forward(x) for layer in layers]
    if tracer := current_tracer():
        return [_traced(tracer, x, layer) for layer in layers]
    if not can_stack(x, layers):
        found = []
        for layer in layers:
            (y,) = projected(x, (layer._replace(adapters=(), has_idle_adapters=layer.is_adapted),))
            found.append(sum([adapter.term(x) for adapter in layer.adapters], y).to(y.dtype))
        return found
    outlines, (x, *parts) = flatten(x, layers)
    if not needs_gradient(x, *parts):
        return project(x, unflatten(outlines, parts))[0]
    ys: Sequence[Tensor] = _Projected.apply(outlines, *values_and_place(x, layers), *parts)  # type: ignore[no-untyped-call]
    return ys


def as_one_product(x: Tensor, layer: Linear) -> tuple[Tensor, Linear]:
    """An input and a plain layer with the same output, in autograd's sight.

    The adapters become further columns of copies of both, if they can be rounded.
    """
    if len(layer.adapters) == 0 or not can_round(x, layer.adapters):
        return x, layer
    x = x.to(product_dtype(x))
    inputs, matrices = [x], [layer.matrix(x.dtype).to(x.dtype)]
    for adapter in layer.adapters:
        inputs.append(adapter._replace(a=adapter.a.to(x.dtype)).reduced(x))
        matrices.append((adapter.b * adapter.scale).to(x.dtype))
    spare = -sum([part.shape[-1] for part in inputs]) % _LINE
    inputs[-1], matrices[-1] = pad(inputs[-1], (0, spare)), pad(matrices[-1], (0, spare))
    return torch.cat(inputs, -1), Linear(torch.cat(matrices, 1), layer.bias)
