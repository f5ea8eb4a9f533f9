"""NumPy's array functions, which the other frameworks' build on."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...errors import UnsupportedError

_ROOT_HALF, _GELU_SCALE, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(8 / math.pi), 0.044715


def is_array(value: Any) -> bool:
    """NumPy's scalars count as numbers."""
    if value is None or isinstance(value, int | float | str):
        return False
    return hasattr(value, "shape") and hasattr(value, "__len__")


class Library:
    """Functions that all frameworks spell alike come from `module`."""

    attention: Any = None  # the framework's own, if it has one that is faster than the formula

    def __init__(self, module: Any) -> None:
        self.module = module

    def apply(self, name: str, *args: Any) -> Any:
        return (getattr(self, name, None) or getattr(self.module, name))(*args)

    def cast(self, x: Any, dtype: str) -> Any:
        if dtype.startswith(("bfloat16", "float8")):
            import ml_dtypes  # noqa: F401 (it registers the name)
        return self.module.asarray(x, dtype)

    def allowing(self, dtype: str) -> AbstractContextManager[Any]:
        """Inside it, arrays can have `dtype`."""
        return nullcontext()

    def like(self, value: Any, example: Any, dtype: str) -> Any:
        """An array of `dtype` on the device of `example`, from an array or a number."""
        return self.cast(value, dtype)

    def reduce(self, name: str, x: Any, axes: Any, keepdims: bool) -> Any:
        return getattr(self.module, name)(x, axis=axes, keepdims=keepdims)

    def known(self, count: Any) -> int | None:
        """The value of a scalar on the CPU, unless it is only being traced."""
        return int(count)

    def arange(self, count: int, example: Any) -> Any:
        return self.module.arange(count)

    def zeros(self, shape: Sequence[int], example: Any) -> Any:
        return self.module.zeros(shape, "float32")

    def take(self, x: Any, rows: Any) -> Any:
        return x[rows]

    def put_rows(self, target: Any, index: Any, rows: Any) -> Any:
        """Where the framework cannot write in place, `target` is None, and is made of NaN."""
        target[..., index, :] = rows
        return target

    def sum_rows(self, x: Any, index: Any, count: int) -> Any:
        """Row r of the result is the sum of the rows whose index is r."""
        total = self.module.zeros((*x.shape[:-2], count, x.shape[-1]), x.dtype)
        self.module.add.at(total, (..., index, slice(None)), x)
        return total

    def argsort(self, keys: Any) -> Any:
        """Equal keys keep their order."""
        return self.module.argsort(keys, kind="stable")

    def masked(self, x: Any, keeps: Any, rest: Any = 0) -> Any:
        """With `rest` in the rows that are not kept."""
        keeps = keeps.reshape(-1, *[1] * (x.ndim - 1))
        return self.module.where(keeps, x, self.module.asarray(rest, x.dtype))

    def scaled(self, x: Any, factor: Any, dtype: str) -> Any:
        return self.cast(x * factor, dtype)

    def addmm(self, a: Any, b: Any, added: Any, out: Any, dtype: str) -> Any:
        """`a @ b` in `dtype`, plus `added` unless that is None. Into `out`, if that is possible."""
        a, b = self.cast(a, dtype), self.cast(b, dtype)
        if added is out:
            out += a @ b
        else:
            self.module.matmul(a, b, out=out)
            if added is not None:
                out += added
        return out

    def convolution(
        self,
        op: str,
        arrays: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        stride: Sequence[int],
        padding: Sequence[Sequence[int]],
        dilation: Sequence[int],
        groups: int,
    ) -> Any:
        """`arrays` are the input, the filter and the output's gradient. It makes the None."""
        raise UnsupportedError(
            f"{op}: on a CPU it calls the framework's own convolution, and NumPy has none. Pass "
            'torch or JAX arrays, or device="cuda"'
        )

    def erfc(self, x: Any) -> Any:
        dtype = self.module.result_type(x)
        return self.module.vectorize(math.erfc, otypes="d")(x).astype(dtype)

    def rsqrt(self, x: Any) -> Any:
        return 1 / self.module.sqrt(x)

    def sigmoid(self, x: Any) -> Any:
        small = self.module.exp(-abs(x))
        return self.module.where(x < 0, small, 1) / (1 + small)

    def silu(self, x: Any) -> Any:
        return x * self.sigmoid(x)

    def gelu(self, x: Any) -> Any:
        return 0.5 * x * self.erfc(-_ROOT_HALF * x)

    def gelu_tanh(self, x: Any) -> Any:
        return x * self.sigmoid(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))

    def sigmoid_derivative(self, x: Any) -> Any:
        return self.sigmoid(x) * self.sigmoid(-x)

    def silu_derivative(self, x: Any) -> Any:
        return self.sigmoid(x) + x * self.sigmoid_derivative(x)

    def gelu_derivative(self, x: Any) -> Any:
        bell = self.module.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * self.erfc(-_ROOT_HALF * x) + x * bell

    def gelu_tanh_derivative(self, x: Any) -> Any:
        inner = _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x)
        growth = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return self.sigmoid(inner) + self.sigmoid_derivative(inner) * x * growth
