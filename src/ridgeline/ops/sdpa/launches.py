"""The launches of each direction on a GPU."""

from ...arrays.plan import Plan
from . import formula
from .arguments import Call


def record_forward(plan: Plan, call: Call) -> None:
    plan.compute(formula.forward, call[:14], call.out, call.lse)


def record_backward(plan: Plan, call: Call) -> None:
    plan.compute(formula.backward, call[:-4], *call[-4:])
