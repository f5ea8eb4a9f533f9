"""Checks the options of a GEMM, and traces them and its epilogue into one graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ....arrays import dynamo_is_tracing
from ....arrays.library import is_array
from ....errors import ArgumentTypeError, ArgumentValueError
from ....fusion import functions, tracing
from ....fusion.arguments import WatchedValue, run_unasked
from ....fusion.graph import Node, Result
from ....fusion.values import TILE, Tape
from ...operands import check_choice, check_out_dtype
from ..config import MAX_SPLITS, GemmConfig
from ..dtypes import PRECISIONS

MAX_ARRAYS, MAX_NUMBERS = 12, 48

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": functions.relu,
    "leaky_relu": functions.leaky_relu,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "silu": functions.silu,
    "hardswish": functions.hardswish,
    "gelu": functions.gelu,
    "gelu_tanh": functions.gelu_tanh,
}

# A call's options are a plain tuple, which is quick to make and to hash: the op, `activation`,
# `out_dtype`, `split_k`, `config`, `precision`, the extras' names, whether `alpha` and `beta`
# count, and the number of GEMMs if they are a list, or else 0.


class Trace(NamedTuple):
    nodes: tuple[Node, ...]
    results: tuple[Result, ...]
    returns_tuple: bool
    names: tuple[str, ...]  # of what was given, and then of what was captured
    captured: tuple[Any, ...]


def check_options(
    op: str, activation: Any, out_dtype: Any, split_k: Any, config: Any, precision: Any, *_: Any
) -> None:
    if precision is not None:
        check_choice(op, "precision", precision, list(PRECISIONS))
    if activation is not None:
        check_choice(op, "activation", activation, list(ACTIVATIONS))
    if not isinstance(out_dtype, Hashable):  # the others are checked against the operands
        check_out_dtype(op, out_dtype)
    if split_k is not None and not (type(split_k) is int and 1 <= split_k <= MAX_SPLITS):
        raise ArgumentValueError(
            f"{op}: split_k: expected an int from 1 to {MAX_SPLITS}, got {split_k!r}"
        )
    if config is not None and not isinstance(config, GemmConfig):
        raise ArgumentTypeError(
            f"{op}: config: expected an rl.GemmConfig, got {type(config).__name__}"
        )
    if config is not None and split_k is not None and config.split_k not in (1, split_k):
        raise ArgumentValueError(
            f"{op}: split_k: expected {config.split_k}, as in config, got {split_k}"
        )


def _check_gated(op: str, counts: tuple[int, int], absent: dict[str, Any], epilogue: Any) -> None:
    accumulators, biases = counts
    name = "weight" if op == "linear" else "b"
    if accumulators not in (1, 2):
        raise ArgumentValueError(f"{op}: {name}: expected an array or a pair, got {accumulators}")
    if biases not in (1, accumulators):
        raise ArgumentValueError(f"{op}: bias: expected one for each {name}, got {biases}")
    if accumulators == 2 and epilogue is None:
        raise ArgumentValueError(
            f"{op}: epilogue: expected a function of two accumulators, since {name} is a pair, "
            "got None"
        )
    for option, value in absent.items():
        if accumulators == 2 and value is not None:
            raise ArgumentValueError(
                f"{op}: {option}: expected None, since {name} is a pair: put it in the epilogue"
            )


def trace_call(
    options: tuple[Any, ...], counts: tuple[int, int], epilogue: Any, given: Sequence[Any]
) -> Trace:
    (op, activation, *_, is_scaled, gemms), (accumulators, biases) = options, counts
    each = len(given) // max(1, gemms)
    given, beta_is_array = given[:each], True in [is_array(x) for x in given[2::each]]
    _check_gated(op, counts, {"c": given[1], "activation": activation}, epilogue)
    count = len(given) - 3 - biases
    if count and epilogue is None:
        raise ArgumentValueError(f"{op}: args: expected none without an epilogue, got {count}")
    names = ["alpha", "c", "beta", *(["bias"] if biases == 1 else ["bias[0]", "bias[1]"])]
    names += [f"args[{index}]" for index in range(count)]

    tape = Tape()
    if epilogue is not None and not dynamo_is_tracing():
        tape.kind = WatchedValue
    sums = [tape.add(("accumulator", (), index), TILE) for index in range(accumulators)]
    values = []
    for name, value in zip(names, given, strict=True):
        is_switch = name.startswith("args") and isinstance(value, bool | str)
        is_absent = value is None and name not in ("alpha", "beta")
        values.append(value if is_switch or is_absent else tape.input(name))
    alpha, c, beta = values[:3]
    for index, total in enumerate(sums):
        total = total * alpha if is_scaled else total
        if c is not None:
            total = total + (_times_beta(c, beta, beta_is_array) if is_scaled else c)
        if (bias := values[3 + index % biases]) is not None:
            total = total + bias
        sums[index] = total if activation is None else ACTIVATIONS[activation](total)
    returned = sums[0]
    if epilogue is not None:
        arguments = [*sums, *values[3 + biases :]]
        try:  # Dynamo cannot resume in here, so after a graph break the whole trace is watched
            returned = run_unasked(op, epilogue, arguments)
        except ArgumentTypeError:
            raise
    results = tracing.results_of(op, returned, sums[0])
    names += [f"closure[{index}]" for index in range(len(tape.captured))]
    arrays = sum([is_array(value) for value in (*given, *tape.captured)])
    if arrays > MAX_ARRAYS or len(names) - arrays > MAX_NUMBERS:
        raise ArgumentValueError(
            f"{op}: epilogue: expected at most {MAX_ARRAYS} arrays and {MAX_NUMBERS} numbers, "
            f"got {arrays} and {len(names) - arrays}"
        )
    is_tuple = isinstance(returned, tuple | list)
    return Trace(tuple(tape.nodes), results, is_tuple, tuple(names), tuple(tape.captured))


def _times_beta(c: Any, beta: Any, has_gradient: bool) -> Any:
    """As in BLAS, a beta of 0 hides whatever c holds. Its own gradient still needs a finite c."""
    zero = c.tape.constant(0)
    hidden = functions.where(c * zero == zero, c, zero) if has_gradient else zero
    return beta * functions.where(beta == zero, hidden, c)
