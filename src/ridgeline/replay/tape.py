"""Notes the launches that code makes, below autograd: PyTorch's operations and our routines.

A view is no step. Each tensor is known by the buffer that it lies in, and is made from that in
one call where a step needs it.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..arrays.plan import span_of
from ..arrays.routine import Routine
from ..arrays.torch_adapter import ADAPTER
from ..blocks.host import default_generator
from ..blocks.masks import LazyMask
from ..recording.graph import Node, Role, constant
from .casts import CastFolder
from .leaves import NeedsMatrix, Untraceable
from .steps import alias, reinterpreted

_aten, _Tag = torch.ops.aten, torch.Tag
_READS_VALUES = {_Tag.data_dependent_output, _Tag.dynamic_output_shape}
_CHANGES_MEMORY = (_aten.resize_, _aten.resize_as_, _aten.set_)
# These take half the host's time of a call through `torch.ops`.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    _aten.mm.default: torch.mm,
    _aten.addmm.default: torch.addmm,
    _aten.addmm_.default: Tensor.addmm_,
    _aten.add.Tensor: torch.add,
    _aten.sum.dim_IntList: torch.sum,
}


class Place(NamedTuple):
    """Where a tensor's elements are in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Place":
        return cls(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)

    def holds(self, other: "Place") -> bool:
        own, theirs = span_of(self.shape, self.strides), span_of(other.shape, other.strides)
        shift = other.offset - self.offset
        is_inside = not theirs or (shift >= 0 and shift + theirs.stop <= own.stop)
        return is_inside and self.dtype is other.dtype

    def overlaps(self, other: "Place") -> bool:
        first, last = sorted((self, other), key=lambda x: x.offset)
        return last.offset - first.offset < len(span_of(first.shape, first.strides))


class Buffer(NamedTuple):
    node: Node
    place: Place


def storage_of(x: Tensor) -> StorageWeakRef:
    """It keeps no memory, yet no later storage can take its identity."""
    return StorageWeakRef(x.untyped_storage())


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif type(x) is list or type(x) is tuple:
            found += _tensors_in(x)
    return found


def _has_mask(indices: Any) -> bool:
    return any(x.dtype in (torch.bool, torch.uint8) for x in _tensors_in(indices))


def _can_be_captured(op: Any, args: Any) -> bool:
    """Another library's operator may do something on the host, and a mask is counted there."""
    return op.namespace == "aten" and not ("index_put" in op.name() and _has_mask(args[1]))


def _reads_values(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return _has_mask(args[1])
    return not _READS_VALUES.isdisjoint(op.tags)


def _shares(x: Tensor, result: Any) -> bool:
    return all(storage_of(y) == storage_of(x) for y in _tensors_in([result]))


class Tape(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.can_be_captured = True  # whether all that its steps do is done by the device
        self.generator: torch.Generator | None = None  # once a step has drawn from it
        self._random_state: Any = None
        self.buffers: dict[StorageWeakRef, Buffer] = {}
        self.casts = CastFolder()
        self._steps: list[Node] = []
        self._views: dict[Buffer, Node] = {}
        self._writable: set[StorageWeakRef] = set()  # made since the last cut

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import Dynamo

    def given(self, x: Tensor) -> Node:
        """Takes in a tensor that has a storage to itself."""
        self.buffers[storage_of(x)] = Buffer(node := Node(None, role=Role.EARLY), Place.of(x))
        return node

    def places(self) -> dict[Node, Place]:
        return dict(self.buffers.values())

    def cut(self) -> list[Node]:
        """The steps since the last cut. Later ones may only read their buffers."""
        steps, self._steps, self._views, self._writable = self._steps, [], {}, set()
        return steps

    def _note_draw(self, args: Any, kwargs: Any) -> None:
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise Untraceable("it draws from a generator of its own")
        devices = (x.device for x in _tensors_in(args))
        if torch.device(kwargs.get("device") or next(devices, "cpu")).type != self.device.type:
            raise Untraceable("it draws on another device")
        if self.generator is None:
            self.generator = default_generator(self.device)
            self._random_state = self.generator.get_state()

    def undo_draws(self) -> None:
        if self.generator is not None:
            self.generator.set_state(self._random_state)

    def _add(self, function: Any, args: Any, kwargs: Any = None, is_pure: bool = True) -> Node:
        role = Role.PURE if is_pure else Role.IN_PLACE
        self._steps.append(node := Node(function, tuple(args), kwargs or {}, role))
        return node

    def _locate(self, x: Tensor) -> tuple[Buffer, Place]:
        is_plain = type(x) is Tensor and not (x.is_neg() or x.is_conj())
        if not is_plain or (buffer := self.buffers.get(storage_of(x))) is None:
            raise Untraceable("it reads a tensor that is none of its inputs")
        if (place := Place.of(x)) != buffer.place and not buffer.place.holds(place):
            raise Untraceable("it reads a tensor as another dtype, or past its end")
        return buffer, place

    def _view(self, make: Callable[..., Tensor], buffer: Buffer, place: Place) -> Node:
        layout = constant(place.shape), constant(place.strides)
        return self._add(make, (buffer.node, *layout, place.offset - buffer.place.offset))

    def node_of(self, x: Tensor) -> Node:
        buffer, place = self._locate(x)
        if place == buffer.place:
            return buffer.node
        if (key := Buffer(buffer.node, place)) not in self._views:
            self._views[key] = self._view(reinterpreted, buffer, place)
        return self._views[key]

    def alias_of(self, x: Tensor) -> Node:
        """Another tensor on the same elements, for code outside."""
        return self._view(alias, *self._locate(x))

    def _operand(self, x: Any) -> Any:
        """Sizes are constants, so that the steps' text is the same for every token count."""
        if isinstance(x, Tensor):
            return self.node_of(x)
        if x is None or type(x) is bool:
            return x
        is_list = type(x) in (list, tuple) and _tensors_in(x)
        return [*map(self._operand, x)] if is_list else constant(x)

    def _check_writes(self, written: Iterable[Any]) -> None:
        if not self._writable.issuperset(map(storage_of, _tensors_in(written))):
            raise Untraceable("it writes to a tensor that it did not make")

    def _bind(self, result: Any, node: Node, known: set[StorageWeakRef]) -> None:
        """Each result with a storage that is not `known` is a new buffer."""
        if type(result) is list or type(result) is tuple:
            for at, part in enumerate(result):
                if _tensors_in([part]):
                    self._bind(part, self._add(operator.getitem, (node, at)), known)
        elif isinstance(result, Tensor) and (storage := storage_of(result)) not in known:
            if storage in self.buffers:
                raise Untraceable("two results of an operation share their memory")
            self.buffers[storage] = Buffer(node, Place.of(result))
            self._writable.add(storage)
            self.can_be_captured &= result.device == self.device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tags, schema = kwargs or {}, op.tags, op._schema
        if LazyMask in types:
            raise NeedsMatrix
        if op.is_view or op is _aten._unsafe_view.default:
            result = op(*args, **kwargs)
            if type(args[0]) is not Tensor or _shares(args[0], result):
                return result  # in inference mode, `reshape` and `to` come here too, and may copy
        if _reads_values(op, args) or op.overloadpacket in _CHANGES_MEMORY:
            raise Untraceable(f"it calls {op}")
        if _Tag.inplace_view in tags:
            return op(*args, **kwargs)
        if schema.is_mutable:
            named = dict(zip([x.name for x in schema.arguments], args, strict=False)) | kwargs
            self._check_writes(named.get(x.name) for x in schema.arguments if x.is_write)
        if is_random := _Tag.nondeterministic_seeded in tags:
            self._note_draw(args, kwargs)
        operands = map(self._operand, args), {name: self._operand(x) for name, x in kwargs.items()}
        self.can_be_captured &= _can_be_captured(op, args)
        is_a_check = not schema.returns  # such as the one that raises `LinAlgError`
        is_pure = not (schema.is_mutable or is_random or is_a_check)
        step = self._add(_BINDINGS.get(op, op), *operands, is_pure)
        result = op(*args, **kwargs)
        self._bind(result, step, {*map(storage_of, _tensors_in((*args, *kwargs.values())))})
        if op is _aten._to_copy.default:
            self.casts.note_copy(step, args[0], result)
        return result

    def call_routine(self, routine: Routine, args: Sequence[Any]) -> Any:
        tensors, written = _tensors_in(args), [args[at] for at in routine.written]
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise Untraceable(f"{routine.title} would run its formula")
        self._check_writes(written)
        operands = [*map(self._operand, args)]
        with _disable_current_modes():
            result, executable = ADAPTER.run_planned(routine, args)
        step = self._add(executable.run, [operands], is_pure=not _tensors_in(written))
        self._bind(result, step, {*map(storage_of, tensors)})
        self.casts.note_routine(step, routine, args)
        return result
