"""FP8, int8, float32 and float64 operands."""

import inspect

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline import GemmConfig as Config
from ridgeline import math as m
from ridgeline.accuracy import check_close, references
from ridgeline.ops.matmul.planning import heuristics
from tests.support.gemm import LAYOUTS, check_product, coarse, draw, laid_out, short, whole

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SIZES = st.sampled_from([1, 7, 16, 48, 129, 256, 300])
ANY_LAYOUT = st.sampled_from(LAYOUTS)
# What each may lose of the terms' magnitude, beyond float32's own error.
ROUNDINGS = {"exact": 0, "3xtf32": 2**-20, "tf32": 2**-10}


def scale_for(rows, k, kind, device):
    """Powers of two for a (rows, K) factor, and the same for each of its elements."""
    down, along = {"row": (1, k), "1x128": (1, 128), "128x128": (128, 128), "all": (rows, k)}[kind]
    scale = 2.0 ** torch.randint(-2, 3, (-(-rows // down), -(-k // along)), device=device)
    return scale, scale.repeat_interleave(down, 0)[:rows].repeat_interleave(along, 1)[:, :k]


@settings(max_examples=30)
@given(data=st.data())
def test_float8_with_every_kind_of_scale(where, data):
    (rows, columns, k), kinds = (
        (data.draw(SIZES) for _ in range(3)),
        ["row", "1x128", "128x128", "all"],
    )
    factors, scales, exact = [], [], []
    for count in (rows, columns):
        values = coarse(count, k, device=where, dtype=data.draw(st.sampled_from([E4M3, E5M2])))
        scale, spread = scale_for(count, k, data.draw(st.sampled_from(kinds)), where)
        factors.append(laid_out(values, data.draw(ANY_LAYOUT)))
        scales.append(laid_out(scale, data.draw(ANY_LAYOUT)))
        exact.append(values.double() * spread)
    options = {"scale_a": scales[0], "out_dtype": torch.float32}
    if data.draw(st.booleans()):
        result = rl.linear(*factors, scale_b=scales[1], **options)
    else:
        result = rl.gemm(factors[0], factors[1].T, scale_b=scales[1].T, **options)
    assert torch.equal(result.double(), exact[0] @ exact[1].T)


def test_scales_of_batches_vectors_and_pairs(where):
    x, pair = (
        coarse(2, 130, 256, device=where, dtype=E4M3),
        coarse(2, 136, 256, device=where, dtype=E4M3),
    )
    (first, spread), (second, _) = (scale_for(130, 256, "128x128", where) for _ in range(2))
    for kind in ("row", "1x128", "128x128"):
        scales, spreads = zip(*(scale_for(136, 256, kind, where) for _ in pair), strict=True)
        given = {"scale_b": [scale.squeeze(1) for scale in scales], "out_dtype": "float32"}
        options = {"epilogue": lambda g, u: g - 2 * u, **given}
        result = rl.linear(x, pair.unbind(), scale_a=torch.stack([first, 2 * first]), **options)
        gate, up = (half.double() * scale for half, scale in zip(pair, spreads, strict=True))
        expected = x.double() * torch.stack([spread, 2 * spread]) @ (gate - 2 * up).T
        assert torch.equal(result.double(), expected)
    result = rl.linear(x, pair[0], scale_a=0.5, scale_b=second[0, 0], out_dtype="float32")
    assert torch.equal(result, x.float() @ pair[0].float().T * 0.5 * second[0, 0])


def test_a_long_float8_sum_keeps_its_small_terms(where):
    """Left in the tensor cores, 65536 would swallow each later 1."""
    a = torch.zeros(128, 8192, device=where)
    a[:, 0], a[:, 128::32] = 256, 1
    result = rl.linear(a.to(E4M3), a.to(E4M3), out_dtype=torch.float32, split_k=1)
    assert result.unique().tolist() == [65536 + 252]


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_float8_result_saturates(where, dtype, layout):
    a, b = coarse(70, 32, device=where, dtype=dtype), coarse(32, 96, device=where, dtype=dtype)
    largest, alpha = torch.finfo(dtype).max, 2.0 ** torch.arange(96, device=where).remainder(20)
    out = laid_out(torch.empty(70, 96, device=where, dtype=dtype), layout)
    expected = (a.float() @ b.float() * alpha).clamp(-largest, largest).to(dtype)
    assert torch.equal(rl.gemm(a, b, alpha=alpha, out=out).float(), expected.float())


def test_a_float8_result_of_wider_operands_has_a_gradient(where):
    a, b = coarse(33, 16, device=where).requires_grad_(), coarse(16, 48, device=where)
    result, incoming = rl.gemm(a, b, out_dtype=E4M3), coarse(33, 48, device=where)
    assert torch.equal(result.float(), (a @ b).to(E4M3).float())
    assert torch.equal(torch.autograd.grad(result, a, incoming.to(E4M3))[0], incoming @ b.T)
    index = torch.randperm(33, device=where)
    moved = rl.gemm(a, b, out_dtype=E4M3, scatter=index)
    assert torch.equal(moved.float()[index], result.float())


@settings(max_examples=25)
@given(data=st.data())
def test_int8_is_exact(where, data):
    rows, columns, k = (data.draw(SIZES) for _ in range(3))
    a, b = (
        laid_out(whole(*s, device=where), data.draw(ANY_LAYOUT)) for s in ((rows, k), (k, columns))
    )
    dtype = data.draw(st.sampled_from([torch.int8, torch.int32]))
    alpha = data.draw(st.sampled_from([1, 2.0**-9] + [2.0**4] * (dtype == torch.int32)))
    out = laid_out(torch.empty(rows, columns, device=where, dtype=dtype), data.draw(ANY_LAYOUT))
    rl.gemm(
        a, b, alpha=alpha, out_dtype=dtype, out=out, split_k=data.draw(st.sampled_from([None, 2]))
    )
    limits = torch.iinfo(dtype)
    assert torch.equal(
        out.double(), (alpha * a.double() @ b.double()).round().clamp(limits.min, limits.max)
    )


def test_int32_results_are_exact_past_float32(where):
    a = whole(40, 4099, device=where).clamp(min=100)
    bias, expected = torch.arange(40, device=where).int() + 2**30, a.double() @ a.double().T
    assert torch.equal(rl.linear(a, a, out_dtype="int32").double(), expected)
    assert torch.equal(rl.linear(a, a, bias, out_dtype="int32").double(), expected + bias)
    nan = rl.linear(a, a, alpha=torch.nan, out_dtype="int32")
    assert not nan.any()


# Calls on an operand, a row of int32 and a row of floats; the result's dtype, and its value.
DEFAULTS = {
    "bare": (lambda a, i, f: rl.linear(a, a), torch.int32, 1600),
    "bias": (lambda a, i, f: rl.linear(a, a, i, activation="relu"), torch.int32, 1603),
    "c": (lambda a, i, f: rl.gemm(a, a.T, i), torch.int32, 1603),
    "list": (lambda a, i, f: rl.grouped_gemm([a], [a.T])[0], torch.int32, 1600),
    "groups": (lambda a, i, f: rl.grouped_gemm(a, a.T[None], offsets=i[:1]), torch.int32, 1600),
    "out": (lambda a, i, f: rl.linear(a, a, out=a[:, :3].clone()), torch.int8, 127),
    "float bias": (lambda a, i, f: rl.linear(a, a, f), torch.float32, 1600.5),
    "number": (lambda a, i, f: rl.linear(a, a, 0.5), torch.float32, 1600.5),
    "int64": (lambda a, i, f: rl.linear(a, a, i.long() << 32), torch.float32, 3 * 2**32 + 2048),
    "alpha": (lambda a, i, f: rl.linear(a, a, alpha=2**-7), torch.float32, 12.5),
    "large alpha": (lambda a, i, f: rl.linear(a, a, alpha=2**30), torch.float32, 1600 * 2**30),
    "beta": (lambda a, i, f: rl.gemm(a, a.T, i, beta=0.5), torch.float32, 1601.5),
    "scale": (lambda a, i, f: rl.linear(a, a, scale_b=2**-7), torch.float32, 12.5),
    "square": (lambda a, i, f: rl.linear(a, a, epilogue=lambda x: x * x), torch.float32, 1600**2),
    "FP8": (lambda a, i, f: rl.linear(a.to(E4M3), a.to(E5M2)), torch.float32, 1600),
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_by_default_a_sum_of_bytes_neither_saturates_nor_loses_its_fraction(device, name):
    (call, dtype, value), a = DEFAULTS[name], torch.full((3, 16), 10, device=device).to(torch.int8)
    result = call(a, torch.full((3,), 3, device=device).int(), torch.full((3,), 0.5, device=device))
    assert (result.dtype, result.unique().tolist()) == (dtype, [value])


@pytest.mark.parametrize("split_k", [1, 2])
def test_int8_sums_past_int32_are_right_or_refused(where, split_k):
    a = torch.full((2, 140000), -128, device=where, dtype=torch.int8)
    a[1] = 127
    result = rl.linear(a, a, out_dtype="float32", split_k=split_k)
    assert torch.equal(result, (a.double() @ a.double().T).float())
    half = a[:, :70000]
    for call in (
        lambda: rl.linear(a, a),
        lambda: rl.linear(a, a, out_dtype="int32", split_k=split_k),
        lambda: rl.linear(a, a, out=result.int()),
        lambda: rl.linear(half, (half, half), epilogue=lambda g, u: g + u),
    ):
        with pytest.raises(ValueError, match=r"out_dtype: expected a float, .* not fit an int32"):
            call()
    assert torch.equal(rl.linear(half, half).double(), half.double() @ half.double().T)
    with pytest.raises(ValueError, match="expected sums of up to 130944 int8 products"):
        rl.linear(a, (a, a), epilogue=lambda g, u: g * u)
    with pytest.raises(ValueError, match="GEMM 0: expected sums of up to 130944 int8 products"):
        rl.grouped_gemm([a], [a.T], out_dtype="float32")


def test_on_a_cpu_an_int32_that_overflows_by_its_values_is_refused():
    a, bias = torch.ones(2, 16, dtype=torch.int8), torch.full((2,), 2**31 - 17, dtype=torch.int32)
    assert rl.linear(a, a, bias).unique().tolist() == [2**31 - 1]
    assert torch.vmap(lambda x: rl.linear(x, a, bias))(a[None]).unique().tolist() == [2**31 - 1]
    assert rl.linear(a, -a, -bias - 1).unique().tolist() == [-(2**31)]
    for call in (
        lambda: rl.linear(a, a, bias + 1),
        lambda: rl.linear(a.numpy(), -a.numpy(), -bias.numpy() - 2),
        lambda: rl.linear(a, a, alpha=2**27, out_dtype="int32"),
        lambda: rl.split_k_reduce(torch.stack([bias, bias])),
    ):
        with pytest.raises(ValueError, match="does not fit an int32"):
            call()


def test_scaled_int8_has_gradients_for_the_epilogue_alone(where):
    a, b = whole(33, 64, device=where), whole(40, 64, device=where)
    scales = {"scale_a": torch.rand(33, 1, device=where) / 128, "scale_b": 1 / 512}
    bias = draw(40, device=where, dtype=torch.float32).requires_grad_()
    result = rl.linear(a, b, bias, activation="silu", out_dtype="float32", **scales)
    expected = m.silu(a.float() @ b.float().T * scales["scale_a"] / 512 + bias)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), bias) for y in (result, expected)))
    scales["scale_a"].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"scale_a: 8-bit .* have no gradient"):
        rl.linear(a, b, out_dtype="float32", **scales).sum().backward()


@pytest.mark.parametrize("precision", ROUNDINGS)
@settings(max_examples=8)
@given(data=st.data())
def test_float32_is_within_each_precisions_rounding(where, precision, data):
    (rows, columns, k), on = (
        (data.draw(SIZES) for _ in range(3)),
        {"device": where, "dtype": torch.float32},
    )
    a, b = (laid_out(draw(*s, **on), data.draw(ANY_LAYOUT)) for s in ((rows, k), (k, columns)))
    incoming = draw(rows, columns, **on)
    result = rl.gemm(a.requires_grad_(), b.requires_grad_(), precision=precision)
    found = result, *torch.autograd.grad(result, (a, b), incoming)
    for value, factors in zip(found, [(a, b), (incoming, b.T), (a.T, incoming)], strict=True):
        exact = references.matmul(*factors)
        check_close(value, exact._replace(slack=ROUNDINGS[precision] * exact.magnitude))


def test_tf32_rounds_rather_than_cuts(where):
    a = torch.rand(64, 512, device=where) + 1
    error = rl.linear(a, a, precision="tf32") / (a.double() @ a.double().T) - 1
    assert error.mean().abs() < 5e-5  # cutting would lose 7e-4


@pytest.mark.parametrize("compiles", [False, True])
def test_float32_follows_pytorchs_setting(compiles, compiled, monkeypatch):
    a, seen = draw(4, 4, dtype=torch.float32), []
    function = compiled(rl.gemm, backend="aot_eager") if compiles else rl.gemm
    monkeypatch.setattr(
        "ridgeline.arrays.routine.OBSERVERS", [lambda owner, *_: seen.append(owner)]
    )
    try:
        for setting in ("high", "highest"):
            torch.set_float32_matmul_precision(setting)
            function(a[: 2 + compiles], a)
    finally:
        torch.set_float32_matmul_precision("highest")
    products = [inspect.unwrap(owner.record).__self__ for owner in seen]
    assert [product.options.precision for product in products] == ["tf32", None]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("split_k", [1, 3])
def test_float64_all_the_way(where, layout, split_k):
    shapes = (2, 70, 50), (50, 37), (37,), (70, 37)
    leaves = [
        laid_out(torch.randn(s, device=where, dtype=torch.float64), layout if s[1:] else "rows")
        for s in shapes
    ]
    leaves = [x.requires_grad_() for x in leaves]

    def function(acc, bias, residual):
        h = m.gelu(acc / 7 + bias) + m.hardswish(residual) * m.silu(acc) - m.gelu_tanh(acc * 0.1)
        return (
            h,
            m.log(1 + h * h).mean(-1),
            m.max(m.tanh(h / 99), 1),
            m.sqrt(m.exp(-abs(h)) ** 0.3).sum(),
        )

    results = rl.gemm(*leaves[:2], epilogue=function, args=leaves[2:], split_k=split_k)
    expected = function(leaves[0] @ leaves[1], *leaves[2:])
    weights = [torch.rand_like(result) for result in results]
    found, wanted = ([*ys, *torch.autograd.grad(ys, leaves, weights)] for ys in (results, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-11)


def test_float64_keeps_a_symbolic_float_whole(device, compiled):
    a = torch.randn(8, 8, device=device, dtype=torch.float64)
    function = compiled(lambda x: rl.gemm(a, a, alpha=x), dynamic=True, backend="aot_eager")
    for alpha in (0.1, 0.3):
        torch.testing.assert_close(function(alpha), alpha * a @ a, rtol=1e-13, atol=1e-13)


CONFIGS = [
    heuristics.MENU[3],
    heuristics.MENU[12],
    heuristics.MENU[-3],
    Config(swap=True, tile_m=64, tile_n=16),
    Config(split_k=2),
    Config(split_k=3, split_mode="cluster", tile_m=64),
    Config(kind="portable", split_k=2),
]


@pytest.mark.parametrize("config", CONFIGS, ids=short)
def test_each_kind_of_kernel_takes_each_type(device, config):
    a, b = coarse(600, 400, device=device), coarse(528, 400, device=device)
    (scale_a, left), (scale_b, right) = (
        scale_for(600, 400, "1x128", device),
        scale_for(528, 400, "128x128", device),
    )
    scales = {"scale_a": scale_a, "scale_b": scale_b, "out_dtype": "float32"}
    result = rl.linear(a.to(E4M3), b.to(E5M2), **scales, config=config)
    assert torch.equal(result.double(), (a.double() * left) @ (b.double() * right).T)
    check_product(rl.linear(a.float(), b.float(), precision="tf32", config=config), a, b.T)
    a, b = whole(600, 400, device=device), whole(528, 400, device=device)
    result = rl.linear(a, b, out_dtype="int32", config=config)
    assert torch.equal(result.double(), a.double() @ b.double().T)


REFUSED = {
    "precision: expected 'exact', 'tf32' or '3xtf32'": lambda f: {"precision": "high"},
    "b.dtype: expected float8_e4m3fn, like a, got int8": lambda f: {
        "b": f(256, 300).to(torch.int8)
    },
    "out_dtype: expected .* or float8_e5m2, got int8": lambda f: {"out_dtype": "int8"},
    r"scale_b.shape: .* could also be scales by blocks.* \[2, 1, 300\]": lambda f: {
        "b": f(2, 256, 300).to(E4M3),
        "scale_b": f(2, 300),
    },
    "scale_a: expected None, since": lambda f: {
        "a": f(4, 256).half(),
        "b": f(256, 8).half(),
        "scale_a": 2.0,
    },
    "scale_a: expected a Python float": lambda f: {"scale_a": "one"},
    "scale_a.dtype: expected float32": lambda f: {"scale_a": f(4, 1).half()},
    "scale_a.shape: expected 1, 4 or 1 along M and 1 or 2 along K": lambda f: {"scale_a": f(4, 3)},
    r"scale_b.shape: expected 1, 300 or 3 along N .* got \[300, 1\]": lambda f: {
        "scale_b": f(300, 1)
    },
    r"scale_b.shape: expected batch axes .* to \[\], got \[2, 1, 1\]": lambda f: {
        "scale_b": f(2, 1, 1)
    },
    "scale_a.shape: .*only FP8 has scales by blocks": lambda f: {
        "a": f(4, 256).to(torch.int8),
        "b": f(256, 8).to(torch.int8),
        "scale_a": f(4, 2),
    },
    r"scale_b.shape: .* got \[5, 300\]\. .* its shape is \[5, 1, 300\]": lambda f: {
        "b": f(5, 256, 300).to(E4M3),
        "scale_b": f(5, 300),
    },
    r"scale_b.shape: .* its shape is \[2, 1, 8\]": lambda f: {
        "a": f(4, 256).to(torch.int8),
        "b": f(2, 256, 8).to(torch.int8),
        "scale_b": f(2, 8),
    },
    r"scale_b\[1\]: expected the blocks of": lambda f: {
        "b": [f(256, 300).to(E4M3)] * 2,
        "scale_b": (f(2, 3), 1.0),
        "epilogue": lambda g, u: g * u,
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused(device, message):
    def make(*shape):
        return torch.ones(shape, device=device)

    with pytest.raises(rl.RidgelineError, match=f"gemm: {message}"):
        rl.gemm(
            **{"a": make(4, 256).to(E4M3), "b": make(256, 300).to(E4M3)} | REFUSED[message](make)
        )


def test_eight_bits_under_torch_compile(device, compiled):
    def both(x, weight, scale):
        scaled = rl.linear(
            x.to(E4M3), weight.to(E4M3), scale_a=scale, scale_b=0.5, out_dtype=x.dtype
        )
        return scaled, rl.linear(x.to(torch.int8), weight.to(torch.int8))

    function = compiled(both, dynamic=True, backend="aot_eager")
    for stance, rows in (("default", 7), ("fail_on_recompile", 33)):
        args = (
            coarse(rows, 256, device=device) * 4,
            coarse(24, 256, device=device) * 4,
            torch.rand(rows, 2, device=device),
        )
        with torch.compiler.set_stance(stance):
            assert all(map(torch.equal, function(*args), both(*args)))


@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_eight_bits_in_other_frameworks(framework):
    jax = pytest.importorskip("jax")
    a, b = whole(5, 2100).clamp(min=100).numpy(), coarse(130, 256).float().numpy()
    scale, spread = (x.numpy() for x in scale_for(130, 256, "128x128", "cpu"))

    def both(a, b, scale):
        return rl.linear(a, a, 1, out_dtype="int32"), rl.linear(
            b, b, scale_a=scale, out_dtype="float32"
        )

    args = a, b.astype("float8_e4m3fn"), scale
    sums, scaled = (
        jax.jit(both)(*jax.device_put(args, jax.devices("cpu")[0]))
        if framework == "jax"
        else both(*args)
    )
    numpy.testing.assert_array_equal(sums, a.astype("int32") @ a.astype("int32").T + 1, strict=True)
    numpy.testing.assert_array_equal(scaled, (b * spread) @ b.T)
