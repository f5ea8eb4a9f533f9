"""The forwards of norms and MLPs. Pickled models refer to these functions by name."""

from typing import Any

import torch
from torch import Tensor

from ..nn import LayerNorm, RMSNorm
from ..ops import rms_norm
from .activations import GELUS, SILU
from .guards import has_kernel, original, warn
from .models.mlp import gated_mlp
from .small_steps import is_small_step


def llama_rms_norm(module: Any, hidden_states: Tensor) -> Any:
    weight = module.weight
    if not has_kernel(module, hidden_states, weight):
        return original(module, hidden_states)
    # The original ends by multiplying with the weight, which promotes.
    out_dtype = None if weight.dtype == hidden_states.dtype else torch.float32
    return rms_norm(hidden_states, weight, eps=module.variance_epsilon, out_dtype=out_dtype)


def zero_centered_rms_norm(module: Any, x: Tensor) -> Any:
    weight = module.weight
    if not has_kernel(module, x, weight):
        return original(module, x)
    return rms_norm(x, weight, eps=module.eps, weight_offset=1.0)


def olmo_rms_norm(module: Any, hidden_states: Tensor) -> Any:
    weight = module.weight
    if not has_kernel(module, hidden_states, weight):
        return original(module, hidden_states)
    return rms_norm(hidden_states, weight, eps=module.variance_epsilon)


def torch_rms_norm(module: Any, x: Tensor) -> Any:
    if not has_kernel(module, x, x if module.weight is None else module.weight):
        return original(module, x)
    return RMSNorm.forward(module, x)


def torch_layer_norm(module: Any, input: Tensor) -> Any:
    if input.is_nested:  # as in the inference path of nn.TransformerEncoder
        warn(module, "its input is a nested tensor")
        return original(module, input)
    weight = input if module.weight is None else module.weight
    if is_small_step(input, input.numel()) or not has_kernel(module, input, weight):
        return original(module, input)
    return LayerNorm.forward(module, input)


def swiglu_mlp(module: Any, x: Any, residual: Tensor | None = None) -> Any:
    projections = module.gate_proj, module.up_proj
    return gated_mlp(module, module.act_fn, SILU, projections, x, residual)


def geglu_mlp(module: Any, x: Any, residual: Tensor | None = None) -> Any:
    projections = module.gate_proj, module.up_proj
    return gated_mlp(module, module.act_fn, GELUS, projections, x, residual)


def joined_swiglu_mlp(module: Any, hidden_states: Any, residual: Tensor | None = None) -> Any:
    projections = (module.gate_up_proj,)
    return gated_mlp(module, module.activation_fn, SILU, projections, hidden_states, residual)
