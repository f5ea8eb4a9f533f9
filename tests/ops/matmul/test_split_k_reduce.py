"""The sum of partial products, with an epilogue."""

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline import math as m
from tests.support.gemm import LAYOUTS, check_near, check_with_gradients, coarse, laid_out

SHAPES = [(3, 70, 136), (1, 5, 33), (4, 40), (2, 3, 2, 9, 24), (0, 4, 8), (2, 0, 8)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@settings(max_examples=12)
@given(shape=st.sampled_from(SHAPES), layout=st.sampled_from(LAYOUTS))
def test_sums_and_their_gradients(device, dtype, shape, layout):
    partials, c, bias = (
        coarse(*s, device=device, dtype=dtype) for s in (shape, shape[1:], shape[-1:])
    )

    def function(acc):
        return m.silu(acc), (acc * acc).sum(-1)

    check_with_gradients(
        lambda x, c, bias: rl.split_k_reduce(
            x, c, alpha=0.5, beta=2.0, bias=bias, epilogue=function
        ),
        lambda x, c, bias: function(x.sum(0) / 2 + 2 * c + bias),
        (laid_out(partials, layout), c, bias),
        1e-2 if dtype.itemsize == 2 else 2e-5,
    )
    check_with_gradients(
        lambda x: rl.split_k_reduce(x, alpha=3.0), lambda x: 3 * x.sum(0), [partials]
    )


def test_it_finishes_a_split_gemm(device):
    a, b = coarse(4, 50, 32, device=device), coarse(4, 32, 24, device=device)
    out = torch.empty(50, 24, device=device, dtype=a.dtype)
    with torch.autocast(device):  # which is for products
        rl.split_k_reduce(
            rl.gemm(a, b, out_dtype="float32"), activation="relu", out_dtype=a.dtype, out=out
        )
    check_near(out, (a.double() @ b.double()).sum(0).relu())


def test_halves_are_summed_in_float32(device):
    assert rl.split_k_reduce(torch.ones(1024, 2, 8, device=device).bfloat16()).unique() == 1024


@pytest.mark.parametrize("width", [16, 7])
def test_integers_are_exact_and_int8_saturates(device, width):
    partials = torch.randint(2**28, (3, 5, width), device=device, dtype=torch.int32)
    assert torch.equal(rl.split_k_reduce(partials).long(), partials.sum(0))
    partials[:, 0] = 2**30
    assert rl.split_k_reduce(partials, out_dtype="float32")[0].unique() == 3 * 2**30
    assert torch.equal(rl.split_k_reduce(partials % 8, alpha=0.25), (partials % 8).sum(0) / 4)
    narrow = rl.split_k_reduce(partials % 256, alpha=0.25, out_dtype=torch.int8)
    assert torch.equal(narrow, ((partials % 256).sum(0) / 4).round().clamp(max=127).to(torch.int8))


def test_bad_arguments_are_refused(device):
    x = coarse(2, 4, 8, device=device)
    for message, arguments in {
        "partials: expected a torch": {"partials": [x, x]},
        "partials.dtype: expected .* or int32, got int8": {"partials": x.to(torch.int8)},
        "partials.shape: expected the parts' axis": {"partials": x[0, 0]},
        r"c.shape: expected one that broadcasts to \[4, 8\]": {"partials": x, "c": x},
        "out_dtype: expected": {"partials": x, "out_dtype": "int32"},
    }.items():
        with pytest.raises(rl.RidgelineError, match=f"split_k_reduce: {message}"):
            rl.split_k_reduce(**arguments)


def test_under_torch_compile_and_in_other_frameworks(compiled):
    jax = pytest.importorskip("jax")

    def function(x):
        return rl.split_k_reduce(x, activation="relu")

    x = coarse(3, 4, 8, dtype=torch.float32)
    check_with_gradients(compiled(function, backend="aot_eager"), lambda x: x.sum(0).relu(), [x])
    numpy.testing.assert_array_equal(function(x.numpy()), x.sum(0).relu())
    gradient = jax.jit(jax.grad(lambda x: function(x).sum()))(jax.numpy.asarray(x.numpy()))
    numpy.testing.assert_array_equal(gradient, (x.sum(0) > 0).expand(3, 4, 8))
