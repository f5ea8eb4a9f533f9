"""What differs from the traced call, in the layer or around it, is seen."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import ridgeline as rl
from ridgeline.errors import UnsupportedError
from tests.support.replays import replayed_nodes


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.activation, self.dropout, self.scale = nn.GELU(), nn.Dropout(0.2), 0.5
        self.spare = nn.ModuleList(nn.Identity() for _ in range(3))  # or its stack would inline it
        self.register_buffer("count", torch.zeros(()))

    def branch(self, x):
        return self.dropout(self.down(self.activation(self.up(self.norm(x))))) * self.scale

    def forward(self, x):
        return x + self.branch(x)


def results(model, use=lambda model, x: model(x).square().sum(), tokens=5):
    torch.manual_seed(1)
    x = torch.randn(2, tokens, 16, device=next(model.parameters()).device, requires_grad=True)
    model.zero_grad()
    (loss := use(model, x)).backward()
    return loss, x.grad, [weight.grad for weight in model.parameters()], [*model.buffers()]


def twins(device, kind=Layer):
    stock = nn.Sequential(kind(), kind()).to(device)
    ours = rl.kernelize(copy.deepcopy(stock), check=False)
    assert kind is not Layer or nodes_in(ours) == 2
    check(stock, ours)
    return stock, ours


def check(stock, ours, *args, **options):
    found, expected = (results(model, *args, **options) for model in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def nodes_in(model):
    return replayed_nodes(model(torch.ones(2, 5, 16, device=model[0].count.device)))


CHANGES = {
    "a number": lambda x: setattr(x, "scale", 2.0),
    "a chance": lambda x: setattr(x.dropout, "p", 0.6),
    "the mode": lambda x: x.eval(),
    "a frozen weight": lambda x: x.up.weight.requires_grad_(False),
    "no bias": lambda x: setattr(x.down, "bias", None),
    "strides": lambda x: setattr(x.up.weight, "data", x.up.weight.data.T.contiguous().T),
    "tied weights": lambda x: setattr(x.norm, "weight", x.down.bias),
    "a member": lambda x: setattr(x, "activation", nn.ReLU()),
    "a hook": lambda x: x.down.register_forward_hook(lambda _, __, y: y * 3),
    "a weight's hook": lambda x: x.up.weight.register_hook(lambda dw: dw * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_layer(replays, device, change):
    stock, ours = twins(device)
    for model in (stock, ours):
        CHANGES[change](model[1])
    check(stock, ours)
    check(stock, ours, tokens=3)


def test_a_patched_class(replays, device, monkeypatch):
    stock, ours = twins(device)
    monkeypatch.setattr(nn.Dropout, "forward", lambda _, x: x.tanh())
    check(stock, ours)


def penalty(model, x):
    (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return dx.square().mean()


def frozen_meanwhile(model, x):
    y = model(x).square().sum()
    model[0].up.requires_grad_(False)
    (gradient,) = torch.autograd.grad(y, x, create_graph=True)
    model.requires_grad_(True)
    return gradient.square().sum()


def jacobian(model, x):
    y = model(x).sum((1, 2))
    rows = torch.eye(2, device=x.device)
    (dx,) = torch.autograd.grad(y, x, rows, is_grads_batched=True, retain_graph=True)
    return y.sum() * dx.square().mean()


def offloaded(model, x):
    def unpack(saved):
        return saved.mT.contiguous().mT if saved.ndim > 1 else saved

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), unpack):
        return model(x).square().sum()


def twice(model, x):
    (loss := model(x).square().sum()).backward(retain_graph=True)
    return loss


def with_noise(model, x):
    weight = model[1].down.weight
    clean, weight.data = weight.data, weight.data + torch.randn_like(weight)
    y = model(x)
    weight.data = clean
    return y.square().sum()


USES = {
    "a weight that is set back before the backward": with_noise,
    "two forwards": lambda model, x: (model(x) * model(x.flip(1))).sum(),
    "two backwards": twice,
    "an expanded gradient": lambda model, x: model(x).sum(),
    "a write to the output": lambda model, x: model(x).mul_(3).square().sum(),
    "a checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).square().sum(),
    "a second derivative": penalty,
    "weights that are frozen for a first derivative": frozen_meanwhile,
    "batched gradients": jacobian,
    "hooks that change strides": offloaded,
}


@pytest.mark.parametrize("use", USES)
def test_another_use(replays, device, use):
    check(*twins(device), USES[use])


def test_a_checkpoint_repeats_a_forward_that_was_not_replayed(replays, device):
    stock, ours = twins(device)

    def use(model, x):
        replays(False)
        y = checkpoint(model, x, use_reentrant=False)
        replays(True)
        return y.square().sum()

    check(stock, ours, use)


class Counting(Layer):
    def forward(self, x):
        self.count += 1
        return x + self.branch(x) * self.count.clone()


class CountingInPlace(Layer):
    def forward(self, x):
        y = self.branch(x)
        return x + y * self.count.add_(1).clone()


class ReadingValues(Layer):
    def forward(self, x):
        y = self.branch(x)
        return x + y * y.abs().max().item() + y[y > 0].mean() + x.detach().sum().tolist()


class WithStatistics(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("variance", torch.ones(16))

    def forward(self, x):
        y = functional.batch_norm(self.branch(x).mT, self.mean, self.variance, training=True)
        return x + y.mT


class WithAShortcut(Layer):
    shortcuts = {}.get

    def forward(self, x):
        y = self.shortcuts(x.shape)
        return x + self.branch(x) if y is None else self.branch(y)


class SplittingByValues(Layer):
    def forward(self, x):
        at = (x.detach().abs().sum((1, 2)) // 16).long().cpu()[:1]
        return x + torch.cat(torch.tensor_split(self.branch(x).softmax(-1), at, -1)[::-1], -1)


class Turning(Layer):
    def forward(self, x):
        y = copy.copy(x.detach())
        z = x + self.branch(x).softmax(-1)
        y.transpose_(1, 2)
        return z / y.shape[1] + copy.copy(y).mT


class Meter:
    total = 0

    def add(self, y):
        self.total = self.total + y


class Metered(Layer):
    def forward(self, x):
        meter = Meter()
        y = self.branch(x).softmax(-1)
        meter.add(y.std())
        return x + y * meter.total


class Recurrent(Layer):
    def forward(self, x):
        state, weights = [x.new_zeros(1, 2, 16)] * 2, [self.up.weight.repeat(2, 1)] * 2
        y = self.branch(x).softmax(-1)
        return x + torch.lstm(y, state, weights, False, 1, 0.0, True, False, True)[0]


class WithAGenerator(Layer):
    def forward(self, x, generator=torch.Generator()):  # noqa: B008
        return x + self.branch(x) * torch.rand(16, generator=generator).to(x.device)


@pytest.mark.parametrize(
    "kind",
    [
        *(Counting, CountingInPlace, ReadingValues, WithStatistics, WithAShortcut),
        *(SplittingByValues, Turning, Metered, Recurrent),
    ],
)
def test_what_no_trace_can_stand_for_runs_on_each_call(replays, device, kind):
    stock, ours = twins(device, kind)
    check(stock, ours, lambda model, x: model(2 * x).square().mean())


class WithASecondOutput(Layer):
    def forward(self, x):
        y = self.branch(x).softmax(-1)
        return self.outputs(x, y, x + y)


def retained(y, second):
    second.retain_grad()
    (y.square().sum() + second.sum()).backward(retain_graph=True)
    return y.sum() * second.grad.mean()


def in_turn(y, second):
    second.sum().backward()
    return y.square().sum()


@pytest.mark.parametrize(
    ("outputs", "use"),
    [
        (lambda self, x, y, total: (total, y), retained),
        (lambda self, x, y, total: (total, self.probe(total.detach())), in_turn),
        (lambda self, x, y, total: (total, self.probe(x)), lambda y, _: y.square().sum()),
    ],
)
def test_each_output_has_a_gradient_of_its_own(replays, device, monkeypatch, outputs, use):
    monkeypatch.setattr(WithASecondOutput, "outputs", outputs, raising=False)
    stock = nn.Sequential(WithASecondOutput(), WithASecondOutput())
    for layer in stock:
        layer.probe = nn.Sequential(nn.Linear(16, 16), nn.Softmax(-1))
    ours = rl.kernelize(copy.deepcopy(stock.to(device)), check=False)
    for model in (stock, ours):
        model[0].probe[0].weight.register_hook(lambda dw: dw * 3)
    check(stock, ours, lambda model, x: use(*model[0](x)))


def test_a_second_derivative_takes_the_attention_of_its_forward(replays, device):
    class Attending(Layer):
        def forward(self, x):
            y = self.branch(x)[:, None]
            return x + functional.scaled_dot_product_attention(y, y, y)[:, 0]

    check(*twins(device, Attending), lambda x, y: penalty(sdpa_kernel(SDPBackend.MATH)(x), y))


def test_a_trace_does_not_advance_another_generator(replays, device):
    stock = nn.Sequential(WithAGenerator(), WithAGenerator()).to(device)

    def use(model, x):
        WithAGenerator.forward.__defaults__[0].manual_seed(0)
        return model(x).square().sum()

    check(stock, rl.kernelize(copy.deepcopy(stock), check=False), use)


def test_a_check_of_values_still_raises(replays, device):
    class Factoring(Layer):
        def forward(self, x):
            return x + self.branch(x).softmax(-1) * torch.linalg.cholesky(1 - self.count.view(1, 1))

    ours = twins(device, Factoring)[1]
    ours[1].count += 2
    with pytest.raises(torch.linalg.LinAlgError):
        results(ours)


def test_a_hook_may_change_a_later_member(replays, device):
    class Tapped(Layer):
        def forward(self, x):
            return x + self.spare[1](self.branch(self.spare[0](x)).softmax(-1))

    stock, ours = twins(device, Tapped)
    for layer in (stock[0], ours[0]):
        layer.spare[0].register_forward_hook(lambda *_: None)
    check(stock, ours)
    assert nodes_in(ours) == 1
    for layer in (stock[0], ours[0]):
        layer.spare[0].register_forward_hook(lambda *_, x=layer: x.spare.insert(1, nn.Tanh()))
    check(stock, ours)


def test_an_offset_counts_from_the_start_of_the_storage(replays, device):
    class Striding(Layer):
        def forward(self, x):
            return self.branch(x).softmax(-1) + x.as_strided(x.shape, x.stride(), 0)

    check(*twins(device, Striding), lambda model, x: model(torch.cat([-x, x])[2:]).square().sum())


def test_anomaly_detection_sees_each_operation(replays, device):
    ours = twins(device)[1]
    with torch.autograd.set_detect_anomaly(True):
        assert nodes_in(ours) == 0


def test_two_weights_do_not_share_a_gradient(replays, device):
    class WithTwoGains(Layer):
        def __init__(self):
            super().__init__()
            self.gain, self.row = nn.Parameter(torch.ones(16)), nn.Parameter(torch.ones(1, 16))

        def forward(self, x):
            return x + self.branch(x).softmax(-1) * (self.gain + self.row.squeeze(0))

    check(*twins(device, WithTwoGains), twice)


def test_a_second_derivative_is_not_taken_at_an_overwritten_input(replays, device):
    class Squashing(Layer):
        def forward(self, x):
            return self.branch(x.tanh()).softmax(-1)

    def residual(x):
        y = 2 * x
        return y.add_(ours(y)).sin()

    ours = twins(device, Squashing)[1]
    with pytest.raises(UnsupportedError, match="changed in place"):
        results(ours, lambda _, x: penalty(partial(checkpoint, residual, use_reentrant=False), x))


def test_a_checkpoint_frees_the_input_of_a_layer(replays, device):
    def both(x):
        held.append(weakref.ref((y := ours[0](x)).untyped_storage()))
        return ours[1](y)

    ours, held = twins(device)[1], []
    y = checkpoint(both, torch.ones(2, 5, 16, device=device), use_reentrant=False)
    assert (replayed_nodes(y), held[0]()) == (2, None)


def test_the_sign_of_a_zero(replays, device):
    class Signed(Layer):
        def forward(self, x):
            return self.branch(x).softmax(-1) + x.copysign(self.scale)

    stock, ours = twins(device, Signed)
    for model in (stock, ours):
        model[0].scale, model[1].scale = 0.0, -0.0
    check(stock, ours)


def test_a_write_to_what_the_backward_needs_raises_as_in_stock(replays, device):
    class Overwriting(Layer):
        def forward(self, x):
            return x + self.branch(x).sigmoid().mul_(2)

    ours = rl.kernelize(nn.Sequential(Overwriting(), Overwriting()).to(device), check=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results(ours)

    def stepping(model, x):
        y = model(x)
        with torch.no_grad():
            model[0].down.weight.mul_(2)
        return y.sum()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        results(twins(device)[1], stepping)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradient(replays, device, mode):
    stock, ours = (model.eval() for model in twins(device))
    with mode():
        for x in torch.randn(2, 2, 5, 16, device=device):
            torch.testing.assert_close(ours(x.mT.contiguous().mT), stock(x))


@pytest.mark.parametrize("replays", ["launched"], indirect=True)
def test_a_trace_keeps_no_tensor_and_a_backward_frees_the_input(replays, device):
    gc.disable()
    try:
        model = twins(device)[1]
        x = torch.randn(2, 7, 16, device=device)
        held = [weakref.ref(y.untyped_storage()) for y in (x, model[0].up.weight)]
        (loss := model(x).sum()).backward()
        del x
        assert [y() is None for y in held] == [True, False]
        del model, loss
        assert held[1]() is None
    finally:
        gc.enable()


def test_a_layer_whose_input_is_overwritten_is_not_replayed(device):
    class Adding(nn.Sequential):
        def forward(self, x):
            x = x.bfloat16() * 1
            with torch.autocast(device, torch.bfloat16):
                for layer in self:
                    x += layer(x)
            return x

    class Branch(Layer):
        def forward(self, x):
            return self.branch(x.float())

    ours = rl.kernelize(Adding(*(Branch() for _ in range(8))).to(device), check=False)
    assert [nodes_in(ours) for _ in range(9)] == [0] * 9
    plain = nn.Sequential(*rl.kernelize(ours, check=False))
    assert [nodes_in(plain) for _ in range(9)][-1] > 0
