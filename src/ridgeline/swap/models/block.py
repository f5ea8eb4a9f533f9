"""Blocks that add a residual. The sum goes into the next norm, or into the last product."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...nn.autocast import widened_dtype
from ...ops import add_layer_norm
from ..guards import original, swapped_forward
from ..layers import add_and_norm, can_add, mlp_and_add, torch_layer_norm
from .parameters import Parameters, by_name


@dataclass(frozen=True)
class DecoderLayer:
    """The names of its members. Those after the attention and the MLP are norms or dropouts."""

    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    parameters: Parameters = ()

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (given := by_name(self.parameters, args, kwargs)) is None:
            return original(module, *args, **kwargs)
        residual = given.pop("hidden_states")
        x, _ = module.self_attn(hidden_states=module.input_layernorm(residual), **given)
        if self.after_attention:
            x = getattr(module, self.after_attention)(x)
        x, residual = add_and_norm(getattr(module, self.before_mlp), x, residual)
        if self.after_mlp:
            return residual + getattr(module, self.after_mlp)(module.mlp(x))
        return mlp_and_add(module.mlp, x, residual)


def bert_output(module: Any, hidden_states: Tensor, input_tensor: Tensor) -> Any:
    x, norm = module.dropout(module.dense(hidden_states)), module.LayerNorm
    is_ours = swapped_forward(norm) is torch_layer_norm and norm.weight is not None
    if not (is_ours and norm.weight.ndim == 1 and can_add(x, input_tensor, norm.weight)):
        return norm(x + input_tensor)
    dtype = widened_dtype("layer_norm", x) or input_tensor.dtype
    return add_layer_norm(x, input_tensor, norm.weight, norm.bias, eps=norm.eps, out_dtype=dtype)[0]
