import pytest
import torch

from ridgeline import blocks
from ridgeline.blocks import Norm
from tests.support.blocks import assert_agrees, draw, norm

NORMS = {
    "rms": lambda weight, bias: Norm(weight, None, 1e-2),
    "offset": lambda weight, bias: Norm(weight, None, 1e-2, 1.0),
    "bare": lambda weight, bias: Norm(None, None, 1e-2, 1.0),
    "biased": lambda weight, bias: Norm(weight, bias, 1e-2),
    "centered": lambda weight, bias: Norm(weight, bias, 1e-2, 1.0, centered=True),
}


def all_three(x, residual, n):
    return blocks.norm(x, n), blocks.add_norm(x, residual, n), blocks.norm_beside_input(x, n)


def reference(x, residual, n):
    return norm(x, n), (norm(x + residual, n), x + residual), (norm(x, n), x)


def arguments(device, name):
    like = torch.empty(0, device=device)
    n = NORMS[name](draw(32, like=like), draw(32, like=like))
    return draw(2, 5, 32, like=like), draw(2, 5, 32, like=like), n


@pytest.mark.parametrize("name", NORMS)
def test_values_and_gradients(device, name):
    assert_agrees(all_three, reference, *arguments(device, name))


@pytest.mark.parametrize("order", ["second", "batched"])
def test_higher_derivatives(device, order):
    x, _, n = arguments(device, "offset")
    assert_agrees(blocks.norm_beside_input, lambda x, n: (norm(x, n), x), x, n, order=order)


def test_the_result_has_the_dtype_asked_for_or_the_inputs(device):
    x, residual, n = arguments(device, "rms")
    x = x.bfloat16()
    assert (blocks.can_add(x, residual), blocks.can_add(residual, x)) == (True, False)
    assert blocks.norm(x, n).dtype == torch.bfloat16
    assert blocks.add_norm(x, residual, n)[0].dtype == torch.float32
    assert blocks.norm_beside_input(x, n._replace(dtype=torch.float32))[0].dtype == torch.float32


def test_compiled(device, compiled):
    assert_agrees(compiled(all_three, backend="aot_eager"), reference, *arguments(device, "rms"))


def test_a_norm_that_nothing_used_gets_no_gradient():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.ones(8, requires_grad=True)
    blocks.norm_beside_input(x, Norm(weight, None, 1e-6))[1].sum().backward()
    assert weight.grad is None and x.grad.eq(1).all()
    blocks.norm_beside_input(x, Norm(weight, None, 1e-6))[0].sum().backward()
    torch.testing.assert_close(weight.grad, torch.rms_norm(x, [8], eps=1e-6).sum(0))
