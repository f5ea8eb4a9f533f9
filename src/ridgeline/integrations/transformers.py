"""What is particular to transformers: its outputs, masks and marks. It is never imported here."""

import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ..blocks import PendingLogits
from ..system.modules import imported

MASKING = "transformers.masking_utils"
_MAKERS = {
    "create_causal_mask": (True, False),
    "create_sliding_window_causal_mask": (True, True),
    "create_bidirectional_mask": (False, False),
    "create_bidirectional_sliding_window_mask": (False, True),
    "create_masks_for_generate": (False, False),  # one of those for each kind of layer
}
_DECORATED_CLASS = re.compile(
    r'^@use_kernel_forward_from_hub\("(\w+)"\)\n(?:@.*\n)*class (\w+)', re.MULTILINE
)


def is_theirs(module_name: str) -> bool:
    return module_name.startswith("transformers.")


@cache
def marks_in_source(module_name: str) -> dict[str, str]:
    """By class. transformers applies its marks only beside one release of `kernels`."""
    try:
        source = inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return {}
    return {kind: name for name, kind in _DECORATED_CLASS.findall(source)}


def mask_makers() -> dict[Any, tuple[bool, bool]]:
    """Each with whether it is causal, and has a window. One that has been patched is left out."""
    masking = imported(MASKING)
    found = {getattr(masking, name, None): kind for name, kind in _MAKERS.items()}
    return {x: kind for x, kind in found.items() if is_defined_in(x, MASKING)}


def pure_callees() -> list[Any]:
    """They are handed a model or its config, and only read it."""
    cache_type = getattr(imported("transformers.cache_utils"), "DynamicCache", None)
    model_type = getattr(imported("transformers.modeling_utils"), "PreTrainedModel", None)
    warner = getattr(model_type, "warn_if_padding_and_no_attention_mask", None)
    recurrent = getattr(imported(MASKING), "create_recurrent_attention_mask", None)
    return [*mask_makers(), *filter(None, [cache_type, warner, recurrent])]


def is_defined_in(function: Any, module_name: str) -> bool:
    """Under transformers' own decorators, if it has any."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home == module_name or (is_theirs(home) and is_defined_in(inner, module_name))


@cache
def plain_mask_test() -> Callable[[Any, Any], bool]:
    """Asks of a config and a cache whether a maker's own rule is all that there is to its mask."""
    masking, dynamic = imported(MASKING), imported("transformers.cache_utils").DynamicCache
    builders = {"sdpa": masking.sdpa_mask, "eager": masking.eager_mask}

    def is_plain(config: Any, cache: Any) -> bool:
        name = config._attn_implementation
        if name not in builders or not getattr(config, "is_causal", True):
            return False
        if masking.ALL_MASK_ATTENTION_FUNCTIONS[name] is not builders[name]:
            return False
        return cache is None or (type(cache) is dynamic and cache.get_seq_length() == 0)

    return is_plain


@cache
def output_with_pending_logits(kind: Any) -> Callable[..., Any] | None:
    """What makes a `kind` whose `logits` may be `PendingLogits`, if it is a `ModelOutput`."""
    base = getattr(imported("transformers.utils.generic"), "ModelOutput", None)
    if not (base and issubclass(kind, base)):
        return None
    pending = type(kind.__name__, (_with_pending_logits(base), kind), {"__module__": __name__})

    def make(*args: Any, **fields: Any) -> Any:
        return (pending if isinstance(fields["logits"], PendingLogits) else kind)(*args, **fields)

    return make


@cache
def _with_pending_logits(base: Any) -> type:
    class WithPendingLogits(base):  # type: ignore[misc]
        """A compiled graph can return `PendingLogits` but no lazy tensor, so a look makes one."""

        def _finished(self) -> Any:
            logits = super().get("logits")
            if not isinstance(logits, PendingLogits):
                return logits
            made = logits.now() if torch.compiler.is_compiling() else logits.lazily()
            OrderedDict.__setitem__(self, "logits", made)
            return made

        def _finish(self) -> None:
            if not torch.compiler.is_compiling():
                self._finished()

        # The base class keeps each value as an item and as an attribute. Here only the item counts.
        logits = property(_finished, lambda self, value: None)

        def __setattr__(self, name: str, value: Any) -> None:
            if name != "logits":
                super().__setattr__(name, value)
            elif value is not None:
                OrderedDict.__setitem__(self, name, value)

        def __getitem__(self, key: Any) -> Any:
            found = super().__getitem__(key)
            return self._finished() if isinstance(found, PendingLogits) else found

        def __reduce__(self) -> Any:
            return type(self).__bases__[1](**self).__reduce__()

        def get(self, key: Any, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

        def items(self) -> Any:
            self._finish()
            return super().items()

        def values(self) -> Any:
            self._finish()
            return super().values()

    return WithPendingLogits
