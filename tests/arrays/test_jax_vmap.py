"""`vmap` gives what a loop over the items gives, and needs no loop where the docs say so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ridgeline as rl
from ridgeline.arrays import jax_adapter

ITEMS = 3


def fused(a, b, bias):
    def epilogue(acc):
        return acc * acc, acc.sum(axis=0), acc.mean()

    return rl.gemm(a, b, bias=bias, epilogue=epilogue)


def rotary_at(x, table, numbers):
    table = jax.lax.stop_gradient(table)
    return rl.rotary(x, table, table, positions=(numbers > 0).astype("int32"))


def loss(reduction):
    return lambda x: rl.cross_entropy(x, x.argmin(-1), reduction=reduction)


# A function, one item's shapes, in_axes, and whether its gradient loops.
CASES = {
    "norm": (rl.add_layer_norm, [(5, 32), (5, 32)], (None, 1), False),
    "norm's weight": (rl.rms_norm, [(5, 32), (32,)], (0, None), True),
    "softmax": (lambda x: rl.softmax(x, 0), [(32, 5)], (2,), False),
    "gated": (rl.swiglu, [(32,), (32,)], (0, None), False),
    "losses": (loss("none"), [(5, 32)], (0,), False),
    "mean loss": (loss("mean"), [(5, 32)], (0,), True),
    "rotary": (rotary_at, [(2, 5, 32), (2, 16), (5,)], (None, None, 0), False),
    "gemm": (fused, [(8, 16), (16, 8), (8,)], (0, None, 1), False),
    "vector": (lambda a, b, c: rl.gemm(a, b, c), [(8, 16), (16,), (8,)], (None, 0, None), False),
}


@pytest.fixture
def draw(device, monkeypatch):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    # So that a product on a CPU is batched as on a GPU, and not by JAX.
    monkeypatch.setattr(jax_adapter, "_has_launches", lambda plan: True)
    random, place = np.random.default_rng(0), jax.devices(device)[0]
    return lambda shape: jax.device_put(random.normal(size=shape).astype("float32"), place)


def with_gradients(function):
    def both(*args):
        results, pull_back = jax.vjp(function, *args)
        return jax.tree.leaves((results, pull_back(jax.tree.map(jnp.cos, results))))

    return both


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_of_each_item(draw, case):
    function, shapes, axes, loops = CASES[case]
    items = [[draw(shape)] * ITEMS for shape in shapes]
    args = [same[0] for same in items]
    for at, axis in enumerate(axes):
        if axis is not None:
            items[at] = [draw(shapes[at]) for _ in range(ITEMS)]
            args[at] = jnp.stack(items[at], axis)
    one = with_gradients(function)
    traced = jax.jit(jax.vmap(one, axes)).trace(*args)
    assert ("stablehlo.while" in traced.lower().as_text()) == loops
    expected = zip(*map(jax.jit(one), *items), strict=True)
    for found, each in zip(traced.lower().compile()(*args), expected, strict=True):
        wanted = np.stack(each)
        np.testing.assert_allclose(found, wanted, atol=1e-3 * (1 + abs(wanted).max()), strict=True)


def test_a_loop_and_a_batch_nest_either_way(draw):
    x, weights = draw((4, 5, 32)), draw((2, 32))
    expected = np.stack([rl.rms_norm(x, weight) for weight in weights])
    by_weight = jax.vmap(jax.vmap(rl.rms_norm, (0, None)), (None, 0))
    by_row = jax.vmap(jax.vmap(rl.rms_norm, (None, 0)), (0, None), 1)
    for nested in (by_weight, by_row):
        np.testing.assert_allclose(nested(x, weights), expected, atol=1e-5)


def scaled_and_summed(acc, k):
    return acc * k, acc.sum(0)


OF_OWN = rl.Op(
    "scaled_and_summed",
    scaled_and_summed,
    lambda ctx, first, second: (first * ctx.saved[1] + second, None),
)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "function",
    [OF_OWN, lambda x, k: rl.gemm(x, jnp.eye(3), epilogue=scaled_and_summed, args=(k,))],
)
def test_a_result_that_the_items_share_has_its_gradient_counted_once(function, compiles):
    def gradient(one):
        every = jax.vmap(jax.vmap(jax.jit(one) if compiles else one, (None, 0)), (None, 0))
        return jax.grad(lambda x: sum((y * y).sum() for y in every(x, factors)))(x)

    x, factors = jnp.arange(6.0).reshape(2, 3), jnp.arange(12.0).reshape(2, 2, 3)
    assert jnp.allclose(gradient(function), gradient(scaled_and_summed))
