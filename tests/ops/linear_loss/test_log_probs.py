import math
from functools import partial

import jax
import numpy as np
import pytest
import torch

import ridgeline as rl
from ridgeline.accuracy import check_no_worse
from ridgeline.bench.machine import peak_bytes
from ridgeline.ops.linear_loss import heads, log_probs
from tests.support.heads import check, head, log_softmax, results, widened

FROZEN, TRAINED = 1, 3
HEADS = pytest.mark.parametrize("trained", [FROZEN, TRAINED], ids=["frozen", "trained"])
CAPPED = {"temperature": 0.7, "softcap": 5.0}


def operands(device, dtype, tokens=(2, 200), ignored=0.3, **options):
    x, matrix, bias = head(device, dtype, tokens, **options)
    target = torch.randint(len(matrix), tokens, device=device)
    return x, matrix, bias, target.masked_fill(torch.rand(tokens, device=device) < ignored, -100)


def ours(x, matrix, bias, target, **options):
    return rl.linear_log_probs(x, matrix, target, bias=bias, **{"entropy": True, **options})


def stock(x, matrix, bias, target, **options):
    every = log_softmax(x, matrix, bias, **options)
    found = every.gather(-1, target.long().clip(0)[..., None])[..., 0]
    entropy = -(every.exp() * every.clip(-1e4)).sum(-1)
    return found.where(target != -100, 0), entropy.where(target != -100, 0)


def weights_for(target, used=(True, False)):
    return [torch.randn(target.shape, device=target.device) if flag else None for flag in used]


def check_all(given, trained=TRAINED, used=(True, False), **options):
    pair = partial(ours, **options), partial(stock, **options)
    found, gradients = check(*pair, given, trained, weights_for(given[3], used))
    assert not any(x[given[3] == -100].any() for x in (*found, gradients[0]))


@HEADS
@pytest.mark.parametrize("options", [{}, CAPPED], ids="+".join)
def test_results_and_gradients(place, dtype, trained, options):
    check_all(operands(place, dtype, bias=bool(options)), trained, **options)


@HEADS
@pytest.mark.parametrize("used", [(True, True), (False, True)], ids=["both", "alone"])
def test_the_entropy_takes_a_gradient(place, dtype, trained, used):
    check_all(operands(place, dtype, bias=True), trained, used, **CAPPED)


@HEADS
@pytest.mark.parametrize(("tokens", "width", "classes"), [((), 24, 31), ((257,), 100, 1600)])
def test_other_shapes_and_strides(place, trained, tokens, width, classes):
    x, matrix, _, target = operands(place, torch.bfloat16, tokens, 0, width=width, classes=classes)
    x = torch.stack([x, x], -1)[..., 0]
    check_all((x, matrix.T.contiguous().T, None, target.int()), trained)


@pytest.mark.gpu
@HEADS
@pytest.mark.parametrize(("classes", "ignored"), [(50257, 0.0), (32000, 0.7)])
def test_a_real_size_repeats_bit_for_bit(trained, classes, ignored):
    given = operands("cuda", torch.bfloat16, (3, 1111), ignored, width=768, classes=classes)
    first, second = (sum(results(ours, given, trained), ()) for _ in range(2))
    assert all(map(torch.equal, first, second))
    check_all(given, trained)


def test_a_reference_gets_the_very_same_numbers(place):
    given = operands(place, torch.bfloat16)
    with torch.no_grad():
        alone = ours(*given, entropy=False)
    for trained in (FROZEN, TRAINED):
        assert torch.equal(results(ours, given, trained)[0][0], alone)


@HEADS
def test_a_second_backward_finds_what_the_first_did(place, trained):
    x, matrix, _, target = operands(place, torch.bfloat16)
    leaves = [x.requires_grad_(), matrix.requires_grad_()] if trained > 1 else [x.requires_grad_()]
    total = rl.linear_log_probs(x, matrix, target).sum()
    first, second = (torch.autograd.grad(total, leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@HEADS
def test_unlikely_targets_and_shifted_logits(place, trained):
    x, matrix, _, target = given = operands(place, torch.bfloat16)
    x[0, ::7] *= 16  # log-probabilities down to -200
    x[..., 0], matrix[:, 0] = 8, -16
    found, expected = (f(*x) for f, x in ((ours, given), (stock, map(widened, given))))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4, check_dtype=False)
    weights = weights_for(target)
    each = [(ours, given), (stock, given), (stock, [*map(widened, given)])]
    for compared in zip(*(results(*x, trained, weights)[1] for x in each), strict=True):
        check_no_worse(*compared)


@HEADS
def test_a_probability_near_one_keeps_its_digits(place, trained):
    x, target = torch.eye(8, device=place).bfloat16(), torch.arange(8, device=place)
    (found, _), (dx, *_) = results(ours, (x, x * 30, None, target), trained)
    assert found[0].item() == pytest.approx(-7 * math.exp(-30), rel=1e-4, abs=0)
    assert dx[0, 0].item() == pytest.approx(30 * 7 * math.exp(-30), rel=1e-2, abs=0)


@HEADS
def test_an_ignored_row_may_hold_anything(place, trained):
    x, _, _, target = given = operands(place, torch.bfloat16)
    weights = weights_for(target)
    clean = sum(results(ours, given, trained, weights), ())
    x[target == -100], weights[0][target == -100] = math.nan, math.inf
    assert all(map(torch.equal, sum(results(ours, given, trained, weights), ()), clean))


@HEADS
@pytest.mark.parametrize("tokens", [(3, 0), (300,)])
def test_no_token_may_count(place, trained, tokens):
    given = operands(place, torch.bfloat16, tokens, ignored=1.1, bias=True)
    found, gradients = results(ours, given, trained)
    assert [x.shape for x in found] == [tokens] * 2
    assert not any(x.any() for x in (*found, *gradients))


def test_a_masked_class(place):
    _, _, bias, target = given = operands(place, torch.bfloat16, bias=True)
    bias[5], target[target == 5] = -math.inf, 6
    check_all(given, used=(True, True))
    target[0, 0] = 5
    (found, entropy), gradients = results(ours, given)
    assert found[0, 0] == -math.inf
    assert all(x.isfinite().all() for x in (found.flatten()[1:], entropy, *gradients))


@HEADS
@pytest.mark.parametrize("wrong", [1001, -1, 2**40])
def test_a_target_out_of_range(where, trained, wrong):
    given = operands(where, torch.bfloat16)
    given[3][1, 7] = wrong
    if where == "cpu":
        with pytest.raises(IndexError, match=f"linear_log_probs: target: .* got {wrong}"):
            ours(*given)
        return
    found, (dx, *_) = results(ours, given, trained)
    assert [x.isnan().nonzero().tolist() for x in (*found, dx.sum(-1))] == [[[1, 7]]] * 3


def test_the_statistics_that_trainers_log(place):
    x, matrix, bias, target = operands(place, torch.bfloat16, (600,), ignored=0, bias=True)
    logits = (x.double() @ matrix.double().T + bias) * 0.5
    target[::2] = logits.argmax(-1)[::2]
    names = "is_top1", "mean_logits", "log_sum_sq_probs"
    _, *found = log_probs.with_statistics(
        (x, matrix, bias), target, heads.scaling(2, None), -1, names
    )
    squares = logits.softmax(-1).square().sum(-1).log()
    expected = [(logits.argmax(-1) == target).double(), logits.mean(-1), squares]
    torch.testing.assert_close([x.double() for x in found], expected, rtol=1e-4, atol=1e-5)
    tied = log_probs.with_statistics((x * 0, matrix, None), target % 3, (1.0, None), -1, names[:1])
    assert torch.equal(tied[1].bool(), target % 3 == 0)


@HEADS
def test_it_follows_autocast(place, trained):
    x, matrix, _, target = given = operands(place, torch.float32)
    exact = results(stock, [*map(widened, given)], trained)[1]
    with torch.autocast(place, torch.bfloat16):
        found, original = (results(f, given, trained) for f in (ours, stock))
    assert torch.equal(found[0][0], ours(x.bfloat16(), matrix, None, target)[0])
    for compared in zip(found[1], original[1], exact, strict=True):
        check_no_worse(*compared)


def test_float16_keeps_small_gradients(place):
    x, matrix, _, target = operands(place, torch.float16, (300,), ignored=0, classes=8000)
    given, weights = (
        (x.abs() * 64, matrix / 256, None, target * 0),
        [torch.full_like(x[:, 0], 2**-12)],
    )
    exact = results(stock, [*map(widened, given)], weights=weights)[1][1]
    found = results(ours, given, weights=weights)[1][1]
    torch.testing.assert_close(found.double(), exact, rtol=3e-3, atol=0)


@HEADS
def test_it_never_holds_all_the_logits(device, trained):
    sizes = (torch.bfloat16, 32768, 8192) if device == "cuda" else (torch.float32, 8192, 1024)
    dtype, tokens, classes = sizes
    given = operands(device, dtype, (tokens,), ignored=0, width=16, classes=classes)
    results(ours, given, trained)
    held = torch.cuda.memory_allocated() if device == "cuda" else 0
    peak = peak_bytes(
        torch.nn.Identity(), lambda: results(ours, given, trained), torch.device(device)
    )
    assert peak - held < tokens * classes * 2


def test_second_derivatives_and_vmap():
    given = operands("cpu", torch.float32, (5,), width=8, classes=11, bias=True)

    def curvature(function):
        x = given[0].clone().requires_grad_()
        total = sum(y.sum() for y in function(x, *given[1:], **CAPPED))
        (dx,) = torch.autograd.grad(total, x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)

    torch.testing.assert_close(curvature(ours), curvature(stock))
    torch.testing.assert_close(torch.vmap(ours, (0, None, None, 0))(*given), stock(*given))


@pytest.mark.slow
@HEADS
def test_compile_with_no_recompile_for_a_new_length(device, compiled, trained):
    function = compiled(partial(ours, entropy=False), dynamic=True, backend="aot_eager")
    for index, tokens in enumerate((50, 1500)):
        given = operands(device, torch.bfloat16, (tokens,), bias=True)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check(function, lambda *x: stock(*x)[0], given, trained)


@pytest.mark.gpu
@HEADS
def test_a_graph_follows_the_targets(trained):
    given = operands("cuda", torch.bfloat16, (3000,), ignored=0.9)
    with torch.cuda.stream(torch.cuda.Stream()):
        results(ours, given, trained)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = sum(results(ours, given, trained), ())
    given[3].random_(len(given[1]))
    graph.replay()
    assert all(map(torch.equal, found, sum(results(ours, given, trained), ())))


@pytest.mark.long
def test_numpy_and_jax():
    given = operands("cpu", torch.float32, (2, 70), classes=100, bias=True)
    expected, gradients = results(stock, given, weights=[torch.ones(2, 70)] * 2)
    *arrays, target = (x.numpy() for x in (*given[:3], given[3].int()))

    def total(*arrays):
        found = ours(*arrays, jax.numpy.asarray(target))
        return found[0].sum() + found[1].sum(), found

    with jax.default_matmul_precision("highest"):
        theirs, found = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*arrays)
    pairs = zip((*ours(*arrays, target), *found, *theirs), expected * 2 + gradients, strict=True)
    for result, wanted in pairs:
        np.testing.assert_allclose(result, wanted.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"linear_weight": torch.ones(5, 3)}, ValueError, r"linear_weight.shape: expected \[cl"),
        ({"x": [1.0]}, TypeError, "x: expected a torch"),
        ({"target": torch.zeros(3).long()}, ValueError, r"target.shape: expected \[2\]"),
        ({"target": torch.zeros(2)}, TypeError, "target.dtype"),
        ({"bias": torch.ones(4)}, ValueError, r"bias.shape: expected \[5\]"),
        ({"temperature": 0}, ValueError, "temperature: expected a finite number above 0"),
        ({"temperature": None}, TypeError, "temperature"),
        ({"softcap": math.nan}, ValueError, "softcap"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index"),
        ({"entropy": "yes"}, TypeError, "entropy"),
    ],
)
def test_refusals(changes, error, message):
    given = {"x": torch.ones(2, 4), "linear_weight": torch.ones(5, 4, requires_grad=True)}
    with pytest.raises(error, match=f"^linear_log_probs: .*{message}") as raised:
        rl.linear_log_probs(**{**given, "target": torch.zeros(2).long(), **changes})
    assert isinstance(raised.value, rl.RidgelineError)
