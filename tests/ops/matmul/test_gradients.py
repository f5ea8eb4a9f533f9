"""Gradients, autocast, torch.compile and the other frameworks."""

import numpy
import pytest
import torch
from torch.nn import functional

import ridgeline as rl
from ridgeline import math as m
from ridgeline.accuracy import check_no_worse
from tests.support.gemm import check_near, coarse, draw, widened


def head(acc, bias, residual, scale):
    h = m.gelu(acc + bias) * scale + residual
    return h, (h * h).sum(axis=-1)


def swiglu(gate, up):
    return m.silu(gate) * up


def gradients(function, tensors, incoming):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, incoming.to(result.dtype))


def saved_by(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call()
    return [(tuple(tensor.shape), tensor.dtype) for tensor in saved]


@pytest.mark.parametrize("activation", [None, "relu", "hardswish", "gelu", "tanh"])
def test_no_worse_than_pytorch(where, activation):
    tensors = draw(3, 50, 96, device=where), draw(72, 96, device=where) / 8, draw(72, device=where)
    finish, incoming = (
        getattr(functional, activation or "_", lambda x: x),
        draw(3, 50, 72, device=where),
    )

    def stock(*args):
        return finish(functional.linear(*args))

    ours = gradients(lambda *args: rl.linear(*args, activation=activation), tensors, incoming)
    theirs, exact = (gradients(stock, given, incoming) for given in (tensors, widened(*tensors)))
    for results in zip(ours, theirs, exact, strict=True):
        check_no_worse(*results)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 4, 5), (1, 5, 3)),
        ((4, 5), (2, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0, 4, 5), (5, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
def test_broadcast_operands_get_their_gradients(device, a_shape, b_shape, gated):
    a, b, up = (coarse(*shape, device=device) for shape in (a_shape, b_shape, b_shape))
    alpha, c = torch.tensor(0.5, device=device), coarse(*(a @ b).shape[-1:], device=device)
    incoming = coarse(*(a @ b).shape, device=device)
    tensors, ours, stock = (
        (a, b, c, alpha),
        lambda a, b, c, alpha: rl.gemm(a, b, c, alpha=alpha, beta=2.0),
        lambda a, b, c, alpha: alpha * (a @ b) + 2 * c,
    )
    if gated:
        tensors, ours, stock = (
            (a, b, up),
            lambda a, *pair: rl.linear(
                a, [x.mT if x.ndim > 1 else x for x in pair], epilogue=swiglu
            ),
            lambda a, b, up: swiglu(a @ b, a @ up),
        )
    exact = gradients(stock, widened(*tensors), incoming)
    for found, expected in zip(gradients(ours, tensors, incoming), exact, strict=True):
        check_near(found, expected, 1e-2)


def test_gradcheck_in_float64():
    shapes = (2, 3, 4), (4, 5), (5,), (2, 3, 5), (), (3, 1)
    tensors = [draw(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]

    def function(a, b, bias, residual, scale, captured):
        def epilogue(acc, *args):
            h, squares = head(captured * acc, *args)
            return h, m.log(squares) * scale, (abs(h) ** scale).min(0), h > 0

        return rl.gemm(a, b, epilogue=epilogue, args=(bias, residual, scale))[:3]

    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)


def test_a_tied_maximum_shares_an_expanded_gradient(device):
    a = torch.ones(2, 1, device=device).half()
    b = torch.tensor([[3, 1, 3, 3, 3]], device=device).half().requires_grad_()
    rl.gemm(a, b, epilogue=lambda acc: acc.max(-1)).sum().backward()
    assert b.grad.tolist() == [[0.5, 0, 0.5, 0.5, 0.5]]


def test_an_operand_with_the_shape_of_a_sum(device):
    a, bias = coarse(4, 8, device=device), torch.zeros(4, 1, device=device).requires_grad_()
    rl.gemm(a, a.T, bias=bias, epilogue=lambda acc: acc.sum(-1)).sum().backward()
    assert bias.grad.unique().tolist() == [4]


def test_a_small_difference_of_large_values_keeps_its_gradient(device):
    a, b = (draw(*shape, device=device) + 2 for shape in ((8, 8), (8, 8)))
    target = (a.float() @ b.float() + 0.01).requires_grad_()
    rl.gemm(a, b, epilogue=lambda acc: (acc - target) * (acc - target)).sum().backward()
    torch.testing.assert_close(target.grad, torch.full_like(target, 0.02), rtol=0.01, atol=0)


def test_only_what_the_backward_reads_is_saved():
    x, weight, bias = (draw(*shape).requires_grad_() for shape in ((2, 3), (4, 3), (4,)))
    factors, half = [((2, 3), x.dtype), ((4, 3), x.dtype)], ((2, 4), x.dtype)
    assert saved_by(lambda: rl.linear(x, weight, bias, c=draw(2, 4))) == factors
    assert saved_by(lambda: rl.linear(x, weight.detach())) == factors[1:]
    assert saved_by(lambda: rl.linear(x, weight, bias, activation="gelu")) == [*factors, half]
    assert saved_by(lambda: rl.linear(x, (weight, weight), epilogue=swiglu))[3:] == [half, half]
    assert saved_by(lambda: rl.linear(x, weight, epilogue=m.exp))[2:] == [((2, 4), torch.float32)]


@pytest.mark.long
@pytest.mark.parametrize("compiles", [False, True])
def test_it_follows_autocast(device, compiled, compiles):
    tensors = [coarse(*s, device=device, dtype=torch.float32) for s in ((8, 16), (32, 16), (32,))]
    incoming = coarse(8, 32, device=device)

    def layer(*args):
        with torch.autocast(device, torch.bfloat16):
            return rl.linear(*args, activation="relu")

    function = compiled(layer) if compiles else layer
    assert function(*tensors).dtype == torch.bfloat16
    exact = gradients(lambda *args: functional.linear(*args).relu(), tensors, incoming)
    for found, expected in zip(gradients(function, tensors, incoming), exact, strict=True):
        assert found.dtype == torch.float32
        check_near(found, expected, 4e-3)


@pytest.mark.long
@pytest.mark.parametrize("decorate", [lambda f: f, rl.epilogue], ids=["plain", "traced once"])
def test_compiles_whole_for_any_length(device, compiled, decorate):
    fused, config = decorate(head), rl.GemmConfig(tile_m=64, split_k=2)

    def block(x, weight, bias):
        h, squares = rl.linear(x, weight, epilogue=fused, args=(bias, x, 0.5), config=config)
        y = rl.linear(h, (weight, weight.T), epilogue=lambda g, u: bias + swiglu(g, u) / 64)
        peak = rl.gemm(
            y,
            weight,
            epilogue=lambda acc: m.sqrt(abs(acc).max(-1) + (acc * acc).mean() + x.shape[1]),
        )
        return rl.gemm(y, weight, y, activation="tanh") * (squares / 64 + peak)[..., None]

    function = compiled(block, dynamic=True)
    for stance, length in (("default", 7), ("fail_on_recompile", 33)):
        tensors = [draw(*shape, device=device) / 2 for shape in ((2, length, 24), (24, 24), (24,))]
        incoming = draw(2, length, 24, device=device)
        with torch.compiler.set_stance(stance):
            found = gradients(function, tensors, incoming)
        for ours, eager in zip(found, gradients(block, tensors, incoming), strict=True):
            check_near(ours, eager, 2e-2)


@pytest.mark.long
def test_a_compiled_closure_is_never_stale(device, compiled):
    a, out = torch.ones(8, 1, device=device).half(), torch.empty(8, 8, device=device).half()
    function = compiled(
        lambda alpha: rl.gemm(a, a.T, alpha=alpha, epilogue=lambda x: x * scale, out=out)
    )
    for scale in range(1, 13):
        scale /= 4
        function(scale + 1)
        assert out.unique().tolist() == [scale * (scale + 1)]


def test_a_captured_tensor_on_the_left_of_each_operator(compiled):
    a, x = coarse(4, 4), coarse(4).abs() + 1

    def function(acc):
        compared = (x < acc) ^ (x <= acc) ^ (x > acc) ^ (x >= acc) ^ (x == acc) ^ (x != acc)
        logical = ((x > 1.3) & (acc > 0), (x > 1.3) | (acc > 0), (x > 1.3) ^ (acc > 0))
        return x + acc * (x - acc), x * acc, x / (acc + 9), x**acc, compared, *logical

    def call():
        return rl.gemm(a, a, epilogue=function, out_dtype=torch.float32)

    for results in (call(), compiled(call, backend="aot_eager")()):
        torch.testing.assert_close(results, function(a.float() @ a.float()))


@pytest.mark.gpu
def test_a_training_step_in_a_graph():
    tensors = [draw(*shape, device="cuda") / 4 for shape in ((64, 32), (40, 32), (40,))]
    incoming = draw(64, 40, device="cuda")

    def step():
        return gradients(lambda *args: rl.linear(*args, activation="silu"), tensors, incoming)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    tensors[0].normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_an_epilogue_runs_on_numpy_arrays(dtype):
    pytest.importorskip("ml_dtypes")
    tensors = [coarse(*shape) for shape in ((2, 5, 8), (8, 6), (6,), (5, 6))]
    a, b, bias, residual = (tensor.float().numpy().astype(dtype) for tensor in tensors)
    h, squares = rl.gemm(a[..., ::-1], b[::-1], epilogue=lambda x: head(x, bias, residual, 0.5))
    assert (h.dtype, squares.dtype) == (a.dtype, numpy.float32)
    a, b, bias, residual = widened(*tensors)
    for result, expected in zip((h, squares), head(a @ b, bias, residual, 0.5), strict=True):
        check_near(torch.tensor(result.astype("float32")), expected, 4e-3)


def test_an_unused_result_adds_no_nan_under_jax():
    jax = pytest.importorskip("jax")
    zeros = jax.device_put(numpy.zeros((2, 2), "float32"), jax.devices("cpu")[0]).astype("float16")
    first = jax.grad(lambda a: rl.gemm(a, a + 1, epilogue=lambda x: (x, m.sqrt(x * x)))[0].sum())
    assert first(zeros).tolist() == [[2, 2], [2, 2]]


def test_jax_differentiates_an_epilogue(device):
    jax = pytest.importorskip("jax")
    place = jax.devices("gpu" if device == "cuda" else "cpu")[0]
    tensors = [coarse(*shape) for shape in ((2, 5, 7), (7, 6), (6,), (5, 6))]

    def ours(a, b, *args):
        h, squares, mask = rl.gemm(
            a, b, epilogue=lambda x: (*head(x, *args, 0.5), x > 0), split_k=2
        )
        return (h * mask).astype("float32").sum() + squares.sum()

    def stock(a, b, *args):
        h, squares = head(a @ b, *args, 0.5)
        return (h * (a @ b > 0)).sum() + squares.sum()

    arrays = [jax.device_put(x.float().numpy(), place).astype("bfloat16") for x in tensors]
    found = jax.jit(jax.grad(ours, range(4)))(*arrays)
    exact = gradients(stock, widened(*tensors), torch.ones(()))
    for gradient, expected in zip(found, exact, strict=True):
        check_near(torch.tensor(numpy.asarray(gradient, "float32")), expected, 2e-2)
