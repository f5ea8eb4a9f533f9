"""The forwards that are swapped in. Pickled models refer to these functions by name."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RidgelineWarning, UnsupportedError
from ..nn import RMSNorm
from ..ops import rms_norm, swiglu

KERNEL_DTYPES = (torch.bfloat16, torch.float32, torch.float16)


def _warn(module: nn.Module, cause: str) -> None:
    if not torch.compiler.is_compiling():
        message = f"{type(module).__name__} runs its original code, since {cause}"
        warnings.warn(message, RidgelineWarning, stacklevel=1)


def _has_kernel(module: nn.Module, *tensors: Tensor) -> bool:
    """The model may have been moved or cast since the swap. On CUDA there is no falling back."""
    for tensor in tensors:
        if tensor.dtype in KERNEL_DTYPES and (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
            continue
        cause = f"Ridgeline has no kernel for {tensor.dtype} on {tensor.device.type}"
        if tensor.is_cuda:
            raise UnsupportedError(f"{type(module).__name__}: {cause}; call rl.restore(model)")
        _warn(module, cause)
        return False
    return True


def _original(module: Any, *args: Any) -> Any:
    return type(module).forward(module, *args)


def llama_rms_norm(module: Any, hidden_states: Tensor) -> Any:
    weight = module.weight
    if not _has_kernel(module, hidden_states, weight):
        return _original(module, hidden_states)
    # The original ends by multiplying with the weight, which promotes.
    out_dtype = None if weight.dtype == hidden_states.dtype else torch.float32
    return rms_norm(hidden_states, weight, eps=module.variance_epsilon, out_dtype=out_dtype)


def zero_centered_rms_norm(module: Any, x: Tensor) -> Any:
    weight = module.weight
    if not _has_kernel(module, x, weight):
        return _original(module, x)
    return rms_norm(x, weight, eps=module.eps, weight_offset=1.0)


def torch_rms_norm(module: Any, x: Tensor) -> Any:
    if not _has_kernel(module, x, x if module.weight is None else module.weight):
        return _original(module, x)
    return RMSNorm.forward(module, x)


def activation_obstacle(activation: Any) -> str | None:
    """Why the fused kernel cannot stand in for this module, if it cannot."""
    kind = type(activation)
    is_silu = kind is nn.SiLU or (
        kind.__name__ == "SiLUActivation" and kind.__module__ == "transformers.activations"
    )
    if not is_silu:
        return f"its activation is {kind.__name__}, not SiLU"
    if (
        activation._forward_hooks
        or activation._forward_pre_hooks
        or activation._backward_hooks
        or activation._backward_pre_hooks
    ):
        return "its activation has hooks, which a fused kernel would skip"
    return None


def swiglu_mlp(module: Any, x: Any) -> Any:
    """The projections are called as modules, so their hooks and wrappers (LoRA) still run."""
    activation = module.act_fn
    gate, up = module.gate_proj(x), module.up_proj(x)
    if obstacle := activation_obstacle(activation):
        _warn(module, obstacle)
    elif _has_kernel(module, gate, up):
        out_dtype = None if gate.dtype == up.dtype else torch.float32
        return module.down_proj(swiglu(gate, up, out_dtype=out_dtype))
    return module.down_proj(activation(gate) * up)
