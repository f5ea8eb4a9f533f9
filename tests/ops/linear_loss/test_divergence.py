import math
from functools import partial

import jax
import numpy as np
import pytest
import torch

import ridgeline as rl
from ridgeline.accuracy import check_no_worse
from ridgeline.bench.machine import peak_bytes
from ridgeline.ops.linear_loss import budget
from ridgeline.ops.linear_loss import tokens as chunking
from tests.support.heads import check, head, log_softmax, results, widened

FROZEN, TRAINED = 1, 3
BETAS = pytest.mark.parametrize("beta", [0, 0.3, 1])
CAPPED = {"temperature": 2.0, "softcap": 5.0, "teacher_softcap": 3.0}


def operands(device, dtype, tokens=(2, 200), masked=0.3, width=24, **options):
    student, teacher = (head(device, dtype, tokens, n, **options) for n in (width, width + 16))
    return *student, *teacher, torch.rand(tokens, device=device) >= masked


def ours(x, matrix, bias, teacher_x, teacher_matrix, teacher_bias, mask, **options):
    options |= {"bias": bias, "teacher_bias": teacher_bias, "mask": mask}
    return rl.linear_divergence(x, matrix, teacher_x, teacher_matrix, **options)


def stock(*given, beta=0.5, reduction="mean", temperature=1.0, softcap=None, teacher_softcap=None):
    student = log_softmax(*given[:3], temperature, softcap).clip(-1e4)
    teacher = log_softmax(*given[3:6], temperature, teacher_softcap).clip(-1e4)

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        each = kl(student, teacher) if beta else kl(teacher, student)
    else:
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
        each = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    kept = torch.ones_like(each).bool() if given[6] is None else given[6] != 0
    each = each.where(kept, 0)
    return {"none": each, "sum": each.sum(), "mean": each.sum() / kept.sum()}[reduction]


def check_all(given, trained=TRAINED, **options):
    shape = given[0].shape[:-1] if options.get("reduction") == "none" else ()
    weights = [(torch.rand(shape, device=given[0].device) + 0.5) * 64]
    check(partial(ours, **options), partial(stock, **options), given, trained, weights)


@BETAS
@pytest.mark.parametrize("options", [{}, CAPPED], ids="+".join)
def test_results_and_gradients(place, dtype, beta, options):
    check_all(operands(place, dtype, bias=bool(options)), beta=beta, **options)


@pytest.mark.parametrize("trained", [FROZEN, TRAINED], ids=["frozen", "trained"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_reductions(place, trained, reduction):
    check_all(operands(place, torch.bfloat16), trained, reduction=reduction)


def test_a_chunk_in_several_parts(place, monkeypatch):
    monkeypatch.setattr(chunking, "GPU_ROWS", (768, 768))
    monkeypatch.setattr(budget, "MOST", 768 * 2 * 777)
    check_all(operands(place, torch.bfloat16, (1100,)))


@pytest.mark.parametrize("tokens", [(), (257,)])
def test_other_shapes_strides_masks_and_dtypes(place, tokens):
    x, matrix, _, teacher_x, teacher_matrix, *_ = operands(place, torch.bfloat16, tokens, width=100)
    mask = torch.arange(1, 258, device=place) % 3 if tokens else None
    student = torch.stack([x, x], -1)[..., 0], matrix.T.contiguous().T, None
    check_all((*student, teacher_x.half(), teacher_matrix.half(), None, mask))


@pytest.mark.gpu
@pytest.mark.parametrize(("classes", "masked"), [(50257, 0.0), (32000, 0.7)])
def test_a_real_size_repeats_bit_for_bit(classes, masked):
    given = operands("cuda", torch.bfloat16, (3, 1111), masked, 768, classes=classes)
    assert all(map(torch.equal, *(sum(results(ours, given), ()) for _ in range(2))))
    check_all(given)


@BETAS
def test_a_student_near_its_teacher(place, beta):
    """Logits in 16 bits would differ by less than their rounding."""
    x, matrix, _ = head(place, torch.bfloat16)
    same = x, matrix, None, x, matrix, None, None
    (loss,), gradients = results(partial(ours, beta=beta), same)
    assert loss.abs() < 1e-7
    assert all(gradient.abs().max() < 1e-8 for gradient in gradients)
    other = x.clone()
    other[..., 0] += 2**-6
    near = other, *same[1:]
    (loss,), (dx, _) = results(partial(ours, beta=beta), near)
    (exact,), (exact_dx, _) = results(partial(stock, beta=beta), [*map(widened, near)])
    assert loss.item() == pytest.approx(exact.item(), rel=0.02)
    assert (dx - exact_dx).norm() < 0.01 * exact_dx.norm()


@BETAS
def test_logits_far_from_zero_and_from_each_other(place, beta):
    x, matrix, _, teacher_x, teacher_matrix, *_ = given = operands(place, torch.bfloat16)
    x[0, ::7] *= 16
    x[..., 0], matrix[:, 0], teacher_x[1, :, 0], teacher_matrix[:, 0] = 8, -16, 8, 16
    pair = [partial(f, beta=beta, reduction="none") for f in (ours, stock)]
    each = [(pair[0], given), (pair[1], given), (pair[1], [*map(widened, given)])]
    (found, gradients), (_, original), (expected, exact) = (results(*x) for x in each)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4, check_dtype=False)
    for compared in zip(gradients, original, exact, strict=True):
        check_no_worse(*(x.flatten() for x in compared))  # a saturated row's is only noise


@BETAS
def test_a_class_that_both_mask(place, beta):
    given = operands(place, torch.bfloat16, bias=True)
    given[2][5] = given[5][5] = -math.inf
    check_all(given, beta=beta)


def test_a_masked_row_may_hold_anything(place):
    given = operands(place, torch.bfloat16)
    clean = sum(results(ours, given), ())
    given[0][~given[6]] = given[3][~given[6]] = math.nan
    assert all(map(torch.equal, sum(results(ours, given), ()), clean))


@pytest.mark.parametrize("tokens", [(3, 0), (300,)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_token_may_count(place, tokens, reduction):
    given = operands(place, torch.bfloat16, tokens, masked=1.1, bias=True)
    (loss,), gradients = results(partial(ours, reduction=reduction), given)
    assert loss.isnan() if reduction == "mean" else loss.shape == tokens and not loss.any()
    assert not any(gradient.any() for gradient in gradients)


def test_the_teacher_takes_no_gradient():
    x, matrix, _ = head("cpu", torch.float32, (4,))
    shared, teacher_x = matrix.clone().requires_grad_(), (x + 1).requires_grad_()
    rl.linear_divergence(x, shared, teacher_x, shared).backward()
    assert teacher_x.grad is None
    assert torch.equal(
        shared.grad, results(ours, (x, matrix, None, x + 1, matrix, None, None))[1][1]
    )


def test_it_follows_autocast(place):
    given = operands(place, torch.float32)
    exact = results(stock, [*map(widened, given)])[1]
    with torch.autocast(place, torch.bfloat16):
        found, original = (results(f, given) for f in (ours, stock))
    assert found[0][0] == ours(given[0].bfloat16(), *given[1:3], given[3].bfloat16(), *given[4:])
    for compared in zip(found[1], original[1], exact, strict=True):
        check_no_worse(*compared)


def test_it_never_holds_all_the_logits():
    given = operands("cpu", torch.float32, (2048,), masked=0, width=16, classes=2048)
    peak = peak_bytes(torch.nn.Identity(), lambda: results(ours, given), torch.device("cpu"))
    assert peak < 0.5 * 2 * 2048 * 2048 * 4


@BETAS
def test_second_derivatives(beta):
    given = operands("cpu", torch.float32, (5,), width=8, classes=11, bias=True)

    def curvature(function):
        x = given[0].clone().requires_grad_()
        loss = function(x, *given[1:], beta=beta, **CAPPED)
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(dx.square().sum() * 1e3, x)

    torch.testing.assert_close(curvature(ours), curvature(stock))


@pytest.mark.slow
def test_compile_with_no_recompile_for_a_new_length(device, compiled):
    function = compiled(ours, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate((50, 300)):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check(function, stock, operands(device, torch.bfloat16, (tokens,)))


@pytest.mark.gpu
def test_a_graph_follows_the_mask():
    given = operands("cuda", torch.bfloat16, (3000,), masked=0.9)
    with torch.cuda.stream(torch.cuda.Stream()):
        results(ours, given)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = sum(results(ours, given), ())
    given[6].fill_(True)
    graph.replay()
    assert all(map(torch.equal, found, sum(results(ours, given), ())))


@pytest.mark.slow
def test_numpy_and_jax():
    given = operands("cpu", torch.float32, (2, 70), classes=100, bias=True)
    (expected,), gradients = results(stock, given)
    arrays = [x.numpy() for x in given]
    found = ours(*arrays)
    assert isinstance(found, np.ndarray)
    with jax.default_matmul_precision("highest"):
        value, theirs = jax.jit(jax.value_and_grad(ours, (0, 1, 2, 3)))(*arrays)
    pairs = zip(
        (found, value, *theirs), (expected, expected, *gradients, given[3] * 0), strict=True
    )
    for result, wanted in pairs:
        np.testing.assert_allclose(result, wanted.detach(), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"teacher_weight": torch.ones(6, 3)},
            ValueError,
            r"teacher_weight.shape: expected \[5, 3",
        ),
        ({"teacher_weight": torch.ones(5, 4)}, ValueError, r"teacher_weight.shape: expected \[cl"),
        ({"teacher_x": torch.ones(1, 3)}, ValueError, r"teacher_x.shape: expected \[2, 3\]"),
        ({"teacher_x": None}, TypeError, "teacher_x: expected a torch"),
        ({"teacher_bias": torch.ones(4)}, ValueError, "teacher_bias.shape"),
        ({"mask": torch.ones(2)}, TypeError, "mask.dtype"),
        ({"mask": torch.ones(3).bool()}, ValueError, "mask.shape"),
        ({"beta": 1.5}, ValueError, "beta: expected 0 to 1"),
        ({"beta": math.nan}, ValueError, "beta: expected 0 to 1"),
        ({"temperature": -1.0}, ValueError, "temperature"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap"),
        ({"reduction": "batchmean"}, ValueError, "reduction"),
    ],
)
def test_refusals(changes, error, message):
    given = {"x": torch.ones(2, 4), "linear_weight": torch.ones(5, 4)}
    given |= {"teacher_x": torch.ones(2, 3), "teacher_weight": torch.ones(5, 3)}
    with pytest.raises(error, match=f"^linear_divergence: .*{message}") as raised:
        rl.linear_divergence(**given | changes)
    assert isinstance(raised.value, rl.RidgelineError)
