import pytest
import torch
from torch.utils._pytree import tree_leaves

from ridgeline import blocks
from ridgeline.blocks import Norm
from tests.support.blocks import KINDS, assert_agrees, draw, layer, linear, norm


def rotated(x, cos, sin, interleaved):
    width = cos.shape[-1]
    columns = torch.arange(width, device=x.device)
    partners = columns ^ 1 if interleaved else (columns + width // 2) % width
    turned = x[..., :width] * cos + x[..., partners] * sin * (columns - partners).sign()
    return torch.cat([turned, x[..., width:]], -1)


def reference(x, projections, head_dim, norms, norms_tokens, cos, sin, interleaved):
    heads = [linear(x, part).unflatten(-1, (-1, head_dim)) for part in projections]
    for i, n in enumerate(norms):
        heads[i] = norm(heads[i].flatten(-2) if norms_tokens else heads[i], n).view_as(heads[i])
    heads[:2] = [rotated(y, cos, sin, interleaved) for y in heads[:2]]
    return [y.transpose(1, 2) for y in heads]


def arguments(device, kind="biased", norms="heads", interleaved=False, width=16):
    like = torch.empty(0, device=device)
    projections = tuple(layer(kind, heads * 16, 24, like) for heads in (4, 2, 2))
    widths = {None: (), "tokens": (64, 32)}.get(norms, (16, 16))
    made = tuple(Norm(draw(n, like=like), None, 1e-2, 1.0, norms == "centered") for n in widths)
    cos, sin = (draw(1, 5, 1, width, like=like, trained=False) for _ in range(2))
    return (
        draw(2, 5, 24, like=like),
        projections,
        16,
        made,
        norms == "tokens",
        cos,
        sin,
        interleaved,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer_is_one_node(device, kind):
    q, k, v, *_ = assert_agrees(blocks.rotated_heads, reference, *arguments(device, kind))
    assert q.grad_fn is k.grad_fn is v.grad_fn


@pytest.mark.parametrize("order", ["first", "second", "batched"])
@pytest.mark.parametrize(
    ("kind", "norms"),
    [("biased", None), ("biased", "heads"), ("biased", "tokens"), ("frozen", "heads")],
)
def test_norms_and_higher_derivatives(device, kind, norms, order):
    args = arguments(device, kind, norms, interleaved=norms == "tokens", width=8)
    assert_agrees(blocks.rotated_heads, reference, *args, order=order)


@pytest.mark.parametrize("width", [16, 8, 6])
@pytest.mark.parametrize("interleaved", [False, True])
def test_each_column_has_its_own_table_entry(device, interleaved, width):
    for norms in ("heads", "centered"):
        args = arguments(device, norms=norms, interleaved=interleaved, width=width)
        assert_agrees(blocks.rotated_heads, reference, *args)


@pytest.mark.parametrize("interleaved", [False, True])
def test_tables_that_are_trained(device, interleaved):
    args = arguments(device, interleaved=interleaved)
    args[5].requires_grad_()
    assert_agrees(blocks.rotated_heads, reference, *args)


@pytest.mark.parametrize("skipped", [0, 1, 2])
def test_interleaved_heads_at_any_alignment(device, skipped):
    def reference(q, k, cos, sin, interleaved):
        return [rotated(x, cos, sin, interleaved) for x in (q, k)]

    like = torch.empty(0, device=device, dtype=torch.bfloat16)
    q, k, cos, sin = (draw(2, 5, n, 48, like=like)[..., skipped:] for n in (3, 2, 1, 1))
    tables = cos[..., :40].detach(), sin[..., :40].detach()
    assert_agrees(blocks.rotate, reference, q, k, *tables, True)


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        args = arguments(device, "adapted")
        assert_agrees(blocks.rotated_heads, reference, *args, tolerance=0.03)
        dtypes = [y.dtype for y in blocks.rotated_heads(*args, torch.float32)]
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16]


def test_compiled(device, compiled):
    block = compiled(blocks.rotated_heads, backend="aot_eager")
    assert_agrees(block, reference, *arguments(device))


@pytest.mark.parametrize("kind", ["biased", "adapted"])
@pytest.mark.parametrize("used", range(3))
def test_a_projection_that_nothing_used_gets_no_gradient(kind, used):
    args = arguments("cpu", kind)
    leaves = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    pairs = [(blocks.rotated_heads(*args), reference(*args))]
    pairs += [(blocks.projected(*args[:2]), [linear(args[0], x) for x in args[1]])]
    for pair in pairs:
        ours, theirs = (torch.autograd.grad(x[used].sum(), leaves, allow_unused=True) for x in pair)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("block", ["rotated_heads", "projected"])
@pytest.mark.parametrize("used", range(3))
def test_an_unused_projection_gets_no_second_derivative(block, used):
    args = arguments("cpu", "adapted")
    leaves = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]

    def of_a_penalty(outputs):
        (dx,) = torch.autograd.grad(outputs[used].square().sum(), args[0], create_graph=True)
        return torch.autograd.grad(dx.square().mean(), leaves, allow_unused=True)

    ours = blocks.projected(*args[:2]) if block == "projected" else blocks.rotated_heads(*args)
    theirs = [linear(args[0], x) for x in args[1]] if block == "projected" else reference(*args)
    torch.testing.assert_close(of_a_penalty(ours), of_a_penalty(theirs), rtol=1e-3, atol=1e-3)
