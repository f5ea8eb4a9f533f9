"""Replaces the forward of one instance, in a way that copies, pickles and compiles."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, MethodType
from typing import Any

from torch import nn

# Pickled models hold these attribute names, and the class below.
_PATCH = "_ridgeline_patch"
_REPLICATE = "_replicate_for_data_parallel"


class Patch:
    """Stands as `module.forward`. A bound method would do, but pickle looks those up by name."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module = module
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.function, self.module))

    @property
    def __code__(self) -> CodeType:
        return self.function.__code__

    def replicate(self) -> nn.Module:
        """A DataParallel replica copies the attributes, and would run on the original's weights."""
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        install(replica, self.function)
        return replica


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_PATCH)


def has_foreign_forward(module: nn.Module) -> bool:
    """A wrapper that was removed may leave the original, or our patch, on the instance."""
    forward = module.forward
    is_original = getattr(forward, "__func__", None) is type(module).forward
    return not (is_original or isinstance(forward, Patch) or patch_of(module))


def install(module: nn.Module, function: Callable[..., Any]) -> None:
    patch = Patch(module, function)
    vars(module).update({"forward": patch, _PATCH: patch, _REPLICATE: patch.replicate})


def remove(module: nn.Module) -> None:
    if not (patch := patch_of(module)):
        return
    # Another library may have wrapped the patch since, and still calls it.
    patch.function = type(module).forward
    del vars(module)[_PATCH], vars(module)[_REPLICATE]
    if vars(module).get("forward") is patch:
        del vars(module)["forward"]


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Runs the original forwards inside, with no trace of the patches."""
    patched = [
        (module, patch.function) for module in model.modules() if (patch := patch_of(module))
    ]
    for module, _ in patched:
        remove(module)
    try:
        yield
    finally:
        for module, function in patched:
            install(module, function)
