"""Attention, for the sake of its rotary embedding. The attention itself stays the model's own."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...arrays.library import autocast_dtype
from ...ops.rows.rotary import rotate_halves
from ..guards import has_kernel, original, swapped_forward, warn


@dataclass(frozen=True)
class Attention:
    """How a family's attention differs from Llama's."""

    home: str = ""  # the module that defines it
    is_joined: bool = False  # one projection gives the queries, keys and values
    # What q_norm and k_norm get: (token, head, width), (head, token, width), or whole tokens.
    norms: Literal["heads", "transposed", "tokens"] | None = None
    keeps_dtype: bool = False  # or else the tables' dtype promotes that of the result
    has_partial_tables: bool = False
    # Further arguments of the attention function, and the attributes that hold them.
    settings: tuple[tuple[str, str], ...] = ()
    config_settings: tuple[str, ...] = ()

    def _projected(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.is_joined:
            query, key, value = module.q_proj(x), module.k_proj(x), module.v_proj(x)
            return query, key, value
        heads = module.config.num_attention_heads, *[module.num_key_value_heads] * 2
        query, key, value = module.qkv_proj(x).split([n * module.head_dim for n in heads], -1)
        return query, key, value

    def _heads(self, x: Tensor, norm: Any, shape: tuple[int, ...]) -> Any:
        """As (batch, token, head, width), which is how they lie in memory."""
        if self.norms == "tokens":
            return norm(x).view(shape)
        if self.norms == "heads" or swapped_forward(norm):
            return norm(x.view(shape))
        return norm(x.view(shape).transpose(1, 2)).transpose(1, 2)

    def _rotated(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, cached: bool) -> Any:
        dtype: Any = None
        if not (self.keeps_dtype or cos.dtype == query.dtype == key.dtype):
            # Under autocast, attention would round the promoted result at once. A cache keeps it.
            dtype = (not cached and autocast_dtype(query)) or torch.float32
        return rotate_halves(query, key, cos.unsqueeze(2), sin.unsqueeze(2), dtype)

    def __call__(
        self,
        module: Any,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        cos, sin = position_embeddings
        if is_learnt := (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
            warn(module, "its rotary tables need a gradient")
        if is_learnt or not has_kernel(module, hidden_states, cos):
            given = hidden_states, position_embeddings, attention_mask, past_key_values
            return original(module, *given, **kwargs)

        tokens = hidden_states.shape[:-1]
        shape = (*tokens, -1, module.head_dim)
        query, key, value = self._projected(module, hidden_states)
        if self.norms:
            query, key = (
                self._heads(query, module.q_norm, shape),
                self._heads(key, module.k_norm, shape),
            )
        else:
            query, key = query.view(shape), key.view(shape)
        query, key = self._rotated(query, key, cos, sin, past_key_values is not None)
        key, value = key.transpose(1, 2), value.view(shape).transpose(1, 2)
        if past_key_values is not None:
            key, value = past_key_values.update(key, value, module.layer_idx)

        home, config = sys.modules[self.home], module.config
        attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
            config._attn_implementation, home.eager_attention_forward
        )
        attended, weights = attend(
            module,
            query.transpose(1, 2),
            key,
            value,
            attention_mask,
            dropout=module.attention_dropout if module.training else 0.0,
            scaling=module.scaling,
            **{name: getattr(module, attribute) for name, attribute in self.settings},
            **{name: getattr(config, name, None) for name in self.config_settings},
            **kwargs,
        )
        return module.o_proj(attended.reshape(*tokens, -1).contiguous()), weights
