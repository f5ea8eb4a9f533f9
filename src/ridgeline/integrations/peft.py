"""What PEFT's LoRA layers compute. PEFT is never imported here."""

from typing import Any

from torch import nn

from ..blocks import Adapter
from .calls import is_bare

FORWARDS = ("peft.tuners.lora.layer.Linear.forward", "peft.tuners.lora.bnb.Linear4bit.forward")
# All that those name. One that names more may have an option that `active_in` does not know.
NAMES = frozenset(
    """VARIANT_KWARG_KEYS _cast_input_dtype _check_forward_args _mixed_batch_forward active_adapters
    base_layer clone disable_adapters dtype forward is_autocast_enabled keys lora_A lora_B
    lora_dropout lora_variant merged pop scaling to torch unmerge weight""".split()  # noqa: SIM905
)


def is_theirs(module: nn.Module) -> bool:
    """Whether it is a layer of any of PEFT's methods."""
    return "base_layer" in module._modules and type(module).__module__.startswith("peft.")


def is_about_to_unmerge(module: Any) -> bool:
    """Its next call then rewrites the weight, and must not be cut short."""
    is_merged = is_theirs(module) and getattr(module, "merged", False)
    return bool(is_merged and getattr(module, "disable_adapters", False))


def _is_factor(module: Any) -> bool:
    return type(module) is nn.Linear and "weight" in module._parameters and is_bare(module)


def _chance(dropout: Any) -> float | None:
    if type(dropout) is nn.Dropout and not dropout.inplace and is_bare(dropout):
        return float(dropout.p) if dropout.training else 0.0
    return 0.0 if type(dropout) is nn.Identity and is_bare(dropout) else None


def active_in(layer: Any) -> list[tuple[Adapter, Any]] | str:
    """The adapters that a call adds to its base layer, each with its own bias; or why not those."""
    if layer.merged:
        return "its next call unmerges it" if layer.disable_adapters else []
    if layer.disable_adapters:
        return []
    parts, found = layer._modules, []
    for name in layer.active_adapters:
        if name not in parts["lora_A"]._modules:
            continue
        if name in layer.lora_variant:
            return f"it has PEFT's {type(layer.lora_variant[name]).__name__}"
        first, second = parts["lora_A"]._modules[name], parts["lora_B"]._modules[name]
        chance, scale = _chance(parts["lora_dropout"]._modules[name]), layer.scaling[name]
        is_usual = _is_factor(first) and _is_factor(second) and isinstance(scale, int | float)
        if chance is None or not is_usual or first._parameters["bias"] is not None:
            return "a part of its adapter is hooked or replaced"
        a, b = first._parameters["weight"], second._parameters["weight"]
        found.append((Adapter(a, b, float(scale), chance), second._parameters["bias"]))
    return found
