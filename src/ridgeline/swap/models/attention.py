"""Attention, for the sake of its rotary embedding. The attention itself stays the model's own."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ...arrays.library import autocast, autocast_dtype
from ...ops.rows.rotary import rotate_halves
from ...spec.dtypes import dtype_name
from ..guards import (
    has_kernel,
    is_plain_linear,
    original,
    swapped_forward,
    takes_own_backward,
    warn,
)
from .heads import Heads, Settings
from .helpers import Helpers
from .norms import form_of
from .parameters import NEW_CACHE


@dataclass(frozen=True)
class Attention:
    """How a family's attention differs from Llama's."""

    home: Any = None  # the Home that defines it
    helpers: Helpers = Helpers()  # noqa: RUF009
    is_joined: bool = False  # one projection gives the queries, keys and values
    # What q_norm and k_norm get: (token, head, width), (head, token, width), or whole tokens.
    norms: Literal["heads", "transposed", "tokens"] | None = None
    keeps_dtype: bool = False  # or else the tables' dtype promotes that of the result
    has_partial_tables: bool = False
    # Further arguments of the attention function, and the attributes that hold them.
    settings: tuple[tuple[str, str], ...] = ()
    config_settings: tuple[str, ...] = ()
    has_renamed_cache: bool = False  # such a cache also gets the other arguments, and may add some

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

    def _rotated_dtype(self, x: Tensor, cos: Tensor, is_cached: bool) -> Any:
        """None keeps the heads' own."""
        if self.keeps_dtype:
            return None
        cast = autocast_dtype(x)
        if cast and not is_cached:  # attention would round a promoted result at once
            return cast
        is_alike = dtype_name(cos.dtype) == cast if cast else cos.dtype == x.dtype
        return None if is_alike else torch.float32

    def _by_members(self, module: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: Any) -> Any:
        shape = (*x.shape[:-1], -1, module.head_dim)
        query, key, value = self._projected(module, x)
        if self.norms:
            query = self._heads(query, module.q_norm, shape)
            key = self._heads(key, module.k_norm, shape)
        else:
            query, key = query.view(shape), key.view(shape)
        query, key = rotate_halves(query, key, cos, sin, dtype)
        return query.transpose(1, 2), key.transpose(1, 2), value.view(shape).transpose(1, 2)

    def _as_one_node(self, module: Any, x: Tensor, cos: Tensor, sin: Tensor, dtype: Any) -> Any:
        """None if a member has to be called."""
        if self.is_joined or not takes_own_backward(x):
            return None
        layers = module.q_proj, module.k_proj, module.v_proj
        norms = (module.q_norm, module.k_norm) if self.norms else ()
        forms: Any = tuple(map(form_of, norms))
        if not (all(forms) and all(map(is_plain_linear, layers))):
            return None
        settings = Settings(
            (*x.shape[:-1], -1, module.head_dim), forms, self.norms == "tokens", dtype
        )
        x, *parts = autocast((x, *[m.weight for m in layers], *[m.bias for m in layers]))
        return Heads.apply(settings, x, cos, sin, *parts, *[norm.weight for norm in norms])  # type: ignore[no-untyped-call]

    def _obstacle(self, cos: Tensor, sin: Tensor) -> str | None:
        if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
            return "its rotary tables need a gradient"
        changed = self.helpers.changed()
        return changed and f"{changed} has been replaced since kernelize"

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
        cache = (
            kwargs.pop(NEW_CACHE, past_key_values) if self.has_renamed_cache else past_key_values
        )
        if obstacle := self._obstacle(cos, sin):
            warn(module, obstacle)
        if obstacle or not has_kernel(module, hidden_states, cos):
            given = hidden_states, position_embeddings, attention_mask, cache
            return original(module, *given, **kwargs)

        dtype = self._rotated_dtype(hidden_states, cos, cache is not None)
        inputs = module, hidden_states, cos.unsqueeze(2), sin.unsqueeze(2), dtype
        query, key, value = self._as_one_node(*inputs) or self._by_members(*inputs)
        if cache is not None:
            more = {"kwargs": kwargs} if self.has_renamed_cache else {}
            key, value = cache.update(key, value, module.layer_idx, **more)

        home, config = self.home.module, module.config
        attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
            config._attn_implementation, home.eager_attention_forward
        )
        attended, weights = attend(
            module,
            query,
            key,
            value,
            attention_mask,
            dropout=module.attention_dropout if module.training else 0.0,
            scaling=module.scaling,
            **{name: getattr(module, attribute) for name, attribute in self.settings},
            **{name: getattr(config, name, None) for name in self.config_settings},
            **kwargs,
        )
        return module.o_proj(attended.reshape(*hidden_states.shape[:-1], -1).contiguous()), weights
