import math
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import ridgeline as rl
from ridgeline.arrays.routine import forget_plans
from ridgeline.kernel.code import Code
from ridgeline.ops.sampling import op
from tests.support import emulator

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
FILTERS = [
    {},
    {"temperature": 0.3},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 1500},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"min_p": 0.1},
    {"temperature": 1.7, "top_k": 40, "top_p": 0.77, "min_p": 0.05},
]


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("emulated", marks=pytest.mark.slow),
    ]
)
def place(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(
            Code, "_load", lambda code, _, dtypes, __: emulator.launcher(code, dtypes)
        )
    forget_plans()
    yield request.param.replace("emulated", "cpu")
    forget_plans()


def probabilities(logits, filters):
    scores = logits.double().cpu()
    with pytest.MonkeyPatch.context() as patch:  # top-p would keep any of those that tie
        patch.setattr(torch, "sort", partial(torch.sort, stable=True))
        for name, value in filters.items():
            scores = WARPERS[name](value)(None, scores)
    return scores.softmax(-1)


def check_drawn(tokens, logits, uniform, filters):
    """Each token is one that transformers keeps, and the one whose share holds the number."""
    shares, tokens = probabilities(logits, filters), tokens.cpu()[:, None]
    own, end = shares.gather(1, tokens)[:, 0], shares.cumsum(-1).gather(1, tokens)[:, 0]
    assert (own > 0).all()
    slack = 1e-4 if "top_p" in filters else 1e-5
    assert ((end - own - slack <= uniform.cpu()) & (uniform.cpu() < end + slack)).all()


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("classes", [5, 3001])
def test_it_draws_from_what_transformers_keeps(place, dtype, classes, filters):
    logits = (3 * torch.randn(8, classes) - 2).to(place, dtype)
    logits[1, ::2] = -math.inf
    uniform = torch.cat([torch.rand(6), torch.tensor([0, 1 - 2**-24])]).to(place)
    tokens = rl.sample(logits, uniform, **filters)
    assert tokens.dtype == torch.int64
    check_drawn(tokens, logits, uniform, filters)


@pytest.mark.parametrize("filters", FILTERS[3:6], ids=str)
def test_a_whole_vocabulary(device, dtype, filters):
    logits, uniform = (
        4 * torch.randn(6, 128257, device=device).to(dtype),
        torch.rand(6, device=device),
    )
    check_drawn(rl.sample(logits, uniform, **filters), logits, uniform, filters)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [2**14, 50257])
def test_a_row_that_blocks_share_gives_the_token_of_one_block(dtype, classes):
    logits, uniform = (3 * torch.randn(256, classes)).to("cuda", dtype), torch.rand(256).cuda()
    logits[0], logits[1], logits[2] = 0, logits[1].round(), -math.inf
    logits[3, :-5], logits[4, 5:], logits[5, -1] = -math.inf, -math.inf, math.nan
    uniform[6], uniform[7] = 0, 1 - 2**-24
    for filters in (*FILTERS, {"temperature": 0.0}):
        few, many = (op.routine(*op.Call(logits[:n], uniform[:n], **filters)) for n in (32, 256))
        assert torch.equal(few, many[:32]), filters


def test_ties(place):
    uniform = (torch.arange(8, device=place) + 0.5) / 8
    logits = torch.tensor([0.0, 1, 1, -0.0, 1, 1, 0, -5], device=place).repeat(8, 1)
    assert rl.sample(logits, uniform, top_k=2).tolist() == [1, 1, 2, 2, 4, 4, 5, 5]
    assert rl.sample(logits * 0, uniform, top_p=0.5).tolist() == [4, 4, 5, 5, 6, 6, 7, 7]
    logits[0, 6:] = math.nan
    greedy = op.routine(*op.Call(logits, uniform, temperature=0.0))
    assert greedy.tolist() == logits.argmax(-1).tolist() == [6] + [1] * 7


def test_any_layout(device):
    logits, uniform = torch.randn(3, 4, 50, device=device), torch.rand(4, 3, device=device).T
    expected = rl.sample(logits, uniform.contiguous())
    assert expected.shape == (3, 4)
    assert torch.equal(rl.sample(logits.mT.contiguous().mT, uniform), expected)
    assert torch.equal(rl.sample(logits[:, -1], uniform[:, -1]), expected[:, -1])
    assert rl.sample(logits[1, 2].requires_grad_(), uniform[1, 2].double()) == expected[1, 2]
    assert rl.sample(logits[:0], uniform[:0]).shape == (0, 4)
    row = logits[0, 0]
    assert torch.equal(
        rl.sample(row.expand(3, 4, 50), uniform), rl.sample(row.repeat(3, 4, 1), uniform)
    )


@pytest.mark.parametrize("spoil", ["nan", "inf", "all", "one", "below"])
def test_a_row_with_nothing_to_draw(device, spoil):
    logits, uniform = torch.randn(3, 9, device=device), torch.rand(3, device=device)
    logits[1, slice(9 if spoil == "all" else 1)] += {
        "nan": math.nan,
        "inf": math.inf,
        "all": -math.inf,
    }.get(spoil, 0)
    uniform[1] = {"one": 1.0, "below": -0.1}.get(spoil, 0.5)
    if device == "cuda":
        assert (rl.sample(logits, uniform) == -1).tolist() == [False, True, False]
    else:
        with pytest.raises(ValueError, match="nothing can be drawn in row 1"):
            rl.sample(logits, uniform)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "temperature: expected a finite number above 0"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_k": 0}, "top_k: expected 1 or more"),
        ({"top_k": 2.0}, "top_k: expected an int"),
        ({"top_p": 1.5}, "top_p: expected a number from 0 to 1"),
        ({"min_p": "0.1"}, "min_p: expected a Python float"),
        ({"uniform": torch.rand(3)}, r"uniform.shape: expected \[2\]"),
        ({"uniform": torch.ones(2, dtype=torch.int64)}, "uniform.dtype"),
        ({"logits": torch.ones(2, 0)}, "expected 1 to 16777216 classes"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(rl.RidgelineError, match=message):
        rl.sample(**{"logits": torch.ones(2, 5), "uniform": torch.rand(2)} | options)


def test_other_frameworks_and_transforms(compiled):
    logits, uniform, filters = torch.randn(6, 300), torch.rand(6), FILTERS[-1]

    def draw(logits, uniform):
        return rl.sample(logits, uniform, **filters)

    expected = draw(logits, uniform).tolist()
    assert draw(logits.numpy(), uniform.numpy().astype(np.float64)).tolist() == expected
    assert torch.vmap(draw)(logits, uniform).tolist() == expected
    assert compiled(draw, backend="aot_eager")(logits, uniform).tolist() == expected
    jax = pytest.importorskip("jax")
    given = jax.numpy.asarray(logits.numpy()), jax.numpy.asarray(uniform.numpy())
    assert jax.jit(draw)(*given).tolist() == jax.vmap(draw)(*given).tolist() == expected


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("sm_90a", marks=pytest.mark.long),
        *(pytest.param(f"sm_{x}", marks=pytest.mark.slow) for x in (80, 86, 89, 100, 120)),
    ],
)
def test_it_compiles_without_spills(target):
    for cluster in (1,) if target.startswith("sm_8") else (1, 8):
        found = op.kernel(True, cluster).compile(target, T="bfloat16", U="float32", I="int64")
        assert not found["spill_bytes"]
