"""The output of a language model, with logits that may be pending."""

from collections import OrderedDict
from typing import Any

import torch
from transformers import modeling_outputs
from transformers.utils.generic import ModelOutput

from .lazy_logits import PendingLogits


class _WithPendingLogits(ModelOutput):
    """A compiled graph can return `PendingLogits` but no lazy tensor, so a look at it makes one."""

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
            super().__setattr__(name, value)  # type: ignore[no-untyped-call]
        elif value is not None:
            OrderedDict.__setitem__(self, name, value)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)  # type: ignore[no-untyped-call]
        return self._finished() if isinstance(found, PendingLogits) else found

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        self._finish()
        return super().items()

    def values(self) -> Any:
        self._finish()
        return super().values()


class CausalLMOutputWithPast(_WithPendingLogits, modeling_outputs.CausalLMOutputWithPast):
    pass


class CausalLMOutputWithCrossAttentions(
    _WithPendingLogits, modeling_outputs.CausalLMOutputWithCrossAttentions
):
    pass


class MaskedLMOutput(_WithPendingLogits, modeling_outputs.MaskedLMOutput):
    pass


_WITH_PENDING_LOGITS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (CausalLMOutputWithPast, CausalLMOutputWithCrossAttentions, MaskedLMOutput)
}


def model_output(name: str, loss: Any, logits: Any, fields: dict[str, Any]) -> Any:
    if isinstance(logits, PendingLogits):
        if torch.compiler.is_compiling():
            return _WITH_PENDING_LOGITS[name](loss=loss, logits=logits, **fields)
        logits = logits.lazily()
    return getattr(modeling_outputs, name)(loss=loss, logits=logits, **fields)
