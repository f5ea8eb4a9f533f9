"""MLPs. A projection that is wrapped, hooked or quantised is called as the module that it is."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...arrays.library import autocast
from ...ops import geglu, gelu_and_mul, silu_and_mul, swiglu
from ..activations import GELUS, name_of, obstacle_to_call
from ..guards import has_kernel, has_plain_weights, is_plain_linear, is_untouched, original, warn
from . import projections
from .projections import gated_projections, gelu_projection


def _approximate(activation: str | None) -> str:
    return "none" if activation == "gelu" else "tanh"


def _gated(module: Any, activation: Any, expected: tuple[str, ...], *halves: Tensor) -> Any:
    """Of the gate and the up projection, which may be the halves of one array."""
    name = name_of(activation)
    if obstacle := obstacle_to_call(activation, expected):
        warn(module, obstacle)
    elif has_kernel(module, *halves):
        dtype = None if halves[0].dtype == halves[-1].dtype else torch.float32
        if name == "silu":
            return swiglu(*halves, out_dtype=dtype) if halves[1:] else silu_and_mul(*halves)
        op: Any = geglu if halves[1:] else gelu_and_mul
        return op(*halves, approximate=_approximate(name), out_dtype=dtype)
    gate, up = halves if halves[1:] else halves[0].chunk(2, -1)
    return activation(gate) * up


def _can_fuse(x: Any, layers: tuple[Any, ...]) -> bool:
    down = layers[-1]
    return (
        type(down) is torch.nn.Linear
        and projections.pays_to_fuse(x, down.weight, down.in_features)
        and all(is_plain_linear(layer) and layer.bias is None for layer in layers)
        and all(layer.weight.dtype == down.weight.dtype for layer in layers)
    )


def gated_mlp(
    module: Any,
    activation: Any,
    expected: tuple[str, ...],
    inward: tuple[Any, ...],
    x: Any,
    residual: Tensor | None,
) -> Any:
    """`inward` are the gate and up projections, or one that has both."""
    down = module.down_proj
    if _can_fuse(x, (*inward, down)) and not obstacle_to_call(activation, expected):
        rows, *weights = autocast((x.flatten(0, -2), *[layer.weight for layer in (*inward, down)]))
        weights = weights if inward[1:] else [*weights[0].chunk(2), weights[1]]
        shape = (*x.shape[:-1], down.weight.shape[0])
        addend = None
        if residual is not None and (residual.shape, residual.dtype) == (shape, rows.dtype):
            addend, residual = residual.flatten(0, -2), None
        y = gated_projections(str(name_of(activation)), rows, addend, *weights).view(shape)
    else:
        y = down(_gated(module, activation, expected, *[layer(x) for layer in inward]))
    return y if residual is None else residual + y


def _gelu_of(layer: Any, weight: Tensor | None, activation: Any, x: Tensor) -> Any:
    """`weight` is that of a plain `layer`, as (outputs, inputs)."""
    name = str(name_of(activation))
    if weight is None or layer.bias is None or not projections.pays_to_fuse(x, weight, len(weight)):
        return functional.gelu(layer(x), approximate=_approximate(name))
    arrays = autocast((x.flatten(0, -2), weight, layer.bias))
    return gelu_projection(name, *arrays).view(*x.shape[:-1], len(weight))


def gpt2_mlp(module: Any, hidden_states: Tensor) -> Any:
    if obstacle := obstacle_to_call(module.act, GELUS):
        warn(module, obstacle)
        return original(module, hidden_states)
    layer, kind = module.c_fc, type(module.c_fc)
    is_conv = kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"
    weight = (
        layer.weight.T if is_conv and is_untouched(layer) and has_plain_weights(layer) else None
    )
    return module.dropout(module.c_proj(_gelu_of(layer, weight, module.act, hidden_states)))


def bert_intermediate(module: Any, hidden_states: Tensor) -> Any:
    layer, activation = module.dense, module.intermediate_act_fn
    if obstacle := obstacle_to_call(activation, GELUS):
        warn(module, obstacle)
        return original(module, hidden_states)
    weight = layer.weight if is_plain_linear(layer) else None
    return _gelu_of(layer, weight, activation, hidden_states)
