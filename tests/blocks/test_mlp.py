import pytest
import torch

import ridgeline as rl
from ridgeline import blocks
from ridgeline.blocks import mlp, products
from tests.support.blocks import ACTIVATIONS, KINDS, assert_agrees, draw, layer, linear


@pytest.fixture
def like(device):
    return torch.empty(0, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)


@pytest.fixture(params=[True, False], ids=["fused", "apart"])
def fused(request, monkeypatch, device):
    if request.param and device == "cuda" and not blocks.is_tuned(torch.device(device)):
        pytest.skip("the fused GEMM needs Hopper")
    for module in (mlp, products):
        monkeypatch.setattr(module, "pays_to_fuse", lambda *_: request.param)
    return request.param


only_fused = pytest.mark.parametrize("fused", [True], ids=["fused"], indirect=True)


def gated_mlp(x, activation, inward, down, residual=None):
    gate, up = torch.cat([linear(x, part) for part in inward], -1).chunk(2, -1)
    y = linear(ACTIVATIONS[activation](gate) * up, down)
    return y if residual is None else residual + y


def activated_linear(x, activation, part):
    return ACTIVATIONS[activation](linear(x, part))


def arguments(like, activation="silu", kind="biased", joined=False):
    x, residual = draw(2, 20, 32, like=like), draw(2, 20, 24, like=like)
    inward = tuple(layer(kind, width, 32, like) for width in ([96] if joined else [48, 48]))
    return x, activation, inward, layer(kind, 24, 48, like), residual


def check_both(args, **options):
    y = assert_agrees(blocks.gated_mlp, gated_mlp, *args, **options)[0]
    assert_agrees(blocks.activated_linear, activated_linear, *args[:2], args[2][0], **options)
    return y


@pytest.mark.parametrize("activation", blocks.ACTIVATIONS)
def test_each_activation(like, fused, activation):
    y = check_both(arguments(like, activation))
    assert ("GatedMlp" in y.grad_fn.name()) == fused


@pytest.mark.parametrize("joined", [False, True], ids=["two", "joined"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(like, fused, kind, joined):
    check_both(args := arguments(like, kind=kind, joined=joined))
    with torch.no_grad():
        untracked = blocks.gated_mlp(*args)
    torch.testing.assert_close(untracked, blocks.gated_mlp(*args))


@pytest.mark.parametrize("order", ["second", "batched"])
@pytest.mark.parametrize("kind", ["biased", "packed", "adapted", "frozen"])
@only_fused
def test_higher_derivatives(like, fused, kind, order):
    check_both(arguments(like, kind=kind), order=order)


@pytest.mark.parametrize("order", ["first", "second"])
@only_fused
def test_one_tensor_in_several_places(like, fused, order):
    def with_shared(block):
        return lambda x, part: block(x, "silu", (part, part), part, x)

    args = draw(8, 32, like=like), layer("plain", 32, 32, like)
    assert_agrees(with_shared(blocks.gated_mlp), with_shared(gated_mlp), *args, order=order)


@pytest.mark.parametrize("shape", [(1, 32), (0, 32), (2, 2, 2, 32)])
@only_fused
def test_any_leading_axes_and_a_residual_that_broadcasts(like, fused, shape):
    check_both((draw(*shape, like=like), *arguments(like)[1:4], draw(24, like=like)))


@pytest.mark.parametrize("kind", ["biased", "transposed", "packed", "adapted"])
def test_autocast(like, fused, kind):
    args = arguments(like.float(), kind=kind)
    with torch.autocast(like.device.type, torch.bfloat16):
        check_both(args[:4], tolerance=0.03)
        assert blocks.gated_mlp(*args[:4]).dtype == torch.bfloat16
        assert blocks.gated_mlp(*args).dtype == torch.float32


@only_fused
def test_a_backward_has_the_forwards_weights_though_their_data_is_set(like, fused):
    x, activation, inward, down, _ = arguments(like)
    down = down._replace(weight=torch.nn.Parameter(down.weight.detach()))
    y = blocks.gated_mlp(x, activation, inward, down).sum()
    expected = torch.autograd.grad(y, x, retain_graph=True)
    down.weight.data = 2 * down.weight.data
    torch.testing.assert_close(torch.autograd.grad(y, x), expected, rtol=0, atol=0)


@only_fused
def test_under_autocast_a_float32_weight_may_change_before_its_backward(like, fused):
    x, activation, inward, down, _ = arguments(like.float(), kind="transposed")
    with torch.autocast(like.device.type, torch.bfloat16):
        check_both((x, activation, inward, down), order="second", tolerance=0.05)
        y = blocks.gated_mlp(x, activation, inward, down).sum()
    expected = torch.autograd.grad(y, (x, down.weight), retain_graph=True)
    down.weight.detach().zero_()
    found = torch.autograd.grad(y, (x, down.weight))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found[1].stride() == down.weight.stride()
    assert torch.equal(found[1], found[1].bfloat16().float()) != x.is_cuda  # a GPU never rounds it


@pytest.mark.long
@pytest.mark.parametrize("kind", ["plain", "packed", "adapted"])
@only_fused
def test_compiled(like, fused, compiled, kind):
    args = arguments(like, kind=kind)
    assert_agrees(compiled(blocks.gated_mlp, backend="aot_eager"), gated_mlp, *args)
    block = compiled(blocks.activated_linear, backend="aot_eager")
    assert_agrees(block, activated_linear, *args[:2], args[2][0])


def test_a_gate_of_another_dtype_or_shape(like):
    gate = draw(4, 8, like=like.bfloat16())
    for up in (draw(4, 8, like=like.float()), draw(4, 1, like=like.float())):
        expected = torch.nn.functional.silu(gate) * up
        found = blocks.gated_activation("silu", gate, up)
        torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)


def test_an_unknown_activation_is_named():
    with pytest.raises(rl.RidgelineError, match=r"expected one of .*'swish'"):
        blocks.gated_activation("swish", torch.ones(2, 2))
