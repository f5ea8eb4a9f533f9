"""Stands as the `generate` of a kernelized model."""

import inspect
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..generation import entry
from .access import PATCH, is_observed

GENERATE = "Generate"  # the name that `exclude` takes
STOCK_LOOP = "_ridgeline_stock_loop"  # on a model whose `generate` is excluded


class Generate:
    """Like the patch that it goes through, it passes for a bound method and holds no module."""

    __name__ = "generate"

    def __init__(self, patch: Any) -> None:
        self._patch = patch
        self.__doc__ = type(patch.module).generate.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.__self__
        if is_dynamo_compiling() or PATCH not in vars(model):
            return type(model).generate(model, *args, **kwargs)
        obstacle = "PyTorch is watching or tracing the operations" if is_observed() else None
        obstacle = "it is excluded" if STOCK_LOOP in vars(model) else obstacle
        return entry.generate(model, obstacle, args, kwargs)

    @property
    def __self__(self) -> Any:
        return self._patch.module

    @property
    def __func__(self) -> Any:
        return type(self.__self__).generate

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self.__self__))

    def __getattr__(self, name: str) -> Any:
        """A method has its function's attributes. `__wrapped__` is the one with gradients."""
        if name in ("__wrapped__", "__qualname__", "__code__"):
            return getattr(self.__func__, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__name__)
