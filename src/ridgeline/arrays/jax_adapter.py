"""JAX arrays and tracers: each launch of a plan becomes an FFI call in the traced program."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy

from ..errors import SetupError, UnsupportedError
from ..settings import NAMESPACE, is_packaged_for_cpu_only
from ..system import CPU, Device, cpu
from ..system.forking import fork_safe_lock
from .adapter import Adapter, Context, Differentiable, gradients
from .batching import Batch
from .jax_sharding import (
    Arrays,
    Sharded,
    can_partition,
    explicit_mesh,
    left_to_xla,
    varying,
    varying_axes,
)
from .plan import (
    Array,
    Call,
    Compute,
    Copy,
    Host,
    Kind,
    Launch,
    Plan,
    View,
    as_result,
    dense_strides,
)
from .routine import Routine

# JAX never forgets a target, and jax-tvm-ffi limits their number.
_targets: set[str] = set()
# jax-tvm-ffi takes a place in its table with neither a lock nor the GIL.
_registering = fork_safe_lock()


def _register(name: str, function: Callable[..., Any], order: list[str], device_type: str) -> None:
    try:
        import jax_tvm_ffi
    except ImportError:
        raise SetupError("JAX arrays need jax-tvm-ffi: pip install jax-tvm-ffi") from None
    platform = "gpu" if device_type == "cuda" else "cpu"
    try:
        jax_tvm_ffi.register_ffi_target(name, function, order, platform, allow_cuda_graph=True)
    except RuntimeError as error:
        if "cannot register more" not in str(error):
            raise
        raise SetupError(
            f"jax-tvm-ffi has no room for another kernel in this process ({error}). Use fewer "
            "distinct epilogues, configs and constants, or divide the work among processes"
        ) from None


def _target(function: Callable[..., Any], scalars: int, device_type: str, in_place: bool) -> str:
    """A serialized program holds only this name, so it must mean the same in every process."""
    name = f"{NAMESPACE}.{function.__name__}{'.in_place' * in_place}"
    order = ["args", *["rets"] * (not in_place), *(f"attrs.s{index}" for index in range(scalars))]
    with _registering:
        if name not in _targets:
            _register(name, function, order, device_type)
            _targets.add(name)
    return name


def _attribute(value: Any) -> Any:
    if isinstance(value, Host):
        # No pool: an address in the program would outlive this process in JAX's cache.
        return numpy.int64(cpu.thread_count() if value is Host.THREAD_COUNT else 0)
    if isinstance(value, numpy.floating):  # the bridge takes no 16-bit float
        return float(value)
    return numpy.asarray(value, numpy.int64) if isinstance(value, tuple | list) else value


class _Values:
    """What a plan's arrays hold so far. A view is cut anew for each read, and pasted back."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.held = dict(enumerate(args))
        self.views: dict[int, View] = {}

    def __getitem__(self, arg: Any) -> Any:
        """None for an array that is not written yet."""
        if not isinstance(arg, Array):
            return arg._make(self[item] for item in arg) if hasattr(arg, "_make") else arg
        if view := self.views.get(arg.slot):
            return None if (source := self[view.source]) is None else view.of(source)
        return self.held.get(arg.slot)

    def or_empty(self, arg: Any) -> Any:
        value = self[arg]
        return jax.numpy.empty(arg.shape, arg.dtype) if value is None and arg else value

    def store(self, arrays: Sequence[Array | None], values: Sequence[Any]) -> None:
        for array, value in zip(arrays, values, strict=True):
            if array and (view := self.views.get(array.slot)):
                self.store([view.source], [self._pasted(view, value)])
            elif array:
                self.held[array.slot] = value

    def _pasted(self, view: View, value: Any) -> Any:
        if view.how == "reshape":
            return value.reshape(view.source.shape)
        if view.how == "transpose":
            return value.T
        return self.or_empty(view.source).at[view.how].set(value)


def _launch(step: Launch, values: _Values, device: Device) -> None:
    """XLA passes inputs, then outputs, then attributes; the launcher is told where each went."""
    groups: tuple[list[int], ...] = ([], [], [])
    for index, arg in enumerate(step.args):
        groups[2 if not isinstance(arg, Array) else int(arg in step.written)].append(index)
    order = [index for group in groups for index in group]
    inputs, outputs, scalars = ([step.args[index] for index in group] for group in groups)
    function = step.load([order.index(index) for index in range(len(order))])
    # A result starts as new memory. To keep what an earlier step wrote, it has to be an input too.
    in_place = any(values[array] is not None and 0 not in array.shape for array in outputs)
    kept = outputs if in_place else []
    call = jax.ffi.ffi_call(
        _target(function, len(scalars), device.type, in_place),
        [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs],
        vmap_method="sequential",
        input_output_aliases={len(inputs) + at: at for at in range(len(kept))},
    )
    attributes = {f"s{index}": _attribute(value) for index, value in enumerate(scalars)}
    given = list(map(values.or_empty, (*inputs, *kept)))
    axes = varying_axes(given)  # JAX takes the results of an FFI call to be alike on every shard
    results = call(*(varying(array, axes) for array in given), **attributes)
    values.store(outputs, [varying(array, axes) for array in results])


def _described(args: Sequence[Any], device: Device) -> list[Any]:
    def describe(slot: int, arg: Any) -> Array:
        layout = arg.shape, dense_strides(arg.shape), arg.dtype.name
        return Array(slot, *layout, device, writable=False, kind=Kind.IMMUTABLE)

    return [describe(at, x) if isinstance(x, jax.Array) else x for at, x in enumerate(args)]


def _call(step: Call, values: _Values, device: Device) -> None:
    routine, given = step.routine, [values[arg] for arg in step.args]
    if not any(step.args[at] for at in routine.written):
        results = _run(routine, given, device)
        return values.store(step.targets, results if step.targets[1:] else [results])
    # JAX has no `out=`, so the routine's steps join this plan's. Its own integers may be narrower.
    described = [
        replace(arg, dtype=value.dtype.name) if isinstance(value, jax.Array) else arg
        for arg, value in zip(step.described(), given, strict=True)
    ]
    inner = _values_after(plan := routine.plan(described), given)
    values.store(step.targets, [inner[array] for array in plan.results])
    updated = [at for at in routine.written if at not in routine.results]
    return values.store([step.args[at] for at in updated], [inner[described[at]] for at in updated])


def _values_after(plan: Plan, args: Sequence[Any]) -> _Values:
    values = _Values(args)
    for step in plan.steps:  # XLA allocates
        if isinstance(step, Launch):
            _launch(step, values, plan.device)
        elif isinstance(step, Call):
            _call(step, values, plan.device)
        elif isinstance(step, View):
            values.views[step.target.slot] = step
        elif isinstance(step, Copy):
            source = jax.numpy.swapaxes(values[step.source], step.swapped_axis, -1)
            values.store([step.target], [jax.numpy.broadcast_to(source, step.target.shape)])
        elif isinstance(step, Compute):
            values.store(step.targets, step.function(*(values[arg] for arg in step.args)))
    return values


def _follow(plan: Plan, args: Sequence[Any]) -> Any:
    values = _values_after(plan, args)
    return as_result([values[array] for array in plan.results])


def _has_launches(plan: Plan) -> bool:
    """If not, it consists of JAX's own ops, which JAX can batch."""
    return any(isinstance(step, Launch) for step in plan.steps)


def _by_position(routine: Routine, results: Any) -> dict[int, Any]:
    pairs = zip(routine.results, results if routine.results[1:] else [results], strict=False)
    return {at: result for at, result in pairs if result is not None}


def _follow_on_shards(routine: Routine, plan: Plan, args: Sequence[Any]) -> Any:
    """XLA can partition its own ops, and the calls in a plan see to themselves."""
    is_opaque = _has_launches(plan) and not any(isinstance(step, Call) for step in plan.steps)
    if not (is_opaque and can_partition() and (sharded := Sharded(routine, plan.args)).axes):
        return _follow(plan, args)
    arrays, others = _split(args)

    def on_one(arrays: dict[int, Any], shapes: dict[int, Any]) -> dict[int, Any]:
        given = _joined(arrays | shapes, others)
        return _by_position(routine, _follow(routine.plan(_described(given, plan.device)), given))

    return as_result([*map(sharded.run(on_one, arrays).get, routine.results)])


def _run(routine: Routine, args: Sequence[Any], device: Device) -> Any:
    plan = routine.plan(_described(args, device))
    if not any(isinstance(arg, jax.core.Tracer) for arg in args):
        return _follow(plan, args)
    if not (routine.batched and _has_launches(plan)):
        return _follow_on_shards(routine, plan, args)
    arrays, others = _split(args)
    one = jax.custom_batching.custom_vmap(
        lambda arrays: _follow_on_shards(routine, plan, _joined(arrays, others))
    )

    def every(size: int, is_mapped: Sequence[Any], arrays: Arrays) -> Any:
        batch = Batch(size, frozenset(at for at, flag in is_mapped[0].items() if flag))
        results = _run_batch(routine, plan, batch, one, arrays)
        return results, jax.tree.map(lambda _: True, results)

    one.def_vmap(every)
    return one(arrays)


def _run_batch(
    routine: Routine, plan: Plan, batch: Batch, one: Callable[..., Any], arrays: Arrays
) -> Any:
    """`plan` and `one` are for a single item. The mapped arrays have the items on axis 0."""
    call = routine.batched and routine.batched(batch, *plan.args)
    if not call:
        return jax.lax.map(lambda item: one(arrays | item), {at: arrays[at] for at in batch.mapped})
    args = [
        _fitted(arrays[arg.slot], arg.shape, batch.size) if isinstance(arg, Array) else arg
        for arg in call.args
    ]
    results = _run(call.routine or routine, args, plan.device)
    pairs = zip(results if plan.results[1:] else [results], plan.results, strict=True)
    return as_result([item and result.reshape(batch.size, *item.shape) for result, item in pairs])


def _fitted(array: Any, shape: Sequence[int], items: int) -> Any:
    if array.size != math.prod(shape):  # the items share it, and the kernel cannot
        array = jax.numpy.broadcast_to(array, (items, *array.shape))
    return array.reshape(shape)


def _device(device: Any) -> Device:
    if device.platform == "cpu":
        return CPU
    if "cuda" not in device.client.platform_version.lower():
        raise UnsupportedError(
            f"expected a JAX array on a CPU or an NVIDIA GPU, got one on {device}"
        )
    return Device("cuda", device.local_hardware_id)


def _traced(routine: Routine, others: Sequence[Any], arrays: Arrays) -> Any:
    """Where a traced program will run is decided later, so it gets a branch for each place."""
    args = _joined(arrays, others)
    if mesh := explicit_mesh(arrays.values()):
        shardings = Sharded(routine, _described(args, CPU)).result_shardings(mesh, arrays)
        found = left_to_xla(
            lambda arrays: _by_position(routine, _traced(routine, others, arrays)),
            *(mesh, shardings, arrays),
        )
        return as_result([*map(found.get, routine.results)])
    usual = CPU if is_packaged_for_cpu_only() else _device(jax.local_devices()[0])
    places = dict.fromkeys([usual, CPU])
    devices = [device for device in places if device.type in routine.backends] or [CPU]
    if len(devices) == 1:
        return _run(routine, args, devices[0])

    def on_any_platform(arrays: Arrays) -> Any:
        given = _joined(arrays, others)
        branches = {device.type: partial(_run, routine, given, device) for device in devices}
        return jax.lax.platform_dependent(**branches)

    # Outside a jit, as under a bare vmap, the default device would pick the branch.
    return jax.jit(on_any_platform)(arrays)


@lru_cache(maxsize=256, typed=True)
def _program(routine: Routine, *others: Any) -> Any:
    """Only in a compiled program can a call run on each shard."""
    return jax.jit(partial(_traced, routine, others))


def _mapped_with(args: Sequence[Any], op: Differentiable, outputs: Any) -> Any:
    """The same values, which `vmap` takes to be mapped if any argument is. XLA drops the select.

    The gradient of an output that is not mapped is already summed over the items, and a custom
    backward would add it again for each of them.
    """
    traced = [x for x in args if isinstance(x, jax.core.Tracer)]
    if not traced or (op.is_builtin and isinstance(outputs, jax.Array)):
        return outputs
    truth = jax.custom_batching.custom_vmap(lambda _: jax.numpy.ones((), bool))

    def every(size: int, _: Any, arrays: Any) -> Any:
        return jax.numpy.broadcast_to(truth(arrays), (size,)), True

    truth.def_vmap(every)
    is_true = truth(jax.lax.stop_gradient(traced))
    return jax.tree.map(
        lambda x: jax.numpy.where(is_true, x, x) if isinstance(x, jax.Array) else x, outputs
    )


class JaxAdapter(Adapter):
    name = "JAX"

    def call(self, routine: Routine, args: Sequence[Any]) -> Any:
        arrays, others = _split(args)
        if any(jax.typeof(array).sharding.mesh.size > 1 for array in arrays.values()):
            is_hashable = all(isinstance(other, Hashable) for other in others)
            return (_program if is_hashable else _program.__wrapped__)(routine, *others)(arrays)
        if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
            return _traced(routine, others, arrays)
        placed = max(arrays.values(), key=lambda array: array.committed)
        device = min(placed.devices(), key=lambda device: device.id)
        with jax.default_device(device):
            return _run(routine, args, _device(device))

    def differentiate(self, op: Differentiable, args: tuple[Any, ...]) -> Any:
        if not any(isinstance(arg, jax.core.Tracer) for arg in args):
            return op.forward(*args)
        arrays, others = _split(args)
        axes = varying_axes(args)
        arrays = {at: varying(array, axes) for at, array in arrays.items()}
        kinds, mesh = (
            {at: jax.typeof(x) for at, x in arrays.items()},
            explicit_mesh(arrays.values()),
        )

        def forward_and_save(primals: Arrays) -> tuple[Any, _Saved]:
            given = _joined({at: primal.value for at, primal in primals.items()}, others)
            outputs, saved = op.forward_and_save(given)
            needs_grad = tuple(at in primals and primals[at].perturbed for at in range(len(given)))
            return _mapped_with(given, op, outputs), _Saved(*_split(saved), needs_grad)

        def fitted(gradient: Any, kind: Any) -> Any:
            """PyTorch casts a gradient to its argument's dtype, so a backward need not."""
            gradient = jax.numpy.zeros(kind.shape) if gradient is None else gradient
            return varying(gradient.astype(kind.dtype), axes)

        def needed(operands: tuple[_Saved, Any]) -> Arrays:
            saved, given = operands
            context = Context(_joined(saved.arrays, saved.others), saved.needs_grad)
            found = gradients(op, context, given if isinstance(given, tuple | list) else [given])
            return {at: fitted(found[at], kinds[at]) for at in kinds if saved.needs_grad[at]}

        def backward(saved: _Saved, incoming: Any) -> tuple[Arrays]:
            operands = saved, jax.tree.map(partial(_materialized, op.takes_none), incoming)
            if mesh:  # each gradient is sharded like its argument
                wanted = {
                    at: kinds[at].sharding.update(mesh=mesh) for at in kinds if saved.needs_grad[at]
                }
                return (dict.fromkeys(kinds) | left_to_xla(needed, mesh, wanted, operands),)
            return (dict.fromkeys(kinds) | needed(operands),)

        def forward(arrays: Arrays) -> Any:
            given = _joined(arrays, others)
            return _mapped_with(given, op, op.forward(*given))

        function = jax.custom_vjp(forward)
        function.defvjp(forward_and_save, backward, symbolic_zeros=True)
        return function(arrays)


@partial(
    jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["others", "needs_grad"]
)
@dataclass(eq=False)
class _Saved:
    arrays: Arrays
    others: Sequence[Any]
    needs_grad: tuple[bool, ...]


def _materialized(takes_none: bool, gradient: Any) -> Any:
    if not isinstance(gradient, jax.custom_derivatives.SymbolicZero):
        return gradient
    return None if takes_none else jax.numpy.zeros(gradient.shape, gradient.dtype)


def _split(values: Sequence[Any]) -> tuple[Arrays, tuple[Any, ...]]:
    """What JAX traces, and the Python values with None in its place."""
    arrays = {at: value for at, value in enumerate(values) if isinstance(value, jax.Array)}
    return arrays, tuple(None if at in arrays else value for at, value in enumerate(values))


def _joined(arrays: Arrays, others: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(arrays.get(at, other) for at, other in enumerate(others))


ADAPTER = JaxAdapter()
