"""What a framework has to supply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

from ..errors import ArgumentValueError
from ..system import Device, ahead
from .executable import Executable
from .foresight import look_past
from .plan import Array, Layout, Number, Plan
from .routine import Routine


class Context(NamedTuple):
    """The first argument of an op's `backward`."""

    saved: tuple[Any, ...]
    needs_grad: tuple[bool, ...]


class Differentiable(Protocol):
    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    is_builtin: bool
    takes_none: bool  # in `backward`, for an output that got no gradient

    def forward_and_save(self, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        """The outputs, and what `backward` will find in `ctx.saved`."""

    def intermediates(self, saved: Sequence[Any]) -> Sequence[Any]:
        """Saved arrays whose gradients `backward` takes after those of the outputs."""


def gradients(op: Differentiable, context: Context, incoming: Sequence[Any]) -> tuple[Any, ...]:
    """One gradient for each argument of the op, and None where none is needed."""
    returned = op.backward(context, *incoming)
    given = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    count = len(context.needs_grad)
    if len(given) > count:
        raise ArgumentValueError(
            f"backward of {op.name}: expected at most {count} gradients, got {len(given)}"
        )
    for position in range(len(given), count):
        if context.needs_grad[position]:
            raise ArgumentValueError(
                f"backward of {op.name}: expected a gradient, or None, for argument {position}, "
                f"got only {len(given)}"
            )
    return tuple(given[i] if needed else None for i, needed in enumerate(context.needs_grad))


class Adapter(ABC):
    name: str
    has_functions = True  # of its own, for arithmetic and indexing

    @abstractmethod
    def call(self, routine: Routine, args: Sequence[Any]) -> Any: ...

    def differentiate(self, op: Differentiable, args: tuple[Any, ...]) -> Any:
        """Runs the op's forward so that the framework can find its backward."""
        return op.forward(*args)

    def reusable(self, array: Any) -> Any:
        return None


class EagerAdapter(Adapter):
    """For a framework whose arrays have memory that a launcher can write."""

    array_type: type

    @abstractmethod
    def key(self, array: Any) -> Hashable:
        """Equal for arrays that `describe` cannot tell apart, and quicker to get."""

    @abstractmethod
    def guard(self, arrays: Mapping[str, Any], name_of: Callable[[Any], str]) -> str:
        """A Python condition under which DLPack says all there is to say about the arrays.

        `arrays` maps their variable names to examples; `name_of` makes a name for any object.
        """

    @abstractmethod
    def describe(self, array: Any, slot: int) -> Array: ...

    @abstractmethod
    def allocation(self, layout: Layout, plan: Plan, name_of: Callable[[Any], str]) -> str:
        """A Python expression that allocates `layout`. The argument in slot n is named sn."""

    @abstractmethod
    def copy(self, target: Any, source: Any, swapped_axis: int) -> None: ...

    def dense(self, result: Any) -> Any:
        """What the framework computed, as a dense array."""
        return result

    def computing(self, device: Device) -> AbstractContextManager[Any]:
        return nullcontext()

    def compute(
        self, device: Device, function: Callable[..., Any], args: list[Any], targets: list[Any]
    ) -> list[Any]:
        """Fills the targets, and returns the results that have none."""
        with self.computing(device):
            results = list(function(*args))
            for at, (target, result) in enumerate(zip(targets, results, strict=True)):
                if target is None:
                    results[at] = None if result is None else self.dense(result)
                elif result is not target:
                    self.copy(target, result, -1)
                    results[at] = None
        return results

    def scope(self, plan: Plan, name_of: Callable[[Any], str]) -> str | None:
        """A Python expression for a context manager, inside which the plan's steps run."""
        return None

    def exporter(self, array: Array) -> Callable[[Any], Any] | None:
        """A conversion, for an array that TVM-FFI cannot take as it is."""
        return None

    def mark_written(self, array: Any) -> None:
        """Tells the framework that a kernel wrote into one of its arrays."""

    def _described(self, arg: Any, slot: int, unkeyed: frozenset[type]) -> Any:
        if isinstance(arg, self.array_type):
            return self.describe(arg, slot)
        if _is_unkeyed(arg, unkeyed):
            return Number(slot, type(arg))
        return tuple(arg) if isinstance(arg, list) else arg  # the plan keeps it

    def described(self, routine: Routine, args: Sequence[Any]) -> list[Any]:
        return [self._described(arg, slot, routine.unkeyed) for slot, arg in enumerate(args)]

    def call(self, routine: Routine, args: Sequence[Any]) -> Any:
        return self.run_planned(routine, args)[0]

    def run_planned(self, routine: Routine, args: Sequence[Any]) -> tuple[Any, Executable]:
        """The result, and what runs the routine for arguments with the same layouts."""
        key = (self, *self._keys(args, routine.unkeyed))
        executable, _ = routine.executables.get(key, (None, None))
        if executable:
            result = executable.run(args)
        else:
            plan = routine.plan(self.described(routine, args))
            with ahead.on_miss(partial(look_past, routine, plan, args, set())):
                executable = Executable(self, plan, args)
                result = executable.run(args)
        routine.remember(key, args, executable)
        return result, executable

    def _keys(self, args: Sequence[Any], unkeyed: frozenset[type]) -> Iterator[object]:
        for arg in args:
            if isinstance(arg, self.array_type):
                yield type(arg), self.key(arg)
            elif _is_unkeyed(arg, unkeyed):
                yield type(arg)
            else:
                yield type(arg), _hashable(arg)


def _is_unkeyed(value: Any, unkeyed: frozenset[type]) -> bool:
    """NumPy's floats count as floats."""
    return type(value) in unkeyed or (isinstance(value, Real) and not isinstance(value, Integral))


def _hashable(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value
