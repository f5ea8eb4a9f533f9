"""Where nothing can raise, bad offsets and indices give NaN, or for integers an error."""

import math
import subprocess
from functools import partial

import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline import GemmConfig as Config
from ridgeline import math as m
from ridgeline.arrays.routine import forget_plans
from tests.ops.matmul.test_indices import CONFIGS, scattered
from tests.ops.matmul.test_plans import check_compiles
from tests.support.gemm import LAYOUTS, coarse, laid_out, short, whole
from tests.support.processes import environment, python_command

BAD_OFFSETS = [[6, 3], [4, 90], [-1, 8], [2, 2**31 - 1], [*[0] * 40, 5, 4, 8]]


def by_jax(platform, function, *tensors, gradients=()):
    jax = pytest.importorskip("jax")
    arrays = jax.device_put([x.numpy() for x in tensors], jax.devices(platform)[0])
    traced = jax.grad(lambda *x: function(*x).sum(), gradients) if gradients else function
    return jax.tree.map(lambda x: torch.tensor(numpy.asarray(x)), jax.jit(traced)(*arrays))


def by_torch(function, *tensors, gradients=()):
    moved = [x.cuda().requires_grad_(at in gradients) for at, x in enumerate(tensors)]
    results = function(*moved)
    if gradients:
        results = torch.autograd.grad(results.sum(), [moved[at] for at in gradients])
    return results.cpu() if torch.is_tensor(results) else [x.cpu() for x in results]


ON_A_GPU = [pytest.param(x, marks=pytest.mark.gpu) for x in ("torch", "portable", "jax-gpu")]


@pytest.fixture(params=["jax-cpu", *ON_A_GPU])
def run(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setenv("RIDGELINE_PORTABLE", "1")
    forget_plans()
    yield partial(by_jax, request.param[4:]) if "jax" in request.param else by_torch
    forget_plans()


def halves(*shape):
    return coarse(*shape, dtype=torch.float16)


def check_equal(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def hides_nan(x):
    return m.where(x > 0, x, 0.0)


def with_reductions(x):
    return hides_nan(x), hides_nan(x).sum(-1), hides_nan(x).max(-2)


@pytest.mark.long
@pytest.mark.parametrize("ends", BAD_OFFSETS, ids=lambda ends: str(ends[-3:]))
def test_bad_offsets_poison_every_group(run, ends):
    def both_kinds(a, b, offsets):
        grouped = partial(rl.grouped_gemm, offsets=offsets, epilogue=with_reductions)
        return [*grouped(a, b), *grouped(a.T, a)]

    results = run(both_kinds, halves(8, 16), halves(len(ends), 16, 24), torch.tensor(ends).int())
    assert [bool(x.isnan().all()) for x in results] == [True] * 6


def test_offsets_past_an_empty_k(run):
    def grouped(a, offsets):
        return rl.grouped_gemm(a.T, a, offsets=offsets)

    assert run(grouped, halves(0, 16), torch.tensor([0, 1])).isnan().all()
    assert not run(grouped, halves(0, 16), torch.tensor([0, 0])).any()


@pytest.mark.parametrize("ends", BAD_OFFSETS[:3], ids=str)
def test_bad_offsets_poison_the_gradients(run, ends):
    def grouped(a, b, bias, offsets):
        return rl.grouped_gemm(a, b, bias=bias, offsets=offsets)

    tensors = halves(8, 16), halves(2, 16, 24), halves(2, 24), torch.tensor(ends)
    found = run(grouped, *tensors, gradients=(0, 1, 2))
    assert [bool(x.isnan().all()) for x in found] == [True] * 3


def test_jax_poisons_offsets_that_it_knows_too():
    jnp = pytest.importorskip("jax.numpy")
    result = rl.grouped_gemm(jnp.ones((8, 4)), jnp.ones((2, 4, 5)), offsets=jnp.array([6, 3]))
    assert result.shape == (8, 5)
    assert jnp.isnan(result).all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["gather_a", "gather_b"])
@pytest.mark.parametrize(
    ("dtype", "k", "options"),
    [
        (torch.float16, 16, {}),
        (torch.float16, 0, {}),
        (torch.float16, 256, {"split_k": 2}),
        (torch.float32, 16, {"precision": "tf32"}),  # the rows are copied first
        (torch.int8, 16, {}),
    ],
    ids=str,
)
def test_a_bad_gather_poisons_its_own_results_whatever_the_epilogue(run, name, dtype, k, options):
    a, index = torch.randint(-2, 3, (40, k)).to(dtype), torch.arange(150) % 40
    index[7], index[149] = 40, -1

    def gathered(a, index):
        given = {name: index, **options}
        return rl.linear(a, a, epilogue=with_reductions, out_dtype="float32", **given)

    expected = (a.double()[index % 40] @ a.double().T).relu()
    expected[[7, 149]] = math.nan
    expected = expected.T if name == "gather_b" else expected
    wanted = expected, expected.sum(-1), expected.amax(0)
    for found, reference in zip(run(gathered, a, index), wanted, strict=True):
        check_equal(found, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [*CONFIGS, Config(swap=True)], ids=short)
def test_each_kind_of_kernel_poisons_only_those(config):
    a, index = coarse(90, 328, device="cuda"), torch.arange(600, device="cuda") % 90
    rows, columns = index.clone(), index[:280].clone()
    rows[[0, 333]], columns[279] = 2**32, -1
    found = rl.linear(a, a, gather_a=rows, gather_b=columns, config=config, epilogue=hides_nan)
    expected = (a.double()[index] @ a.double()[index[:280]].T).relu().bfloat16()
    expected[[0, 333]], expected[:, 279] = math.nan, math.nan
    check_equal(found, expected)


def test_a_choice_among_reductions_does_not_hide_a_bad_index(run):
    def gathered(a, index):
        return rl.linear(a, a, gather_a=index, epilogue=lambda x: hides_nan(x.sum(-1)))

    a, index = halves(8, 16), torch.tensor([3, 0, 7])
    leaf = a.double().requires_grad_()
    expected = (leaf[index] @ leaf.T).sum(-1).relu()
    check_equal(run(gathered, a, index), expected.detach())
    check_equal(
        run(gathered, a, index, gradients=(0,))[0], *torch.autograd.grad(expected.sum(), leaf)
    )
    assert run(gathered, a, index + 1)[2].isnan()


def test_a_gather_from_no_rows_is_nan(run):
    found = run(lambda a, at: rl.linear(a[:0], a, gather_a=at), halves(8, 16), torch.arange(2))
    assert found.shape == (2, 8) and found.isnan().all()


def test_a_bad_gather_poisons_the_gradient_of_its_source(run):
    tensors = halves(8, 16), halves(16, 24), torch.tensor([0, 8, 3])
    found = run(lambda a, b, at: rl.gemm(a, b, gather_a=at), *tensors, gradients=(0, 1))
    assert [bool(x.isnan().all()) for x in found] == [True] * 2


def test_a_scatter_poisons_the_rows_that_it_names_twice_or_never(run):
    def scatter(a, b, index):
        return rl.gemm(a, b, scatter=index)

    a, b, good = halves(2, 300, 16), halves(16, 24), torch.randperm(300)
    index = good.clone()
    index[5], index[20] = good[290], 300
    expected = scattered(a.double() @ b.double(), good)
    check_equal(run(scatter, a, b, good), expected)
    expected[:, good[[5, 20, 290]]] = math.nan
    check_equal(run(scatter, a, b, index), expected)

    expected = b.double().sum(1).repeat(2, 300, 1)
    expected[:, [5, 20, 290]] = math.nan
    check_equal(run(scatter, a, b, index, gradients=(0,))[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS[:4])
def test_a_bad_scatter_into_out(layout):
    a, b = coarse(4, 16, device="cuda"), coarse(16, 40, device="cuda")
    out = laid_out(coarse(90, 40, device="cuda"), layout)
    index = torch.tensor([7, 80, 7, 3], device="cuda")
    expected = out.index_copy(0, index, a @ b).index_fill(0, index[0], math.nan)
    check_equal(rl.gemm(a, b, scatter=index, out=out), expected)
    index[2] = 90
    assert rl.gemm(a, b, scatter=index, out=out).isnan().all()


def test_in_a_list_only_the_gemm_concerned_is_poisoned(run):
    def listed(a, good, bad):
        return rl.grouped_gemm(
            [a, a, a], a.T, gather_a=[good, bad, good], scatter=[good, good, bad]
        )

    found = run(listed, halves(3, 16), torch.tensor([0, 1, 2]), torch.tensor([0, 3, 2]))
    assert [x.isnan().any(1).nonzero().flatten().tolist() for x in found] == [[], [1], [1]]


OF_INTEGERS = {
    "gather": lambda a, at: rl.linear(a, a, gather_a=at),
    "offsets": lambda a, at: rl.grouped_gemm(a.T, a, offsets=at),
    "scatter": lambda a, at: rl.linear(a, a, scatter=at),
}


@pytest.mark.parametrize("name", OF_INTEGERS)
def test_integer_results_raise_under_jit(name):
    call = partial(by_jax, "cpu", OF_INTEGERS[name], whole(4, 16))
    assert call(torch.tensor([0, 1, 2, 3])).dtype == torch.int32
    with pytest.raises(Exception, match=f"{name}.*: expected"):
        call(torch.tensor([0, 9, 2, 3]))


def test_a_comparison_of_reductions_checks_its_indices_on_a_gpu():
    a, at = halves(256, 256), torch.arange(256)
    call = partial(rl.linear, a, a, gather_a=at, epilogue=lambda x: x.max(-1) > 0)
    assert check_compiles(call)[0].interface.name == "check_indices"


def test_a_comparison_of_reductions_raises_under_jit():
    def call(a, at):
        return rl.linear(a, a, gather_a=at, epilogue=lambda x: x.max(-1) > 0)

    assert by_jax("cpu", call, torch.ones(4, 16), torch.tensor([0, 3])).tolist() == [True, True]
    with pytest.raises(Exception, match="gather_a: expected"):
        by_jax("cpu", call, torch.ones(4, 16), torch.tensor([0, 4]))


@pytest.mark.long
@pytest.mark.parametrize("name", OF_INTEGERS)
def test_the_kernels_for_integers_neither_spill_nor_serialize(name):
    code, _ = check_compiles(lambda: OF_INTEGERS[name](whole(256, 256), torch.arange(256)))
    assert code.interface.name == "check_indices"


@pytest.mark.gpu
@pytest.mark.parametrize("name", OF_INTEGERS)
def test_integer_results_trap_on_a_gpu(name):
    code = f"""
        import torch
        from tests.ops.matmul.test_bad_indices import OF_INTEGERS, whole
        for index in ([0, 1, 2, 3], [0, 9, 2, 3]):
            OF_INTEGERS["{name}"](whole(4, 16, device="cuda"), torch.tensor(index).cuda()).cpu()
            print("ran", index, flush=True)
    """
    done = subprocess.run(
        python_command(code), env=environment(), capture_output=True, text=True, timeout=300
    )
    assert "ran [0, 1, 2, 3]" in done.stdout, done.stderr
    assert done.returncode, done.stdout
    assert f"{name}: expected" in done.stderr + done.stdout


@pytest.mark.gpu
def test_an_int32_that_overflows_traps_on_a_gpu():
    code = """
        import torch, ridgeline as rl
        a = torch.ones(3, 16, dtype=torch.int8, device="cuda")
        for bias in (2**31 - 17, 2**31 - 16):
            print(rl.linear(a, a, torch.full((3,), bias).int().cuda()).max().item(), flush=True)
    """
    done = subprocess.run(
        python_command(code), env=environment(), capture_output=True, text=True, timeout=300
    )
    assert done.stdout.split() == [str(2**31 - 1)], done.stderr
    assert "CUDA error" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("bad", "reduction", "options"),
    [(-1, "none", {}), (24, "mean", {}), (24, "none", {"softcap": 9.0})],
    ids=str,
)
def test_a_target_out_of_range_poisons_the_losses(run, bad, reduction, options):
    x, weight, target = halves(5, 16), halves(24, 16), torch.tensor([0, bad, 3, -100, 23])
    options = {"reduction": reduction, **options}
    for loss in (
        lambda x, w, t: rl.cross_entropy(x @ w.T, t, **options),
        lambda x, w, t: rl.linear_cross_entropy(x, w, t, **options),
    ):
        expected = [False, True, False, False, False] if reduction == "none" else True
        assert run(loss, x, weight, target).isnan().tolist() == expected
        of_x, of_weight = run(loss, x, weight, target, gradients=(0, 1))
        assert of_x[1].isnan().all()
        assert of_weight.isnan().any()


def test_a_position_out_of_range_poisons_its_row_of_rope(run):
    def turned(x, table, positions):
        return rl.rotary(x, table, table, positions=positions)

    tensors = halves(4, 16), halves(9, 8), torch.tensor([8, 9, -1, 0])
    for found in (run(turned, *tensors), *run(turned, *tensors, gradients=(0,))):
        assert found.isnan().sum(1).tolist() == [0, 16, 16, 0]
