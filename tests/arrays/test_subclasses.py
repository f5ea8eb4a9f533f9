"""A subclass with a dispatch of its own gets the result of PyTorch's own ops, or a clear error."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

import ridgeline as rl
from tests.support.kernels import scale_kernel
from tests.support.ops import as_tuple

TARGET = torch.tensor([0, 3, -100, 7])
# A function, and the shapes of its arguments after a first one of (4, 8).
CALLS = {
    "rms_norm": (rl.rms_norm, [(8,)]),
    "add_layer_norm": (rl.add_layer_norm, [(4, 8), (8,), (8,)]),
    "softmax": (rl.softmax, []),
    "silu_and_mul": (rl.silu_and_mul, []),
    "rotary": (lambda x, cos, sin: rl.rotary(x, cos.detach(), sin.detach()), [(4, 4), (4, 4)]),
    "linear": (lambda x, w, b: rl.linear(x, w, b, activation="gelu"), [(6, 8), (6,)]),
    "gemm": (rl.gemm, [(8, 6)]),
    "attention": (
        lambda *heads: rl.attention(*(x[None, :, None] for x in heads), causal=True),
        [(4, 8), (4, 8)],
    ),
    "cross_entropy": (rl.cross_entropy, [TARGET]),
    "linear_cross_entropy": (rl.linear_cross_entropy, [(10, 8), TARGET]),
}


def arguments_of(name):
    torch.manual_seed(0)
    return [x if x is TARGET else torch.randn(x) for x in [(4, 8), *CALLS[name][1]]]


def with_gradients(function, arrays, whole=lambda x: x):
    arrays = [x.detach().requires_grad_(x.is_floating_point()) for x in arrays]
    results = [whole(x) for x in as_tuple(function(*arrays))]
    sum(x.sin().sum() for x in results).backward()
    return [*results, *(whole(x.grad) for x in arrays if x.grad is not None)]


def on_one_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))

    def spread(x, placement):
        if placement == Partial():
            return DTensor.from_local(x * (0.25 + 0.5 * rank), mesh, [placement])
        return distribute_tensor(x, mesh, [placement])

    for name, (function, _) in CALLS.items():
        first, *others = arrays = arguments_of(name)
        for placement in (Shard(0), Shard(1), Partial()):
            given = [spread(first, placement), *(spread(x, Replicate()) for x in others)]
            if placement == Shard(1) and name == "rotary":
                continue  # DTensor refuses to part the pairs
            found = with_gradients(function, given, DTensor.full_tensor)
            torch.testing.assert_close(found, with_gradients(function, arrays), atol=1e-4, rtol=0)

    x, weight = arguments_of("add_layer_norm")[::2]
    rows = spread(x, Shard(0))
    assert rl.rms_norm(rows).placements == (Shard(0),)
    step = torch.compile(rl.layer_norm, backend="aot_eager", fullgraph=True)
    found = with_gradients(step, [rows, spread(weight, Replicate())], DTensor.full_tensor)
    torch.testing.assert_close(found, with_gradients(rl.layer_norm, [x, weight]), atol=1e-4, rtol=0)
    with pytest.raises(rl.RidgelineError, match=r"rms_norm: x is a DTensor.*mixed"):
        rl.rms_norm(rows, weight)
    with pytest.raises(rl.RidgelineError, match="needs plain tensors, and x is a DTensor"):
        scale_kernel()(spread(weight, Shard(0)), 2.0)
    with pytest.raises(rl.RidgelineError, match="needs plain tensors, and out is a DTensor"):
        rl.softmax(x, out=rows)
    dist.destroy_process_group()


@pytest.mark.long
def test_dtensors_on_two_ranks(tmp_path):
    mp.spawn(on_one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize("name", CALLS)
def test_a_wrapper_of_two_tensors_gets_the_result_of_each(name):
    function, (first, *others) = CALLS[name][0], arguments_of(name)
    found = as_tuple(function(TwoTensor(first, 2 * first), *others))[0]
    expected = [as_tuple(function(x, *others))[0] for x in (first, 2 * first)]
    torch.testing.assert_close([found.a, found.b], expected)
