"""The forwards of norms and MLPs. Pickled models refer to these functions by name."""

from typing import Any

import torch
from torch import Tensor

from ..nn import LayerNorm, RMSNorm
from ..ops import add_rms_norm, rms_norm
from .activations import GELUS, SILU
from .guards import KERNEL_DTYPES, has_kernel, original, swapped_forward, warn
from .models.mlp import gated_mlp


def _rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, **options: Any) -> Any:
    if residual is None:
        return rms_norm(x, weight, **options)
    return add_rms_norm(x, residual, weight, **options)


def llama_rms_norm(module: Any, hidden_states: Tensor, residual: Tensor | None = None) -> Any:
    weight = module.weight
    if not has_kernel(module, hidden_states, weight):
        return original(module, hidden_states)
    # The original ends by multiplying with the weight, which promotes.
    is_alike = weight.dtype == hidden_states.dtype and (
        residual is None or residual.dtype == weight.dtype
    )
    out_dtype = None if is_alike else torch.float32
    return _rms_norm(
        hidden_states, residual, weight, eps=module.variance_epsilon, out_dtype=out_dtype
    )


def zero_centered_rms_norm(module: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    weight = module.weight
    if not has_kernel(module, x, weight):
        return original(module, x)
    out_dtype = None if residual is None else residual.dtype
    return _rms_norm(x, residual, weight, eps=module.eps, weight_offset=1.0, out_dtype=out_dtype)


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
    elif has_kernel(module, input, input if module.weight is None else module.weight):
        return LayerNorm.forward(module, input)
    return original(module, input)


def can_add(x: Tensor, residual: Tensor, weight: Tensor) -> bool:
    """Whether a norm's kernel takes them, and their sum would have the dtype of `residual`."""
    return (
        x.shape == residual.shape
        and residual.dtype in (x.dtype, torch.float32)
        and x.dtype in KERNEL_DTYPES
        and weight.dtype in KERNEL_DTYPES
        and (x.is_cuda or x.is_cpu or x.is_meta)
    )


def add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> Any:
    """`norm(residual + x)` and that sum: one kernel, where nothing else would see the call."""
    forward = swapped_forward(norm)
    adds = forward is llama_rms_norm or forward is zero_centered_rms_norm
    if forward and adds and can_add(x, residual, norm.weight):
        return forward(norm, x, residual)
    total = residual + x
    return norm(total), total


def swiglu_mlp(module: Any, x: Any, residual: Tensor | None = None) -> Any:
    projections = module.gate_proj, module.up_proj
    return gated_mlp(module, module.act_fn, SILU, projections, x, residual)


def geglu_mlp(module: Any, x: Any, residual: Tensor | None = None) -> Any:
    projections = module.gate_proj, module.up_proj
    return gated_mlp(module, module.act_fn, GELUS, projections, x, residual)


def joined_swiglu_mlp(module: Any, hidden_states: Any, residual: Tensor | None = None) -> Any:
    projections = (module.gate_up_proj,)
    return gated_mlp(module, module.activation_fn, SILU, projections, hidden_states, residual)


def mlp_and_add(mlp: Any, x: Tensor, residual: Tensor) -> Any:
    """`residual + mlp(x)`. The last product may add it, where nothing else would see the call."""
    forward = swapped_forward(mlp)
    if forward and (forward is swiglu_mlp or forward is joined_swiglu_mlp):
        return forward(mlp, x, residual)
    return residual + mlp(x)
