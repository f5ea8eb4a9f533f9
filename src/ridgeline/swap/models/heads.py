"""From hidden states to rotated heads as one node of autograd, with a backward written by hand.

The three projections add up their input's gradient in their own products. A small model's step
waits for the host, and this spares it some twenty nodes a layer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.rows.rotary import rotate_halves, rotate_halves_gradients
from .backwards import by_hand
from .norms import Form


class Settings(NamedTuple):
    shape: tuple[int, ...]  # batch, token, head, width
    norms: tuple[Form, ...]  # of the queries and the keys, or none
    norms_tokens: bool  # and not heads
    dtype: torch.dtype | None  # of the rotated heads


class Heads(torch.autograd.Function):
    """`parts` are three weights, three biases, and the norms' weights if there are norms."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, x: Tensor, cos: Tensor, sin: Tensor, *parts: Any
    ) -> Any:
        shape, forms, norms_tokens, dtype = settings
        query, key, value = [functional.linear(x, parts[i], parts[i + 3]) for i in range(3)]
        if not norms_tokens:
            query, key = query.view(shape), key.view(shape)
        ctx.save_for_backward(x, cos, sin, *parts[:3], *parts[6:], *((query, key) if forms else ()))
        if forms:
            query, key = forms[0].forward(query, parts[6]), forms[1].forward(key, parts[7])
        if norms_tokens:
            query, key = query.view(shape), key.view(shape)
        ctx.settings, ctx.dtypes = settings, (query.dtype, key.dtype)
        query, key = rotate_halves(query, key, cos, sin, dtype)
        # Autograd would refuse a later write to an output that is a view.
        return tuple([heads.transpose(1, 2).detach() for heads in (query, key, value.view(shape))])

    @staticmethod
    @by_hand
    def backward(ctx: Any, dquery: Tensor, dkey: Tensor, dvalue: Tensor) -> Any:
        x, cos, sin, *saved = ctx.saved_tensors
        wants_x, wants = ctx.needs_input_grad[1], ctx.needs_input_grad[4:]
        turned = dquery.transpose(1, 2), dkey.transpose(1, 2)
        incoming = [
            *rotate_halves_gradients(*turned, cos, sin, *ctx.dtypes),
            dvalue.transpose(1, 2),
        ]
        found: list[Any] = [None] * len(wants)
        for i, form in enumerate(ctx.settings.norms):
            weight, given = saved[3 + i], saved[5 + i]
            dy = incoming[i].view(given.shape)
            incoming[i], found[6 + i] = form.backward(dy, None, given, weight, wants[6 + i])

        rows, dx = x.flatten(0, -2), None
        for i, weight in enumerate(saved[:3]):
            dy = incoming[i].reshape(len(rows), len(weight))
            if wants_x:
                dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
            found[i] = dy.T.mm(rows) if wants[i] else None
            found[3 + i] = dy.sum(0) if wants[3 + i] else None
        return None, None if dx is None else dx.view(x.shape), None, None, *found
