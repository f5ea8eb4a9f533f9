import pytest
import torch
from torch.utils._pytree import tree_leaves

from ridgeline import blocks
from ridgeline.blocks import Adapter, Linear, adapters, mlp, products
from ridgeline.jit import build
from ridgeline.ops.matmul.routines import low_rank
from tests.ops.conv.test_plans import planned_calls
from tests.ops.matmul.test_plans import launches
from tests.support.blocks import KINDS, assert_agrees, draw, layer, linear

SEED, CHANCE = 2**50 + 7, 0.25


@pytest.fixture
def like(device, monkeypatch):
    """A CPU takes the paths that a GPU does."""
    is_fused = device == "cpu" or blocks.is_tuned(torch.device(device))
    for module in (mlp, products):
        monkeypatch.setattr(module, "pays_to_fuse", lambda *_: is_fused)
    monkeypatch.setattr(adapters, "drops_in_kernels", lambda _: True)
    return torch.empty(0, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16)


def each(x, layers):
    return [linear(x, part) for part in layers]


@pytest.mark.parametrize("order", ["first", "second", "batched"])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_that_share_an_input(like, kind, order):
    layers = [layer(name, n, 32, like) for name, n in ((kind, 24), ("frozen", 8), ("adapted", 16))]
    assert_agrees(blocks.projected, each, draw(2, 5, 32, like=like), layers, order=order)


def dropping(outputs, inputs, like):
    part = layer("adapted", outputs, inputs, like)
    return part._replace(adapters=(part.adapters[0]._replace(dropout=CHANCE),))


def each_dropping(x, layers):
    seed, found = torch.tensor([SEED], device=x.device), []
    for number, part in enumerate(layers):
        (a, b, scale, *_), rows = part.adapters[0], x[..., 0].numel()
        mask = low_rank.kept(seed, number, rows, x.shape[-1], int(CHANCE * low_rank.LEVELS))
        term = x * mask.view(x.shape) @ a.T @ b.T * scale / (1 - CHANCE)
        found.append(x @ part.weight.T + part.bias + term)
    return found


def dropping_mlp(x, _, inward, down):
    gate, up = torch.cat(each_dropping(x, inward), -1).chunk(2, -1)
    return each_dropping(torch.nn.functional.silu(gate) * up, [down])


@pytest.mark.parametrize("order", ["first", "second"])
def test_each_pass_meets_the_same_masks(like, monkeypatch, order):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor([SEED], device=device))
    x, down = draw(2, 20, 32, like=like), dropping(24, 48, like)
    for inward in ([dropping(48, 32, like) for _ in range(2)], [dropping(96, 32, like)]):
        assert_agrees(blocks.projected, each_dropping, x, inward, order=order)
        assert_agrees(blocks.gated_mlp, dropping_mlp, x, "silu", tuple(inward), down, order=order)


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [None, True])
def test_compiled_code_follows_a_scale_or_a_chance_that_changes(like, dynamic):
    def step(block, up, down):
        torch.manual_seed(3)
        y = block(x, "silu", (up,), down)
        return y, torch.autograd.grad(y.sum(), [x, *down.adapters[0][:2]])

    torch.compiler.reset()
    compiled = torch.compile(blocks.gated_mlp, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    x, parts = draw(20, 32, like=like), (dropping(96, 32, like), dropping(24, 48, like))
    x.requires_grad_()
    for scale, chance in (2.0, 0.25), (3.0, 0.25), (5.0, 0.25), (5.0, 0.5), (5.0, 0.125):
        layers = [
            part._replace(adapters=(Adapter(*part.adapters[0][:2], scale, chance),))
            for part in parts
        ]
        torch.testing.assert_close(step(compiled, *layers), step(blocks.gated_mlp, *layers))


def test_masks_follow_the_generator(like):
    x, layers = draw(40, 32, like=like), [dropping(24, 32, like)] * 2
    torch.manual_seed(3)
    first, second = blocks.projected(x, layers)
    later, _ = blocks.projected(x, layers)
    torch.manual_seed(3)
    assert torch.equal(blocks.projected(x, layers)[0], first)
    assert not torch.equal(first, second)
    assert not torch.equal(first, later)


def saved_bytes(block, *args):
    """Of what autograd keeps, beside the layers' own tensors."""
    given = {x.untyped_storage().data_ptr() for x in tree_leaves(args[1:]) if torch.is_tensor(x)}
    sizes = {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = block(*args)
    del result
    return sum(size for address, size in sizes.items() if address not in given)


def test_only_what_a_gradient_needs_is_saved(like):
    x = draw(4096, 64, like=like)
    frozen = [layer(kind, 64, 64, like) for kind in ("packed", "frozen", "packed")]
    assert saved_bytes(blocks.projected, x, frozen) < 100
    assert saved_bytes(blocks.gated_mlp, x, "silu", frozen[:2], frozen[2]) < 2.01 * x.nbytes
    # The input, and a quarter of its size for each adapter: no mask, and no wider copy.
    assert saved_bytes(blocks.projected, x, [dropping(64, 64, like)] * 3) < 1.8 * x.nbytes


def test_float16_leaves_float32_factors_as_they_are(device):
    x = draw(8, 32, like=torch.empty(0, device=device).half(), scale=100, trained=False)
    a, b = draw(4, 32, like=x.float(), scale=1e4), draw(16, 4, like=x.float(), scale=1e-9)
    part = Linear(x.new_zeros(16, 32), adapters=(Adapter(a, b),))
    torch.testing.assert_close(*blocks.projected(x, [part]), (x.float() @ a.T @ b.T).half())


@pytest.mark.long
def test_the_gemm_that_masks_the_down_projections_term_does_not_spill(monkeypatch):
    monkeypatch.setattr(adapters, "drops_in_kernels", lambda _: True)
    like = torch.empty(0, device="meta", dtype=torch.bfloat16)
    x, part = like.new_empty(2048, 2048).requires_grad_(), dropping(2048, 2048, like)

    def step():
        blocks.gated_mlp(x, "silu", (part, part), part).backward(x.detach())

    plans = [owner.plan_on(None, args) for owner, args in planned_calls(step, monkeypatch)]
    kernels = [step.load.func.__self__ for step in launches(plans)]
    (code,) = [x for x in kernels if x._constants.get("DROPOUT_SEED", -1) >= 0]
    found = build.build(code.unit("sm_90a", {"T": "bfloat16", "U": "bfloat16"})).resources
    assert not found["spill_bytes"] and "serialized" not in found
