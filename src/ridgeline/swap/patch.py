"""Replaces the forward of one instance, in a way that copies, pickles and compiles."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, MethodType
from typing import Any

from torch import nn

from .functions import modules_and_functions
from .repositories import Repository

# Pickled models hold these attribute names, and the class below.
_PATCH = "_ridgeline_patch"
_REPLICATE = "_replicate_for_data_parallel"


class Patch:
    """Stands as `module.forward`. A bound method would do, but pickle looks those up by name."""

    __name__ = "forward"
    repository: Repository | None = None  # where a package's function came from

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module = module
        self.function = function

    def __getstate__(self) -> dict[str, Any]:
        """A package's module cannot be imported by name, so unpickling loads the package."""
        return {**vars(self), "function": None if self.repository else self.function}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.repository:
            self.function = self.repository.load().forward

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        memo[id(self)] = twin = Patch(self.module, self.function)
        twin.module, twin.repository = copy.deepcopy(self.module, memo), self.repository
        return twin

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.function, self.module))

    @property
    def __code__(self) -> CodeType:
        return self.function.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """`kernels.use_kernelized_func` takes each forward for a bound method."""
        return self.function

    def replicate(self) -> nn.Module:
        """A DataParallel replica copies the attributes, and would run on the original's weights."""
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        install(replica, self.function, self.repository)
        return replica


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(_PATCH)


def has_foreign_forward(module: nn.Module) -> bool:
    """A wrapper that was removed may leave the original, or our patch, on the instance."""
    forward = module.forward
    is_original = getattr(forward, "__func__", None) is type(module).forward
    return not (is_original or isinstance(forward, Patch) or patch_of(module))


def install(
    module: nn.Module, function: Callable[..., Any], repository: Repository | None = None
) -> None:
    """A patch that is already there stays, since another library may have wrapped it."""
    patch = patch_of(module)
    if not patch or patch.module is not module:  # a replica starts with its original's
        patch = Patch(module, function)
        vars(module).update({"forward": patch, _PATCH: patch, _REPLICATE: patch.replicate})
    patch.function, patch.repository = function, repository


def remove(module: nn.Module) -> None:
    if not (patch := patch_of(module)):
        return
    # Another library may have wrapped the patch since, and still calls it.
    patch.function, patch.repository = type(module).forward, None
    del vars(module)[_PATCH], vars(module)[_REPLICATE]
    if vars(module).get("forward") is patch:
        del vars(module)["forward"]


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Runs the original forwards inside, with no trace of the patches."""
    patched = [
        (module, patch.function, patch.repository)
        for _, module in modules_and_functions(model)
        if (patch := patch_of(module))
    ]
    for module, _, _ in patched:
        remove(module)
    try:
        yield
    finally:
        for module, function, repository in patched:
            install(module, function, repository)
