import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import scale_kernel

import ridgeline as rl
from ridgeline.accuracy import check_close, random_rows, references


@pytest.fixture
def put(device):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    place = jax.devices(device)[0]
    return lambda t: jax.device_put(t.float().numpy(), place).astype(str(t.dtype)[6:])


def as_torch(array):
    return torch.tensor(np.asarray(array, np.float32)).to(getattr(torch, array.dtype.name))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("rms_norm", [(3, 5, 256), (256,), (256,)], {"eps": 1e-3, "weight_offset": 1.0}),
        ("rms_norm", [(7, 33)], {}),
        ("swiglu", [(4, 24), (4, 24)], {}),
        ("silu_and_mul", [(4, 48)], {}),
    ],
)
def test_values_and_gradients(put, dtype, transform, op, shapes, options):
    tensors = [random_rows(shape, dtype, "cpu", scales=(1e-2, 10)) for shape in shapes]
    arrays = [put(tensor) for tensor in tensors]

    def function(*arrays):
        return getattr(rl, op)(*arrays, **options)

    y = transform(function)(*arrays)
    assert isinstance(y, jax.Array)
    assert (y.dtype, y.devices()) == (arrays[0].dtype, arrays[0].devices())
    dy = torch.randn(y.shape).to(dtype)
    gradient = jax.grad(lambda arrays, dy: (function(*arrays) * dy).sum())
    results = [y, *transform(gradient)(arrays, put(dy))]
    expected = getattr(references, op)(*tensors, dy=dy, **options)
    for result, reference in zip(results, expected, strict=True):
        check_close(as_torch(result), reference)


def test_a_users_kernel_and_op(put):
    scale = scale_kernel()
    op = rl.Op("scale", scale, lambda ctx, dy: scale(dy, ctx.saved[1]))
    value, gradient = jax.jit(jax.value_and_grad(lambda x: op(x, 3.0).sum()))(put(torch.ones(4)))
    assert (value, gradient.tolist()) == (12, [3] * 4)
    assert jax.vmap(lambda x: op(x, 2.0))(put(torch.eye(2))).tolist() == [[2, 0], [0, 2]]


def test_refusals():
    x = jnp.ones((2, 8))
    with pytest.raises(ValueError, match=r"out: .*read-only"):
        rl.rms_norm(x, out=x)
    with pytest.raises(TypeError, match="eps: expected a Python float"):
        jax.jit(lambda x, eps: rl.rms_norm(x, eps=eps))(x, 1e-6)
    with pytest.raises(TypeError, match="weight: expected a JAX array, like x, got a PyTorch"):
        rl.rms_norm(x, torch.ones(8))
