"""transformers' interface for routed experts.

A decorator has the layer's forward look up a function by a name in the config, which may be the
class's own loop. transformers' other functions read the layer's weights and call its `_apply_gate`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ..system.modules import imported

HOME = "transformers.integrations.moe"
WEIGHTS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
# The rest are kernels that a user has asked for by name.
_GENERIC = ("batched_mm_experts_forward", "grouped_mm_experts_forward", "auto_experts_forward")
# Each model has its own copy of the loop. With any other name, it may do something more.
_LOOP_NAMES = {
    *WEIGHTS,
    *"""F _apply_gate act_fn chunk device dtype float float32 functional greater index_add_ item
    linear nn no_grad nonzero num_experts numel one_hot permute squeeze sum to torch where
    zeros_like""".split(),  # noqa: SIM905
}


def is_dispatcher(forward: Any) -> bool:
    """Whether it is the decorator's. What that wraps runs only if the config names it."""
    is_theirs = getattr(forward, "__globals__", {}).get("__name__") == HOME
    return is_theirs and hasattr(forward, "__wrapped__")


def is_look_up(function: Any) -> bool:
    interface = getattr(imported(HOME), "ExpertsInterface", None)
    return function is not None and function is getattr(interface, "get_interface", None)


def stand_in_for(module: Any, chosen: Any, loop: Any) -> Callable[..., Any] | None:
    """A function that takes any dtype and computes what `chosen` does, if that is a plain mixture.

    It is the class's loop where that will do, since the config may name the loop later.
    """
    code = getattr(loop, "__code__", None)
    names = {*code.co_names} if code and not code.co_freevars else set()
    default = getattr(imported(HOME), "_default_apply_gate", None)
    has_gate = "_apply_gate" in names or getattr(module._apply_gate, "__func__", 0) is default
    is_plain = names and names <= _LOOP_NAMES and has_gate
    generic = [getattr(imported(HOME), name, None) for name in _GENERIC]
    is_generic = chosen in generic and chosen.__globals__["__name__"] == HOME
    if is_plain and (is_generic or chosen is loop):
        return loop  # type: ignore[no-any-return]
    return generic[0] if is_generic else None


def gate_and_layout(module: Any, halves: Any) -> tuple[Any, ...]:
    """All that the generic functions ask of a layer, but for its weights. It is to be recorded."""
    is_gated = module.has_gate and not getattr(module, "has_post_expert_norm", False)
    return module._apply_gate(halves), is_gated, module.has_bias, module.is_transposed


def computes_on_each_read(module: nn.Module) -> bool:
    """Such a weight may draw numbers or change its state. PEFT and bitsandbytes cache theirs."""
    return "parametrizations" in module._modules and not parametrize._cache_enabled


def with_weights(module: nn.Module, weights: Sequence[Any]) -> nn.Module:
    """Another object, which has these in place of `WEIGHTS`."""
    twin: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    given = dict(zip(WEIGHTS, weights, strict=False))
    vars(twin).update(vars(module) | given, num_experts=len(weights[0]))
    return twin
