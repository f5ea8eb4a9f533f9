import math

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import ridgeline as rl
from ridgeline.accuracy import check_no_worse

OPTIONS = [
    {},
    {"bias": True, "weight": True, "ignore_index": 3},
    {"bias": True, "softcap": 5.0},
    {"weight": True, "label_smoothing": 0.2, "z_loss": 1e-2, "softcap": 8.0},
]


def operands(device, dtype, tokens=(2, 300), width=40, classes=1001, ignored=0.3, **options):
    x = torch.randn(*tokens, width, device=device).to(dtype)
    matrix = (torch.randn(classes, width, device=device) * 2 / width**0.5).to(dtype)
    target = torch.randint(classes, tokens, device=device)
    target[torch.rand(tokens, device=device) < ignored] = options.get("ignore_index", -100)
    if options.get("bias"):
        options["bias"] = torch.randn(classes, device=device).to(dtype)
    if options.get("weight"):
        options["weight"] = torch.rand(classes, device=device) * 3 + 0.1
    return x, matrix, target, options


def unfused(x, matrix, target, bias=None, softcap=None, z_loss=0.0, weight=None, **options):
    """By PyTorch alone."""
    logits = functional.linear(x, matrix, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, len(matrix))
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    weight = None if weight is None else weight.to(logits.dtype)
    loss = functional.cross_entropy(logits, target.flatten().long(), weight, **options)
    counts, reduction = target.flatten() != options.get("ignore_index", -100), "mean"
    extra = z_loss * logits.logsumexp(-1).square() * counts if z_loss else 0 * counts
    if (reduction := options.get("reduction", reduction)) == "none":
        return (loss + extra).view(target.shape)
    return loss + extra.sum() / (counts.sum() if reduction == "mean" else 1)


def results(function, x, matrix, target, dloss=None, widen=False, **options):
    given = [x, matrix, options.pop("bias", None)]
    leaves = [
        (t.double() if widen else t).detach().requires_grad_() for t in given if t is not None
    ]
    loss = function(*leaves[:2], target, bias=leaves[2] if leaves[2:] else None, **options)
    dloss = torch.ones_like(loss) if dloss is None else dloss.to(loss.dtype)
    return [loss, *torch.autograd.grad(loss, leaves, dloss)]


def check(x, matrix, target, options, function=rl.linear_cross_entropy, scale=1.5):
    shape = target.shape if options.get("reduction") == "none" else ()
    dloss = (torch.rand(shape, device=x.device) + 0.5) * scale
    ours = results(function, x, matrix, target, dloss, **options)
    stock = results(unfused, x, matrix, target, dloss, **options)
    exact = results(unfused, x, matrix, target, dloss, widen=True, **options)
    assert ours[0].dtype == torch.float32
    rounding = max(torch.finfo(x.dtype).eps, 1e-6) * 4
    torch.testing.assert_close(ours[0].double(), exact[0], rtol=rounding, atol=rounding * 4)
    for name, *compared in zip(
        ("dx", "dweight", "dbias"), ours[1:], stock[1:], exact[1:], strict=False
    ):
        if compared[2].any():
            check_no_worse(*(result.flatten() for result in compared), name)
        else:
            assert not compared[0].any()
    assert not ours[1][target == options.get("ignore_index", -100)].any()
    return ours


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
def test_options(place, dtype, reduction, options):
    check(*operands(place, dtype, reduction=reduction, **options))


@pytest.mark.long
@settings(max_examples=12)
@given(
    tokens=st.sampled_from([(), (1,), (7, 3), (257,), (700,)]),
    width=st.sampled_from([24, 64, 100]),
    classes=st.sampled_from([31, 64, 777]),
    ignored=st.sampled_from([0, 0.6, 0.95]),
)
def test_shapes(place, tokens, width, classes, ignored):
    torch.manual_seed(0)
    x, matrix, target, options = operands(
        place, torch.bfloat16, tokens, width, classes, ignored, reduction="sum"
    )
    check(x, matrix, target.int(), options)


@pytest.mark.gpu
@pytest.mark.parametrize(("classes", "ignored"), [(50257, 0.0), (32000, 0.7)])
def test_a_real_size_repeats_bit_for_bit(classes, ignored):
    given = operands("cuda", torch.bfloat16, (3, 1111), 768, classes, ignored)
    assert all(map(torch.equal, *(results(rl.linear_cross_entropy, *given[:3]) for _ in range(2))))
    check(*given)


@pytest.mark.long
@pytest.mark.parametrize("distinct", [3, 1001])
def test_the_gradients_of_an_untrained_model(place, distinct):
    """PyTorch's are nearly exact here: each is one term, which a power of two scales."""
    x, matrix, target, _ = operands(place, torch.bfloat16, (512,), classes=8000, ignored=0)
    given = x, matrix / 8, target % distinct
    ours, stock = (results(f, *given)[1:] for f in (rl.linear_cross_entropy, unfused))
    for compared in zip(ours, stock, results(unfused, *given, widen=True)[1:], strict=True):
        errors = [(found - compared[2]).norm() for found in compared[:2]]
        assert errors[0] < 1.3 * errors[1]


def test_strided_operands_and_frozen_ones(place):
    x, matrix, target, _ = operands(place, torch.bfloat16)
    x, matrix, target = x[:, :-1], matrix.T.contiguous().T, target[:, 1:]
    check(x, matrix, target, {})
    _, dx, dmatrix = results(rl.linear_cross_entropy, x, matrix, target)
    for leaf, expected in ((x, dx), (matrix, dmatrix)):
        loss = rl.linear_cross_entropy(*(t.requires_grad_(t is leaf) for t in (x, matrix)), target)
        for _ in range(2):
            assert torch.equal(torch.autograd.grad(loss, leaf, retain_graph=True)[0], expected)
    with torch.no_grad():
        assert rl.linear_cross_entropy(x, matrix, target) == loss


@pytest.mark.parametrize("options", OPTIONS[:2], ids="+".join)
def test_huge_losses_and_shifted_logits(place, options):
    x, matrix, target, options = operands(place, torch.bfloat16, **options)
    x[0, ::7] *= 40  # losses of up to 400
    x[..., 0], matrix[:, 0] = 16, -16
    check(x, matrix, target, options)


def test_a_loss_near_zero(place, request):
    x, target = torch.eye(8, device=place).bfloat16(), torch.arange(8, device=place)
    in_epilogue = request.node.callspec.params["place"] == "cpu as a GPU"
    expected = pytest.approx(7 * math.exp(-20), rel=1e-4, abs=0 if in_epilogue else 1e-7)
    assert rl.linear_cross_entropy(x, x * 20, target).item() == expected


@pytest.mark.parametrize("options", OPTIONS[::3], ids="+".join)
def test_an_ignored_row_may_hold_anything(place, options):
    x, matrix, target, options = operands(place, torch.bfloat16, reduction="none", **options)
    dloss = torch.ones(target.shape, device=place)
    clean = results(rl.linear_cross_entropy, x, matrix, target, dloss, **options)
    x[target == -100], dloss[target == -100] = math.nan, math.inf
    assert all(
        map(
            torch.equal,
            results(rl.linear_cross_entropy, x, matrix, target, dloss, **options),
            clean,
        )
    )


@pytest.mark.parametrize("tokens", [(0,), (3, 0), (300,)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_target_may_be_ignored(place, dtype, tokens, reduction):
    *given, options = operands(place, dtype, tokens, ignored=1.1, bias=True, weight=True)
    loss, *gradients = results(rl.linear_cross_entropy, *given, reduction=reduction, **options)
    assert loss.isnan() if reduction == "mean" else not loss.any()
    assert not any(gradient.any() for gradient in gradients)


def test_a_masked_class(place):
    x, matrix, target, options = operands(place, torch.bfloat16, bias=True, reduction="none")
    options["bias"][5] = -math.inf
    target[target == 5] = 6
    check(x, matrix, target, options)
    target[0, 0] = 5
    loss, *gradients = results(rl.linear_cross_entropy, x, matrix, target, **options)
    assert loss[0, 0] == math.inf
    assert all(result.isfinite().all() for result in (loss.flatten()[1:], *gradients))


@pytest.mark.parametrize("wrong", [1001, -1, 2**40])
def test_a_target_out_of_range(where, dtype, wrong):
    x, matrix, target, _ = operands(where, dtype)
    target[1, 7] = wrong
    if where == "cpu":
        with pytest.raises(IndexError, match=f"linear_cross_entropy: target: .* got {wrong}"):
            rl.linear_cross_entropy(x, matrix, target)
        return
    loss, dx, _ = results(rl.linear_cross_entropy, x, matrix, target, reduction="none")
    assert loss.isnan().nonzero().tolist() == dx.isnan().any(-1).nonzero().tolist() == [[1, 7]]


def test_each_row_has_its_own_incoming_gradient(place, dtype):
    x, target = torch.eye(2, device=place, dtype=dtype), torch.arange(2, device=place)
    found = results(rl.linear_cross_entropy, x, x * 0, target, target * 2.0, reduction="none")
    assert found[2].tolist() == [[0, 1], [0, -1]]


def test_chunks_are_summed_in_float32(place, monkeypatch):
    monkeypatch.setattr("ridgeline.ops.linear_loss.tokens.chunk_rows", lambda *_: 2)
    x = torch.ones(600, 8, device=place, dtype=torch.bfloat16)
    target = torch.zeros(600, dtype=torch.long, device=place)
    found = results(rl.linear_cross_entropy, x, x[:2] * 0, target, reduction="sum")
    assert found[2][:, 0].tolist() == [-300, 300]  # a bfloat16 sum sticks at 256


def test_it_follows_autocast(place):
    x, matrix, target, _ = operands(place, torch.float32)
    exact = results(unfused, x, matrix, target, widen=True)
    with torch.autocast(place, torch.bfloat16):
        ours, stock = (results(f, x, matrix, target) for f in (rl.linear_cross_entropy, unfused))
    assert [result.dtype for result in ours] == [torch.float32] * 3
    assert ours[0] == rl.linear_cross_entropy(x.bfloat16(), matrix, target)
    assert ours[0] != rl.linear_cross_entropy(x, matrix, target)
    for compared in list(zip(ours, stock, exact, strict=True))[1:]:
        check_no_worse(*compared)


def test_float16_keeps_small_gradients_for_the_loss_scale(place):
    x, matrix, target, _ = operands(place, torch.float16, (600,), classes=32000, ignored=0)
    target[:] = 0
    scale = torch.tensor(65536.0 / 8, device=place)
    ours = results(rl.linear_cross_entropy, x.abs(), matrix / 4, target, scale)
    exact = results(unfused, x.abs(), matrix / 4, target, scale, widen=True)
    torch.testing.assert_close(ours[2].double(), exact[2], rtol=3e-3, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compile_with_no_recompile_for_a_new_length(device, compiled, reduction):
    function = compiled(rl.linear_cross_entropy, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate((50, 300, 1500)):
        x, matrix, target, options = operands(device, torch.bfloat16, (tokens,), bias=True)
        given = x, matrix.float(), target
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = results(function, *given, reduction=reduction, **options)
        eager = results(rl.linear_cross_entropy, *given, reduction=reduction, **options)
        assert all(map(torch.equal, found, eager))
        assert found[2].dtype == torch.float32


@pytest.mark.gpu
def test_a_graph_follows_the_targets():
    x, matrix, target, _ = operands("cuda", torch.bfloat16, (3000,), ignored=0.9)
    with torch.cuda.stream(torch.cuda.Stream()):
        results(rl.linear_cross_entropy, x, matrix, target)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = results(rl.linear_cross_entropy, x, matrix, target)
    target.random_(1001)
    graph.replay()
    assert all(map(torch.equal, found, results(rl.linear_cross_entropy, x, matrix, target)))


def test_it_never_holds_all_the_logits(device):
    from ridgeline.bench.machine import peak_bytes

    x, matrix, target, _ = operands(device, torch.float32, (8192,), 16, 4096, ignored=0)
    step = lambda: results(rl.linear_cross_entropy, x, matrix, target)  # noqa: E731
    step()
    held = torch.cuda.memory_allocated() if device == "cuda" else 0
    peak = peak_bytes(torch.nn.Identity(), step, torch.device(device)) - held
    assert peak < (0.6 if device == "cuda" else 0.3) * 8192 * 4096 * 4


@pytest.mark.long
def test_numpy_and_jax():
    x, matrix, target, options = operands("cpu", torch.float32, bias=True, label_smoothing=0.1)
    expected = results(unfused, x, matrix, target, **options)
    x, matrix, bias, target = (t.numpy() for t in (x, matrix, options["bias"], target.int()))

    def loss(x, matrix, bias):
        return rl.linear_cross_entropy(x, matrix, convert(target), bias=bias, label_smoothing=0.1)

    convert = np.asarray
    assert isinstance(found := loss(x, matrix, bias), np.ndarray)
    assert found == pytest.approx(expected[0].item(), rel=1e-5)
    convert = jax.numpy.asarray
    with jax.default_matmul_precision("highest"):
        value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(x, matrix, bias)
    for found, wanted in zip((value, *gradients), expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"linear_weight": torch.ones(5, 3)}, ValueError, r"linear_weight.shape: expected \[cl"),
        ({"linear_weight": torch.ones(0, 4)}, ValueError, "at least one class"),
        ({"linear_weight": torch.ones(5, 4).half()}, TypeError, "float32, like x, got float16"),
        ({"linear_weight": np.ones((5, 4), "f")}, TypeError, "expected a PyTorch array"),
        ({"x": torch.ones(2, 4).double()}, TypeError, "x.dtype"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target.shape: expected \[2\]"),
        ({"target": torch.zeros(2)}, TypeError, "target.dtype"),
        ({"bias": torch.ones(4)}, ValueError, r"bias.shape: expected \[5\]"),
        ({"reduction": "avg"}, ValueError, "reduction"),
        ({"softcap": 0.0}, ValueError, "softcap"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index"),
        ({"group": "world"}, TypeError, "group: expected a torch.distributed group"),
    ],
)
def test_refusals(changes, error, message):
    given = {
        "x": torch.ones(2, 4),
        "linear_weight": torch.ones(5, 4),
        "target": torch.zeros(2).long(),
    }
    with pytest.raises(error, match=f"^linear_cross_entropy: .*{message}") as raised:
        rl.linear_cross_entropy(**{**given, **changes})
    assert isinstance(raised.value, rl.RidgelineError)
