"""Plans that call routines and take views, their warm path, and how many are kept."""

from typing import Any, NamedTuple

import jax
import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.arrays import routine as routines
from ridgeline.arrays.adapter import EagerAdapter
from ridgeline.arrays.plan import Layout
from ridgeline.arrays.routine import Routine
from ridgeline.ops.rows import softmax

X = numpy.random.default_rng(0).standard_normal((6, 8), "float32")


class Args(NamedTuple):
    x: Any
    factor: Any
    out: Any = None


def _record(plan, args):
    """The softmax of the first two rows' columns, and of the other rows once they are scaled."""
    top, rest = slice(2), slice(2, None)
    columns, out = (plan.transpose(plan.view(array, top)) for array in (args.x, args.out))
    plan.call(softmax._softmax, columns, dim=-1, out=out)
    rows = plan.view(args.x, rest)
    scale = lambda x, factor: [x * factor]  # noqa: E731
    [scaled] = plan.compute(scale, (rows, args.factor), Layout(rows.shape, "float32"))
    found = plan.call(softmax._softmax, plan.reshape(scaled, 2, 2, 8), -1)
    plan.compute(lambda y: [y], [found], plan.reshape(plan.view(args.out, rest), 2, 2, 8))


def composed():
    layouts = lambda args: {"out": Layout(args.x.shape, "float32")}  # noqa: E731
    return Routine("composed", Args, layouts, _record, results=["out"])


def expected(x, factor):
    x = torch.as_tensor(x)
    return torch.cat([x[:2].softmax(0), (x[2:] * factor).softmax(1)])


@pytest.mark.parametrize("framework", ["NumPy", "PyTorch", "compiled", "JAX", "jit"])
def test_calls_read_and_write_through_views(framework, compiled):
    routine = composed()
    call = lambda x: routine(x, 3.0, None)  # noqa: E731
    function = {
        "NumPy": call,
        "PyTorch": lambda x: call(torch.tensor(x)),
        "compiled": lambda x: compiled(call, backend="aot_eager")(torch.tensor(x)),
        "JAX": lambda x: call(jax.numpy.asarray(x)),
        "jit": jax.jit(call),
    }[framework]
    for x in (X, -X):
        numpy.testing.assert_allclose(function(x), expected(x, 3), atol=1e-6)


@pytest.fixture
def slow_calls(monkeypatch):
    calls, slow = [], EagerAdapter.call
    monkeypatch.setattr(EagerAdapter, "call", lambda *args: calls.append(args[1]) or slow(*args))
    return calls


@pytest.mark.parametrize("convert", [numpy.copy, torch.tensor])
def test_a_plan_of_several_steps_is_warm_only_for_its_own_layouts(convert, slow_calls):
    routine, x = composed(), convert(X)
    routine(x, 3.0, None)
    slow_calls.clear()
    numpy.testing.assert_allclose(routine(-x, 2.0, None), expected(-X, 2), atol=1e-6)
    assert not slow_calls
    numpy.testing.assert_allclose(
        routine(convert(X.T.copy()).T, 2.0, None), expected(X, 2), atol=1e-6
    )
    assert routine in slow_calls


def test_an_array_that_only_a_later_launch_sees_is_checked(slow_calls):
    logits, target, out = torch.tensor(X), torch.arange(6), torch.zeros(())
    loss = rl.cross_entropy(-logits, target)
    rl.cross_entropy(logits, target, out=out)
    slow_calls.clear()
    assert rl.cross_entropy(-logits, target, out=out) == loss
    assert not slow_calls
    with pytest.raises(TypeError, match=r"cross_entropy: out\.dtype"):
        rl.cross_entropy(logits, target, out=out.half())


@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.vmap, torch.func.jacrev])
def test_a_warm_plan_does_not_serve_a_transformed_call(transform):
    routine, x = composed(), torch.tensor(X)
    routine(x, 3.0, None)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(lambda x: routine(x, 3.0, None))(x[None] if transform is torch.vmap else x)


def test_only_the_oldest_plan_is_dropped(monkeypatch, slow_calls):
    monkeypatch.setattr(routines, "MAX_PLANS", 3)
    routines.forget_plans()
    arrays = [X[:rows] for rows in range(1, 5)]
    for x in arrays:
        rl.softmax(x)
    slow_calls.clear()
    for x in arrays[1:]:
        rl.softmax(x)
    assert not slow_calls
    rl.softmax(arrays[0])
    assert len(slow_calls) == 1


def test_the_launcher_tells_a_warm_call_that_a_number_has_become_something_else():
    x = torch.tensor(X)
    for eps in (0.5, 0.5, 2, numpy.float32(0.25), 0.5):
        torch.testing.assert_close(rl.rms_norm(x, eps=eps), torch.rms_norm(x, [8], eps=float(eps)))
    for eps in ("0.5", torch.ones(2)):
        with pytest.raises(TypeError, match="eps"):
            rl.rms_norm(x, eps=eps)
