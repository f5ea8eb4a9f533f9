"""What the blocks compute, in plain PyTorch, and a comparison of values and derivatives."""

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ridgeline.blocks import Adapter, Linear

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
KINDS = ("plain", "biased", "transposed", "packed", "adapted", "scaled", "frozen", "two adapters")


class Nibbles:
    """Two 4-bit integers in a byte, and a scale for each row."""

    def dequantize(self, weight, scale):
        return (torch.stack([weight >> 4, weight & 15], -1).flatten(1) - 7.5) * scale


class RowScales:
    def dequantize(self, weight, scale):
        return weight * scale


def draw(*shape, like, scale=1.0, trained=True):
    return (torch.randn(shape) * scale).to(like).requires_grad_(trained)


def layer(kind, outputs, inputs, like):
    weight = draw(outputs, inputs, like=like, scale=inputs**-0.5)
    bias = None if kind == "plain" else draw(outputs, like=like)
    if kind == "transposed":
        return Linear(weight.detach().T.contiguous().T.requires_grad_(), bias)
    if kind == "scaled":
        return Linear(weight, bias, RowScales(), (draw(outputs, 1, like=like),))
    if kind == "packed":
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=like.device)
        scale = draw(outputs, 1, like=like.float(), scale=inputs**-0.5 / 4, trained=False)
        return Linear(codes, bias, Nibbles(), (scale,))
    if kind == "frozen":
        return Linear(weight.detach(), bias)
    if kind == "two adapters":
        first, second = (layer(x, outputs, inputs, like) for x in ("packed", "adapted"))
        a, b = draw(40, inputs, like=like, scale=0.2), draw(outputs, 40, like=like, scale=0.1)
        return first._replace(adapters=(*second.adapters, Adapter(a, b)))
    if kind == "adapted":
        a, b = draw(4, inputs, like=like.float(), scale=0.2), draw(outputs, 4, like=like.float())
        return Linear(weight.detach(), bias, adapters=(Adapter(a, b, 0.5),))
    return Linear(weight, bias)


def linear(x, layer):
    matrix = layer.format.dequantize(layer.weight, *layer.scales) if layer.format else layer.weight
    for a, b, scale, *_ in layer.adapters:
        matrix = matrix + scale * b @ a
    return functional.linear(x, matrix, layer.bias)


def norm(x, n):
    x = x - x.mean(-1, keepdim=True) if n.centered else x
    y = x / (x.square().mean(-1, keepdim=True) + n.eps).sqrt()
    y = y if n.weight is None else y * (n.weight + n.offset)
    return y if n.bias is None else y + n.bias


def derivatives(function, args, order):
    """The results, and gradients of the kind that `order` names."""
    results = tree_leaves(function(*args))
    leaves = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    generator, batch = torch.Generator().manual_seed(1), (2,) * (order == "batched")
    pulls = [torch.randn(batch + y.shape, generator=generator).to(y) for y in results]
    found = torch.autograd.grad(
        results, leaves, pulls, create_graph=order == "second", is_grads_batched=bool(batch)
    )
    if order == "second":
        penalty = sum(gradient.float().square().sum() for gradient in found)
        found += torch.autograd.grad(penalty, leaves, materialize_grads=True)
    return [*results, *found]


def _widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def assert_agrees(block, reference, *args, order="first", tolerance=None):
    """The reference runs in float64, and an error counts against the norm of its whole tensor."""
    found = derivatives(block, args, order)
    expected = derivatives(reference, tree_map_only(torch.Tensor, _widened, args), order)
    tolerance = tolerance or (1e-4 if args[0].dtype == torch.float32 else 0.03)
    for position, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape, f"tensor {position}"
        error, size = (ours - exact).norm().item(), exact.norm().item()
        assert error <= tolerance * size + 1e-5, f"tensor {position} is off by {error} in {size}"
    return found
