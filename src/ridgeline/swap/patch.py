"""Replaces the forward of one instance, in a way that copies, pickles, compiles and is freed."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, MethodType, SimpleNamespace
from typing import Any, NoReturn

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..arrays.opaque import constant, is_exporting
from ..errors import UnsupportedError
from ..integrations.generation import can_generate
from ..system import torch_private
from . import pickling
from .access import PATCH, has_original_forward
from .forwards import BuiltIn, Packaged, StandIn, warn_of
from .functions import modules_and_functions
from .generating import Generate
from .wrappers import innermost, rewrapped

# A module keeps its own (swapped, reason), so the report follows copies and pickles.
OUTCOME = "_ridgeline_outcome"
FOREIGN = "something else has replaced its forward; call kernelize before that"

# Python and PyTorch look these up on the instance, and each gets the patch's method of that name.
_METHODS = {
    "_replicate_for_data_parallel": "replicate",
    "__reduce_ex__": "reduce_module",
    "__prepare_scriptable__": "refuse_scripting",
}
_REMAP = "set_use_kernels"  # of transformers' models
_REBOUND = "_runs_ridgeline_patch"  # on a function, and on any wrapper of it
_EXPORTED = SimpleNamespace()
_BY_NAME: weakref.WeakValueDictionary[str, "Patch"] = weakref.WeakValueDictionary()


class Patch:
    """Stands as `module.forward`, which it must not keep alive.

    It holds the module's attributes, and the module itself only weakly. When the module goes, the
    patch leaves those attributes. They are then freed, unless someone has kept this forward.
    """

    __name__ = "forward"
    is_passed_over = False  # by the module's calls, so that it only brings `generate`

    def __init__(self, module: nn.Module, stand_in: StandIn | None) -> None:
        self._kind, self._attributes = type(module), vars(module)
        self._module: Callable[[], Any] = weakref.ref(module, partial(_leave, vars(module)))
        self._name = f"module_{id(self)}"
        _BY_NAME[self._name] = self
        self.take(stand_in)

    def take(self, stand_in: StandIn | None) -> None:
        """With None it runs the original, for a wrapper that another library has put around it."""
        module = self.module
        self.stand_in, self._kind, self._replaced = stand_in, type(module), type(module).forward
        self._function = stand_in
        if isinstance(stand_in, BuiltIn):
            stand_in.modules[id(module)] = module
            self._function = rewrapped(self._replaced, stand_in)  # type: ignore[assignment]

    @property
    def module(self) -> nn.Module:
        module: nn.Module | None = self._module()
        if module is None:
            self._module = partial(_same, module := self.twin())
        return module

    def twin(self) -> nn.Module:
        """Another object with the very same attributes."""
        module = self._kind.__new__(self._kind)
        object.__setattr__(module, "__dict__", self._attributes)
        return module

    def names_for(self, module: nn.Module) -> tuple[str, ...] | None:
        is_current = self._module() is module and type(module).forward is self._replaced
        return self.stand_in.names if self.stand_in and is_current else None

    def function_for(self, module: nn.Module) -> Callable[..., Any]:
        forward = type(module).forward
        if forward is not self._replaced and self.stand_in:
            if not self._is_only_rewrapped(forward):
                warn_of(module, "its class has got another forward since kernelize")
                return forward
            self.take(self.stand_in)
        return self._function or forward

    def _is_only_rewrapped(self, forward: Any) -> bool:
        """transformers decorates the forward of each subclass, such as the one that FSDP2 makes."""
        is_kept = self._kind.forward is self._replaced
        return is_kept and innermost(forward) is innermost(self._replaced)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and is_exporting():
            module = getattr(_EXPORTED, _export(self._name))
            return type(module).forward(module, *args, **kwargs)
        module = self.module
        return self.function_for(module)(module, *args, **kwargs)

    # It passes for a bound method.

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
        """Accelerate and `kernels` bind this anew."""

        def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            patch = getattr(module, PATCH, None)
            function = patch.function_for(module) if patch else type(module).forward
            return function(module, *args, **kwargs)

        signature = inspect.signature(type(self.module).forward)
        vars(forward).update({"__signature__": signature, _REBOUND: True})
        return forward

    def remap(self, use_kernels: Any, kernel_config: Any = None, *args: Any, **more: Any) -> None:
        """With `kernels` in use, `train` and `eval` have it set marked layers' forwards anew."""
        model: Any = self.module
        is_repeated = model.use_kernels and kernel_config is None
        states = [vars(x) for _, x in modules_and_functions(model) if is_repeated]
        names = "forward", "_old_forward"  # the latter under one of Accelerate's hooks
        ours = [(x, at, x[at]) for x in states for at in names if isinstance(x.get(at), Patch)]
        try:
            getattr(type(model), _REMAP)(model, use_kernels, kernel_config, *args, **more)
        finally:
            for state, name, forward in ours:
                state[name] = forward

    # Each copy of the module gets a patch of its own.

    def replicate(self) -> nn.Module:
        module = self.module
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        install_aside(replica) if self.is_passed_over else install(replica, self.stand_in)
        return replica

    def reduce_module(self, protocol: int) -> Any:
        module = self.module
        if isinstance(reduced := type(module).__reduce_ex__(module, protocol), str):
            return reduced
        padded: list[Any] = [*reduced, *[None] * (3 - len(reduced))]
        make, arguments, state, *rest = padded
        if isinstance(state, dict):
            _leave(state := dict(state))
        return *pickling.reduced("layer", self._settings(), make, arguments), state, *rest

    def __reduce__(self) -> Any:
        return pickling.reduced("forward", self._settings(), self.module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only pickles of format 1 hold a patch's state."""
        pickling.compat(".format_1").revive(self, state)

    def _settings(self) -> dict[str, Any]:
        stand_in = self.stand_in
        if isinstance(stand_in, BuiltIn):
            return {"recipes": stand_in.names, "group": stand_in.token}
        return (
            {"package": pickling.Shared(stand_in)} if stand_in else {"passed": self.is_passed_over}
        )

    def refuse_scripting(self) -> NoReturn:
        name = type(self.module).__name__
        raise UnsupportedError(
            f"torch.jit.script cannot read a kernelized {name}: call rl.restore(model)"
        )


@constant
def _export(name: str) -> str:
    """A strict export names each module by a path of attributes, which a weak reference is not."""
    patch = _BY_NAME[name]
    weakref.finalize(patch.module, vars(_EXPORTED).pop, name, None)
    setattr(_EXPORTED, name, patch.twin())
    return name


def _same(module: nn.Module) -> nn.Module:
    return module


def _leave(
    attributes: dict[str, Any],
    _: object = None,
    ours: Any = (PATCH, _REMAP, *_METHODS),
    kinds: Any = (("forward", Patch), ("generate", Generate)),
) -> None:
    """It reads no global, since at exit those may be gone before the module."""
    for name in ours:
        attributes.pop(name, None)
    for name, kind in kinds:
        if isinstance(attributes.get(name), kind):
            del attributes[name]


def stand_in_from(settings: dict[str, Any], kind: type[nn.Module]) -> StandIn | None:
    """What `Patch._settings` describes, for a layer of that class as it is now."""
    if torch_private.missing():
        return None
    if package := settings.get("package"):
        if isinstance(package, pickling.Shared):
            return package.stand_in
        return Packaged(kind.forward, package, package.load().forward)
    if "recipes" in settings:
        return BuiltIn.like(settings["group"], innermost(kind.forward), settings["recipes"])
    return None


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(PATCH)


def _is_rebound(module: nn.Module) -> bool:
    """Whether its forward is a wrapper of `Patch.__func__`, which finds whatever patch it has."""
    return getattr(module.forward, _REBOUND, False)


def has_foreign_forward(module: nn.Module) -> bool:
    """A wrapper that was removed may leave the original, or our patch, on the instance."""
    is_inside = (patch := patch_of(module)) and not patch.is_passed_over
    is_ours = isinstance(module.forward, Patch) or is_inside or _is_rebound(module)
    return not (is_ours or has_original_forward(module))


def is_wrapped(module: nn.Module) -> bool:
    return not (isinstance(module.forward, Patch) or has_original_forward(module))


def install(module: nn.Module, stand_in: StandIn | None) -> None:
    """A patch that is already there stays, since another library may have wrapped it."""
    patch = patch_of(module)
    is_reached = "forward" in vars(module) and not has_original_forward(module)
    if patch and patch.module is module:
        patch.take(stand_in)
    else:  # a replica starts with its original's
        patch, is_reached = Patch(module, stand_in), is_reached and _is_rebound(module)
    patch.is_passed_over = False
    attach(patch)
    if not is_reached:
        vars(module)["forward"] = patch


def install_aside(module: nn.Module) -> None:
    """A patch that leaves the forward as it is."""
    attach(patch := Patch(module, None))
    patch.is_passed_over = True


def attach(patch: Patch) -> None:
    methods = {name: getattr(patch, method) for name, method in _METHODS.items()}
    (state := vars(patch.module)).update(methods | {PATCH: patch})
    if hasattr(type(patch.module), _REMAP):
        state[_REMAP] = patch.remap
    if can_generate(patch.module) and isinstance(state.get("generate"), Generate | None):
        state["generate"] = Generate(patch)


def remove(module: nn.Module) -> None:
    if (patch := patch_of(module)) and patch.module is module:
        patch.take(None)
    _leave(vars(module))


@contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Runs the original forwards inside, with no trace of the patches."""
    patched = [
        (module, patch.stand_in, patch.is_passed_over)
        for _, module in modules_and_functions(model)
        if (patch := patch_of(module))
    ]
    for module, *_ in patched:
        remove(module)
    try:
        yield
    finally:
        for module, stand_in, is_passed_over in patched:
            install_aside(module) if is_passed_over else install(module, stand_in)
