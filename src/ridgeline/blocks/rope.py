"""RoPE, and the way from hidden states to rotated heads as one node of autograd.

The three projections add up their input's gradient in their own products. A small model's step
waits for the host, and this spares it some twenty nodes a layer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arrays.library import needs_formula, vjp
from ..ops.rows import formulas
from ..ops.rows.norm import rms_norm_gradients
from ..ops.rows.rotary import rotate_halves, rotate_halves_gradients
from . import float8
from .adapters import Backward, Stack, can_stack, with_masks
from .backward import as_outputs, of_used, takes_own_backward, without_autocast
from .linear import Linear, counts_of, flatten, rows_of, unflatten
from .norms import Norm, is_plain_rms, norm
from .projections import project, projected, values_and_place, with_values


def _trains(cos: Tensor, sin: Tensor) -> bool:
    return (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled()


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`x * cos + partners(x) * sin` on the first columns of `q` and `k`, in one kernel.

    Args:
        q: (batch, token, head, width), with any strides.
        k: Likewise, with any number of heads.
        cos: (batch or 1, token, 1, rotated width). Each column has its own entry.
        sin: Like `cos`.
        interleaved: Whether a pair is two neighbours, or else the same column of two halves.
        dtype: That of the results, or None for each input's.

    Returns:
        The rotated `q` and `k`.
    """
    if _trains(cos, sin):  # the kernel has no gradient for them
        wide_q, wide_k = formulas.rotary(True, q, k, cos, sin, None, interleaved, False)
        return wide_q.to(dtype or q.dtype), wide_k.to(dtype or k.dtype)
    return rotate_halves(q, k, cos, sin, dtype, interleaved)


class _Settings(NamedTuple):
    head_dim: int
    norms_tokens: bool
    interleaved: bool
    dtype: torch.dtype | None


def _heads(
    settings: _Settings, projections: Sequence[Tensor], norms: Sequence[Norm], *tables: Tensor
) -> tuple[tuple[Tensor, Tensor, Tensor], list[Tensor], tuple[torch.dtype, torch.dtype]]:
    """The results, the inputs of the norms, and the dtypes of the rotation's inputs."""
    (head_dim, norms_tokens, interleaved, dtype), (q, k, v) = settings, projections
    shape, (cos, sin) = (*q.shape[:-1], -1, head_dim), tables
    v = v.view(shape)
    if not norms_tokens:
        q, k = q.view(shape), k.view(shape)
    given = [q, k] if norms else []
    if norms:
        q, k = norm(q, norms[0]), norm(k, norms[1])
    if norms_tokens:
        q, k = q.view(shape), k.view(shape)
    dtypes = q.dtype, k.dtype
    q, k = rotate(q, k, cos, sin, interleaved, dtype)
    return (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)), given, dtypes


def _norms(options: Any, parts: Sequence[Any]) -> list[Norm]:
    return [Norm(parts[-2], *options[0]), Norm(parts[-1], *options[1])] if options else []


class _Heads(torch.autograd.Function):
    """`inputs` are the tables, what `flatten` lists, and the weights of the norms, if any."""

    @staticmethod
    def forward(ctx: Any, form: Any, values: Any, *inputs: Any) -> Any:
        (settings, outlines, options), (cos, sin, x, *parts), ctx.form = form, inputs, form
        projections, stack = project(x if values is None else values, unflatten(outlines, parts))
        heads, given, ctx.dtypes = _heads(settings, projections, _norms(options, parts), cos, sin)
        ctx.save_for_backward(*stack, *inputs, *given)
        return as_outputs(ctx, heads)

    @staticmethod
    @without_autocast
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> Any:
        settings, outlines, options = ctx.form
        if (dq is None or dk is None or dv is None) and not needs_formula(dq, dk, dv):
            found = of_used(_Heads, ctx, (dq, dk, dv), counts_of(outlines), 5)
            for at, dy in zip((-2, -1), (dq, dk)[: len(options)], strict=False):
                found[at] = None if dy is None else found[at]
            return tuple(found)
        saved = ctx.saved_tensors
        stack, (cos, sin, x, *parts), wants = Stack(*saved[:4]), saved[4:], ctx.needs_input_grad[2:]
        rows = rows_of(x)
        if needs_formula(dq, dk, dv):

            def formula(cos: Tensor, sin: Tensor, x: Tensor, *parts: Any) -> Any:
                layers = with_masks(unflatten(outlines, parts), stack.seed, len(rows))
                projections = [layer.forward(x) for layer in layers]
                for i in range(len(options)):
                    projections[i] = with_values(projections[i], saved[i - 2])
                return _heads(settings, projections, _norms(options, parts), cos, sin)[0]

            return None, None, *vjp(formula, saved[4:][: len(wants)], (dq, dk, dv))
        turned = dq.transpose(1, 2), dk.transpose(1, 2)
        dtypes: tuple[torch.dtype, torch.dtype] = ctx.dtypes
        dq, dk = rotate_halves_gradients(*turned, cos, sin, *dtypes, settings.interleaved)
        incoming, of_norms = [dq, dk, dv.transpose(1, 2)], []
        for i, (_, eps, offset, *_) in enumerate(options):
            weight, given = parts[i - 4], parts[i - 2]
            incoming[i], dweight = rms_norm_gradients(
                incoming[i].view(given.shape), None, given, weight, eps, offset, wants[i - 2]
            )
            of_norms.append(dweight)

        layers = unflatten(outlines, parts)
        pairs = zip(incoming, layers, strict=True)
        dys = [dheads.reshape(len(rows), layer.weight.shape[0]) for dheads, layer in pairs]
        gradients = Backward(layers, stack, dys)
        dx = gradients.of_input().view(x.shape)
        return *[None] * 4, dx, *gradients.of_layers(rows, iter(wants[3:])), *of_norms


def rotated_heads(
    x: Tensor,
    projections: tuple[Linear, ...],
    head_dim: int,
    norms: tuple[Norm, ...],
    norms_tokens: bool,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Projects hidden states, normalises the queries and the keys, and rotates them.

    Args:
        x: (batch, token, inputs).
        projections: Of the queries, the keys and the values.
        head_dim: The width of a head.
        norms: Of the queries and the keys, or none.
        norms_tokens: Whether a norm spans all heads of a token, or else one head.
        cos, sin, interleaved, dtype: As for `rotate`.

    Returns:
        Queries, keys and values, each (batch, head, token, head_dim).
    """
    settings = _Settings(head_dim, norms_tokens, interleaved, dtype)
    is_one_node = takes_own_backward(x) and not _trains(cos, sin) and all(map(is_plain_rms, norms))
    if not (is_one_node and can_stack(x, projections)) or float8.takes(x, projections):
        return _heads(settings, projected(x, projections), norms, cos, sin)[0]
    outlines, (x, *tensors) = flatten(x, projections)
    options = []
    for n in norms:
        tensors.append(n.weight)
        options.append(n[1:])
    values, x = values_and_place(x, projections)
    q, k, v = _Heads.apply((settings, outlines, options), values, cos, sin, x, *tensors)  # type: ignore[no-untyped-call]
    return q, k, v
