"""The output of a language model, with logits that may be pending."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from transformers import modeling_outputs

from .lazy_logits import PendingLogits


class _Finishing:
    """A compiled graph can return `PendingLogits` but no lazy tensor, so a look at it makes one."""

    def _finish(self: Any) -> None:
        pending = self.__dict__.get("logits")
        if isinstance(pending, PendingLogits) and not torch.compiler.is_compiling():
            self.__dict__["logits"] = logits = pending.lazily()
            OrderedDict.__setitem__(self, "logits", logits)

    def __getattribute__(self, name: str) -> Any:
        if name in ("logits", "items", "values", "get", "copy"):
            _Finishing._finish(self)
        found = super().__getattribute__(name)
        return found.now() if isinstance(found, PendingLogits) else found


@dataclass
class CausalLMOutputWithPast(_Finishing, modeling_outputs.CausalLMOutputWithPast):
    pass


@dataclass
class CausalLMOutputWithCrossAttentions(
    _Finishing, modeling_outputs.CausalLMOutputWithCrossAttentions
):
    pass


@dataclass
class MaskedLMOutput(_Finishing, modeling_outputs.MaskedLMOutput):
    pass


_FINISHING = {
    kind.__name__: kind
    for kind in (CausalLMOutputWithPast, CausalLMOutputWithCrossAttentions, MaskedLMOutput)
}


def model_output(name: str, loss: Any, logits: Any, fields: dict[str, Any]) -> Any:
    if isinstance(logits, PendingLogits):
        if torch.compiler.is_compiling():
            return _FINISHING[name](loss=loss, logits=logits, **fields)
        logits = logits.lazily()
    return getattr(modeling_outputs, name)(loss=loss, logits=logits, **fields)
