"""Whether a fused kernel may pass over a module, and when only the original code will do."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..arrays.torch_autograd import is_transformed
from ..generation import tracing
from ..integrations.calls import EXCLUDED as EXCLUDED
from ..integrations.calls import has_original_forward as has_original_forward
from ..integrations.calls import is_watched as is_watched

PATCH = "_ridgeline_patch"  # pickles of format 1 hold this attribute name

# Their modes change no result: a default device, selective checkpointing, and our own tracer.
_HARMLESS_MODES = ("torch.utils._device", "torch.utils.checkpoint", tracing.__name__)


def access(module: Any) -> tuple[str, ...] | None:
    """The names of what `kernelize` has fused in it, or None if it has to be called as it is."""
    state = module.__dict__
    if is_watched(module) or EXCLUDED in state:
        return None
    if "forward" not in state:
        return ()
    if PATCH in state and state["forward"] is state[PATCH]:
        return state[PATCH].names_for(module)  # type: ignore[no-any-return]
    return () if has_original_forward(module) else None


def has_modes() -> bool:
    """Whether any mode, even a harmless one, or the capture of a CUDA graph sees the calls."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(
        torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack() or is_capturing
    )


def is_observed() -> bool:
    """Whether PyTorch is tracing or transforming the operations that run, or a mode sees them."""
    if is_transformed():
        return True
    modes: list[Any] = []
    if torch._C._len_torch_function_stack():
        modes += torch.overrides._get_current_function_mode_stack()
    if not is_dynamo_compiling() and torch._C._len_torch_dispatch_stack():
        modes += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return bool(modes) and any(type(mode).__module__ not in _HARMLESS_MODES for mode in modes)
