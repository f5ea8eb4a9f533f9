"""What is known of transformers' decoders, for running them on a batch of another shape."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.modules import module as every_module

from .transformers import is_theirs

_EXPERTS = "transformers.integrations.moe"
# Their own hooks: the first is idle unless an output is asked for, and the second sets a flag.
_BLIND_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def _home(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__"))


def is_output(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, OrderedDict) and is_theirs(kind.__module__)


def is_tokenwise(module: nn.Module) -> bool:
    """Rotary tables and experts cannot be recorded. Each of theirs takes the tokens one by one."""
    kind, forward = type(module), type(module).forward
    is_rotary = kind.__name__.endswith("RotaryEmbedding") and not module._modules
    return _home(_layers_of(forward)[-1]).startswith("transformers.models.") and (
        is_rotary or _home(forward) == _EXPERTS
    )


def _layers_of(function: Any) -> list[Any]:
    inner = getattr(function, "__wrapped__", None)
    return [function, *(_layers_of(inner) if inner else ())]


def has_only_their_decorators(forward: Any) -> bool:
    return all(_home(x).startswith(("transformers.", "kernels.")) for x in _layers_of(forward)[:-1])


def is_watched_closely(module: Any) -> bool:
    """Whether code that is neither transformers' nor Ridgeline's own would see a call of it."""
    state = vars(module)
    stand_in = getattr(state.get("forward"), "stand_in", None)
    if "forward" in state and getattr(stand_in, "names", None) is None:
        return True
    return is_hooked(module)


def is_hooked(module: Any, may_be_compiled: bool = False) -> bool:
    """Whether a call of it runs more than its `forward` and transformers' own code."""
    state = vars(module)
    for hook in state["_forward_hooks"].values():
        if not (is_theirs(_home(hook)) and hook.__name__ in _BLIND_HOOKS):
            return True
    call = type(module).__call__
    return bool(
        state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or (module._compiled_call_impl and not may_be_compiled)
        or not (call is nn.Module.__call__ or is_theirs(_home(call)))
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def returns_only_the_last_state(model: Any, given: dict[str, Any]) -> bool:
    """No cache and no layer's own outputs, whether the call or the config asks for them."""
    config = getattr(model, "config", None)
    drops_cache = getattr(model, "gradient_checkpointing", False) and model.training
    for name in (*_OUTPUTS, *["use_cache"] * (not drops_cache)):
        if getattr(config, name, False) if given.get(name) is None else given[name]:
            return False
    return True


def has_known_masks(model: Any) -> bool:
    config = getattr(model, "config", None)
    return getattr(config, "_attn_implementation", None) in ("sdpa", "eager")
