"""`gemm` and `linear`. A warm call finds its traced epilogue by the types of its arguments."""

from collections.abc import Callable
from sys import modules
from typing import Any

from ...arrays.library import autocast
from ...errors import ArgumentTypeError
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
    split_k: int | None = None,
    config: GemmConfig | None = None,
    out: Any = None,
) -> Any:
    """`epilogue(activation(alpha * a @ b + beta * c + bias), *args)`, summed in float32.

    `a` and `b` broadcast as in `torch.matmul`. `b` may be a pair, for an epilogue of two products.
    """
    options = "gemm", activation, out_dtype, split_k, config
    return _multiply(options, a, b, c, alpha, beta, bias, epilogue, args, out)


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
    split_k: int | None = None,
    config: GemmConfig | None = None,
    out: Any = None,
) -> Any:
    """`gemm` of `x` and the transpose of `weight`, for `x` of any rank."""
    options = "linear", activation, out_dtype, split_k, config
    return _multiply(options, x, weight, c, alpha, beta, bias, epilogue, args, out)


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
) -> Any:
    factors = (a, *b) if isinstance(b, (tuple, list)) else (a, b)
    biases = bias if bias is not None and isinstance(bias, (tuple, list)) else (bias,)
    if not isinstance(args, (tuple, list)):
        raise ArgumentTypeError(f"{options[0]}: args: expected a tuple, got {type(args).__name__}")
    given = (alpha, c, beta, *biases, *args)
    counts = len(factors) - 1, len(biases)
    if torch := modules.get("torch"):
        if torch.compiler.is_dynamo_compiling():
            return call_traced(options, counts, epilogue, autocast(factors), given, out)
        if torch._C._is_any_autocast_enabled():
            factors = autocast(factors)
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
        trace = trace_call(options[0], options[1], counts, epilogue, given)
        call = prepare(options, trace)
        if epilogue is None:
            _READY_MADE[key] = call
        elif isinstance(epilogue, Epilogue):
            epilogue.keep(key, call, trace.captured)
    return call
