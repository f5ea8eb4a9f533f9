"""Runs a plan eagerly. It is written out as straight-line Python, since a loop costs every call.

The text holds slot numbers and generated names only; values stay in the function's globals.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from ..system import cpu
from ..system.threads import side_by_side
from .plan import (
    Allocate,
    Array,
    Call,
    Compute,
    Copy,
    Extents,
    Host,
    Inspect,
    Launch,
    Number,
    Plan,
    Step,
    View,
)

if TYPE_CHECKING:
    from .adapter import EagerAdapter

MISS: Any = object()


def _compile_side_by_side(plan: Plan) -> None:
    """So that a first call waits for its slowest kernel only."""
    loads = [step.load for step in plan.steps if isinstance(step, Launch) and not step.is_loaded]
    if len(distinct := {getattr(load, "func", load): load for load in loads}) > 1:
        side_by_side(*(partial(load, None) for load in distinct.values()))


@lru_cache(maxsize=512)
def _compiled(text: str) -> CodeType:
    """Plans that differ only in their sizes have the same text."""
    module = compile(text, "<plan>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


def _inside(statement: str, body: Iterable[str]) -> list[str]:
    return [f"{statement}:", *(f"    {line}" for line in body)]


def _tried(*body: str) -> list[str]:
    """An error is a miss too: the slow path raises it, better worded."""
    return [*_inside("try", body), "except Exception: return MISS"]


class Executable:
    """`run(args)` is for arguments that are known to fit the plan.

    `attempt(args)` takes any, and returns MISS with nothing written unless they fit. Reading
    dtypes, strides and addresses in Python costs more than a launch, so if the plan starts with
    one, its launcher compares a fingerprint of them. Python compares only what that cannot see.
    """

    def __init__(self, adapter: "EagerAdapter", plan: Plan, example: Sequence[Any]) -> None:
        self._adapter = adapter
        self._plan = plan
        self._globals: dict[str, Any] = {"MISS": MISS}
        self._slots = {id(arg): slot for slot, arg in reversed([*enumerate(plan.args)])}
        self._bound = set(range(len(plan.args)))  # the slots that have a value so far
        _compile_side_by_side(plan)
        run = [self._line(step, example) for step in plan.steps]
        run += [self._call(adapter.mark_written, array) for array in plan.overwritten]
        run.append(f"return {', '.join(map(self._value, plan.results)) or None}")
        start, rest, seen = list[str](), run.copy(), tuple[Any, ...]()
        at = next((at for at, step in enumerate(plan.steps) if type(step) is not Allocate), None)
        if at is not None and isinstance(first := plan.steps[at], Launch):
            checked = f"if {run[at].removesuffix(')')}fingerprint) is None: return MISS"
            start, rest = [*run[:at], checked], run[at + 1 :]
            run[at], seen = f"fingerprint = {run[at]}", first.args
        guard = f"if not ({self._guard(example, seen)}): return MISS"
        attempt = _tried(guard, *start) + rest
        if scope := adapter.scope(plan, self._name):
            run = _inside(f"with {scope}", run)
            attempt = _tried(guard) + _inside(f"with {scope}", _tried(*start, "pass") + rest)
        self.run = self._define("global fingerprint", *run)
        self.attempt = self._define(*attempt)

    def _define(self, *body: str) -> Callable[[Sequence[Any]], Any]:
        slots = ", ".join(f"s{slot}" for slot in range(len(self._plan.args)))
        code = _compiled("\n    ".join(["def function(args):", f"[{slots}] = args", *body]))
        # A copy, since Python specialises code for the globals that it runs with.
        return FunctionType(code.replace(), self._globals)

    def _guard(self, example: Sequence[Any], seen: Sequence[Any]) -> str:
        """What the fingerprint of the arguments in `seen` leaves out."""
        terms, keys, arrays = [], [], {}
        for slot, (planned, given) in enumerate(zip(self._plan.args, example, strict=True)):
            if given is None:
                terms.append(f"s{slot} is None")
            elif not (isinstance(planned, Number) and planned in seen):
                terms.append(f"type(s{slot}) is {self._name(type(given))}")
            if isinstance(planned, Array):
                arrays[f"s{slot}"] = given
                if planned not in seen:
                    key = self._adapter.key
                    keys.append(f"{self._call(key, planned)} == {self._name(key(given))}")
            elif not (given is None or isinstance(planned, Number)):
                terms.append(f"s{slot} == {self._name(planned)}")
        state = [self._adapter.guard(arrays, self._name)] if arrays else []
        return " and ".join([*terms, *state, *keys]) or "True"

    def _line(self, step: Step, example: Sequence[Any]) -> str:
        if isinstance(step, Launch):
            args = "".join(f"{self._exported(arg)}, " for arg in step.args)
            return f"{self._name(step.load(None))}({args})"
        if isinstance(step, Allocate):
            return f"{self._bind([step.target])} = {self._allocation(step, example)}"
        if isinstance(step, View):
            return f"{self._bind([step.target])} = {self._call(step.of, step.source)}"
        if isinstance(step, Call):
            return f"{self._bind(step.targets)} = {self._call(step.routine, *step.args)}"
        if isinstance(step, Copy):
            return self._call(self._adapter.copy, *step)
        if isinstance(step, Inspect):
            return f"{self._name(step.check)}({self._value(step.array)}.tolist())"
        return self._computation(step)

    def _bind(self, targets: Iterable[Array | None]) -> str:
        """The left side of an assignment."""
        slots = [x.slot if x and x.slot not in self._bound else None for x in targets]
        self._bound.update(slot for slot in slots if slot is not None)
        return ", ".join("_" if slot is None else f"s{slot}" for slot in slots) or "_"

    def _computation(self, step: Compute) -> str:
        to_fill = [x if x and x.slot in self._bound else None for x in step.targets]
        compute = partial(self._adapter.compute, self._plan.device, step.function)
        return f"[{self._bind(step.targets)}] = {self._call(compute, [*step.args], to_fill)}"

    def _allocation(self, step: Allocate, example: Sequence[Any]) -> str:
        code = self._adapter.allocation(step.layout, self._plan, self._name)
        if 0 in step.layout.shape and step.target not in self._plan.results:
            slots = {f"s{slot}": arg for slot, arg in enumerate(example)}
            return self._name(eval(code, self._globals, slots))  # one serves every call
        return code

    def _exported(self, arg: Any) -> str:
        export = self._adapter.exporter(arg) if isinstance(arg, Array) else None
        if export:
            return self._call(export, arg)
        # The call's own object, not the equal one that was planned with: that may have changed.
        return f"s{self._slots[id(arg)]}" if id(arg) in self._slots else self._value(arg)

    def _call(self, function: Callable[..., Any], *args: Any) -> str:
        return f"{self._name(function)}({', '.join(map(self._value, args))})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Array | Number):
            return f"s{value.slot}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return self._call(value._make, [*value])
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
