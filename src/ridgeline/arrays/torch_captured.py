"""Watches an op's forward for trainable tensors that it reads without getting them as arguments."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import UnsupportedError
from .adapter import Differentiable

_MAX_CALLS = 64
_UNWATCHED_CALLS = 255  # after a pass: a mode or a step count may have it read other tensors
# Triton asks each tensor of a launch for its address, and our own launches whether it is negated.
_TAKING = (Tensor.data_ptr, Tensor.is_neg, Tensor.__dlpack__, Tensor.numpy, Tensor.__setitem__)
_TAKING_NONE = (
    *(Tensor.detach, torch.detach, Tensor.data.__get__, Tensor.grad.__get__),  # type: ignore[attr-defined, union-attr]
    *(getattr(Tensor, f"new_{x}") for x in ("empty", "zeros", "ones", "full", "tensor")),
    *(getattr(torch, f"{x}_like") for x in ("empty", "zeros", "ones", "full", "rand", "randn")),
)
_TAKING_FIRST = (Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as)
# For each op and kind of call that has passed, the frozen tensors that it read, and a countdown.
_PASSED = weakref.WeakKeyDictionary[Differentiable, dict[Any, tuple[list[Any], Iterator[int]]]]()


def _differentiated(function: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
    """The operands that autograd would give a gradient."""
    results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
    has_floats = any(x.is_floating_point() or x.is_complex() for x in results)
    if not (has_floats or function in _TAKING) or function in _TAKING_NONE:
        return []
    return tree_leaves(args[:1] if function in _TAKING_FIRST else (args, kwargs))


class _OnlyArguments(TorchFunctionMode):
    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        super().__init__()
        self._name, self._args = name, args
        self._made: list[Any] = []  # eagerly only their ids, so that they are freed
        self.frozen: list[Any] = []

    def _is_made(self, x: Tensor) -> bool:
        return any(x is y for y in self._made) if is_dynamo_compiling() else id(x) in self._made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for x in _differentiated(func, args, kwargs, result):
            if isinstance(x, Tensor) and not any(x is arg for arg in self._args):
                if x.requires_grad and not self._is_made(x):
                    raise UnsupportedError(
                        f"{self._name}: its forward reads a tensor of shape {list(x.shape)} that "
                        "requires grad, and would get no gradient there. Pass it as an argument, "
                        "or detach it"
                    )
                if not is_dynamo_compiling() and not self._is_made(x):
                    self.frozen.append(weakref.ref(x))
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and not any(x is y for y in args):
                self._made.append(x if is_dynamo_compiling() else id(x))
        return result


def watched_forward(op: Differentiable, args: tuple[Any, ...]) -> Any:
    """`op.forward_and_save(args)`. It costs more than a launch to watch, so a pass is kept."""
    if is_dynamo_compiling():
        with _OnlyArguments(op.name, args):
            return op.forward_and_save(args)
    passed = _PASSED.setdefault(op, {})
    call = tuple([x if type(x) in (bool, str) else type(x) for x in args])
    frozen, left = passed.get(call) or ([], iter(()))
    if next(left, 0) and not any(getattr(x(), "requires_grad", True) for x in frozen):
        return op.forward_and_save(args)
    with _OnlyArguments(op.name, args) as watch:
        outputs_and_saved = op.forward_and_save(args)
    if len(passed) >= _MAX_CALLS:
        passed.clear()
    # What a kernel made inside it looks as if it came from outside, but is gone or returned by now.
    own = {id(None), *map(id, tree_leaves(outputs_and_saved))}
    frozen = [x for x in watch.frozen if isinstance(x(), nn.Parameter) or id(x()) not in own]
    passed[call] = frozen, iter(range(_UNWATCHED_CALLS, 0, -1))
    return outputs_and_saved
