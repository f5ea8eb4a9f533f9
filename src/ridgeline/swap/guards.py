"""What a swapped forward asks on each call, since a model may change in any way after the swap."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..errors import RidgelineWarning, UnsupportedError

KERNEL_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
PATCH = "_ridgeline_patch"  # pickled models hold this attribute name


def is_from(packages: tuple[str, ...], function: Any) -> bool:
    """Whether it and all that it wraps are their own code. `functools.wraps` copies no globals."""
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in packages and (inner is None or is_from(packages, inner))


_LINEAR_FORWARD = nn.Linear.forward if is_from(("torch",), nn.Linear.forward) else None


def warn(module: nn.Module, cause: str) -> None:
    if not torch.compiler.is_compiling():
        message = f"{type(module).__name__} runs its original code, since {cause}"
        warnings.warn(message, RidgelineWarning, stacklevel=1)


def has_kernel(module: nn.Module, *tensors: Tensor) -> bool:
    """The model may have been moved or cast since the swap. On CUDA there is no falling back."""
    for tensor in tensors:
        if tensor.dtype in KERNEL_DTYPES and (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
            continue
        cause = f"Ridgeline has no kernel for {tensor.dtype} on {tensor.device.type}"
        if tensor.is_cuda:
            raise UnsupportedError(f"{type(module).__name__}: {cause}; call rl.restore(model)")
        warn(module, cause)
        return False
    return True


def original(module: Any, /, *args: Any, **named: Any) -> Any:
    return type(module).forward(module, *args, **named)


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _is_watched(module: Any) -> bool:
    return has_hooks(module) or bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def has_original_forward(module: Any) -> bool:
    forward = module.forward
    return isinstance(forward, MethodType) and forward.__func__ is type(module).forward


def is_untouched(module: Any) -> bool:
    """Whether a call of it would run its class's forward, and nothing else."""
    return not _is_watched(module) and has_original_forward(module)


def swapped_forward(module: Any) -> Callable[..., Any] | None:
    """The function that was swapped into it, if a call of it would run that and nothing else."""
    patch = getattr(module, PATCH, None)
    if patch is None or module.forward is not patch or _is_watched(module):
        return None
    return patch.function if patch.is_current() else None


def has_usual_kind(tensor: Any) -> bool:
    """Quantised and sharded tensors are subclasses, which have to see their own ops."""
    return (
        type(tensor) in (nn.Parameter, Tensor)
        and tensor.dtype in KERNEL_DTYPES
        and (tensor.is_cuda or tensor.is_cpu or tensor.is_meta)
    )


def has_plain_weights(layer: Any) -> bool:
    bias = layer.bias
    return has_usual_kind(layer.weight) and (bias is None or has_usual_kind(bias))


def takes_own_backward(x: Tensor) -> bool:
    """A backward that is written by hand spares autograd's nodes and sums, as compiling would."""
    return x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def is_plain_linear(layer: Any) -> bool:
    """Whether a fused kernel may read its weights in place of calling it."""
    return (
        type(layer) is nn.Linear
        and nn.Linear.forward is _LINEAR_FORWARD
        and is_untouched(layer)
        and has_plain_weights(layer)
    )
