"""The float8 blocks, against the same layers in float64."""

import pytest
import torch

import ridgeline as rl
from ridgeline import blocks
from ridgeline.accuracy import relative_error
from ridgeline.blocks import Linear, float8
from ridgeline.blocks.activations import named
from tests.ops.matmul.test_plans import check_compiles

BF16 = torch.bfloat16
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The error of a sum of products of e4m3, and of e4m3 with e5m2. Such errors add up as squares do.
ONE_PRODUCT, OF_A_WEIGHT = 0.038, 0.059


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(float8, "FEWEST_TOKENS", 1)


def leaves(place, dtype, *shapes):
    return [(torch.randn(x) / x[-1] ** 0.5).to(place, dtype).requires_grad_() for x in shapes]


def check(ours, exact, given, products):
    """The error has to be float8's: no larger, and no smaller."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in given]
    ys, expected = ours(*given), exact(*wide)
    dys = [(1e-3 * torch.randn_like(y, dtype=torch.float32)).to(y.dtype) for y in ys]
    found = torch.autograd.grad(ys, tracked := [x for x in given if x.requires_grad], dys)
    wanted = torch.autograd.grad(
        expected, [x for x in wide if x.requires_grad], [dy.double() for dy in dys]
    )
    pairs = zip((*ys, *found), (*expected, *wanted), strict=True)
    errors = [relative_error(a.flatten(), b.flatten()) for a, b in pairs]
    assert 0.02 < max(errors[: len(ys)]) < 1.1 * ONE_PRODUCT * products**0.5, errors
    assert max(errors) < 1.1 * (OF_A_WEIGHT**2 + (products - 1) * ONE_PRODUCT**2) ** 0.5, errors
    for x, dx in zip(tracked, found, strict=True):
        assert (dx.dtype, dx.stride()) == (x.dtype, x.stride())
    return ys


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2, 3), (2,)])
def test_layers_that_share_an_input(place, frozen):
    given = leaves(place, BF16, (3, 47, 256), (384, 256), (128, 256), (128, 256), (384,))
    for at in frozen:
        given[at].requires_grad_(False)

    def layers(q, k, v, bias):
        return [Linear(*x, is_float8=True) for x in ((q, bias), (k,), (v,))]

    check(
        lambda x, *rest: blocks.projected(x, layers(*rest)),
        lambda x, *rest: [layer.forward(x) for layer in layers(*rest)],
        given,
        1,
    )


@pytest.mark.parametrize("place", PLACES)
def test_a_weight_that_lies_transposed(place):
    check(
        lambda x, weight: blocks.projected(x, [Linear(weight.T, is_float8=True)]),
        lambda x, weight: [x @ weight],
        leaves(place, BF16, (141, 256), (256, 384)),
        1,
    )


def mlp(activation, x, residual, down, bias, *inward):
    inward = tuple(Linear(weight, is_float8=True) for weight in inward)
    return [blocks.gated_mlp(x, activation, inward, Linear(down, bias, is_float8=True), residual)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("activation", "dtype", "parts", "frozen"),
    [
        ("silu", BF16, 2, ()),
        ("silu", BF16, 2, (2, 3, 4, 5)),
        ("gelu_tanh", BF16, 1, (0, 2)),
        ("gelu", torch.float32, 2, (4, 5)),
        ("relu2", BF16, 2, ()),
    ],
)
def test_a_gated_mlp(place, activation, dtype, parts, frozen):
    shapes = (3, 47, 256), (3, 47, 256), (256, 384), (256,), *[(768 // parts, 256)] * parts
    given = leaves(place, dtype, *shapes)
    given[0].data *= 16
    for at in frozen:
        given[at].requires_grad_(False)

    def exact(x, residual, down, bias, *inward):
        gate, up = (x @ torch.cat(inward).T).chunk(2, -1)
        return [residual + (named(activation).forward(gate) * up) @ down.T + bias]

    check(lambda *given: mlp(activation, *given), exact, given, 6 if activation == "relu2" else 4)


@pytest.mark.parametrize("place", PLACES)
def test_under_autocast_a_float32_weight_gets_a_gradient_that_was_never_16_bits(place):
    x, weight = leaves(place, torch.float32, (141, 256), (384, 256))
    with torch.autocast(place, BF16):
        (y,) = blocks.projected(x, [Linear(weight, is_float8=True)])
    y.backward(torch.randn_like(y))
    assert y.dtype is BF16 and (weight.grad != weight.grad.to(BF16)).float().mean() > 0.9


def test_a_tokens_output_does_not_depend_on_the_other_tokens():
    shapes = (141, 256), (141, 256), (256, 384), (256,), (768, 256)
    x, *rest = leaves("cpu", BF16, *shapes)
    loud = torch.cat([x[:1], 1e6 * x[1:]])
    assert torch.equal(mlp("silu", x, *rest)[0][0], mlp("silu", loud, *rest)[0][0])


@pytest.mark.parametrize(("x_factor", "dy_factor"), [(0, 1e20), (1e-6, 1e5)])
def test_a_token_with_a_huge_gradient_does_not_drown_the_others(x_factor, dy_factor):
    """A norm gives that to a tiny token, which itself adds little to a weight's gradient."""
    x, weight, dy = (each.detach() for each in leaves("cpu", BF16, *[(128, 128)] * 3))
    x[0], dy[0] = x_factor * x[0], dy_factor * dy[0]
    blocks.projected(x, [Linear(weight.requires_grad_(), is_float8=True)])[0].backward(dy)
    assert relative_error(weight.grad.flatten(), (dy.T @ x).flatten()) < 1.1 * OF_A_WEIGHT


def test_a_second_derivative_is_refused():
    x, weight = leaves("cpu", BF16, (8, 128), (128, 128))
    (y,) = blocks.projected(x, [Linear(weight, is_float8=True)])
    with pytest.raises(rl.RidgelineError, match="float8 layer's backward cannot be differentiated"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@pytest.mark.slow
def test_the_kernels_of_an_mlp_compile():
    given = leaves("cpu", BF16, (2050, 1024), (2050, 1024), (1024, 2048), (1024,), (4096, 1024))
    check_compiles(lambda: mlp("silu", *given)[0].sum().backward(), spill_bytes=16)


def test_a_projection_that_nothing_used_gets_no_gradient():
    x, used, unused = leaves("cpu", BF16, (8, 128), (128, 128), (128, 128))
    float8.projected(x, [Linear(used), Linear(unused)])[0].sum().backward()
    assert unused.grad is None
    assert relative_error(used.grad.flatten(), x.double().sum(0).repeat(128)) < 0.1
