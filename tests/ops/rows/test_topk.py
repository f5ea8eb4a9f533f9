"""`rl.topk` against a stable sort."""

import math

import jax
import numpy
import pytest
import torch

import ridgeline as rl
from tests.ops.matmul.test_plans import GPUS, check_compiles
from tests.ops.sdpa.test_frameworks import to_jax

# On a GPU these reach each kernel, several rounds of candidates, and several passes over a row.
SIZES = [(1, 1), (5, 5), (60, 4), (128, 8), (257, 64), (1024, 9), (300, 100), (4097, 1), (9001, 50)]
SIZES += [(2048, 64), (2000, 256), (20000, 600), (4500, 4400), (128256, 50)]


def check(x, k, function=rl.topk):
    values, indices = function(x, k)
    expected = x.detach().cpu().sort(stable=True, descending=True).indices[..., :k]
    torch.testing.assert_close(indices.cpu(), expected, rtol=0, atol=0)
    bits = {2: torch.int16, 4: torch.int32}[x.itemsize]
    assert torch.equal(values.detach().view(bits), x.detach().view(bits).gather(-1, indices))
    return values, indices


def awkward(width, dtype, device):
    """Random, with many ties, rising, constant, and with every kind of special value."""
    x = torch.randn(7, width, device=device)
    x[1], x[2], x[3] = x[1].round(), x[2].sort().values, -math.inf
    x[4] = x[4].sign() * 0
    x[5, ::3], x[5, width // 2 :: 50], x[5, -1] = math.inf, -math.nan, math.nan
    x[6] *= torch.finfo(dtype).tiny / 8
    return x.to(dtype)


@pytest.mark.parametrize(("width", "k"), SIZES)
def test_values_and_indices(device, dtype, width, k):
    check(awkward(width, dtype, device), k)


@pytest.mark.parametrize("width", [96, 5000])
def test_any_layout(device, width):
    x = torch.randn(2, 3, 2, 2, width + 3, device=device).bfloat16()
    for view in (
        x[..., 3:],
        x.transpose(0, 2)[..., :width],
        x[0, 0, 0, 0],
        x[..., ::2],
        x[0, 1].mT,
    ):
        check(view, 2)
    check(x[0, :1, 0].expand(4, 2, -1), numpy.int64(3))


@pytest.mark.parametrize(("shape", "k"), [((4, 3, 50), 7), ((0, 5), 2), ((3, 5), 0), ((3, 0), 0)])
def test_the_gradient(device, dtype, shape, k):
    x = torch.randn(shape, device=device).to(dtype).requires_grad_()
    values, indices = check(x, k)
    dy = torch.randn(k, device=device).to(dtype).expand_as(values)
    assert not indices.requires_grad
    assert torch.equal(*(torch.autograd.grad(y, x, dy)[0] for y in (values, x.gather(-1, indices))))


def test_refusals():
    x = torch.randn(3, 5)
    for given, kind, message in (
        ((x, 6), ValueError, "topk: k: expected 0 to 5, the width of x, got 6"),
        ((x, -1), ValueError, "expected 0 to 5"),
        ((x, 2.0), TypeError, "k: expected an int"),
        ((x[0, 0], 1), ValueError, "expected at least one axis"),
        ((x.long(), 1), TypeError, "x.dtype: expected float16, bfloat16 or float32"),
    ):
        with pytest.raises(kind, match=message):
            rl.topk(*given)


def test_second_derivatives_and_vmap(device):
    x = torch.randn(3, 4, 9, device=device, requires_grad=True)
    check(x, 3, lambda x, k: torch.vmap(lambda item: rl.topk(item, k))(x))
    found = []
    for function in (rl.topk, torch.topk):
        (gradient,) = torch.autograd.grad(function(x, 3)[0].pow(3).sum(), x, create_graph=True)
        found.append(torch.autograd.grad(gradient.square().sum(), x))
    torch.testing.assert_close(*found)


@pytest.mark.long
def test_torch_compile(device, compiled):
    function = compiled(rl.topk, dynamic=True, backend="aot_eager")
    for shape, k in (((6, 40), 3), ((5, 33), 4)):
        x = torch.randn(shape, device=device, requires_grad=True)
        values, indices = check(x, k, function)
        values.sum().backward()
        assert torch.equal(x.grad, torch.zeros_like(x).scatter(-1, indices, 1))


@pytest.mark.long
def test_numpy_and_jax(device):
    x = torch.randn(2, 5, 40)
    check(x, 3, lambda x, k: map(torch.from_numpy, rl.topk(x.numpy(), k)))

    def both_directions(function):
        def loss(x):
            values, indices = function(x, 3)
            return (values**2).sum(), indices

        return jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(to_jax(x, device))

    for ours, theirs in zip(*map(both_directions, (rl.topk, jax.lax.top_k)), strict=True):
        numpy.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 2**17])
def test_offsets_past_32_bits(width):
    x = torch.randn(2**31 // width + 3, width, device="cuda", dtype=torch.bfloat16)
    check(x[-5:], 4, lambda _, k: [found[-5:] for found in rl.topk(x, k)])


@pytest.mark.parametrize(
    "capability",
    [pytest.param(x, marks=pytest.mark.long if x == 90 else pytest.mark.slow) for x in GPUS],
)
def test_its_kernels_do_not_spill(capability):
    def call():
        for width, dtype in ((128, torch.bfloat16), (1023, torch.float32), (9001, torch.float16)):
            x = torch.zeros(2, width, dtype=dtype, requires_grad=width == 128)
            if (values := rl.topk(x, 8)[0]).requires_grad:
                values.sum().backward()

    check_compiles(call, capability)
