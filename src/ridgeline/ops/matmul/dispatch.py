"""Finds the traced call for some arguments. A warm one goes by their types."""

from collections.abc import Sequence
from sys import modules
from typing import Any, TypeAlias

from ...arrays.library import allows_tf32, autocast
from ...errors import ArgumentTypeError, ArgumentValueError
from ...fusion.once import Epilogue
from ...spec.dtypes import dtype_name
from .calls import Call, call_traced, check_options, prepare, trace_call

# The options, the numbers of accumulators and biases, the factors and extras, and the rest.
Arranged: TypeAlias = tuple[tuple[Any, ...], tuple[int, int], tuple[Any, ...], tuple[Any, ...]]

_READY_MADE: dict[Any, Call] = {}


def _named(op: str, extras: dict[str, Any], accumulators: int) -> dict[str, Any]:
    """The extras that were given. Each of a pair of factors gets a scale."""
    named = {name: value for name, value in extras.items() if value is not None}
    if accumulators == 2 and "scale_b" in named:
        scale = named.pop("scale_b")
        pair = scale if isinstance(scale, (tuple, list)) else (scale, scale)
        if len(pair) != 2:
            raise ArgumentValueError(f"{op}: scale_b: expected one or a pair, got {len(pair)}")
        named["scale_b[0]"], named["scale_b[1]"] = pair
    return named


def arranged(
    options: tuple[Any, ...],
    factors: tuple[Any, ...],
    c: Any,
    alpha: Any,
    beta: Any,
    bias: Any,
    args: Any,
    extras: dict[str, Any] | None,
) -> Arranged:
    """`options` end with `precision`."""
    biases = bias if bias is not None and isinstance(bias, (tuple, list)) else (bias,)
    if not isinstance(args, (tuple, list)):
        raise ArgumentTypeError(f"{options[0]}: args: expected a tuple, got {type(args).__name__}")
    is_product, is_traced = options[0] != "split_k_reduce", False
    counts = len(factors) - is_product, len(biases)
    if (torch := modules.get("torch")) and is_product:
        is_traced = torch.compiler.is_dynamo_compiling()
        if is_traced or torch._C._is_any_autocast_enabled():
            factors = autocast(factors)
    dtype, has_alpha = getattr(factors[0], "dtype", None), True
    if getattr(dtype, "itemsize", 2) != 2:
        if is_product and not is_traced and options[5] is None and allows_tf32(factors[0]):
            options = (*options[:5], "tf32")
        # Without it, sums of integers can be stored as they are.
        if dtype_name(dtype) in ("int8", "int32") and type(alpha) in (float, int) and alpha == 1:
            has_alpha = False
    given = (alpha, c, beta, *biases, *args)
    if not extras:
        return (*options, (), has_alpha, 0), counts, factors, given
    named = _named(options[0], extras, counts[0])
    return (*options, tuple(named), has_alpha, 0), counts, (*factors, *named.values()), given


def _form(call: Arranged) -> tuple[Any, ...]:
    """What a trace depends on."""
    switches = [x if isinstance(x, bool | str) else (x is None,) for x in call[3]]
    return call[0][6], call[1], switches


def listed(calls: Sequence[Arranged]) -> Arranged:
    """Several products as one call."""
    options, counts = calls[0][:2]
    for number, call in enumerate(calls):
        if _form(call) != _form(calls[0]):
            raise ArgumentValueError(
                f"{options[0]}: product {number}: expected a None, a pair, a bool or a string "
                "just where the first product has one, since they share an epilogue"
            )
    factors = tuple([x for call in calls for x in call[2]])
    given = tuple([x for call in calls for x in call[3]])
    has_alpha = True in [call[0][7] for call in calls]
    return (*options[:7], has_alpha, len(calls)), counts, factors, given


def dispatch(arguments: Arranged, epilogue: Any, out: Any) -> Any:
    options, counts, factors, given = arguments
    if (torch := modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        return call_traced(options, counts, epilogue, factors, given, out)
    key = (options, counts, type(options[3]), *map(type, given))
    try:
        call = (
            _READY_MADE.get(key)
            if epilogue is None
            else type(epilogue) is Epilogue and epilogue.kept(key)
        )
    except TypeError:  # an option that cannot be hashed, which is refused next
        call = None
    return (call or _trace_and_keep(key, options, counts, epilogue, given))(factors, given, out)


def _trace_and_keep(
    key: tuple[Any, ...],
    options: tuple[Any, ...],
    counts: tuple[int, int],
    epilogue: Any,
    given: tuple[Any, ...],
) -> Call:
    check_options(*options)
    key += tuple(x for x in given if isinstance(x, bool | str))  # a function may branch on these
    call: Call | None = epilogue.kept(key) if isinstance(epilogue, Epilogue) else None
    if call is None:
        trace = trace_call(options, counts, epilogue, given)
        call = prepare(options, trace)
        if epilogue is None:
            _READY_MADE[key] = call
        elif isinstance(epilogue, Epilogue):
            epilogue.keep(key, call, trace.captured)
    return call
