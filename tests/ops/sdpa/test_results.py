"""Both directions against float64: each option, width and way of dividing the work."""

import math

import pytest
import torch

import ridgeline as rl
from ridgeline.accuracy import attention as references
from ridgeline.accuracy import check_close
from ridgeline.ops.sdpa import heuristics
from tests.support.attention import check, draw, run

LENGTHS = [130, 0, 1, 257, 33, 64]
CASES = {
    "full": {},
    "causal": {"causal": True, "tokens": 333},
    "more keys than queries": {"causal": True, "tokens": 150, "keys": 420},
    "more queries than keys": {"causal": True, "tokens": 300, "keys": 70, "return_lse": True},
    "a window": {"causal": True, "window": 100, "tokens": 450},
    "a window of one": {"causal": True, "window": 1},
    "a window on both sides": {"window": 70, "tokens": 390},
    "a window wider than int64": {"window": 2**70},
    "a soft cap": {"causal": True, "softcap": 5.0, "spread": 4.0, "width": 128},
    "sinks": {"causal": True, "window": 128, "sinks": torch.bfloat16, "heads": (8, 1)},
    "sinks and no keys": {"sinks": torch.float32, "key_end": [0, 90], "return_lse": True},
    "a scale": {"scale": 0.3},
    "a negative scale": {"scale": -0.1, "causal": True},
    "a scale of zero": {"scale": 0, "causal": True},
    "peaked weights": {"spread": 30.0, "tokens": 500, "return_lse": True},
    "float16": {"causal": True, "dtype": torch.float16, "sinks": torch.float16, "width": 128},
    "padding on the left": {"causal": True, "key_start": [0, 141], "return_lse": True},
    "padding on the right": {"causal": True, "key_end": [200, 37], "query_start": [0, 0]},
    "padding on both sides": {"tokens": 400, "key_start": [130, 5], "key_end": [271, 5]},
    "a cache": {"causal": True, "tokens": 70, "keys": 600, "key_end": [70, 333], "window": 200},
    "far positions": {"causal": True, "query_start": [-(2**62), 2**62]},
    "packed": {"causal": True, "lengths": LENGTHS, "tokens": 0},
    "packed, with a rest": {"lengths": LENGTHS, "tokens": 140, "return_lse": True, "width": 128},
    "packed and padded": {
        "causal": True,
        "lengths": [300, 90],
        "tokens": 3,
        "key_start": [1, 0],
        "key_end": [300, 50],
        "query_start": [0, 0],
        "sinks": torch.float32,
    },
    "no sequences": {"lengths": [], "tokens": 5},
    "one query": {"tokens": 1, "keys": 3000, "heads": (8, 2), "width": 128, "return_lse": True},
    "one query in a cache": {
        "causal": True,
        "tokens": 1,
        "keys": 2500,
        "heads": (7, 1),
        "key_start": [0, 40],
        "key_end": [2401, 41],
        "sinks": torch.float32,
    },
    "a few queries": {"causal": True, "tokens": 5, "keys": 2000, "window": 1500},
    "one key head for many": {"causal": True, "tokens": 90, "heads": (48, 1), "batch": 1},
    "an odd group": {"causal": True, "heads": (6, 2), "width": 128},
    "no groups": {"causal": True, "heads": (3, 3)},
    "no queries": {"tokens": 0, "keys": 10},
    "no keys": {"tokens": 10, "keys": 0, "return_lse": True},
    "no batch": {"batch": 0},
}
WIDTHS = [(8, 8), (40, 72), (80, 80), (96, 96), (160, 160), (192, 128), (248, 24), (256, 256)]


@pytest.mark.parametrize("case", CASES)
def test_options_and_shapes(where, case):
    check(*draw(where, **CASES[case]))


@pytest.mark.parametrize(("width", "value_width"), WIDTHS)
def test_widths(where, width, value_width):
    check(*draw(where, batch=1, tokens=270, causal=True, width=width, value_width=value_width))


def test_wide_heads_with_every_option(where):
    options = {"window": 150, "softcap": 3.0, "sinks": torch.float32, "return_lse": True}
    check(*draw(where, width=256, heads=(4, 1), causal=True, lengths=LENGTHS, tokens=9, **options))


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("case", ["padding on both sides", "packed and padded", "a soft cap"])
def test_the_backward_of_long_sequences(where, monkeypatch, width, case):
    monkeypatch.setattr(heuristics, "_FUSED_FROM", 0)
    check(*draw(where, **CASES[case] | {"width": width}))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize(("batch", "tokens"), [(9, 700), (1, 9000)])
def test_more_jobs_than_blocks(width, batch, tokens):
    check(*draw("cuda", batch=batch, tokens=tokens, heads=(16, 4), width=width, causal=True))


def test_float32_on_a_cpu():
    check(*draw("cpu", dtype=torch.float32, tokens=700, causal=True, window=300))


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "part of a row": lambda x: torch.cat([x, x, x], 2)[:, :, x.shape[2] : 2 * x.shape[2]],
    "unaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "one item for all": lambda x: x[:1].expand_as(x),
    "one token for all": lambda x: x[:, :1].expand_as(x),
    "one head for all": lambda x: x[:, :, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(where, layout):
    *arrays, options = draw(where, causal=True)
    check(*map(LAYOUTS[layout], arrays), options)


def test_a_broadcast_gradient_and_one_of_the_lse_alone(where):
    q, k, v, options = draw(where, causal=True, return_lse=True)
    for at in range(2):
        results = rl.attention(q.requires_grad_(), k, v, **options)
        (found,) = torch.autograd.grad(results[at].sum(), q)
        dy = tuple(torch.full_like(x, float(place == at)) for place, x in enumerate(results))
        check_close(found, references.attention(q, k, v, dy=dy, **options)[2])


@pytest.mark.parametrize("tokens", [1, 300])
def test_nan_outside_the_ranges_reaches_nothing(where, tokens):
    ranges = {"key_start": [0, 133], "key_end": [1001, 1400]}
    q, k, v, options = draw(where, tokens=tokens, keys=1500, causal=True, **ranges)
    for x in (k, v):
        x[0, 1001:], x[1, :133], x[1, 1400:] = math.nan, math.inf, math.nan
    assert all(x.isfinite().all() for x in check(q, k, v, options).values())


@pytest.mark.parametrize("spoilt", ["q", "k", "v", "dout"])
def test_nan_stays_in_its_own_sequence(where, spoilt):
    q, k, v, options = draw(where, lengths=[100, 50, 70], tokens=10, causal=True)
    clean, (dout,) = run(q, k, v, options)
    {"q": q, "k": k, "v": v, "dout": dout}[spoilt][100:150] = math.nan
    found, _ = run(q, k, v, options, (dout,))
    assert found["dq"][100:150].isnan().all()
    for name, x in found.items():
        assert torch.equal(x[:100], clean[name][:100]), name
        assert torch.equal(x[150:], clean[name][150:]), name


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "flag"), [(700, False), (9000, True)])
def test_the_backward_repeats_bit_for_bit(tokens, flag):
    q, k, v, options = draw("cuda", tokens=tokens, heads=(16, 4), causal=True, sinks=torch.float32)
    torch.use_deterministic_algorithms(flag)
    try:
        first, incoming = run(q, k, v, options)
        for _ in range(3):
            again, _ = run(q, k, v, options, incoming)
            assert all(torch.equal(again[name], x) for name, x in first.items())
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
@pytest.mark.parametrize(("place", "fused"), [("cuda", False), ("cuda", True), ("portable", False)])
def test_offsets_past_int32(place, where, monkeypatch, fused):
    """Every array of queries has more than 2**31 elements. Only the last sequence sees any key."""
    monkeypatch.setattr(heuristics, "_FUSED_FROM", 0 if fused else math.inf)
    tokens, last = 2**19 + 300, slice(-300, None)
    q, k, v = (torch.empty(tokens, n, 128, dtype=torch.bfloat16, device=where) for n in (32, 2, 2))
    ends = torch.tensor([tokens - 300, tokens], device=where)
    options = {"causal": True, "offsets": ends, "key_end": torch.tensor([0, 300], device=where)}
    out = rl.attention(*(x.normal_().requires_grad_() for x in (q, k, v)), **options)
    found = out.detach(), *torch.autograd.grad(out, (q, k, v), q.detach())
    given = [x.detach()[None, last] for x in (q, k, v)]
    expected, _, *gradients = references.attention(*given, dy=given[0], causal=True)
    for x, reference in zip(found, (expected, *gradients), strict=False):
        check_close(x[None, last], reference)
        assert not x[:-300].any()


def test_a_query_that_sees_no_key_gives_zeros_whatever_it_holds(where):
    q, k, v, options = draw(where, tokens=20, key_end=[20, 0])
    q[1] = math.nan
    assert not rl.attention(q, k, v, **options)[1].any()


@pytest.mark.long
def test_on_a_cpu_the_backward_of_packed_sequences_takes_linear_work():
    def allocated(count):
        q, k, v, options = draw("cpu", lengths=[128] * count, tokens=0, heads=(1, 1), causal=True)
        with torch.profiler.profile(profile_memory=True) as profile:
            run(q, k, v, options)
        return sum(max(x.self_cpu_memory_usage, 0) for x in profile.events())

    assert allocated(32) < 4.5 * allocated(8)
