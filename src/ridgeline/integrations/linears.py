"""Reads the record of a linear layer from a module: PyTorch's own, or a library's."""

from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from ..arrays.opaque import constant
from ..blocks import Adapter, Linear
from . import bitsandbytes, peft
from .calls import is_bare

_PLAIN, _TRANSPOSED, _ADAPTED, _FOUR_BITS = "plain", "transposed", "adapted", "four bits"
_KINDS = {
    "torch.nn.modules.linear.Linear.forward": _PLAIN,
    "transformers.pytorch_utils.Conv1D.forward": _TRANSPOSED,
    bitsandbytes.FORWARD: _FOUR_BITS,
    **dict.fromkeys(peft.FORWARDS, _ADAPTED),
}
_ORDINARY = (Tensor, nn.Parameter)
# On a projection, from `kernelize`: whether it runs in float8, and what the report says of that.
FLOAT8 = "_ridgeline_float8"


@lru_cache(1024)
def _kind_of_code(forward: Any) -> str | None:
    """By where the code was written, which `functools.wraps` does not copy."""
    if not hasattr(forward, "__globals__"):
        return None
    code = forward.__code__
    kind = _KINDS.get(f"{forward.__globals__.get('__name__')}.{code.co_qualname}")
    return None if kind == _ADAPTED and not peft.NAMES.issuperset(code.co_names) else kind


@constant
def _kind_of(layer: type[nn.Module]) -> str | None:
    return _kind_of_code(getattr(layer, "forward", None))  # TorchScript has none


def _base(module: Any) -> Linear | str:
    kind, held = _kind_of(type(module)), module._parameters
    if not is_bare(module):
        return "it is hooked, wrapped or excluded"
    if kind in (None, _ADAPTED):
        return f"it is a {type(module).__module__}.{type(module).__name__}"
    if "weight" not in held or "bias" not in held:
        return "its weight is computed"
    if kind == _FOUR_BITS:
        return bitsandbytes.four_bit_layer(module)
    weight, bias = held["weight"], held["bias"]
    if type(weight) not in _ORDINARY or not (bias is None or type(bias) in _ORDINARY):
        return f"its weight is a {type(weight).__name__}"
    is_float8 = FLOAT8 in module.__dict__ and module.__dict__[FLOAT8][0]
    return Linear(weight.T if kind == _TRANSPOSED else weight, bias, is_float8=is_float8)


def _read(module: Any) -> tuple[Linear, list[tuple[Adapter, Any]]] | str:
    """The base layer, and the adapters with their biases; or why the record cannot express it."""
    is_adapted = _kind_of(type(module)) == _ADAPTED and is_bare(module)
    base = _base(module._modules["base_layer"] if is_adapted else module)
    active = peft.active_in(module) if is_adapted else []
    if isinstance(active, str):
        return active
    for adapter, _ in active:
        if type(adapter.a) not in _ORDINARY or type(adapter.b) not in _ORDINARY:
            return f"its adapter is a {type(adapter.a).__name__}"
    return base if isinstance(base, str) else (base, active)


def is_wrapper(module: nn.Module) -> bool:
    """Whether it adds adapters, a format or a choice of precision to a linear layer."""
    return _kind_of(type(module)) in (_ADAPTED, _FOUR_BITS) or FLOAT8 in module.__dict__


def base_of(module: Any) -> nn.Module | None:
    """The plain linear layer that it is, or that it adds adapters to."""
    base = module._modules["base_layer"] if _kind_of(type(module)) == _ADAPTED else module
    is_plain = _kind_of(type(base)) in (_PLAIN, _TRANSPOSED)
    return base if is_plain and base._parameters.get("weight") is not None else None


def matrix_of(base: Any) -> Tensor:
    """(outputs, inputs), for what `base_of` gives."""
    weight: Tensor = base.weight
    return weight.T if _kind_of(type(base)) == _TRANSPOSED else weight


def obstacle_to_record(module: nn.Module) -> str | None:
    """Why `linear_of` gives None for it."""
    return found if isinstance(found := _read(module), str) else None


def linear_of(module: nn.Module) -> Linear | None:
    """What a call of a module computes, as things stand now.

    Args:
        module: Any module.

    Returns:
        Its record, with the adapters that are active and not merged. It holds the module's own
        tensors, but for a bias to which an adapter adds its own. None if the module is no linear
        layer, is hooked or excluded, or does something that the record does not express.
    """
    if isinstance(found := _read(module), str):
        return None
    base, active = found
    if _kind_of(type(module)) != _ADAPTED:
        return base
    weight, bias, format, scales = base[:4]
    for adapter, own in active:
        if own is not None:
            dtype = getattr(format, "dtype", (weight if bias is None else bias).dtype)
            bias = (own * adapter.scale + (0 if bias is None else bias)).to(dtype)
    adapters = tuple([adapter for adapter, _ in active])
    is_merged = bool(module.merged)
    is_float8, is_idle = base.is_float8 and is_merged, len(active) == 0 and not is_merged
    return Linear(weight, bias, format, scales, adapters, is_float8, is_idle)
