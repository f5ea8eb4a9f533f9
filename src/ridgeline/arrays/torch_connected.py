"""Watches a user's backward under create_graph=True, for values that autograd takes for constants.

Such a value may have been computed from the op's arguments. Its part of a second derivative would
then be lost.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_FOREIGN = (
    "its backward reads a tensor that is neither saved nor computed there, such as one from a "
    "closure, so that tensor's own derivative is unknown. Pass it to the op as an argument"
)
_CUT = (
    "its backward takes a value out of autograd, as detach, item and no_grad do. Use PyTorch's "
    "ops or another rl.Op there"
)


def _floats(*values: Any) -> list[Tensor]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor))
    return [x for x in tensors if x.is_floating_point() or x.is_complex()]


def _is_inside_function() -> bool:
    """The forward of an autograd.Function, unlike no_grad, also switches forward mode off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class OnlyConnected(TorchDispatchMode):
    """Calls `refuse` once a float is computed from anything but `given` and constants."""

    def __init__(self, given: Any, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._refuse = refuse
        self._connected = {id(x): x for x in _floats(given)}
        self._detached: dict[int, Tensor] = {}

    def _check(self, x: Tensor) -> None:
        # Autograd itself detaches a result that it saves, and gives it back with its grad_fn.
        if id(x) not in self._connected and not (id(x) in self._detached and x.grad_fn):
            self._refuse(_CUT if id(x) in self._detached else _FOREIGN)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, inputs, outputs = func.overloadpacket.__name__, _floats(args, kwargs), _floats(result)
        is_literal = func is _aten.lift_fresh.default and not result.ndim
        if is_literal or name.endswith("_like") or name.startswith("new_"):
            inputs = []
        is_tracked = any(x.requires_grad for x in inputs) and not _is_inside_function()
        is_number = isinstance(result, float | complex)
        if func is _aten.detach.default:
            if is_tracked or id(args[0]) not in self._connected:
                is_known = id(args[0]) in self._connected or id(args[0]) in self._detached
                self._detached |= {id(result): result} if is_known else {}
                return result
        elif outputs or is_number or (func._schema.is_mutable and result is None):
            for x in inputs:
                self._check(x)
            if is_tracked and (is_number or not torch.is_grad_enabled()):
                self._refuse(_CUT)
        self._connected |= {id(x): x for x in outputs}
        return result
