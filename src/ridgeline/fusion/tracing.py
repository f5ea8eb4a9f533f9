"""Runs a user's function on stand-ins, and says where it did what cannot be fused."""

import linecache
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ArgumentTypeError, ArgumentValueError, RidgelineError
from .graph import Graph, Result
from .values import OUTSIDE, TILE, Tape, Value
from .versions import keeping_versions

MAX_RESULTS = 8

_LIBRARIES = ("ridgeline", "numpy", "torch", "jax")


def _located(op: str, error: Exception) -> Exception:
    """The error again, under the last line of the user's that it passed through."""
    reason = str(error)
    if not isinstance(error, RidgelineError) and "Value" in reason:
        reason = f"this cannot be fused, as only operators and rl.math can ({reason})"
    place, quoted = "", ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            path = frame.f_code.co_filename
            place, quoted = f"{path}:{line}: ", linecache.getline(path, line).strip()
    kind = ArgumentValueError if isinstance(error, ValueError) else ArgumentTypeError
    return kind(f"{op}: epilogue: {place}{reason}" + f"\n    {quoted}" * bool(quoted))


def run(op: str, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    try:
        with keeping_versions():
            return function(*arguments)
    except (TypeError, AttributeError, ArgumentValueError) as error:
        raise _located(op, error) from error


def results_of(op: str, returned: Any, accumulator: Value) -> tuple[Result, ...]:
    if accumulator.tape.refusal:
        raise ArgumentTypeError(f"{op}: epilogue: it caught this: {accumulator.tape.refusal}")
    if accumulator.tape.has_changed():
        raise ArgumentValueError(
            f"{op}: epilogue: it changes an array in place after using it, but the kernel reads "
            "each operand afterwards. Make a new array, or change it outside"
        )
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not 1 <= len(values) <= MAX_RESULTS:
        raise ArgumentValueError(
            f"{op}: epilogue: expected 1 to {MAX_RESULTS} results, got {len(values)}"
        )
    results = []
    for index, value in enumerate(values):
        if not isinstance(value, Value):
            got = type(value).__name__
        elif value.tape is not accumulator.tape:
            got = "one that was kept from another call"
        else:
            got = "one that does not" if value.stage == OUTSIDE else ""
        if got:
            raise ArgumentTypeError(
                f"{op}: epilogue: result {index}: expected a value that depends on the "
                f"accumulator, got {got}"
            )
        results.append((value.position, value.stored_as))
    return tuple(results)


def graph_of(function: Callable[..., Any], accumulators: int, inputs: Sequence[str]) -> Graph:
    """For a function of ours, whose numbers are constants. It returns a sequence."""
    tape = Tape(trusts_numbers=True)
    sums = [tape.add(("accumulator", (), index), TILE) for index in range(accumulators)]
    returned = function(*sums, *map(tape.input, inputs))
    return Graph(tuple(tape.nodes), tuple((value.position, value.stored_as) for value in returned))
