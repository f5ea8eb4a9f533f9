"""An epilogue's gradient is that of its operations, so it may not ask for another."""

from functools import partial

import pytest
import torch

import ridgeline as rl

A = torch.arange(4.0).view(2, 2).requires_grad_()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 1 * x

    @staticmethod
    def backward(ctx, dy):
        return -dy


def with_a_constant_gate(acc):
    with torch.no_grad():
        gate = acc >= 0
    return acc * gate


class Holder:
    def __init__(self, held):
        self.held = held

    def __call__(self, acc):
        return self.held.apply(acc)


OP = rl.Op("reversed", lambda x: 1 * x, lambda ctx, dy: -dy)
reverse = Reversed.apply
EPILOGUES = [
    with_a_constant_gate,
    rl.epilogue(lambda acc: Reversed.apply(acc)),
    lambda acc: reverse(acc),
    (lambda held: lambda acc: held(acc))(Reversed.apply),
    Holder(Reversed),
    lambda acc: OP(acc),
]


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_it_is_refused(epilogue, compiles):
    def run():
        return rl.gemm(A, A, epilogue=epilogue)

    if epilogue is not EPILOGUES[-1]:
        with torch.no_grad():
            assert torch.equal(run(), A @ A)
    torch.compiler.reset()
    with pytest.raises(TypeError, match="the fused gradient would ignore"):
        (torch.compile(run, backend="eager") if compiles else run)()


class Shift(torch.nn.Module):
    def forward(self, acc, by=1.0):
        return acc + by


@pytest.mark.long
def test_the_search_for_one_breaks_no_graph():
    layer, row = Shift(), torch.ones(2)
    outer = [layer, layer.forward, partial(layer, by=row), lambda x: layer(x) * row, rl.math.gelu]

    def run():
        inner = [lambda x: layer(x, row), partial(lambda x, k: x * k, k=2.0)]
        given = [rl.gemm(A, A, epilogue=lambda x, k: layer(x, k) * row, args=(row,))]
        return given + [rl.gemm(A, A, epilogue=f) for f in (*outer, *inner)]

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(run, backend="eager", fullgraph=True)(), run())
