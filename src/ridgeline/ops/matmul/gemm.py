"""`gemm` and `linear`. A warm call finds its traced epilogue by the types of its arguments."""

from collections.abc import Callable
from sys import modules
from typing import Any

from ...arrays.library import allows_tf32, autocast
from ...errors import ArgumentTypeError, ArgumentValueError
from ...fusion.once import Epilogue
from .calls import Call, call_traced, check_options, prepare, trace_call
from .config import GemmConfig

_READY_MADE: dict[Any, Call] = {}


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    bias: Any = None,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    args: Any = (),
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str | None = None,
    split_k: int | None = None,
    config: GemmConfig | None = None,
    out: Any = None,
) -> Any:
    """`epilogue(activation(alpha * a @ b + beta * c + bias), *args)`.

    `a` and `b` broadcast as in `torch.matmul`. `b` may be a pair, for an epilogue of two products.
    """
    options = "gemm", activation, out_dtype, split_k, config, precision
    extras = None
    if not (scale_a is scale_b is None):
        extras = {"scale_a": scale_a, "scale_b": scale_b}
    return _multiply(options, a, b, c, alpha, beta, bias, epilogue, args, out, extras)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    c: Any = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    activation: str | None = None,
    epilogue: Callable[..., Any] | None = None,
    args: Any = (),
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    precision: str | None = None,
    split_k: int | None = None,
    config: GemmConfig | None = None,
    out: Any = None,
) -> Any:
    """`gemm` of `x` and the transpose of `weight`, for `x` of any rank."""
    options = "linear", activation, out_dtype, split_k, config, precision
    extras = None
    if not (scale_a is scale_b is None):
        extras = {"scale_a": scale_a, "scale_b": scale_b}
    return _multiply(options, x, weight, c, alpha, beta, bias, epilogue, args, out, extras)


def _multiply(
    options: tuple[Any, ...],
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    bias: Any,
    epilogue: Any,
    args: Any,
    out: Any,
    extras: dict[str, Any] | None,
) -> Any:
    factors = (a, *b) if isinstance(b, (tuple, list)) else (a, b)
    biases = bias if bias is not None and isinstance(bias, (tuple, list)) else (bias,)
    if not isinstance(args, (tuple, list)):
        raise ArgumentTypeError(f"{options[0]}: args: expected a tuple, got {type(args).__name__}")
    given = (alpha, c, beta, *biases, *args)
    counts = len(factors) - 1, len(biases)
    torch = modules.get("torch")
    is_traced = torch and torch.compiler.is_dynamo_compiling()
    if is_traced or (torch and torch._C._is_any_autocast_enabled()):
        factors = autocast(factors)
    size = getattr(getattr(factors[0], "dtype", None), "itemsize", 2)
    if size == 4 and not is_traced and options[5] is None and allows_tf32(factors[0]):
        options = (*options[:5], "tf32")
    named = _named(options[0], extras, counts[0]) if extras else {}
    # Without it, the sums of int8 can be stored as they are.
    has_alpha = size != 1 or type(alpha) not in (float, int) or alpha != 1
    options += (tuple(named), bool(has_alpha))
    if named:
        factors += tuple(named.values())
    if is_traced:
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
