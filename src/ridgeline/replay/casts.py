"""Folds autocast's casts into the norms beside them: two passes fewer over the activations.

A norm rounds once, and lays out its threads by its widest operand. So while it has another in
float32, it gives the same bits if it writes 16 of them itself, or reads a gradient that has 16.
"""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arrays.plan import VECTOR_BYTES
from ..arrays.routine import Routine
from ..arrays.torch_adapter import ADAPTER
from ..ops.rows import norm
from ..recording.graph import Node, Role, constant, nodes_in
from .steps import needed, reinterpreted

_HALVES = (torch.bfloat16, torch.float16)
_OUT_DTYPE = norm.Forward._fields.index("out_dtype")


def _same(x: Tensor) -> Tensor:
    return x


def _base_of(node: Node) -> Node:
    base: Node = node.args[0] if node.target is reinterpreted else node
    return base


def _has_float32(*tensors: Any) -> bool:
    return any(x is not None and x.dtype is torch.float32 for x in tensors)


def _as_now(args: Sequence[Any]) -> list[Any]:
    """The layer may yet reshape them in place."""
    return [x.detach() if isinstance(x, Tensor) else x for x in args]


class CastFolder:
    """A tape tells it of its steps, with their real operands."""

    def __init__(self) -> None:
        self._narrowed: dict[Node, tuple[torch.dtype, int]] = {}  # with the count of elements
        self._widened: dict[Node, Tensor] = {}  # with the cast's input
        self._forwards: dict[Node, tuple[Routine, list[Any]]] = {}
        self._backwards: dict[Node, norm.Backward] = {}

    @staticmethod
    def serves(device: torch.device) -> bool:
        """A CPU's compiler fuses other multiplies and adds for another dtype."""
        return device.type == "cuda"

    def note_copy(self, step: Node, x: Tensor, y: Tensor) -> None:
        is_alike = (x.device, x.stride()) == (y.device, y.stride())
        if not (is_alike and self.serves(x.device)) or x.data_ptr() % VECTOR_BYTES:
            return
        if x.dtype is torch.float32 and y.dtype in _HALVES:
            self._narrowed[step] = y.dtype, y.numel()
        elif x.dtype in _HALVES and y.dtype is torch.float32:
            self._widened[step] = x.detach()

    def note_routine(self, step: Node, routine: Routine, args: Sequence[Any]) -> None:
        if routine is norm.backward and _has_float32(norm.Backward(*args).x):
            self._backwards[step] = norm.Backward(*_as_now(args))
        elif routine in norm.FORWARDS and step.role is Role.PURE and _has_float32(*args[:2]):
            self._forwards[step] = routine, _as_now(args)

    def folded(self, steps: list[Node], results: Any) -> list[Node]:
        """The steps that the results then need. Some are changed in place."""
        uses = Counter(nodes_in([results, [step.inputs for step in steps]]))
        found: list[Node] = []
        unwritten: set[Node] = set()  # the steps since the last one that may have written
        for step in steps:
            if step in self._narrowed:
                self._narrow(step, uses)
            elif step in self._backwards and _base_of(step.args[0][0]) in unwritten:
                found += self._read_narrow(step)
            found.append(step)
            unwritten.add(step) if step.role is Role.PURE else unwritten.clear()
        return needed(found, results)

    def _narrow(self, cast: Node, uses: Counter[Node]) -> None:
        y = _base_of(view := cast.args[0])
        call = y.args[0] if y.target is operator.getitem and y.args[1] == 0 else y
        if call not in self._forwards or uses[view] != 1 or uses[y] != 1:
            return
        (routine, args), (dtype, count) = self._forwards.pop(call), self._narrowed[cast]
        if count != args[0].numel():  # a slice would keep all of it, and might not be aligned
            return
        args[_OUT_DTYPE], call.args[0][_OUT_DTYPE] = dtype, constant(dtype)
        call.target = ADAPTER.run_planned(routine, args)[1].run
        cast.target, cast.kwargs = _same, {}

    def _read_narrow(self, call: Node) -> list[Node]:
        """Gives the view that has to come before the call, if it changes that."""
        if (source := self._widened.get(cast := _base_of(call.args[0][0]))) is None:
            return []
        dy = (args := self._backwards.pop(call)).dy
        layout = tuple(dy.shape), dy.stride(), dy.storage_offset()
        view = Node(reinterpreted, (cast.args[0], *map(constant, layout)), {}, Role.PURE)
        args = args._replace(dy=reinterpreted(source, *layout))
        call.args[0][0], call.target = view, ADAPTER.run_planned(norm.backward, args)[1].run
        return [view]
