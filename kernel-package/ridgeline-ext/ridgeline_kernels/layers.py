"""Layers for `kernelize`, under the names that transformers and the Hub's kernels use."""

from torch import Tensor, nn

from . import functions


def _alike(x: Tensor, *others: Tensor | None) -> list[Tensor | None]:
    """Under autocast they differ, and PyTorch too then computes in float32."""
    tensors = [x, *others]
    if all(tensor is None or tensor.dtype == x.dtype for tensor in others):
        return tensors
    return [None if tensor is None else tensor.float() for tensor in tensors]


class RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float
    can_torch_compile = True

    def forward(self, hidden_states: Tensor) -> Tensor:
        return functions.rms_norm(*_alike(hidden_states, self.weight), eps=self.variance_epsilon)


class LayerNorm(nn.Module):
    normalized_shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    can_torch_compile = True

    def forward(self, input: Tensor) -> Tensor:
        axes = len(self.normalized_shape)
        flat = [t if t is None else t.flatten(-axes) for t in _alike(input, self.weight, self.bias)]
        return functions.layer_norm(*flat, eps=self.eps).view(input.shape)


class SwiGLUMLP(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functions.swiglu(*_alike(self.gate_proj(x), self.up_proj(x))))


class GeGLUMLP(nn.Module):
    """With the tanh approximation, as in Gemma."""

    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        gate, up = _alike(self.gate_proj(x), self.up_proj(x))
        return self.down_proj(functions.geglu(gate, up, approximate="tanh"))


class SiluAndMul(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return functions.silu_and_mul(x)


class GeluAndMul(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return functions.gelu_and_mul(x)


class GeluTanhAndMul(nn.Module):
    can_torch_compile = True

    def forward(self, x: Tensor) -> Tensor:
        return functions.gelu_tanh_and_mul(x)
