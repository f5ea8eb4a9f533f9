"""The products and formats that LoRA and QLoRA add to the GEMM."""

from functools import partialmethod

import pytest
import torch

import ridgeline as rl
from ridgeline import GemmConfig as Config
from ridgeline.arrays.routine import forget_plans
from ridgeline.blocks import is_tuned
from ridgeline.fusion.tracing import graph_of
from ridgeline.kernel.code import Code
from ridgeline.ops.matmul.planning.signature import DROPOUT_SEED, DROPOUT_THRESHOLD
from ridgeline.ops.matmul.routines import dequantize, low_rank
from ridgeline.ops.matmul.routines.sums import sum_of_products
from ridgeline.system import cuda
from tests.ops.matmul.test_plans import GPUS, check_compiles, plans_of
from tests.support import emulator

PLAIN = graph_of(lambda acc: [acc], 1, [])
PAIRED = graph_of(lambda first, second, bias: [first + bias, second], 2, ["bias"])
MASKED = graph_of(lambda acc, *_: [acc], 1, [DROPOUT_SEED, DROPOUT_THRESHOLD])
BIG = Config(tile_n=256, cluster=(2, 1))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def small(*shape, device="cpu", dtype=torch.bfloat16):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(device, dtype)


def emulated(code, written, _, dtypes, __):
    """The emulator starts each output as NaN, but here several launches may fill one."""

    def launch(*args):
        earlier = [(x, x.clone()) for x in written if any(x is y for y in args)]
        result = emulator.launcher(code, dtypes)(*args)
        for x, values in earlier:
            x.copy_(values.where(x.isnan(), x))
        written.extend(x for x in args if torch.is_tensor(x) and x.is_floating_point())
        return result

    return launch


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("emulated", marks=pytest.mark.long),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def place(request, monkeypatch):
    if request.param == "emulated":
        if not emulator.COMPILER:
            pytest.skip("no g++")
        monkeypatch.setattr(cuda, "gpu", lambda ordinal: GPUS[90])
        monkeypatch.setattr(Code, "_load", partialmethod(emulated, []))
        monkeypatch.setattr(low_rank, "has_kernels", lambda *_: True)

        def record(plan, *args):
            dequantize.record_launch(plan, dequantize._Call(*args))

        monkeypatch.setattr(dequantize.dequantize, "record", record)
    forget_plans()
    yield request.param.replace("emulated", "cpu")
    forget_plans()


@pytest.mark.parametrize(
    "config",
    [
        BIG,
        Config(kind="pingpong", tile_n=192, cluster=(2, 1)),
        Config(tile_m=256, tile_n=160, swap=True),
        Config(split_k=3, split_mode="parallel"),
    ],
    ids=["cooperative", "pingpong", "swapped", "split"],
)
@pytest.mark.parametrize("turned", [False, True], ids=["forward", "gradient"])
def test_a_sum_of_products(device, config, turned):
    if device == "cuda" and not is_tuned(torch.device(device)):
        pytest.skip("it needs Hopper")
    rows, columns, pairs = 2500 if device == "cuda" else 20, 2056 if device == "cuda" else 24, []
    for k in (200, 64, 5, 16):  # the third has to be copied, and the last is a slice
        x = small(rows, 48, device=device)[:, 16:32] if k == 16 else small(rows, k, device=device)
        weight = small(k, columns, device=device).T if turned else small(columns, k, device=device)
        pairs.append((x, weight))
    found = sum_of_products(PLAIN, 4, config)(*(x for pair in pairs for x in pair), None)
    assert torch.equal(found, sum(x.float() @ w.float().T for x, w in pairs).bfloat16())


def test_a_sum_of_products_with_two_accumulators(device):
    if device == "cuda" and not is_tuned(torch.device(device)):
        pytest.skip("it needs Hopper")
    shapes = [(n, k) for k in (136, 32) for n in (300, 520, 520)]
    x, gate, up, s, of_gate, of_up = arrays = [small(*shape, device=device) for shape in shapes]
    routine = sum_of_products(PAIRED, 2, Config(kind="pingpong", tile_n=192, cluster=(2, 1)))
    first, second = routine(*arrays, bias := small(520, device=device), None, None)
    assert torch.equal(first, (x.float() @ gate.float().T + s @ of_gate.T + bias).bfloat16())
    assert torch.equal(second, (x.float() @ up.float().T + s @ of_up.T).bfloat16())


def test_pairs_that_do_not_fit_are_refused():
    x, routine = small(8, 16), sum_of_products(PLAIN, 2)
    with pytest.raises(rl.RidgelineError, match=r"further b\[0\] 1.shape: expected \[8, 16\]"):
        routine(x, x, x, x[:, :8], None)
    with pytest.raises(rl.RidgelineError, match="for a sum of products"):
        plans_of(lambda: routine(x, x, x, x, None), 80)


def test_the_masks_are_philox_and_keep_their_share():
    zero = torch.zeros(1, dtype=torch.int64)
    # The generator's known answer for zeros is 5f6fb709 0d893f64 4f121f81 4f730a48.
    numbers = torch.tensor([0x3709, 0x5F6F, 0x3F64, 0x0D89, 0x1F81, 0x4F12, 0x0A48, 0x4F73])
    for threshold in (*numbers.tolist(), *(numbers + 1).tolist()):
        assert torch.equal(low_rank.kept(zero, 0, 1, 8, threshold)[0], numbers >= threshold)
    masks = [low_rank.kept(zero + seed, n, 256, 512, 2**13) for seed in (1, 2**40) for n in (0, 1)]
    assert all(abs(mask.float().mean() - 0.75) < 0.005 for mask in masks)
    assert all(abs((masks[0] & mask).float().mean() - 0.75**2) < 0.005 for mask in masks[1:])
    upper, lower = low_rank.kept(zero, 0, 4096, 512, 1638).view(-1, 2, 8, 256, 2).unbind(1)
    together = torch.stack([x.flatten() for half in (upper, lower) for x in half.unbind(-1)])
    assert (torch.corrcoef(together.float()) - torch.eye(4)).abs().max() < 0.01


def each_product(form, x, seed, factors, dys):
    """The results of all four routines."""
    a, turned, reduced, *bs = low_rank.stack(form)(x, seed, *factors, *[None] * (3 + len(dys)))
    dreduced = low_rank.dreduced(form)(reduced, turned, *dys, None)
    routine = low_rank.dfactors(form, (True,) * len(factors))
    dfactors = routine(x, reduced, dreduced, seed, *dys, *[None] * len(factors))
    dx = None if seed is None else low_rank.dropped_dx(form)(dreduced, a, seed, None)
    return reduced, bs, dreduced, dfactors, dx


def arguments(rows, width, outputs, adapters, drops, device="cpu"):
    form = low_rank.Form(outputs, adapters, 10000 * drops)
    shapes = [x for layer, rank, _ in adapters for x in ((rank, width), (outputs[layer], rank))]
    factors = [small(*shape, device=device, dtype=torch.float32) for shape in shapes]
    seed = torch.tensor([2**62 + 12345], device=device) if drops else None
    dys = [small(rows, n, device=device) for n in outputs]
    return form, small(rows, width, device=device), seed, factors, dys


@pytest.mark.parametrize(
    "case",
    [
        (41, 72, (72, 8, 16), ((0, 16, 0.5), (2, 3, 2.0)), True),
        (0, 64, (8,), ((0, 16, 1.0),), True),
        slow((70, 136, (136, 24, 24), ((0, 8, 1.0), (1, 8, 1.0), (2, 8, 1.0)), False)),
        slow((530, 584, (8,), ((0, 20, 1.0),), False)),
        slow((33, 72, (16,), ((0, 100, 1.0), (0, 4, 0.25)), True)),
        slow((20, 16, (16, 24), ((0, 4, 1.0), (0, 4, 2.0), (1, 4, 1.0), (1, 40, 4.0)), True)),
    ],
    ids=["two", "empty", "three", "split", "wide", "four"],
)
def test_the_thin_products(place, case):
    form, x, seed, factors, dys = given = arguments(*case, place)
    reduced, bs, dreduced, dfactors, dx = each_product(*given)
    terms, total = [torch.zeros_like(dy).float() for dy in dys], torch.zeros_like(x).float()
    for at, (first, layer, rank, scale) in enumerate(form.spans()):
        mask = 1 if seed is None else low_rank.kept(seed, at, *x.shape, form.threshold)
        (a, b), dy, own = factors[2 * at :][:2], dys[layer].float(), slice(first, first + rank)
        s, ds = ((x.float() * mask) @ a.T).bfloat16(), (dy @ b * scale).bfloat16()
        assert torch.equal(reduced[:, own], s)
        assert torch.equal(dreduced[:, own], ds)
        assert torch.equal(dfactors[2 * at], ds.float().T @ (x.float() * mask))
        assert torch.equal(dfactors[2 * at + 1], dy.T @ s.float() * scale)
        terms[layer] += s.float() @ b.T * scale
        total += ds.float() @ a * mask
    assert all(
        torch.equal(reduced.float() @ b.float().T, y) for b, y in zip(bs, terms, strict=True)
    )
    assert seed is None or torch.equal(dx, total.bfloat16())


def quantised(device, kind="nf4", block=64, nested=True, dtype=torch.bfloat16):
    """The arguments of `dequantize`, and what bitsandbytes makes of them."""
    library = pytest.importorskip("bitsandbytes.functional")
    weight = (torch.randn(131, 200) * torch.rand(131, 1)).to(dtype)
    codes, state = library.quantize_4bit(weight, None, None, block, nested, kind)
    more = [state.state2.code, state.state2.absmax, state.offset] if nested else []
    scales = [x.to(device) for x in (state.code, state.absmax, *more)]
    given = codes.view(131, 100).to(device), block, str(dtype)[6:], *scales
    return (*given, *[None] * (9 - len(given))), library.dequantize_4bit(codes, state).to(device)


@pytest.mark.parametrize(
    "options", [{}, {"kind": "fp4", "block": 256, "nested": False, "dtype": torch.float32}]
)
def test_dequantising_agrees_with_bitsandbytes(place, options):
    args, expected = quantised(place, **options)
    found = dequantize.dequantize(*args)
    torch.testing.assert_close(found, expected, atol=0, rtol=2**-7 if not options else 1e-6)
    assert (found == expected).float().mean() > 0.99 or options


def each_kernel(rank):
    for drops in (True, False)[: 1 + (rank != 64)]:
        each_product(*arguments(256, 256, (256,), ((0, rank, 1.0),), drops))
    dequantize.dequantize(*quantised("cpu")[0])


@pytest.mark.parametrize(
    ("capability", "rank"),
    [
        pytest.param(*case, marks=pytest.mark.long if case in ((90, 64),) else pytest.mark.slow)
        for case in [(capability, rank) for capability in GPUS for rank in (16, 32, 48, 64)]
    ],
)
def test_the_kernels_do_not_spill(capability, rank):
    check_compiles(lambda: each_kernel(rank), capability, spill_bytes=8 * (capability < 90))


@pytest.mark.long
def test_further_pairs_neither_spill_nor_serialize():
    x = small(256, 256)
    check_compiles(lambda: sum_of_products(PLAIN, 4, BIG)(*[x, x.T] * 4, None))


@pytest.mark.gpu
@pytest.mark.parametrize("config", [BIG, Config(kind="pingpong", cluster=(2, 1))])
@pytest.mark.parametrize(("rows", "rank", "threshold"), [(4099, 16, 1638), (70, 64, 2**15 - 1)])
def test_the_last_pair_may_meet_dropout(config, rows, rank, threshold):
    if not is_tuned(torch.device("cuda")):
        pytest.skip("it needs Hopper")
    seed, width = torch.tensor([2**50 + 7], device="cuda"), 2056
    dy, weight, thin, a = (
        small(*shape, device="cuda") for k in (136, rank) for shape in ((rows, k), (k, width))
    )
    routine = sum_of_products(MASKED, 2, config)
    found = routine(dy, weight.T, thin, a.T, seed, float(threshold), None)
    kept = low_rank.kept(seed, 0, rows, width, threshold)
    expected = dy.double() @ weight.double() + thin.double() @ a.double() * kept
    assert torch.equal(found, expected.bfloat16())


def test_a_cpu_does_not_pass_over_the_mask():
    x = small(8, 8)
    with pytest.raises(rl.RidgelineError, match="dropout needs a GPU"):
        sum_of_products(MASKED, 2)(x, x, x, x, torch.tensor([7]), 5.0, None)
