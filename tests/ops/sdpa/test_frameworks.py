"""Attention under PyTorch's compiler and transforms, and under JAX."""

import math

import jax
import ml_dtypes
import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.accuracy import attention as references
from ridgeline.accuracy import check_close
from tests.support.attention import NAMES, check, draw, run

EVERY_OPTION = {
    "causal": True,
    "window": 30,
    "softcap": 4.0,
    "sinks": torch.float32,
    "lengths": [40, 0, 21],
    "tokens": 3,
    "key_start": [2, 0, 0],
    "return_lse": True,
}


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile(device, compiled, dynamic):
    function = compiled(rl.attention, dynamic=dynamic, backend="aot_eager")
    check(*draw(device, **EVERY_OPTION), function)
    for tokens in (40, 77):
        check(*draw(device, causal=True, tokens=tokens, scale=0.2), function)


def test_second_derivatives(device):
    q, k, v, _ = draw(device, tokens=12, heads=(2, 2), dtype=torch.float16)

    def penalty_gradient(attend, q):
        (gradient,) = torch.autograd.grad(attend(q).square().sum(), q, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), q)[0]

    def plain(q):
        logits = torch.einsum("bqhd,bkhd->bhqk", q, k.double()) / 8
        weights = logits.masked_fill(torch.ones_like(logits).triu(1) > 0, -math.inf).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v.double())

    found = penalty_gradient(lambda q: rl.attention(q, k, v, causal=True), q.requires_grad_())
    expected = penalty_gradient(plain, q.detach().double().requires_grad_())
    assert (found - expected).norm() < 0.005 * expected.norm()


def test_torch_func(device):
    q, k, v, options = draw(device, **EVERY_OPTION)
    stacked, dout = torch.stack([q, q.flip(-1)]), torch.randn_like(q)

    def loss(q):
        return (rl.attention(q, k, v, **options)[0] * dout).sum()

    for item, found in zip(stacked, torch.vmap(torch.func.grad(loss))(stacked), strict=True):
        check_close(found, references.attention(item, k, v, dy=dout, **options)[2])


@pytest.mark.long
def test_an_export_reads_its_ranges_when_it_runs():
    class Attend(torch.nn.Module):
        def forward(self, q, k, v, key_end):
            return rl.attention(q, k, v, causal=True, key_end=key_end)

    q, k, v, options = draw("cpu", causal=True, tokens=20, key_end=[20, 9])
    exported = torch.export.export(Attend(), (q, k, v, options["key_end"] - 3)).module()
    check_close(exported(q, k, v, options["key_end"]), references.attention(q, k, v, **options)[0])
    assert exported(q, k, v, torch.tensor([20, 21]))[1].isnan().all()


def to_jax(x, device):
    if not isinstance(x, torch.Tensor):
        return x
    dtype = ml_dtypes.bfloat16 if x.dtype == torch.bfloat16 else None
    array = (x.float() if dtype else x).cpu().numpy()
    return jax.device_put(array.astype(dtype or array.dtype), jax.devices(device)[0])


def to_torch(x, like):
    return torch.tensor(numpy.asarray(x, "float32")).to(like)


@pytest.mark.long
def test_jax_gradients_under_jit(device):
    q, k, v, options = draw(device, **EVERY_OPTION)
    theirs, incoming = run(q, k, v, options)
    given = {name: to_jax(x, device) for name, x in options.items()}
    arrays = {name: given.pop(name) for name in ("offsets", "key_start")}

    @jax.jit
    def both_directions(leaves, arrays, incoming):
        results, pull = jax.vjp(
            lambda *x: rl.attention(*x[:3], **given | arrays | {"sinks": x[3]}), *leaves
        )
        return *results, *pull(incoming)

    leaves = [to_jax(x, device) for x in (q, k, v, options["sinks"])]
    found = both_directions(leaves, arrays, tuple(to_jax(x, device) for x in incoming))
    expected = references.attention(q, k, v, dy=incoming, **options)
    for name, x, reference in zip(NAMES, found, expected, strict=True):
        check_close(to_torch(x, theirs[name]), reference, name)
    arrays["offsets"] = arrays["offsets"][::-1]
    bad = both_directions(leaves, arrays, tuple(to_jax(x, device) for x in incoming))
    assert all(jax.numpy.isnan(x).all() for x in bad)


@pytest.mark.long
def test_jax_vmap(device):
    q, k, v, options = draw(device, tokens=30, key_end=[30, 11])
    given = [to_jax(x, device) for x in (torch.stack([q, -q, 2 * q]), k, v, options["key_end"])]
    attend = jax.vmap(
        lambda q, k, v, end: rl.attention(q, k, v, key_end=end), (0, None, None, None)
    )
    for item, found in zip((q, -q, 2 * q), attend(*given), strict=True):
        check_close(to_torch(found, q), references.attention(item, k, v, **options)[0])


@pytest.mark.gpu
def test_a_graph_reads_new_lengths():
    q, k, v, options = draw("cuda", lengths=[100, 300, 50], tokens=0, causal=True)
    dout, graph = torch.randn_like(q), torch.cuda.CUDAGraph()

    def step():
        out = rl.attention(leaf := q.detach().requires_grad_(), k, v, **options)
        return out.detach(), *torch.autograd.grad(out, leaf, dout)

    step()
    with torch.cuda.graph(graph):
        out, dq = step()
    options["offsets"].copy_(torch.tensor([7, 7, 420]))
    graph.replay()
    expected = references.attention(q, k, v, dy=dout, **options)
    check_close(out, expected[0])
    check_close(dq, expected[2])
