"""Replaces the forward of one instance, in a way that copies, pickles and compiles."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, MethodType
from typing import Any

from torch import nn

from .functions import modules_and_functions
from .guards import PATCH, has_original_forward, original, warn
from .recipe import Recipe, unknown_code
from .recipes import recipe_for
from .repositories import Repository
from .wrappers import runs_only

# Pickled models hold this attribute name, and the class below.
_REPLICATE = "_replicate_for_data_parallel"
_REBOUND = "_runs_ridgeline_patch"  # on a function, and on any wrapper of it


class Patch:
    """Stands as `module.forward`. A bound method would do, but pickle looks those up by name."""

    __name__ = "forward"
    repository: Repository | None = None  # where a package's function came from

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module = module
        self.function = function
        self.replaced: Callable[..., Any] | None = type(module).forward

    def __getstate__(self) -> dict[str, Any]:
        """A package's module cannot be imported by name, so unpickling loads the package."""
        return {
            **vars(self),
            "function": None if self.repository else self.function,
            "replaced": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, replaced=type(state["module"]).forward)
        if self.repository:
            self.function = self.repository.load().forward
        elif (found := recipe_for(self.module)) and found[0].words:
            self._refit(*found)

    def _refit(self, recipe: Recipe, base: type[nn.Module]) -> None:
        """The pickle may come from a release of transformers whose layers take other arguments."""
        if type(self.function) is type(recipe.forward):
            self.function = recipe.forward
            self.replaced = None if unknown_code(recipe, base) else base.forward

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        memo[id(self)] = twin = Patch(self.module, self.function)
        twin.module, twin.repository = copy.deepcopy(self.module, memo), self.repository
        twin.replaced = self.replaced
        return twin

    def is_current(self) -> bool:
        """Whether the class still has the forward that ours was compared with."""
        return self.repository is not None or runs_only(type(self.module), self.replaced)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_current():
            return self.function(self.module, *args, **kwargs)
        warn(self.module, "its class has got another forward since kernelize")
        return original(self.module, *args, **kwargs)

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __signature__(self) -> inspect.Signature:
        """`Trainer` and `generate` read it to see what a model takes."""
        return inspect.signature(MethodType(type(self.module).forward, self.module))

    @property
    def __code__(self) -> CodeType:
        return type(self.module).forward.__code__

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate and `kernels` take each forward for a bound method, and bind this anew."""

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            patch = getattr(module, PATCH, None)
            function = patch.function if patch and patch.is_current() else original
            return function(module, *args, **kwargs)

        signature = inspect.signature(type(self.module).forward)
        vars(forward).update({"__signature__": signature, _REBOUND: True})
        return forward

    def replicate(self) -> nn.Module:
        """A DataParallel replica copies the attributes, and would run on the original's weights."""
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        install(replica, self.function, self.repository)
        return replica


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(PATCH)


def _is_rebound(module: nn.Module) -> bool:
    """Whether its forward is a wrapper of `Patch.__func__`, which finds whatever patch it has."""
    return getattr(module.forward, _REBOUND, False)


def has_foreign_forward(module: nn.Module) -> bool:
    """A wrapper that was removed may leave the original, or our patch, on the instance."""
    is_ours = isinstance(module.forward, Patch) or patch_of(module) or _is_rebound(module)
    return not (is_ours or has_original_forward(module))


def install(
    module: nn.Module, function: Callable[..., Any], repository: Repository | None = None
) -> None:
    """A patch that is already there stays, since another library may have wrapped it."""
    patch = patch_of(module)
    is_reached = not has_original_forward(module)
    if not patch or patch.module is not module:  # a replica starts with its original's
        patch, is_reached = Patch(module, function), is_reached and _is_rebound(module)
    if not is_reached:
        vars(module)["forward"] = patch
    vars(module).update({PATCH: patch, _REPLICATE: patch.replicate})
    patch.function, patch.repository = function, repository
    patch.replaced = type(module).forward


def remove(module: nn.Module) -> None:
    if not (patch := patch_of(module)):
        return
    if patch.module is module:  # a shallow copy holds its original's
        # Another library may have wrapped the patch since, and still calls it.
        patch.function, patch.repository = type(module).forward, None
    del vars(module)[PATCH], vars(module)[_REPLICATE]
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
