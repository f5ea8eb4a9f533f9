"""A run of a program's steps that is traced once its kind of call comes often enough."""

from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..blocks.host import is_small
from ..recording.program import Function
from . import checkpoints
from .leaves import NeedsMatrix, flatten, with_matrices
from .modes import modes_now
from .node import replayed
from .trace import Trace, trace

# A trace takes the host as long as about this many calls gain.
_CALLS_TO_GAIN = 16
_MOST_KEYS, _MOST_FAILURES = 512, 3


class Segment:
    """The layers that share a program share it.

    Args:
        plain: What it computes.
        split: The same, for calls that cannot be traced: smaller segments around the likely cause.
        excerpts: For each input that is a module, by its position, what the steps read of it.
        layers: How many share it.
    """

    def __init__(
        self, plain: Function, split: Function, excerpts: dict[int, Any], layers: int
    ) -> None:
        self._plain, self._split, self._excerpts, self._layers = plain, split, excerpts, layers
        # For each key: the calls so far, and then the trace or what runs in its place.
        self._known: OrderedDict[Hashable, int | Trace | Function] = OrderedDict()
        self._failures = 0  # since the last success

    def __call__(self, *given: Any) -> Any:
        inputs, tensors, key = [*given], list[Tensor](), modes_now()
        try:
            for at, excerpt in self._excerpts.items():
                inputs[at] = excerpt(inputs[at])
            flatten(inputs, tensors, key)
        except NeedsMatrix:
            return self(*with_matrices(given))
        except Exception:  # also that of a tensor with no strides
            return self._split([*given])
        log = checkpoints.log_of(id(self))
        if log is None or type(log) is list:
            chosen = self._chosen(tuple(key), inputs, tensors)
            if log is not None:
                log.append((chosen, key))
        else:  # a checkpoint runs it again, and expects the same tensors to be saved
            chosen, earlier = next(log, (self._split, key))  # type: ignore[arg-type]
            if type(chosen) is Trace and earlier != key:
                chosen = self._traced(inputs, tensors)
        if chosen is with_matrices:
            return self(*with_matrices(given))
        return replayed(chosen, tensors) if type(chosen) is Trace else chosen([*given])

    def _chosen(self, key: Hashable, inputs: list[Any], tensors: list[Tensor]) -> Any:
        known = self._known.get(key, 0)
        if type(known) is int:
            if self._failures >= _MOST_FAILURES:
                return self._split
            is_due = known >= self._patience(tensors)
            known = self._known[key] = self._traced(inputs, tensors) if is_due else known + 1
            if len(self._known) > _MOST_KEYS:
                with suppress(KeyError):  # another thread was first
                    self._known.popitem(last=False)
        if type(known) is not Trace:
            return self._plain if type(known) is int else known
        # If an output went unused, such a hook would be called with no gradient.
        is_hooked = known.optional and any(tensors[at]._backward_hooks for at in known.optional)
        return self._plain if known.is_retired or is_hooked else known

    def _patience(self, tensors: list[Tensor]) -> int:
        """How many calls with a key go before its trace: none, or those of two steps."""
        sizes = [x.numel() for x in tensors if x.ndim > 2 and type(x) is Tensor]
        # A trace runs the kernels once more, which is free only on a GPU that waits for the host.
        is_free = sizes and is_small(tensors[0].device, max(sizes))
        # A forward alone gains less, and in decoding no key comes back.
        pays_at_once = is_free and torch.is_grad_enabled() and self._layers >= _CALLS_TO_GAIN
        return 0 if pays_at_once else max(_CALLS_TO_GAIN, 2 * self._layers)

    def _traced(self, inputs: list[Any], tensors: list[Tensor]) -> Trace | Function:
        try:
            found = trace(self._plain, inputs, tensors)
        except NeedsMatrix:
            return with_matrices
        except Exception:  # if the fault is the model's own, the call meets it again
            self._failures += 1
            return self._split
        self._failures = 0
        return found
