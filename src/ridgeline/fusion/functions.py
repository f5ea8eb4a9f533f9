"""`rl.math`. Each function takes an epilogue's values, or the arrays of any framework."""

from typing import Any

from ..arrays.library import is_array, library_of
from ..errors import ArgumentValueError
from ..spec.dtypes import dtype_name
from .values import Value


def _apply(operation: str, *operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.tape.apply(operation, *operands)
    result = library_of(operands).apply(operation, *operands)
    return result if any(is_array(operand) for operand in operands) else float(result)


def _fixed(like: Any, number: float) -> Any:
    """A number that is part of a function's definition, and so can be compiled in."""
    return like.tape.constant(number) if isinstance(like, Value) else number


def exp(x: Any) -> Any:
    return _apply("exp", x)


def log(x: Any) -> Any:
    return _apply("log", x)


def sqrt(x: Any) -> Any:
    return _apply("sqrt", x)


def rsqrt(x: Any) -> Any:
    return _apply("rsqrt", x)


def abs(x: Any) -> Any:
    return _apply("absolute", x)


def maximum(a: Any, b: Any) -> Any:
    """The larger of each pair; NaN if either is."""
    return _apply("maximum", a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of each pair; NaN if either is."""
    return _apply("minimum", a, b)


def where(condition: Any, yes: Any, no: Any) -> Any:
    return _apply("where", condition, yes, no)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is not None:
        x = where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def cast(x: Any, dtype: Any) -> Any:
    """Rounds to `dtype`. In an epilogue, a result that ends in a cast is stored in that dtype."""
    if isinstance(x, Value):
        return x.astype(dtype)
    return library_of([x]).cast(x, dtype_name(dtype))


def relu(x: Any) -> Any:
    zero = _fixed(x, 0.0)
    return where(x <= zero, zero, x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return where(x > _fixed(x, 0.0), x, x * negative_slope)


def tanh(x: Any) -> Any:
    return _apply("tanh", x)


def sigmoid(x: Any) -> Any:
    return _apply("sigmoid", x)


def silu(x: Any) -> Any:
    return _apply("silu", x)


def hardswish(x: Any) -> Any:
    three = _fixed(x, 3.0)
    curve = x * (x + three) * _fixed(x, 1 / 6)
    return where(x <= _fixed(x, -3.0), _fixed(x, 0.0), where(x >= three, x, curve))


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise ArgumentValueError(
            f"gelu: approximate: expected 'none' or 'tanh', got {approximate!r}"
        )
    return _apply("gelu" if approximate == "none" else "gelu_tanh", x)


def gelu_tanh(x: Any) -> Any:
    return _apply("gelu_tanh", x)


def _reduce(operation: str, x: Any, axis: Any, keepdims: bool) -> Any:
    if isinstance(x, Value):
        return getattr(x, operation)(axis, keepdims)
    return library_of([x]).reduce(operation, x, axis, keepdims)


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _reduce("sum", x, axis, keepdims)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _reduce("mean", x, axis, keepdims)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The values alone, in every framework."""
    return _reduce("max", x, axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The values alone, in every framework."""
    return _reduce("min", x, axis, keepdims)
