"""Blocks that add a residual. The sum goes into the next norm, or into the last product."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...nn.autocast import widened_dtype
from ...ops import add_layer_norm
from ..guards import has_usual_kind, original, swapped_forward
from ..layers import joined_swiglu_mlp, swiglu_mlp, torch_layer_norm
from ..small_steps import is_small_step
from .norms import add_and_norm, can_add, norm_beside_input
from .parameters import NEW_CACHE, OLD_CACHE, Parameters, by_name


@dataclass(frozen=True)
class DecoderLayer:
    """The names of its members. Those after the attention and the MLP are norms or dropouts."""

    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    parameters: Parameters = ()
    checkpoints: bool = False  # or else the module's `__call__` does

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_replayed = self.checkpoints and module.gradient_checkpointing and module.training
        if not (is_replayed and torch.is_grad_enabled()):
            return self._run(module, *args, **kwargs)
        # The replay would write to a cache a second time.
        uncached = {"use_cache": False, OLD_CACHE: None, NEW_CACHE: None}
        kwargs = {name: uncached.get(name, value) for name, value in kwargs.items()}
        return module._gradient_checkpointing_func(partial(self._run, module, **kwargs), *args)

    def _run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (given := by_name(self.parameters, args, kwargs)) is None:
            return original(module, *args, **kwargs)
        x, residual = norm_beside_input(module.input_layernorm, given.pop("hidden_states"))
        x, _ = module.self_attn(hidden_states=x, **given)
        if self.after_attention:
            x = getattr(module, self.after_attention)(x)
        x, residual = add_and_norm(getattr(module, self.before_mlp), x, residual)
        if self.after_mlp:
            return residual + getattr(module, self.after_mlp)(module.mlp(x))
        forward = swapped_forward(module.mlp)
        if forward and (forward is swiglu_mlp or forward is joined_swiglu_mlp):
            return forward(module.mlp, x, residual)
        return residual + module.mlp(x)


def bert_output(module: Any, hidden_states: Tensor, input_tensor: Tensor) -> Any:
    if is_small_step(input_tensor, input_tensor.numel()):
        return original(module, hidden_states, input_tensor)
    x, norm = module.dropout(module.dense(hidden_states)), module.LayerNorm
    is_ours = swapped_forward(norm) is torch_layer_norm and has_usual_kind(norm.weight)
    if not (is_ours and norm.weight.ndim == 1 and can_add(x, input_tensor)):
        return norm(x + input_tensor)
    dtype = widened_dtype("layer_norm", x) or input_tensor.dtype
    return add_layer_norm(x, input_tensor, norm.weight, norm.bias, eps=norm.eps, out_dtype=dtype)[0]
