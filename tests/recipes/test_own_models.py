"""Models that people write by hand, with no marks and with names of their own."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import ridgeline as rl
from ridgeline.swap.report import fused_kinds
from tests.support.logits import is_pending
from tests.support.twins import SIZES, batch, compare, gradients


class OptionalBiasNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.shift = nn.Parameter(1 + torch.randn(width) / 4), None

    def forward(self, x):
        return functional.layer_norm(x, self.gain.shape, self.gain, self.shift, 1e-5)


class GptBlock(nn.Module):
    def __init__(self, width, inner, head):
        super().__init__()
        self.first, self.second, self.head = OptionalBiasNorm(width), OptionalBiasNorm(width), head
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))

    def forward(self, x, tables):
        rows, length, width = x.size()
        q, k, v = self.qkv(self.first(x)).split(width, dim=2)
        q, k, v = (y.view(rows, length, -1, self.head).transpose(1, 2) for y in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(rows, length, width))
        return x + self.mlp(self.second(x))


class RootNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.g, self.tiny = nn.Parameter(torch.randn(width) / 4), 1e-3

    def forward(self, x):
        wide = x.float()
        root = torch.sqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + self.tiny)
        return (wide / root).type_as(x) * (self.g + 1)


class Gated(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.both = nn.Linear(width, 2 * inner, bias=False)
        self.back = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        a, b = self.both(x).chunk(2, dim=-1)
        return self.back(b * (a * torch.sigmoid(a)))


def turned(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), -1).type_as(x)


class LlamaBlock(nn.Module):
    def __init__(self, width, inner, head):
        super().__init__()
        self.first, self.second, self.head = RootNorm(width), RootNorm(width), head
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.mlp = Gated(width, inner)

    def forward(self, x, tables):
        y, (cos, sin) = self.first(x), tables
        shape = (*x.shape[:2], -1, self.head)
        q, k, v = (layer(y).view(shape).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = turned(q, cos, sin), turned(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.second(x))


class Model(nn.Module):
    def __init__(self, block, device):
        super().__init__()
        width, inner, self.head, classes = SIZES[device].values()
        self.embed = nn.Embedding(classes, width)
        self.unembed = nn.Linear(width, classes, bias=False)
        self.blocks = nn.ModuleList(block(width, inner, self.head) for _ in range(2))

    @property
    def device(self):
        return self.embed.weight.device

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids)
        steps = torch.arange(self.head // 2, device=x.device) * (-math.log(100) / self.head)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * steps.exp()
        for block in self.blocks:
            x = block(x, (angles.cos(), angles.sin()))
        logits = 5 * torch.tanh(self.unembed(x) / 5)
        if labels is None:
            return logits, None
        return logits, functional.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1))


@pytest.mark.parametrize(
    ("block", "counts"), [(GptBlock, [4, 2, 0, 2, 2]), (LlamaBlock, [4, 2, 2, 2, 2])]
)
def test_every_kind_of_layer_is_found(device, block, counts):
    def scenario(model, kernelize):
        logits, loss = kernelize(model)(**batch(device))
        loss.backward()
        if kernelize is rl.kernelize:
            assert [*fused_kinds(rl.kernel_report(model)).values()] == [*counts, 1]
        return {"loss": loss.detach(), "logits": logits.detach(), **gradients(model)}

    compare(scenario, Model(block, device).to(device))


class AddedBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(3))
        self.bias = nn.Parameter(torch.randn(32))

    def forward(self, x):
        return (functional.silu(x @ self.a) * (x @ self.b)) @ self.c + self.bias


def test_autocast_does_not_round_a_bias_that_the_code_adds_itself():
    layer, x = AddedBias(), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x)
        found = rl.kernelize(layer, use_fallback=False)(x)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


LOSSES = {
    "flatten": (True, lambda head, x, y: (head(x).flatten(0, 1), y.flatten())),
    "rows": (True, lambda head, x, y: (head(x[y > 9]).float(), y[y > 9])),
    "transpose": (True, lambda head, x, y: (head(x).transpose(1, 2), y)),
    "shifted permute": (True, lambda head, x, y: (head(x)[:, :-1].permute(0, 2, 1), y[:, 1:])),
    "over the tokens": (True, lambda head, x, y: (head(x), y)),  # which runs as it is
    "cut classes": (False, lambda head, x, y: (head(x).transpose(1, 2)[:, :-1], y // 2)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_way_to_lay_out_the_logits(name):
    is_swapped, arguments = LOSSES[name]

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.RMSNorm(32), nn.Linear(32, 32)

        def forward(self, x, labels):
            return functional.cross_entropy(*arguments(self.head, self.norm(x), labels))

    model, x = Head(), torch.randn(2, 32, 32, requires_grad=True)
    labels = torch.randint(32, (2, 32))

    def results():
        loss = model(x, labels)
        return loss, torch.autograd.grad(loss, (x, *model.parameters()))

    expected = results()
    assert rl.kernel_report(rl.kernelize(model))[0].reason.startswith("LinearLoss") == is_swapped
    torch.testing.assert_close(results(), expected)


def test_a_norm_with_numpys_names_and_a_cast_to_its_input():
    class Norm(nn.Module):
        def forward(self, x):
            y = x.float()
            return (y / (y.square().mean(axis=-1, keepdims=True) + 1e-6).sqrt()).to(x)

    x = torch.randn(4, 32, dtype=torch.bfloat16)
    torch.testing.assert_close(rl.kernelize(Norm(), use_fallback=False)(x), Norm()(x))


def test_a_layer_that_is_only_the_residual_around_an_mlp():
    class Sublayer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = RootNorm(32), Gated(32, 48)

        def forward(self, x):
            return x + self.mlp(self.norm(x))

    layer, x = Sublayer(), torch.randn(4, 32, requires_grad=True)

    def results():
        y = layer(x)
        return y, torch.autograd.grad(y.square().mean(), (x, *layer.parameters()))

    expected = results()
    assert rl.kernel_report(rl.kernelize(layer, use_fallback=False))[0].swapped
    torch.testing.assert_close(results(), expected)


def test_a_layer_whose_state_keeps_changing_says_that_it_runs_its_own_code(monkeypatch):
    monkeypatch.setattr("ridgeline.swap.forwards._MOST_RECORDINGS", -7)  # which leaves one
    layer, x = rl.kernelize(OptionalBiasNorm(8), check=False), torch.randn(3, 8)
    layer(x)
    layer.shift = nn.Parameter(torch.randn(8))
    with pytest.warns(rl.RidgelineWarning, match="its state keeps changing"):
        y = layer(x)
    torch.testing.assert_close(y, OptionalBiasNorm.forward(layer, x))


class Widening(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 131)

    def forward(self, x, labels):
        logits = self.head(x).float()
        return functional.cross_entropy(logits.view(-1, 131), labels.view(-1)), logits


@pytest.mark.parametrize("is_few", [False, True])
@pytest.mark.parametrize("use", ["hook", "retain", "second derivative"])
def test_the_gradient_of_the_loss_passes_through_widened_logits(monkeypatch, is_few, use):
    monkeypatch.setattr("ridgeline.recipes.loss._has_few_logits", lambda *_: is_few)

    def scenario(model, kernelize):
        x = torch.randn(2, 12, 64).bfloat16().to(model.head.weight.dtype)
        loss, logits = kernelize(model)(x, batch()["labels"])
        assert is_pending(logits) == (kernelize is rl.kernelize and not is_few)
        if use == "hook":
            logits.register_hook(lambda dy: 2 * dy)
        elif use == "retain":
            logits.retain_grad()
        else:
            loss = torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()
        loss.backward()
        return gradients(model) | ({"retained": logits.grad} if use == "retain" else {})

    model = Widening()
    model.device = torch.device("cpu")
    compare(scenario, model, torch.bfloat16)


class TwoNorms(nn.Module):
    """Only its members fuse. It is swapped so that it can be replayed."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = RootNorm(width), RootNorm(width)

    def forward(self, x):
        return self.second(self.first(x).sin())


def test_layers_with_no_fusion_of_their_own_run_compiled_and_afterwards():
    model, x = nn.Sequential(TwoNorms(64), TwoNorms(64)), torch.randn(2, 64)
    expected = model(x)
    torch.testing.assert_close(torch.compile(rl.kernelize(model), backend="eager")(x), expected)
    torch.testing.assert_close(model(x), expected)
