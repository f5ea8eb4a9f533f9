"""Linear layers with their activation in the GEMM's epilogue, forward and backward.

Only the products that have something to fuse run our GEMM, each with one pinned config. Unless
they have adapters, the others stay the framework's, which are as fast.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..arrays.library import needs_formula, vjp
from ..arrays.opaque import opaque
from ..arrays.routine import Routine
from ..fusion.tracing import graph_of
from ..ops import GemmConfig
from ..ops.matmul.routines.sums import sum_of_products
from . import adapters, float8
from .activations import gated_activation, named
from .adapters import Backward, Stack, can_stack, stacked, with_masks
from .backward import needs_gradient, without_autocast
from .linear import Linear, flatten, needs_input, rows_of, shaped_like, unflatten
from .products import pays_to_fuse
from .projections import projected, values_and_place, with_values

_FORWARD = GemmConfig(kind="pingpong", tile_n=192, cluster=(2, 1))
_BACKWARD = GemmConfig(kind="pingpong", cluster=(2, 1))


def _fuses(x: Tensor, layers: Sequence[Linear], width: int) -> bool:
    """A format dequantises to the dtype of `x`."""
    if float8.takes(x, layers):
        return False
    if not pays_to_fuse(x, layers[0].weight if layers[0].format is None else x, width):
        return False
    return len({(layer.weight if layer.format is None else x).dtype for layer in layers}) == 1


@cache
def _forward_gemm(activation: str, saves: bool, has_bias: tuple[bool, ...], pairs: int) -> Routine:
    """Of one product, or of the gate's and the up projection's."""
    count = len(has_bias)

    def epilogue(*values: Any) -> Any:
        given, rest = zip(values[:count], has_bias, strict=True), iter(values[count:])
        sums = [acc + next(rest) if has else acc for acc, has in given]
        y = named(activation).fused_forward(sums[0])
        return [y * sums[1] if count == 2 else y, *sums * saves]

    names = [name for name, has in zip(("bias", "up_bias"), has_bias, strict=False) if has]
    return sum_of_products(graph_of(epilogue, count, names), pairs, _FORWARD)


@cache
def _backward_gemm(activation: str, redoes: bool, more: tuple[str, ...], pairs: int) -> Routine:
    """`more` names the inputs that follow the gate and the up projection."""

    def epilogue(acc: Any, gate: Any, up: Any, *rest: Any) -> Any:
        dgated, function = acc + rest[0] if "addend" in more else acc, named(activation)
        opened = function.fused_forward(gate)
        gated = [opened * up] if redoes else []
        return *gated, function.fused_backward(dgated * up, gate), dgated * opened

    return sum_of_products(graph_of(epilogue, 1, ["gate", "up", *more]), pairs, _BACKWARD)


@opaque
def _run_forward(
    activation: str, saves: bool, has_bias: tuple[bool, ...], pairs: int, *arrays: Any
) -> Any:
    outputs = [None] * (1 + saves * len(has_bias))
    return _forward_gemm(activation, saves, has_bias, pairs)(*arrays, *outputs)


@opaque
def _run_backward(activation: str, redoes: bool, more: Any, pairs: int, *arrays: Any) -> Any:
    return _backward_gemm(activation, redoes, more, pairs)(*arrays)


def _activated(
    activation: str, saves: bool, x: Tensor, layers: Sequence[Linear], count: int
) -> tuple[Any, Stack]:
    """The activated product of `count` matrices, gated if there are two. One layer may hold both.

    With `saves`, their outputs follow it.
    """
    stack, bs = stacked(x := rows_of(x), layers)
    matrices: Any = [layer.matrix(x.dtype) for layer in layers]
    biases: Any = [layer.bias for layer in layers]
    if len(layers) < count:
        matrices, biases = (
            matrices[0].chunk(2),
            biases * 2 if biases[0] is None else biases[0].chunk(2),
        )
    # The pinned tile has room for two matrices only if their rows are contiguous.
    arrays = [x, *[matrix if count == 1 else matrix.contiguous() for matrix in matrices]]
    if len(bs) > 0:
        arrays += stack.reduced, *(bs if len(bs) == count else bs[0].chunk(2))
    pairs, has_bias = len(arrays) // (1 + count), tuple([bias is not None for bias in biases])
    arrays += [bias for bias in biases if bias is not None]
    return _run_forward(activation, saves, has_bias, pairs, *arrays), stack


def _redone(x: Tensor, layers: Sequence[Linear], seed: Any, known: Sequence[Tensor]) -> Any:
    """The layers' outputs in autograd's sight, with the `known` values."""
    ys = torch.cat([layer.forward(x) for layer in with_masks(layers, seed, len(known[0]))], -1)
    return with_values(ys, torch.cat([*known], 1)).chunk(len(known), -1)


def _gated_gradients(
    activation: str, of_down: Backward, redoes: bool, joins: bool, gate: Tensor, up: Tensor
) -> tuple[Any, list[Tensor]]:
    """The gated product if it is to be redone, and the gradients of the inward layers' outputs."""
    pairs, more = of_down.terms_by_name()
    arrays = [*[y for pair in pairs for y in pair], gate, up, *more.values()]
    is_direct = joins and not torch.compiler.is_compiling()
    whole = gate.new_empty(len(gate), 2 * gate.shape[1]) if is_direct else None
    outputs = [None] * redoes + ([None, None] if whole is None else [*whole.chunk(2, 1)])
    found = _run_backward(activation, redoes, tuple(more), len(pairs), *arrays, *outputs)
    gated, halves = found[0] if redoes else None, [*found[-2:]]
    return gated, [torch.cat(halves, 1) if whole is None else whole] if joins else halves


class _GatedMlp(torch.autograd.Function):
    """The gated product is not kept: the backward's epilogue has all that it takes to redo it."""

    @staticmethod
    def forward(ctx: Any, settings: Any, residual: Any, values: Any, x: Any, *parts: Any) -> Tensor:
        activation, outlines, _ = ctx.settings = settings
        down, *inward = unflatten(outlines, parts)
        with torch.no_grad():  # autograd does this itself, but not while it is traced
            given = x if values is None else values
            (gated, gate, up), stack = _activated(activation, True, given, inward, 2)
            (y,), of_down = adapters.outputs(gated, [down], rows_of(residual))
            ctx.save_for_backward(*stack, *of_down, gate, up, x, *parts)
            # Autograd would refuse a later write to an output that is a view.
            return shaped_like(x, y).detach()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (activation, outlines, redoes), saved = ctx.settings, ctx.saved_tensors
        stack, last, (gate, up, x, *parts) = Stack(*saved[:4]), Stack(*saved[4:8]), saved[8:]
        wants = ctx.needs_input_grad
        dresidual = dy if wants[1] else None
        if needs_formula(dy):

            def formula(x: Tensor, *parts: Any) -> Tensor:
                down, *inward = unflatten(outlines, parts)
                opening, factor = _redone(x, inward, stack.seed, (gate, up))
                (down,) = with_masks([down], last.seed, len(gate))
                return down.forward(named(activation).forward(opening) * factor)

            return None, dresidual, None, *vjp(formula, (x, *parts), [dy])
        down, *inward = unflatten(outlines, parts)
        of_down, wanted = Backward([down], last, [rows_of(dy.contiguous())]), iter(wants[4:])
        gated, dys = _gated_gradients(activation, of_down, redoes, len(inward) == 1, gate, up)
        found = of_down.of_layers(gated, wanted)
        del gated
        of_inward = Backward(inward, stack, dys)
        dx = of_inward.of_input().view(x.shape) if wants[3] else None
        return None, dresidual, None, dx, *found, *of_inward.of_layers(rows_of(x), wanted)


class _ActivatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, values: Any, x: Tensor, *parts: Any) -> Any:
        activation, outlines = ctx.settings = settings
        with torch.no_grad():
            given = x if values is None else values
            (y, total), stack = _activated(activation, True, given, unflatten(outlines, parts), 1)
        ctx.save_for_backward(*stack, total, x, *parts)
        return shaped_like(x, y).detach()

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        (activation, outlines), saved, wants = ctx.settings, ctx.saved_tensors, ctx.needs_input_grad
        stack, (total, x, *parts), function = Stack(*saved[:4]), saved[4:], named(activation)
        if needs_formula(dy):

            def formula(x: Tensor, *parts: Any) -> Tensor:
                return function.forward(
                    *_redone(x, unflatten(outlines, parts), stack.seed, [total])
                )

            return None, None, *vjp(formula, (x, *parts), [dy])
        dtotal = function.backward(rows_of(dy), total)
        gradients = Backward(unflatten(outlines, parts), stack, [dtotal])
        dx = gradients.of_input().view(x.shape) if wants[2] else None
        return None, None, dx, *gradients.of_layers(rows_of(x), iter(wants[3:]))


def gated_mlp(
    x: Tensor,
    activation: str,
    inward: tuple[Linear, ...],
    down: Linear,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + down(activation(gate(x)) * up(x))`

    Args:
        x: (..., inputs).
        activation: One of `ACTIVATIONS`.
        inward: The gate and the up projection, or one layer that has the outputs of both.
        down: The last layer.
        residual: Broadcasts against the result, or None.

    Returns:
        (..., outputs of `down`).
    """
    width = inward[0].weight.shape[0] // (2 if len(inward) == 1 else 1)
    is_paired = sum([layer.weight.shape[0] for layer in inward]) == 2 * width
    if is_paired and float8.fuses(x, activation, inward, down):
        return float8.gated_mlp(x, activation, inward, down, residual)
    stacks = can_stack(x, inward) and can_stack(x, [down])
    if is_paired and stacks and _fuses(x, (*inward, down), width):
        outlines, (x, *parts) = flatten(x, (down, *inward))
        shape, addend = (*x.shape[:-1], down.weight.shape[0]), None
        if residual is not None and (residual.shape, residual.dtype) == (shape, x.dtype):
            # torch.compile cannot trace an autograd function that gets one tensor twice.
            addend, residual = residual.view_as(x) if residual is x else residual, None
        if needs_gradient(addend, x, *parts):
            settings = activation, outlines, needs_input([down])
            y = _GatedMlp.apply(settings, addend, *values_and_place(x, inward), *parts)  # type: ignore[no-untyped-call]
        else:
            down, *layers = unflatten(outlines, parts)
            gated = _activated(activation, False, x, layers, 2)[0]
            y = shaped_like(x, adapters.outputs(gated, [down], rows_of(addend))[0][0])
    else:
        (y,) = projected(gated_activation(activation, *projected(x, inward)), [down])
    result: Tensor = y if residual is None else residual + y
    return result


def activated_linear(x: Tensor, activation: str, linear: Linear) -> Tensor:
    """`activation(linear(x))`

    Args:
        x: (..., inputs).
        activation: One of `ACTIVATIONS`.
        linear: The layer.

    Returns:
        (..., outputs), in the dtype of the product.
    """
    if not (_fuses(x, (linear,), linear.weight.shape[0]) and can_stack(x, [linear])):
        return named(activation).forward(*projected(x, [linear]))
    outlines, (x, *parts) = flatten(x, (linear,))
    if needs_gradient(x, *parts):
        y: Tensor = _ActivatedLinear.apply(
            (activation, outlines), *values_and_place(x, [linear]), *parts
        )  # type: ignore[no-untyped-call]
        return y
    return shaped_like(x, _activated(activation, False, x, unflatten(outlines, parts), 1)[0])
