"""Plans the calls that will follow a call, and starts the builds of their kernels."""

from collections.abc import Sequence
from typing import Any

from ..system import ahead
from .plan import Call, Launch, Plan, Step
from .routine import Routine


def start_builds(steps: Sequence[Step], seen: set[object]) -> None:
    for step in steps:
        with ahead.looking():
            if isinstance(step, Launch):
                step.load(None)
            elif isinstance(step, Call):
                described = step.described()
                if (key := (step.routine, repr(described))) not in seen:
                    seen.add(key)
                    start_builds(step.routine.plan_on(None, described).steps, seen)


def look_past(routine: Routine, plan: Plan, args: Sequence[Any], seen: set[object]) -> None:
    """The routine is not planned again, since a `Kernel`'s plan may run its author's code."""
    start_builds([step for step in plan.steps if isinstance(step, Call)], seen)
    with ahead.looking():
        tracked = (arg for arg in args if getattr(arg, "requires_grad", False))
        if routine.in_training and (example := next(tracked, None)) is not None:
            start_builds(routine.in_training(plan, example), seen)
