"""Whether a call of a module runs its class's `forward` and nothing else."""

from types import MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

EXCLUDED = "_ridgeline_excluded"

_CALL, _INNER_CALL = (getattr(nn.Module, x, None) for x in ("_wrapped_call_impl", "_call_impl"))


def is_watched(module: Any) -> bool:
    """Whether a call of it runs more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or module._compiled_call_impl
        or type(module).__call__ is not _CALL
        or type(module)._call_impl is not _INNER_CALL
    )


def has_original_forward(module: Any) -> bool:
    """A wrapper that was removed may leave the class's own on the instance."""
    forward = module.forward
    is_own = isinstance(forward, MethodType) and forward.__self__ is module
    return is_own and forward.__func__ is type(module).forward


def is_bare(module: Any) -> bool:
    """Whether other code may do its work: nothing watches it, wraps it or has excluded it."""
    state = module.__dict__
    is_own = "forward" not in state or has_original_forward(module)
    return is_own and EXCLUDED not in state and not is_watched(module)
