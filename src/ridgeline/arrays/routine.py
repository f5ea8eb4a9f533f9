"""A function of arrays that is planned once for each layout of its arguments."""

import itertools
import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from .. import settings
from ..errors import (
    ArgumentTypeError,
    ArgumentValueError,
    NotBuiltError,
    RidgelineWarning,
    UnsupportedError,
)
from ..system import Device, cuda
from ..system.modules import MODULES
from . import adapter_named, adapter_of, common_adapter, dynamo_is_tracing
from .batching import Batched
from .executable import MISS, Executable
from .interception import TRACERS, current_tracer
from .plan import Array, Call, Launch, Layout, Plan
from .shards import Axes

T = TypeVar("T")

MAX_PLANS = 1024
_SPARE_ATTEMPTS = 3
_MAX_NAMES = 1024  # later ones share a count

# Compiled graphs name the routine that they call. A token is never reused, or a graph that was
# traced for one kernel would serve its redefinition.
BY_TOKEN: "weakref.WeakValueDictionary[str, Routine]" = weakref.WeakValueDictionary()
_serials: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
# A graph holds only the token, and outlives the cache that a built-in op's routine came from.
_IN_GRAPHS: "set[Routine]" = set()
_forgotten = 0

# Each is told of every call that is planned, and of those on arrays that have no data.
OBSERVERS: "list[Callable[[Routine, Sequence[Any], Device], None]]" = []
# While it is set, `record` picks a config that serves every shape and layout, if it has one.
# A package holds those for the calls that its author did not foresee.
GENERAL = ContextVar("general", default=False)

CPU_PLAN: Any = object()  # the `formula` of a routine whose plan for a CPU launches no kernel


def _taking(make: Callable[..., Any], function: Callable[..., T], start: int) -> Callable[..., T]:
    """`function`, with its arguments from `start` on in one record."""
    return lambda *args: function(*args[:start], make(args[start:]))


class Routine:
    """Called with one argument for each of `names`; an output that is None is allocated.

    Two functions define it. Both get an `Array` in place of each array, and a `Number` in place
    of each value whose type is in `unkeyed`:

    - `outputs(*args)` checks the arguments, and returns the outputs' layouts by name.
      Under torch.compile it sees symbolic extents, so it should not branch on them.
    - `record(plan, *args)` adds the launches. It sees real layouts, with the outputs filled in.

    `names` may be a `NamedTuple` class. Then its functions get one of it in place of
    `*args`, and `labels` has the names that errors use for its fields, where those differ.

    If its choice of kernels depends on a size that follows the batch or the prompt, a third lets
    packs hold them all: `resized(*args)` yields the arguments of other calls, enough to reach
    every choice. Those that `outputs` refuses are passed over.

    If it has to be compiled for a call with an array that requires grad, `in_training(plan, array)`
    lists other calls that training is likely to make. Their kernels are compiled meanwhile.

    Under `jax.vmap` it runs once for each item, unless `batched(batch, *args)`, which sees one
    item's arguments, returns a single call for them all. Sharded JAX arrays are taken whole,
    unless `shards(*args)`, which sees the outputs too, says along which axes they may be cut.

    Where PyTorch has to see what it computes, `formula(*args)` gets the tensors themselves, and
    lists the results by PyTorch's own ops. With none, such a call is refused.
    """

    def __init__(
        self,
        name: str,
        names: Sequence[str] | type[Any],
        outputs: Callable[..., Mapping[Any, Layout]],
        record: Callable[..., None],
        *,
        results: Sequence[Any],
        also_written: Sequence[Any] = (),
        labels: Mapping[str, str] | None = None,
        unkeyed: tuple[type, ...] = (float, int),
        backends: tuple[str, ...] = ("cpu", "cuda"),
        title: str | None = None,
        lead: int = 0,
        second: int | None = None,
        resized: Callable[..., Iterable[Sequence[Any]]] | None = None,
        in_training: Callable[[Plan, Any], Sequence[Call]] | None = None,
        batched: Callable[..., Batched | None] | None = None,
        shards: Callable[..., Axes | None] | None = None,
        formula: Any = None,
        has_owner: bool = False,
    ) -> None:
        self.title = title or name
        if isinstance(names, type):
            make, names = names._make, names._fields
            outputs, record = _taking(make, outputs, 0), _taking(make, record, 1)
            batched = batched and _taking(make, batched, 1)
            shards = shards and _taking(make, shards, 0)
        self.names = tuple((labels or {}).get(name, name) for name in names)
        # Of two with one name, the later is the output.
        self.positions: dict[Any, int] = {name: at for at, name in enumerate(names)}
        self.positions |= {at: at for at in range(len(names))}
        self.outputs = outputs
        self.record = record
        self.resized = resized
        self.in_training = in_training
        self.batched = batched
        self.shards = shards
        self.formula = formula
        self.results = tuple(self.positions[name] for name in results)
        self.written = (*self.results, *(self.positions[name] for name in also_written))
        self.unkeyed = frozenset(unkeyed)
        self.backends = backends
        # An argument that is usually an array, and another whose shape also tells plans apart.
        self._lead, self._second = lead, second
        # With the key of their warm calls, if they have one. The one that came last is last.
        self.executables: OrderedDict[Hashable, tuple[Executable, Hashable]] = OrderedDict()
        self._attempts: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        # Earlier ones for the same shape, as when two kinds of layer take turns.
        self._spares: dict[Hashable, list[Callable[[Sequence[Any]], Any]]] = {}
        self._has_owner = has_owner
        counted = name if name in _serials or len(_serials) < _MAX_NAMES else ""
        self.token = f"{name}.{next(_serials[counted])}"
        BY_TOKEN[self.token] = self

    def token_for_graph(self) -> str:
        """The routine then lives as long as its owner, or with none, as the process."""
        if not self._has_owner:
            _IN_GRAPHS.add(self)
        return self.token

    def call(self, args: Sequence[Any], otherwise: Callable[..., Any]) -> Any:
        """The warm path: runs the last plan for this shape if it fits, and else `otherwise`.

        No plan fits a call that the framework has to record, so `otherwise` may be an `Op`.
        """
        torch = getattr(MODULES, "torch", None)  # dynamo_is_tracing(), less the cost of calling it
        if torch is None or not torch.compiler.is_dynamo_compiling():
            if TRACERS and (tracer := current_tracer()):
                return tracer.call(self, *args)
            try:
                shape, second = args[self._lead].shape, self._second
                attempt = self._attempts[shape if second is None else (shape, args[second].shape)]
            except (LookupError, AttributeError, TypeError, RuntimeError):
                pass
            else:
                if (result := attempt(args)) is not MISS:
                    return result
        return otherwise(*args)

    def forget(self) -> None:
        self.executables.clear()
        self._attempts.clear()
        self._spares.clear()

    def _shape_key(self, args: Sequence[Any]) -> Hashable:
        shape: Hashable = args[self._lead].shape
        return shape if self._second is None else (shape, args[self._second].shape)

    def remember(self, key: Hashable, args: Sequence[Any], executable: Executable) -> None:
        shape = self._shape_key(args) if args and adapter_of(args[self._lead]) else None
        self.executables.pop(key, None)
        self.executables[key] = executable, shape
        if len(self.executables) > MAX_PLANS:
            with suppress(KeyError):  # another thread made it forget
                _, (_, oldest) = self.executables.popitem(last=False)
                self._attempts.pop(oldest, None)
                self._spares.pop(oldest, None)
        if shape is not None:
            earlier = self._attempts.get(shape, executable.attempt)
            if earlier is not executable.attempt:
                self._spares[shape] = [earlier, *self._spares.get(shape, ())][:_SPARE_ATTEMPTS]
            self._attempts[shape] = executable.attempt

    def __call__(self, *args: Any) -> Any:
        return self.call(args, self._call_cold)

    def _call_cold(self, *args: Any) -> Any:
        if dynamo_is_tracing():
            from .torch_dynamo import call_by_token, call_outside_graph

            return (call_by_token if self.written else call_outside_graph)(self.token, *args)
        try:
            spares = self._spares[self._shape_key(args)]
        except (LookupError, AttributeError, TypeError, RuntimeError):
            spares = []
        for attempt in spares:
            if (result := attempt(args)) is not MISS:
                return result
        adapter = common_adapter(self.title, self.names, args) or adapter_named("numpy")
        return adapter.call(self, args)

    def device_of(self, described: Sequence[Any]) -> Device:
        arrays = {n: a for n, a in zip(self.names, described, strict=True) if isinstance(a, Array)}
        if not arrays:
            return (
                Device("cuda", cuda.current_ordinal())
                if "cpu" not in self.backends
                else Device("cpu")
            )
        first, device = next((name, array.device) for name, array in arrays.items())
        for name, array in arrays.items():
            if array.device != device:
                raise ArgumentValueError(
                    f"{self.title}: {name}.device: expected {device}, like {first}, "
                    f"got {array.device}"
                )
        if device.type not in (*self.backends, "meta"):
            raise ArgumentValueError(
                f"{self.title}: {first}.device: expected {' or '.join(self.backends)}, got {device}"
            )
        if device.type == "meta":  # such a call is never planned
            self._announce(described, device)
        return device

    def _announce(self, described: Sequence[Any], device: Device) -> None:
        for observer in OBSERVERS:
            observer(self, described, device)

    def missing_outputs(self, described: Sequence[Any]) -> Mapping[int, Layout]:
        every = {self.positions[name]: out for name, out in self.outputs(*described).items()}
        layouts = {at: out for at, out in every.items() if described[at] is None}
        if layouts and not any(isinstance(arg, Array) for arg in described):
            raise ArgumentTypeError(
                f"{self.title}: {self.names[min(layouts)]}: expected an array, got nothing. "
                "No other argument says in which framework to allocate it"
            )
        for position in self.written:
            array = described[position]
            if isinstance(array, Array) and not array.writable:
                raise ArgumentValueError(
                    f"{self.title}: {self.names[position]}: expected an array that can be "
                    "written, got a read-only one"
                )
        return layouts

    def plan(self, described: Sequence[Any]) -> Plan:
        if settings.IS_PACKAGED:
            return self._prebuilt_plan(described)
        plan = self.plan_on(None, described)
        self._announce(described, plan.device)
        return plan

    def _prebuilt_plan(self, described: Sequence[Any]) -> Plan:
        try:
            return self.loaded_plan(None, described)
        except NotBuiltError:
            plan = self.loaded_plan(None, described, general=True)
        warnings.warn(
            f"{self.title}: this package has no kernel that is tuned for these shapes and "
            "strides, so a general one runs, which may be several times slower",
            RidgelineWarning,
            stacklevel=1,
        )
        return plan

    def loaded_plan(
        self, device: Device | None, described: Sequence[Any], general: bool = False
    ) -> Plan:
        token = GENERAL.set(general)
        try:
            plan = self.plan_on(device, described)
        finally:
            GENERAL.reset(token)
        for step in plan.steps:
            if isinstance(step, Launch):
                step.load(None)
        return plan

    def plan_on(self, device: Device | None, described: Sequence[Any]) -> Plan:
        layouts = self.missing_outputs(described)
        plan = Plan(described, device or self.device_of(described), is_listing=bool(device))
        args = [
            plan.allocate(layouts[position]) if position in layouts else arg
            for position, arg in enumerate(described)
        ]
        self.record(plan, *args)
        plan.results = tuple(args[position] for position in self.results)
        given = (described[position] for position in self.written)
        plan.overwritten = tuple(array for array in given if isinstance(array, Array))
        return plan


def by_token(token: str) -> Routine:
    if token not in BY_TOKEN:
        raise UnsupportedError(f"this graph calls the kernel {token}, which is not defined here")
    return BY_TOKEN[token]


def plans_forgotten() -> int:
    """How often, so that what holds on to plans can tell that they are stale."""
    return _forgotten


def forget_plans() -> None:
    """A plan keeps the config of its time, so whatever changes how those are chosen calls this."""
    global _forgotten
    _forgotten += 1
    for reference in BY_TOKEN.valuerefs():  # a copy, since other threads may add routines
        if routine := reference():
            routine.forget()
