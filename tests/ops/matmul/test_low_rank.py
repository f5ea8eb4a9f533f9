"""The products and formats that LoRA and QLoRA add to the GEMM."""

from functools import partial

import pytest
import torch

import ridgeline as rl
from ridgeline import GemmConfig as Config
from ridgeline.arrays.routine import forget_plans
from ridgeline.blocks import is_tuned
from ridgeline.fusion.tracing import graph_of
from ridgeline.kernel.code import Code
from ridgeline.ops.matmul.routines import dequantize, dropped
from ridgeline.ops.matmul.routines.sums import sum_of_products
from ridgeline.system import cuda
from tests.ops.matmul.test_plans import GPUS, check_compiles, plans_of
from tests.support import emulator

PLAIN = graph_of(lambda acc: [acc], 1, [])
PAIRED = graph_of(lambda first, second, bias: [first + bias, second], 2, ["bias"])
BIG = Config(tile_n=256, cluster=(2, 1))
DROPPED = {"forward": "thin", "wgrad": "factors", "dgrad": "wide"}


def small(*shape, device="cpu", dtype=torch.bfloat16):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(-2, 3, shape).to(device, dtype)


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
        monkeypatch.setattr(
            Code, "_load", lambda code, _, kinds, __: emulator.launcher(code, kinds)
        )
        records = [(dequantize.dequantize, dequantize._Call, dequantize.record_launch)]
        for name, result in DROPPED.items():
            record = partial(dropped.record_launch, f"dropped_{name}", result)
            records.append((getattr(dropped, name), dropped._Call, record))
        for routine, call, to in records:
            monkeypatch.setattr(routine, "record", lambda plan, *x, c=call, to=to: to(plan, c(*x)))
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
        assert torch.equal(dropped.kept(zero, 0, 1, 8, threshold)[0], numbers >= threshold)
    masks = [dropped.kept(zero + seed, n, 256, 512, 2**13) for seed in (1, 2**40) for n in (0, 1)]
    assert all(abs(mask.float().mean() - 0.75) < 0.005 for mask in masks)
    assert all(abs((masks[0] & mask).float().mean() - 0.75**2) < 0.005 for mask in masks[1:])


@pytest.mark.parametrize(
    ("rows", "width", "adapters", "rank"),
    [
        (70, 136, 2, 16),
        (0, 64, 1, 16),
        pytest.param(530, 584, 1, 32, marks=pytest.mark.slow),
        pytest.param(33, 72, 2, 128, marks=pytest.mark.slow),
    ],
)
def test_the_products_with_dropout(place, rows, width, adapters, rank):
    ranks, threshold = adapters * rank, 10000
    wide, thin, a = (
        small(*n, device=place) for n in ((rows, width), (rows, ranks), (ranks, width))
    )
    rest = torch.tensor([2**62 + 12345], device=place), adapters, threshold
    masks = torch.stack([dropped.kept(rest[0], n, rows, width, threshold) for n in range(adapters)])
    x, s, f = wide.float(), thin.float().view(rows, adapters, rank), a.float().view(-1, rank, width)
    expected = torch.einsum("ntk,nrk->tnr", masks * x, f).flatten(1).bfloat16()
    assert torch.equal(dropped.forward(wide, None, a, *rest), expected)
    expected = torch.einsum("tnr,ntk->nrk", s, masks * x).flatten(0, 1)
    assert torch.equal(dropped.wgrad(wide, thin, None, *rest), expected)
    expected = (masks * torch.einsum("tnr,nrk->ntk", s, f)).sum(0).bfloat16()
    assert torch.equal(dropped.dgrad(None, thin, a, *rest), expected)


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
    x, a, seed = small(256, 256), small(rank, 256), torch.tensor([1])
    thin = dropped.forward(x, None, a, seed, 1, 9)
    dropped.wgrad(x, thin, None, seed, 1, 9)
    dropped.dgrad(None, thin, a, seed, 1, 9)
    dequantize.dequantize(*quantised("cpu")[0])


@pytest.mark.parametrize(
    ("capability", "rank"),
    [
        pytest.param(
            *case, marks=pytest.mark.long if case in ((90, 64), (80, 16)) else pytest.mark.slow
        )
        for case in [(capability, rank) for capability in GPUS for rank in (16, 32, 64)]
    ],
)
def test_the_kernels_do_not_spill(capability, rank):
    check_compiles(lambda: each_kernel(rank), capability)


@pytest.mark.long
def test_further_pairs_neither_spill_nor_serialize():
    x = small(256, 256)
    check_compiles(lambda: sum_of_products(PLAIN, 4, BIG)(*[x, x.T] * 4, None))
