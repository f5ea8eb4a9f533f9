"""What a callee is: a tensor operation, a question with no effect, code to follow, or opaque."""

import inspect
import logging
import operator
import sys
import warnings
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .graph import Node, Role
from .steps import forward_of

METADATA = frozenset(
    """device dim dtype element_size is_contiguous is_cpu is_cuda is_floating_point is_meta
    is_nested itemsize layout ndim ndimension nelement numel requires_grad shape size stride
    """.split()  # noqa: SIM905
)
# Methods of tensors that have an effect, though their names do not end in an underscore.
_EFFECTS = frozenset(
    """backward record_stream register_hook register_post_accumulate_grad_hook retain_grad
    """.split()  # noqa: SIM905
)
_NO_TENSORS = ("multi_head_attention_forward", "numpy", "tolist", "type", "unique")
READING_METHODS = frozenset(("count", "get", "index", "items", "keys", "numel", "values"))
COPIES = "_kernel_funcs"  # of its marked functions, in a layer; `kernels` uses this name too
PRODUCTS = ("linear", "addmm", "matmul")
LASTING = (getattr, hasattr, type, isinstance, callable, operator.is_)  # ask not for its items
CONTAINERS = (tuple, list, dict, set, frozenset)
# Their answers depend on the call, and not on the module.
QUESTIONS = (
    torch.is_grad_enabled,
    torch.is_autocast_enabled,
    torch.is_inference_mode_enabled,
    torch.compiler.is_compiling,
    torch.compiler.is_exporting,
    torch.jit.is_scripting,  # type: ignore[attr-defined]
    torch.jit.is_tracing,  # type: ignore[attr-defined]
)
_CALCULATIONS = (torch.finfo, torch.iinfo, torch.promote_types, torch.Size, nn.CrossEntropyLoss)
_OPERATION_HOMES = ("torch.nn.functional", "torch.functional", "torch._jit_internal")
UNFOLLOWED = {"torch", "numpy", __name__.partition(".")[0], *sys.stdlib_module_names}


def is_named(value: Any) -> bool:
    """Whether it is the same object for every instance, so that a guard can hold it."""
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, ModuleType)
    return isinstance(value, ModuleType | FunctionType | type)


def home_of(function: Any) -> str:
    """The module that holds its code. `functools.wraps` copies `__module__`, but no globals."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    return str(getattr(function, "__module__", None))


def is_followed(function: Any) -> bool:
    """The code of models is. That of libraries is called as it is."""
    package = home_of(function).partition(".")[0]
    return isinstance(function, FunctionType) and package not in UNFOLLOWED


def function_in(module: nn.Module) -> Any:
    """The function that `kernels` has made a module of, if it is one."""
    forward = forward_of(module)
    if not home_of(forward).startswith("kernels."):
        return None
    return inspect.getclosurevars(forward).nonlocals.get("func")


def is_message(callee: Node) -> bool:
    """Logging and warning change nothing that a forward reads."""
    owner = getattr(callee.args[0], "value", None) if callee.target is getattr else None
    return (
        isinstance(owner, logging.Logger) or callee.value is warnings.warn or callee.value is print
    )


def is_calculation(function: Any) -> bool:
    return home_of(function) == "math" or any(function is known for known in _CALCULATIONS)


def role_of_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Role:
    home = home_of(function)
    is_built_in = isinstance(function, BuiltinFunctionType) and home.partition(".")[0] == "torch"
    # Among the built-ins are also setters of global state, which no tensor subclass may override.
    if home in _OPERATION_HOMES or (is_built_in and _is_operation(function.__name__)):
        names = function.__code__.co_varnames if isinstance(function, FunctionType) else ()
        given = dict(zip(names, args, strict=False)) | kwargs
        writes = function.__name__.endswith("_") or given.get("inplace") or "out" in kwargs
        return Role.IN_PLACE if writes else Role.PURE
    return Role.OPAQUE


def _is_operation(name: str) -> bool:
    return not name.startswith(("_", "set_")) and hasattr(torch.ops.aten, name)


def _overloads(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    return [getattr(packet, x) for x in packet.overloads()] if hasattr(packet, "overloads") else []


def _is_tagged(name: str, tag: Any) -> bool:
    return any(tag in overload.tags for overload in _overloads(name))


def is_pointwise(name: str) -> bool:
    is_random = _is_tagged(name, torch.Tag.nondeterministic_seeded)
    return _is_tagged(name, torch.Tag.pointwise) and not is_random


def changes_metadata(method: str) -> bool:
    return method == "requires_grad_" or _is_tagged(method, torch.Tag.inplace_view)


def may_be_random(node: Node) -> bool:
    """A function that is written in Python has no tags to tell."""
    is_untagged = home_of(node.target) in _OPERATION_HOMES
    return is_untagged or _is_tagged(node.name, torch.Tag.nondeterministic_seeded)


def gives_one_tensor(node: Node) -> bool:
    """`chunk`, `max` and `item` are operations on tensors too."""
    schemas = [overload._schema for overload in _overloads(node.name)]
    return node.name not in _NO_TENSORS and all(
        [str(result.type) for result in schema.returns] == ["Tensor"]
        for schema in schemas
        if schema.arguments and str(schema.arguments[0].type) == "Tensor"
    )


def role_of_method(name: str) -> Role:
    method = getattr(Tensor, name, None)
    is_patched = isinstance(method, FunctionType) and home_of(method) != "torch._tensor"
    if method is None or is_patched or name in _EFFECTS:
        return Role.OPAQUE
    return Role.IN_PLACE if name.endswith("_") and not name.endswith("__") else Role.PURE
