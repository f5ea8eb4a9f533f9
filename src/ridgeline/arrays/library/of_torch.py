"""PyTorch's array functions, where they differ from NumPy's."""

import math
from collections.abc import Sequence
from typing import Any

from .of_numpy import Library
from .torch_rules import has_values, is_dtensor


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
        return int(count) if has_values(count) else None

    def arange(self, count: int, example: Any) -> Any:
        if is_dtensor(example):  # which refuses to meet a plain tensor
            return example.new_ones(count, dtype=self.module.int64).cumsum(0) - 1
        return self.module.arange(count, device=example.device)

    def zeros(self, shape: Sequence[int], example: Any) -> Any:
        return example.new_zeros(shape, dtype=self.module.float32)

    def take(self, x: Any, rows: Any) -> Any:
        return x.index_select(0, rows)

    def put_rows(self, target: Any, index: Any, rows: Any) -> Any:
        if target is not None:
            return super().put_rows(target, index, rows)
        missing = self.module.full_like(rows, math.nan if rows.is_floating_point() else 0)
        return missing.index_copy(-2, index.long(), rows)

    def sum_rows(self, x: Any, index: Any, count: int) -> Any:
        return x.new_zeros(*x.shape[:-2], count, x.shape[-1]).index_add(-2, index, x)

    def argsort(self, keys: Any) -> Any:
        return keys.argsort(stable=True)

    def masked(self, x: Any, keeps: Any, rest: Any = 0) -> Any:
        return self.module.where(keeps.view(-1, *[1] * (x.ndim - 1)), x, rest)

    def scaled(self, x: Any, factor: Any, dtype: str) -> Any:
        out = x.new_empty(x.shape, dtype=getattr(self.module, dtype))
        return self.module.mul(x, factor, out=out)

    def addmm(self, a: Any, b: Any, added: Any, out: Any, dtype: str) -> Any:
        widening = {} if a.dtype == out.dtype else {"out_dtype": out.dtype}
        start, beta = (out, 0) if added is None else (added, 1)
        return self.module.addmm(start, a, b, **widening, beta=beta, out=out)

    def attention(self, q: Any, k: Any, v: Any, sees: Any, scale: float) -> Any:
        """The arrays are (batch, key heads, heads for each, tokens, width)."""
        out = self.module.nn.functional.scaled_dot_product_attention(
            q.flatten(1, 2), k[:, :, 0], v[:, :, 0], sees[:, 0], scale=scale, enable_gqa=True
        )
        return out.unflatten(1, q.shape[1:3])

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
        # PyTorch pads both sides alike.
        down, across = (after - before for before, after in padding)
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
