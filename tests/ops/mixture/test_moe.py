"""`rl.moe` against a loop over the experts."""

import math

import jax
import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.accuracy import experts as references
from ridgeline.errors import AccuracyError
from tests.ops.sdpa.test_frameworks import to_jax, to_torch
from tests.support.experts import GPT_OSS, check, draw

EVERY_OPTION = {"bias": True, "transposed": True, **GPT_OSS}
CASES = {
    "plain": {},
    "gpt-oss": EVERY_OPTION,
    "interleaved rows": {"interleaved": True, "activation": "gelu_tanh", "dtype": torch.float16},
    "transposed": {"transposed": True, "bias": True, "activation": "gelu", "limit": 1},
    "odd widths": {"hidden": 37, "inner": 19, "bias": True, "k": 5, "dtype": torch.float16},
    "float32": {"dtype": torch.float32, "activation": "relu", "bias": True},
    "one token": {"tokens": 1},
    "many experts": {"experts": 512, "k": 3, "tokens": 700, "hidden": 32, "inner": 16},
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(where, case):
    arguments, dy = draw(where, **CASES[case])
    found = check(arguments, dy)
    assert torch.equal(rl.moe(**arguments), found[0])  # which saves nothing
    assert found[2].stride() == arguments["gate_up_weight"].stride()


def test_the_check_sees_a_wrong_option():
    arguments, dy = draw(**EVERY_OPTION)
    for wrong in ({"limit": 1.6}, {"gate_scale": 1.5}, {"down_bias": arguments["down_bias"] * 0.9}):
        with pytest.raises(AccuracyError):
            references.check([rl.moe(**arguments | wrong)], arguments, None)
    check(arguments, dy)


@pytest.mark.parametrize("routing", ["one expert", "repeated", "other ranks", "none here"])
def test_uneven_routing(where, routing):
    arguments, dy = draw(where, tokens=600, bias=True)
    ids = arguments["expert_ids"]
    arguments["expert_ids"] = {
        "one expert": torch.full_like(ids, 3),
        "repeated": ids // 3,
        "other ranks": ids.where(ids < 3, ids + 2**32 * (ids == 3) + (ids == 4)),
        "none here": ids + 5,
    }[routing]
    # Whatever another rank's pair holds has no effect.
    shares, is_here = arguments["expert_weights"], arguments["expert_ids"] < 5
    spoiled = arguments | {"expert_weights": shares.where(is_here, math.nan)}
    references.check(references.results(rl.moe, spoiled, dy), arguments, dy)


@pytest.mark.parametrize("name", references.LEAVES)
def test_one_gradient_alone(device, name):
    arguments, dy = draw(device, bias=True)
    expected = references.results(rl.moe, arguments, dy)[1 + references.LEAVES.index(name)]
    (found,) = torch.autograd.grad(
        rl.moe(**arguments | {name: (leaf := arguments[name].requires_grad_())}), leaf, dy
    )
    torch.testing.assert_close(found, expected)


def test_any_strides_and_index_dtypes(device):
    arguments, dy = draw(device, bias=True)
    arguments["expert_ids"] = arguments["expert_ids"].int()
    arguments["expert_weights"] = arguments["expert_weights"].float()
    spread = {name: torch.stack([x, x], -1)[..., 1] for name, x in arguments.items()}
    check(spread, dy[:1].expand_as(dy))
    shifted = {
        name: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
        for name, x in arguments.items()
    }
    check(shifted, dy.T.contiguous().T)


@pytest.mark.parametrize("size", ["tokens", "k", "hidden", "inner"])
def test_empty_inputs(device, size):
    arguments, dy = draw(device, torch.float32, bias=True, **{size: 0})
    found, expected = (references.results(f, arguments, dy) for f in (rl.moe, references.moe))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_autocast(device):
    arguments, dy = draw(device, bias=True)
    wide = {name: x.float() if x.is_floating_point() else x for name, x in arguments.items()}
    with torch.autocast(device, torch.bfloat16):
        found = references.results(rl.moe, wide, dy)
    assert [x.dtype for x in found] == [torch.bfloat16] + [torch.float32] * 6
    references.check([x.bfloat16() for x in found], arguments, dy)


def test_it_saves_only_its_arguments_the_gates_argument_and_the_routing():
    arguments, _ = draw()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        rl.moe(**arguments | {"x": arguments["x"].requires_grad_()})
    rows, given = 70 * 2, sum(x.nbytes for x in arguments.values())
    assert sum(sizes) - given == rows * (2 * 48 * 2 + 3 * 4) + 2 * 5 * 4


def check_poisoned(found, good, token):
    for ours, expected in zip(found[:2], good, strict=False):
        assert ours[token].isnan().all()
        torch.testing.assert_close(ours[token + 1 :], expected[token + 1 :])
    assert found[4][token].isnan().tolist() == [False, True]
    assert all(found[at].isnan().all() for at in (2, 3, 5, 6))


def test_a_negative_id(device):
    arguments, dy = draw(device, bias=True)
    good = references.results(rl.moe, arguments, dy)
    arguments["expert_ids"][9, 1] = -1
    if device == "cpu":
        with pytest.raises(IndexError, match="moe: expert_ids: expected 0 or more, got -1"):
            rl.moe(**arguments)
    else:
        check_poisoned(references.results(rl.moe, arguments, dy), good, 9)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda a: {"x": a["x"][None]}, ValueError, r"x.shape: expected \[tokens, hidden\]"),
        (lambda a: {"x": a["x"].float()}, TypeError, "gate_up_weight.dtype: expected float32"),
        (lambda a: {"gate_up_weight": a["gate_up_weight"].mT}, ValueError, r"2 \* inner, 64\]"),
        (lambda a: {"gate_up_weight": a["gate_up_weight"][:0]}, ValueError, "1 to 1024 experts"),
        (lambda a: {"down_weight": a["down_weight"].mT}, ValueError, r"expected \[5, 64, 48\]"),
        (lambda a: {"down_bias": a["x"][0]}, ValueError, r"down_bias.shape: expected \[5, 64\]"),
        (lambda a: {"expert_ids": a["expert_weights"]}, TypeError, "expected int32 or int64"),
        (lambda a: {"expert_ids": a["expert_ids"][1:]}, ValueError, r"expected \[70, k\]"),
        (lambda a: {"expert_weights": None}, TypeError, "expert_weights: expected a torch"),
        (lambda a: {"activation": "swish"}, ValueError, "activation: expected 'silu'"),
        (lambda a: {"limit": math.nan}, ValueError, "limit: expected a positive, finite number"),
        (lambda a: {"up_offset": a["x"]}, TypeError, "up_offset: expected a Python float"),
    ],
)
def test_refusals(change, kind, message):
    arguments, _ = draw()
    with pytest.raises(kind, match=message) as raised:
        rl.moe(**arguments | change(arguments))
    assert isinstance(raised.value, rl.RidgelineError)


def test_numpy():
    arguments, _ = draw(dtype=torch.float16, **EVERY_OPTION)
    given = {name: x.numpy() if torch.is_tensor(x) else x for name, x in arguments.items()}
    found = rl.moe(**given)
    assert isinstance(found, numpy.ndarray)
    references.check([torch.from_numpy(found)], arguments, None)


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(device, compiled, dynamic):
    function = compiled(rl.moe, dynamic=dynamic, backend="aot_eager")
    for tokens in (70, 33)[: 1 + dynamic]:
        check(*draw(device, tokens=tokens, **EVERY_OPTION), function)


def test_second_derivatives_and_vmap(device):
    arguments, dy = draw(device, torch.float32, tokens=9, **EVERY_OPTION)
    x = arguments.pop("x").requires_grad_()

    def penalty_gradient(function):
        (gradient,) = torch.autograd.grad(function(x, **arguments), x, dy, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(*map(penalty_gradient, (rl.moe, references.moe)), **close)
    ids = arguments.pop("expert_ids")
    found = torch.vmap(lambda ids: rl.moe(x, expert_ids=ids, **arguments))(
        torch.stack([ids, ids + 1])
    )
    torch.testing.assert_close(
        found[1], references.moe(x, expert_ids=ids + 1, **arguments), **close
    )


@pytest.mark.long
def test_jax_gradients_under_jit(device):
    arguments, dy = draw(device, torch.float16, experts=3, bias=True, **GPT_OSS)
    given = {name: to_jax(x, device) for name, x in arguments.items()}

    @jax.jit
    def both_directions(leaves, ids):
        def function(*leaves):
            named = dict(zip(references.LEAVES, leaves, strict=True))
            return rl.moe(**given | named | {"expert_ids": ids})

        y, pull = jax.vjp(function, *leaves)
        return y, *pull(to_jax(dy, device))

    def run(ids):
        found = both_directions([given[name] for name in references.LEAVES], ids)
        return [to_torch(x, dy) for x in found]

    references.check(good := run(given["expert_ids"]), arguments, dy)
    check_poisoned(run(given["expert_ids"].at[9, 1].set(-1)), good, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"experts": 128, "k": 8}, {"experts": 8, **EVERY_OPTION}])
def test_a_graph_reads_new_routing_and_repeats(options):
    arguments, dy = draw("cuda", tokens=9001, hidden=512, inner=320, **options)
    references.results(rl.moe, arguments, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = references.results(rl.moe, arguments, dy)
    arguments["expert_ids"].square_().remainder_(options["experts"] + 1)
    graph.replay()
    references.check(found, arguments, dy)
    assert all(map(torch.equal, found, references.results(rl.moe, arguments, dy)))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    arguments, dy = draw("cuda", tokens=2**17 + 64, hidden=2048, inner=64, experts=8, k=8)
    found = references.results(rl.moe, arguments, dy)
    last = arguments | {x: arguments[x][-64:] for x in ("x", "expert_ids", "expert_weights")}
    expected = references.results(rl.moe, last, dy[-64:])
    for at in (0, 1, 4):
        torch.testing.assert_close(found[at][-64:], expected[at], rtol=0.02, atol=0.02)
