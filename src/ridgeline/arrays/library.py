"""Each framework's own array functions, under one set of names."""

import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from ..errors import UnsupportedError
from ..spec.dtypes import dtype_name
from . import dynamo_is_tracing, has_no_framework

_ROOT_HALF, _GELU_SCALE, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(8 / math.pi), 0.044715


class Library:
    """NumPy's, which JAX shares. Functions that all frameworks spell alike come from `module`."""

    writes_in_place = True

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

    def empty(self, shape: Sequence[int], example: Any, dtype: str) -> Any:
        return self.module.empty(shape, dtype)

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

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return x @ weight.T if bias is None else x @ weight.T + bias

    def wide_product(self, a: Any, b: Any, total: Any, adds: bool) -> Any:
        """`a @ b` in float32, or with `adds`, `total` plus that. It may overwrite `total`."""
        result = self.cast(a, "float32") @ self.cast(b, "float32")
        return total + result if adds else result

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

    def sigmoid_slope(self, x: Any) -> Any:
        return self.sigmoid(x) * self.sigmoid(-x)

    def silu_slope(self, x: Any) -> Any:
        return self.sigmoid(x) + x * self.sigmoid_slope(x)

    def gelu_slope(self, x: Any) -> Any:
        bell = self.module.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * self.erfc(-_ROOT_HALF * x) + x * bell

    def gelu_tanh_slope(self, x: Any) -> Any:
        inner = _GELU_SCALE * x * (1 + _GELU_CUBIC * x * x)
        growth = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        return self.sigmoid(inner) + self.sigmoid_slope(inner) * x * growth


class JaxLibrary(Library):
    writes_in_place = False

    def known(self, count: Any) -> int | None:
        return None if isinstance(count, sys.modules["jax"].core.Tracer) else int(count)

    def put_rows(self, target: Any, index: Any, rows: Any) -> Any:
        is_float = self.module.issubdtype(rows.dtype, self.module.floating)
        missing = self.module.full_like(rows, math.nan if is_float else 0)
        return missing.at[..., index, :].set(rows, mode="drop", wrap_negative_indices=False)

    def sum_rows(self, x: Any, index: Any, count: int) -> Any:
        total = self.module.zeros((*x.shape[:-2], count, x.shape[-1]), x.dtype)
        return total.at[..., index, :].add(x, mode="drop", wrap_negative_indices=False)

    def argsort(self, keys: Any) -> Any:
        return self.module.argsort(keys, stable=True)

    def wide_product(self, a: Any, b: Any, total: Any, adds: bool) -> Any:
        result = self.module.matmul(a, b, preferred_element_type="float32")
        return total + result if adds else result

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
        jax, (x, weight, gradient) = sys.modules["jax"], arrays

        def forward(given: Any) -> Any:
            pair = given if x is None else x, given if weight is None else weight
            return jax.lax.conv_general_dilated(
                *pair, stride, padding, rhs_dilation=dilation, feature_group_count=groups
            )

        if gradient is None:
            return forward(None)
        made = jax.ShapeDtypeStruct(shapes[0 if x is None else 1], gradient.dtype)
        return jax.linear_transpose(forward, made)(gradient)[0]

    def erfc(self, x: Any) -> Any:
        return sys.modules["jax"].lax.erfc(x)

    def sigmoid(self, x: Any) -> Any:
        return sys.modules["jax"].nn.sigmoid(x)

    def allowing(self, dtype: str) -> AbstractContextManager[Any]:
        jax = sys.modules["jax"]
        home = jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")
        return home.enable_x64(True) if dtype == "float64" else nullcontext()


class CupyLibrary(Library):
    """A number becomes an array by a kernel: a copy from the host could not be captured."""

    def like(self, value: Any, example: Any, dtype: str) -> Any:
        return self.cast(value, dtype) if is_array(value) else self.module.full((), value, dtype)

    def masked(self, x: Any, keeps: Any, rest: Any = 0) -> Any:
        keeps = keeps.reshape(-1, *[1] * (x.ndim - 1))
        chosen = self.module.where(keeps, x, self.module.full((), rest, x.dtype))
        return chosen.astype(x.dtype, copy=False)  # CuPy's `where` widens bfloat16

    def take(self, x: Any, rows: Any) -> Any:
        return x.take(rows, axis=0)

    def erfc(self, x: Any) -> Any:
        return import_module("cupyx.scipy.special").erfc(x).astype(x.dtype)


class TorchLibrary(Library):
    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.module, dtype))

    def like(self, value: Any, example: Any, dtype: str) -> Any:
        if isinstance(value, self.module.Tensor):
            return self.cast(value, dtype)
        number = float(value) if type(value) is int else value  # which may not fit int64
        return self.cast(example.new_full((), number, dtype=self.module.float64), dtype)

    def reduce(self, name: str, x: Any, axes: Any, keepdims: bool) -> Any:
        if axes == ():  # which PyTorch takes for all of them
            return x
        function = getattr(self.module, {"max": "amax", "min": "amin"}.get(name, name))
        return function(x, tuple(range(x.ndim)) if axes is None else axes, keepdims)

    def known(self, count: Any) -> int | None:
        return None if count.is_meta else int(count)

    def arange(self, count: int, example: Any) -> Any:
        return self.module.arange(count, device=example.device)

    def zeros(self, shape: Sequence[int], example: Any) -> Any:
        return example.new_zeros(shape, dtype=self.module.float32)

    def empty(self, shape: Sequence[int], example: Any, dtype: str) -> Any:
        return example.new_empty(shape, dtype=getattr(self.module, dtype))

    def take(self, x: Any, rows: Any) -> Any:
        return x.index_select(0, rows)

    def sum_rows(self, x: Any, index: Any, count: int) -> Any:
        return x.new_zeros(*x.shape[:-2], count, x.shape[-1]).index_add_(-2, index, x)

    def argsort(self, keys: Any) -> Any:
        return keys.argsort(stable=True)

    def masked(self, x: Any, keeps: Any, rest: Any = 0) -> Any:
        return self.module.where(keeps.view(-1, *[1] * (x.ndim - 1)), x, rest)

    def scaled(self, x: Any, factor: Any, dtype: str) -> Any:
        return self.module.mul(x, factor, out=self.empty(x.shape, x, dtype))

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.module.nn.functional.linear(x, weight, bias)

    def wide_product(self, a: Any, b: Any, total: Any, adds: bool) -> Any:
        if total is None:
            total = self.empty((len(a), b.shape[1]), a, "float32")
        if a.is_meta:
            return total
        widening = {} if a.dtype == total.dtype else {"out_dtype": total.dtype}
        return self.module.addmm(total, a, b, **widening, beta=int(adds), out=total)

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
        nn, (x, weight, gradient) = self.module.nn, arrays
        *leading, height, width = shapes[0]
        down, across = (
            after - before for before, after in padding
        )  # PyTorch pads both sides alike
        options = stride, [before for before, _ in padding], dilation, groups
        if x is None:
            padded = *leading, height + down, width + across
            return nn.grad.conv2d_input(padded, weight, gradient, *options)[..., :height, :width]
        x = nn.functional.pad(x, (0, across, 0, down)) if down or across else x
        if weight is None:
            return nn.grad.conv2d_weight(x, shapes[1], gradient, *options)
        return nn.functional.conv2d(x, weight, None, *options)

    def _tensors(self, a: Any, b: Any) -> tuple[Any, Any]:
        """In any order."""
        tensor, other = (a, b) if isinstance(a, self.module.Tensor) else (b, a)
        if isinstance(other, self.module.Tensor):
            return tensor, other
        is_kept = tensor.is_floating_point() or isinstance(other, int)
        return tensor, tensor.new_full((), other, dtype=None if is_kept else self.module.float32)

    def maximum(self, a: Any, b: Any) -> Any:
        return self.module.maximum(*self._tensors(a, b))

    def minimum(self, a: Any, b: Any) -> Any:
        return self.module.minimum(*self._tensors(a, b))

    def where(self, condition: Any, yes: Any, no: Any) -> Any:
        if not isinstance(condition, self.module.Tensor):
            return yes if condition else no
        return self.module.where(condition.bool(), yes, no)

    def equal(self, a: Any, b: Any) -> Any:
        return a == b

    def power(self, base: Any, exponent: Any) -> Any:
        return base**exponent

    def erfc(self, x: Any) -> Any:
        return x.erfc()

    def sigmoid(self, x: Any) -> Any:
        return x.sigmoid()

    def silu(self, x: Any) -> Any:
        return self.module.nn.functional.silu(x)


_LIBRARIES = (
    ("torch", "Tensor", TorchLibrary, "torch"),
    ("jax", "Array", JaxLibrary, "jax.numpy"),
    ("cupy", "ndarray", CupyLibrary, "cupy"),
)


def library_of(values: Sequence[Any]) -> Library:
    """That of the first array among `values`. Plain numbers go to NumPy."""
    for value in values:
        for framework, array_type, library, module in _LIBRARIES:
            if isinstance(value, getattr(sys.modules.get(framework), array_type, ())):
                return library(sys.modules[module])
        if not dynamo_is_tracing() and has_no_framework(value):
            raise UnsupportedError(
                "an rl.DeviceArray has no arithmetic of its own: use rl.math in an epilogue, or "
                "hand the array to a framework's from_dlpack"
            )
    import numpy

    return Library(numpy)


def is_array(value: Any) -> bool:
    """NumPy's scalars count as numbers."""
    if value is None or isinstance(value, int | float | str):
        return False
    return hasattr(value, "shape") and hasattr(value, "__len__")


def allows_tf32(array: Any) -> bool:
    """Whether PyTorch's own product of this array would round to TF32 on a GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor) or array.dtype is not torch.float32:
        return False
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_column_major(array: Any) -> bool:
    """Of a PyTorch tensor, whose gradient autograd would copy into the same layout."""
    return hasattr(array, "stride") and bool(array.stride(-2) < array.stride(-1))


def may_need_gradient(value: Any) -> bool:
    return is_array(value) and getattr(value, "requires_grad", True)


def autocast_dtype(array: Any) -> str | None:
    """What PyTorch's autocast makes of the factors of a product on this array's device."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    device = array.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return None
    return dtype_name(torch.get_autocast_dtype(device))


def autocast(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """The factors of a product, as PyTorch's autocast would have them."""
    if not (name := autocast_dtype(arrays[0])):
        return arrays
    torch = sys.modules["torch"]
    eligible, dtype = (torch.float16, torch.bfloat16, torch.float32), getattr(torch, name)
    return tuple(
        [x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in eligible else x for x in arrays]
    )


def refuse_second_order(name: str, gradient: Any) -> None:
    """For a backward whose steps PyTorch would record as constants, and say nothing."""
    torch = sys.modules.get("torch")
    is_tensor = torch and isinstance(gradient, torch.Tensor)
    if torch and is_tensor and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise UnsupportedError(f"{name}: its backward has no derivative (create_graph=True)")
