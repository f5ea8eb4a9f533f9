"""CuPy's array functions, where they differ from NumPy's."""

from importlib import import_module
from typing import Any

from .of_numpy import Library, is_array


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
