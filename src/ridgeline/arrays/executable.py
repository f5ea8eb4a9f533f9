"""Runs a plan eagerly. It is written out as straight-line Python, since a loop costs every call.

The text holds slot numbers and generated names only; values stay in the function's globals.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ..system import cpu
from ..system.threads import side_by_side
from .plan import Allocate, Array, Compute, Copy, Extents, Host, Inspect, Launch, Number, Plan

if TYPE_CHECKING:
    from .adapter import EagerAdapter

MISS: Any = object()


def _compile_side_by_side(plan: Plan) -> None:
    """So that a first call waits for its slowest kernel only."""
    loads = [step.load for step in plan.steps if isinstance(step, Launch)]
    if len(distinct := {getattr(load, "func", load): load for load in loads}) > 1:
        side_by_side(*(partial(load, None) for load in distinct.values()))


class Executable:
    """`run(args)` is for arguments that are known to fit the plan.

    `attempt(args)` takes any, and returns MISS with nothing written unless they fit. Reading
    dtypes, strides and addresses in Python would cost more than the launch, so it has the first
    launcher compare a fingerprint of them. That needs a plan whose first launch sees every array.
    """

    def __init__(self, adapter: "EagerAdapter", plan: Plan, example: Sequence[Any]) -> None:
        self._adapter = adapter
        self._plan = plan
        self._globals: dict[str, Any] = {"MISS": MISS}
        self._first = next(step for step in plan.steps if not isinstance(step, Allocate))
        _compile_side_by_side(plan)
        self.run = self._define(self._body(example, guard=None))
        seen = self._first.args if isinstance(self._first, Launch) else ()
        sees_all = all(arg in seen for arg in plan.args if isinstance(arg, Array | Number))
        self.attempt = self._define(self._body(example, self._guard(example))) if sees_all else None

    def _define(self, body: Iterator[str]) -> Callable[[Sequence[Any]], Any]:
        exec("\n    ".join(["def function(args):", *body]), self._globals)
        function: Callable[[Sequence[Any]], Any] = self._globals.pop("function")
        return function

    def _guard(self, example: Sequence[Any]) -> str:
        """What the fingerprint cannot see."""
        terms, arrays = [], {}
        for slot, (planned, given) in enumerate(zip(self._plan.args, example, strict=True)):
            if given is None:
                terms.append(f"s{slot} is None")
            elif not isinstance(planned, Number):
                terms.append(f"type(s{slot}) is {self._name(type(given))}")
                if isinstance(planned, Array):
                    arrays[f"s{slot}"] = given
                else:
                    terms.append(f"s{slot} == {self._name(planned)}")
        return " and ".join([*terms, self._adapter.guard(arrays, self._name)])

    def _body(self, example: Sequence[Any], guard: str | None) -> Iterator[str]:
        plan = self._plan
        yield f"[{', '.join(f's{slot}' for slot in range(len(plan.args)))}] = args"
        yield f"if not ({guard}): return MISS" if guard else "global fingerprint"
        if scope := self._adapter.scope(plan, self._name):
            yield f"with {scope}:"
        yield from ("    " * bool(scope) + line for line in self._steps(example, guard))

    def _steps(self, example: Sequence[Any], guard: str | None) -> Iterator[str]:
        plan = self._plan
        for step in plan.steps:
            if isinstance(step, Allocate):
                yield f"s{step.target.slot} = {self._allocation(step, example)}"
            elif isinstance(step, Copy):
                yield self._call(self._adapter.copy, *step)
            elif isinstance(step, Inspect):
                yield f"{self._name(step.check)}({self._value(step.array)}.tolist())"
            elif isinstance(step, Compute):
                yield self._call(
                    self._adapter.compute, step.function, [*step.args], [*step.targets]
                )
            elif step is not self._first:
                yield self._launch(step)
            elif not guard:
                yield f"fingerprint = {self._launch(step)}"
            else:
                yield "try:"
                yield f"    if {self._launch(step, 'fingerprint')} is None: return MISS"
                yield "except Exception: return MISS"  # the slow path raises it, better worded
        yield from (self._call(self._adapter.mark_written, array) for array in plan.overwritten)
        yield f"return {', '.join(map(self._value, plan.results)) or None}"

    def _allocation(self, step: Allocate, example: Sequence[Any]) -> str:
        code = self._adapter.allocation(step.layout, self._plan, self._name)
        if 0 in step.layout.shape and step.target not in self._plan.results:
            slots = {f"s{slot}": arg for slot, arg in enumerate(example)}
            return self._name(eval(code, self._globals, slots))  # one serves every call
        return code

    def _launch(self, step: Launch, *extra: str) -> str:
        return (
            f"{self._name(step.load(None))}({', '.join([*map(self._exported, step.args), *extra])})"
        )

    def _exported(self, arg: Any) -> str:
        export = self._adapter.exporter(arg) if isinstance(arg, Array) else None
        if export:
            return self._call(export, arg)
        # The call's own object, not the equal one that was planned with: that may have changed.
        slots = (slot for slot, planned in enumerate(self._plan.args) if planned is arg)
        return next((f"s{slot}" for slot in slots), None) or self._value(arg)

    def _call(self, function: Callable[..., Any], *args: Any) -> str:
        return f"{self._name(function)}({', '.join(map(self._value, args))})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Array | Number):
            return f"s{value.slot}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, Extents):
            import tvm_ffi

            return self._name(tvm_ffi.Shape(value))
        if isinstance(value, Host):
            return self._call(cpu.thread_count if value is Host.THREAD_COUNT else cpu.openmp_pool)
        return self._name(value)

    def _name(self, value: Any) -> str:
        name = f"k{len(self._globals)}"
        self._globals[name] = value
        return name
