"""Shapes, layouts and configs of the plain product."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ridgeline as rl
from ridgeline import GemmConfig as Config
from ridgeline.ops.matmul.planning import heuristics
from tests.support.gemm import (
    LAYOUTS,
    check_product,
    coarse,
    draw,
    laid_out,
    scaled,
    short,
    untouched,
)

HALVES = [torch.bfloat16, torch.float16]
SIZES = st.sampled_from([1, 2, 7, 8, 16, 33, 64, 100, 129, 256, 333])
SPLITS = [
    Config(split_k=3),
    Config(split_k=3, kind="pingpong"),
    Config(split_k=4, split_mode="parallel", tile_n=256),
    Config(split_k=3, split_mode="cluster"),
    Config(split_k=8, split_mode="cluster", tile_m=64, tile_n=16, swap=True),
    Config(split_k=2, kind="portable"),
    Config(split_k=5, kind="portable", split_mode="parallel", tile_m=64, tile_n=64),
]
OTHERS = [Config(cluster=(2, 2)), Config(cluster=(4, 1), swap=True), Config(tile_n=8, stages=2)]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("out_layout", LAYOUTS[:5])
@settings(max_examples=8)
@given(data=st.data())
def test_random_shapes_and_layouts(where, dtype, out_layout, data):
    (m, n, k), on = (data.draw(SIZES) for _ in range(3)), {"device": where, "dtype": dtype}
    a, b, c = (
        laid_out(x, data.draw(st.sampled_from(LAYOUTS)))
        for x in (scaled(m, k, **on), draw(k, n, **on), draw(m, n, **on))
    )
    out_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    out = laid_out(torch.full((m, n), torch.nan, device=where, dtype=out_dtype), out_layout)
    options = {"alpha": 0.5, "beta": -2.0, "bias": draw(n, **on)}
    assert rl.gemm(a, b, c, **options, out_dtype=out_dtype, out=out) is out
    check_product(out, a, b, c, **options)
    assert untouched(out)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        *heuristics.MENU,
        *heuristics.SWAPPED_MENU,
        *heuristics.DENSE_MENU,
        *heuristics.SMALL_MENU,
        *heuristics.PORTABLE_MENU,
        *heuristics.thin_configs(1, True),
        *SPLITS,
        *OTHERS,
    ],
    ids=short,
)
def test_each_config_over_several_waves(config):
    for m, n, k, layout in ((3000, 2824, 520, "rows"), (1304, 3001, 72, "columns")):
        if layout == "columns" and config.tile_n < (64 if config.kind == "portable" else 16):
            continue
        a, b = (laid_out(coarse(rows, k, device="cuda"), layout) for rows in (m, n))
        result = rl.linear(a, b, config=config)
        assert torch.equal(result, (a.float() @ b.float().T).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("config", [Config(), *OTHERS[:2], *SPLITS[:4]], ids=short)
def test_what_an_earlier_call_left_past_the_edges_of_a_tile_does_not_count(config, layout):
    def sums(a, b):
        a, b = laid_out(a, layout), laid_out(b, layout)
        return rl.linear(a, b, epilogue=lambda x: (x, x.sum(0), x.max(-1)), config=config)

    spoilt = torch.full((2048, 1024), torch.nan, dtype=torch.bfloat16, device="cuda")
    for m, n in ((8, 136), (72, 40), (136, 200), (328, 264)):
        a, b = (coarse(rows, 1024, device="cuda") for rows in (m, n))
        sums(spoilt, spoilt)
        x = a.float() @ b.float().T
        for found, expected in zip(sums(a, b), (x, x.sum(0), x.amax(-1)), strict=True):
            torch.testing.assert_close(found.flatten(), expected.to(found.dtype).flatten())


@pytest.mark.parametrize("option", [*({"config": x} for x in SPLITS), {"split_k": 7}, {}], ids=str)
def test_split_k_repeats_bit_for_bit(device, option):
    a, b, bias = (draw(*shape, device=device) for shape in ((2, 70, 4100), (4100, 77), (77,)))
    first, *again = (rl.gemm(a, b, bias=bias, out_dtype="float32", **option) for _ in range(6))
    check_product(first, a, b, bias=bias)
    assert all(torch.equal(first, other) for other in again)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((24,), (24,)),
        ((24,), (24, 40)),
        ((5, 24), (24,)),
        ((24,), (3, 24, 40)),
        ((3, 5, 24), (24,)),
        ((3, 1, 24), (24, 40)),
        ((2, 3, 5, 24), (24, 40)),
        ((5, 24), (2, 3, 24, 40)),
        ((2, 1, 5, 24), (3, 24, 40)),
        ((2, 1, 4, 1, 5, 24), (3, 1, 2, 24, 40)),
        ((0, 24), (24, 40)),
        ((5, 24), (24, 0)),
        ((5, 0), (0, 40)),
        ((0, 5, 24), (1, 24, 40)),
        ((2, 0, 0, 5, 24), (2, 0, 0, 24, 40)),
        ((70000, 1, 8), (70000, 8, 1)),
    ],
    ids=str,
)
def test_shapes_are_those_of_matmul(where, a_shape, b_shape):
    a, b = draw(*a_shape, device=where), draw(*b_shape, device=where)
    c = draw(*(a @ b).shape[-2:], device=where)
    check_product(rl.gemm(a, b, c), a, b, c)
    check_product(rl.linear(a, b.mT if b.ndim > 1 else b, c), a, b, c)


def test_batches_that_do_not_fold(where):
    q, k = (draw(2, 50, 3, 32, device=where).transpose(1, 2) for _ in range(2))
    out = draw(2, 50, 3, 50, device=where).transpose(1, 2)
    check_product(rl.gemm(q, k.mT, out=out), q, k.mT)
    x, weight = draw(4, 9, 32, device=where)[:, :5], draw(16, 32, device=where)
    check_product(rl.linear(x, weight), x, weight.T)
    a, out = (draw(4, 3, 2, 5, 32, device=where).permute(2, 1, 0, 3, 4) for _ in range(2))
    check_product(rl.gemm(a, k[0, 0, :32], out=out), a, k[0, 0, :32])


def test_expanded_and_negated_operands(where):
    a, b = draw(1, 1, device=where).expand(40, 24), torch._neg_view(draw(24, 1, device=where))
    check_product(rl.gemm(a, b.expand(24, 16)), a, b.expand(24, 16))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_accumulating_into_the_output(where, layout):
    a, total = torch.ones(40, 1, device=where).bfloat16(), torch.zeros(40, 40, device=where)
    total = laid_out(total, layout)
    for _ in range(300):
        rl.gemm(a, a.T, total, out_dtype=torch.float32, out=total)
    assert total.unique().tolist() == [300]


def test_a_beta_that_starts_at_zero_has_a_gradient_and_still_hides_nan(device):
    a = torch.eye(8, device=device)
    c, beta = torch.full_like(a, 3), torch.zeros((), device=device, requires_grad=True)
    c[0, :2] = torch.tensor([torch.nan, torch.inf])
    listed = rl.grouped_gemm([a, a], a, c, beta=[0.0, beta])[1]
    for y in (rl.gemm(a, a, c, beta=beta), listed):
        assert torch.equal(y, a)
        assert torch.autograd.grad(y.sum(), beta)[0] == 3 * 62


def test_a_beta_of_zero_hides_c(device):
    a = draw(16, 16, device=device)
    check_product(rl.gemm(a, a, torch.full_like(a, torch.nan), beta=0), a, a)


def test_strides_are_part_of_the_plan(device):
    a, b = draw(128, 128, device=device), draw(128, 128, device=device)
    for layout in [*LAYOUTS, *LAYOUTS]:
        check_product(rl.gemm(laid_out(a, layout), b), a, b)


def test_non_finite_values_stay_in_their_rows(where):
    a, b = draw(70, 36, device=where), draw(36, 70, device=where).abs()
    a[3, 35], a[69, 0] = torch.nan, torch.inf
    result = rl.gemm(a, b, activation="relu")
    assert result[3].isnan().all() and result[69].isinf().all()
    assert result.isfinite().sum() == 68 * 70


@pytest.mark.gpu
def test_results_and_operands_may_need_64_bit_offsets():
    tall, square = (torch.ones(m, 64, device="cuda").half() for m in (2**25 + 8, 64))
    tall[-1] = 2
    result = rl.gemm(tall, square)
    assert (result[:-1].min(), result[:-1].max(), result[-1].unique()) == (64, 64, 128)
    assert rl.gemm(tall.T, tall, out_dtype="float32").unique().tolist() == [
        pytest.approx(2**25 + 11)
    ]


@pytest.mark.gpu
def test_the_lines_of_a_portable_tile_may_span_4_gb():
    pitch = 3 * 2**24
    a, b = (coarse(64, 128, device="cuda") for _ in range(2))
    spread = a.new_empty(63 * pitch + 128).as_strided(a.shape, (pitch, 1)).copy_(a)
    config = rl.GemmConfig(kind="portable", tile_m=64, tile_n=64)
    assert torch.equal(rl.linear(spread, b, config=config), rl.linear(a, b, config=config))


@pytest.mark.gpu
def test_it_runs_in_a_cuda_graph_and_on_a_new_thread():
    a, b, results = draw(200, 512, device="cuda"), draw(512, 96, device="cuda"), []
    options = {}, {"config": Config(split_k=2)}, {"split_k": 2}
    thread = threading.Thread(target=lambda: results.extend(rl.gemm(a, b, **x) for x in options))
    thread.start()
    thread.join()
    check_product(results[0], a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [rl.gemm(a, b, **x) for x in options]
    for _ in range(2):
        a.normal_()
        graph.replay()
        for result in results:
            check_product(result, a, b)


@pytest.mark.gpu
def test_each_launch_waits_for_the_one_before(where):
    """Each product is the next one's factor, matrix and bias."""
    shift = torch.eye(256, device=where).roll(1, 0).half()
    start = x = coarse(256, 256, device=where, dtype=torch.float16)
    for _ in range(256):
        x = rl.gemm(x, shift, epilogue=lambda acc, x, row: acc + 0 * x + 0 * row, args=(x, x[0]))
    assert torch.equal(x, start)
