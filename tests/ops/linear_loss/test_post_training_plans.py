"""What `linear_log_probs` and `linear_divergence` would launch on a GPU, with none at hand."""

import math
from dataclasses import replace

import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.arrays import routine
from ridgeline.arrays.numpy_adapter import NumpyAdapter
from ridgeline.arrays.plan import Array, Call, Kind, Launch
from ridgeline.arrays.resizing import with_arrays
from ridgeline.jit import build
from ridgeline.ops.linear_loss import log_probs, tokens
from ridgeline.system import Device, cuda
from tests.support.heads import head
from tests.support.keys import listed

H100 = next(Device("cuda", at) for at, model in cuda.MODELS.items() if model.name == "H100 SXM")


def meta(*shape, dtype=torch.bfloat16, trained=False):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=bool(trained))


def of_log_probs(count, width, classes, trained, statistics=("entropy",), cap=None, both=False):
    given = meta(count, width, trained=True), meta(classes, width, trained=trained), None
    target = meta(count, dtype=torch.long)
    with torch.set_grad_enabled(trained is not None):
        found = log_probs.with_statistics(given, target, (1.0, cap), -100, statistics, both)
    if trained is not None:
        sum(found[: 1 + both]).sum().backward()


def of_divergence(count, width, classes, trained, **options):
    student = meta(count, width, trained=True), meta(classes, width, trained=trained)
    rl.linear_divergence(*student, meta(count, width), meta(classes, width), **options)


@pytest.fixture
def steps(monkeypatch):
    """Lists the steps that an H100 would take for a function of meta tensors."""
    monkeypatch.setattr("ridgeline.ops.linear_loss.heads.is_tuned_for", lambda _: True)

    def walk(called, args):
        for step in called.plan_on(H100, args).steps:
            yield step
            yield from walk(step.routine, step.described()) if isinstance(step, Call) else ()

    def collect(function, *args, **options):
        seen = []
        with monkeypatch.context() as inner:
            inner.setattr(routine, "OBSERVERS", [lambda *call: seen.append(call[:2])])
            function(*args, **options)
        ours = [(x, with_arrays(given, device=H100, aligned=True)) for x, given in seen]
        return [
            step for call in ours if call[0].title.startswith("linear_") for step in walk(*call)
        ]

    return collect


def work(steps, count, width, classes):
    """The products that always run, and the bytes that passes move for each logit."""
    calls = [step for step in steps if isinstance(step, Call) and step.routine.title == "gemm"]
    products = sum(
        math.prod(step.args[0].shape) * step.args[1].shape[1]
        for step in calls
        if isinstance(step.args[0], Array)
    )
    passes = sum(
        math.prod(x.shape) * (4 if x.dtype == "float32" else 2)
        for step in calls
        for x in step.args * (not isinstance(step.args[0], Array))
        if isinstance(x, Array) and x.shape[1:] > (width,)
    )
    return products / (count * width * classes), passes / (count * classes)


SIZE = 8192, 4096, 131072


@pytest.mark.parametrize(
    ("trained", "expected"), [(None, (1, 0)), (False, (2, 0)), (True, (3.5, 2))]
)
def test_the_work_of_log_probs(steps, trained, expected):
    products, passes = work(steps(of_log_probs, *SIZE, trained), *SIZE)
    assert (products - 1, passes) == expected  # one has no rows unless a sum has overflowed


@pytest.mark.parametrize(
    ("trained", "beta", "expected"), [(True, 0.5, (4, 18)), (True, 0, (4, 10)), (False, 1, (3, 18))]
)
def test_the_work_of_a_divergence(steps, trained, beta, expected):
    assert work(steps(of_divergence, *SIZE, trained, beta=beta), *SIZE) == expected


EVERY = log_probs.STATISTICS
BUILDS = {
    "frozen": pytest.param(of_log_probs, False, {"statistics": EVERY[:3]}, marks=pytest.mark.long),
    **{
        name: pytest.param(*case, marks=pytest.mark.slow)
        for name, case in {
            "reference": (of_log_probs, None, {"statistics": ()}),
            "trained": (of_log_probs, True, {"statistics": EVERY[:2]}),
            "capped": (of_log_probs, True, {"statistics": EVERY, "cap": 2.0}),
            "entropy": (of_log_probs, True, {"both": True}),
            "mixed": (of_divergence, True, {}),
            "forward": (of_divergence, True, {"beta": 0}),
            "reverse": (of_divergence, True, {"beta": 1, "softcap": 2.0}),
        }.items()
    },
}


@pytest.mark.parametrize(("function", "trained", "options"), BUILDS.values(), ids=BUILDS)
def test_it_neither_spills_nor_serializes(steps, function, trained, options):
    launches = (
        x for x in steps(function, 2048, 256, 4096, trained, **options) if type(x) is Launch
    )
    for code, dtypes in {x.load.func.__self__: x.load.args[1] for x in launches}.items():
        found = build.build(code.unit("sm_90a", dtypes)).resources
        assert "serialized" not in found
        # In an epilogue that takes four sums or more.
        assert max(found["spill_bytes"], found["stack_bytes"]) <= 64


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "trained"),
    [
        pytest.param(of_log_probs, False, marks=pytest.mark.slow),
        (of_log_probs, True),
        (of_divergence, True),
    ],
)
def test_a_pack_of_one_call_holds_the_kernels_of_any_token_count(
    tmp_path, steps, function, trained
):
    with listed(tmp_path / "pack", ["sm_90a"]) as held:
        function(5, 2048, 5001, trained)
    for count in (1, 300, 1025, 2500, 8192, 9000):
        for step in steps(function, count, 2048, 5001, trained):
            if isinstance(step, Launch):
                assert step.load.func.__self__.source("sm_90a", step.load.args[1]).key in held


def test_arrays_with_no_framework_are_not_sorted(monkeypatch):
    x, matrix, bias = (t.numpy() for t in head("cpu", torch.float32, (2, 4), 8, 5, bias=True))
    x, target = x[:, 1:], numpy.array([[0, -100, 4], [2, 2, 1]])
    options = {"bias": bias, "temperature": 0.5, "softcap": 3.0}
    teacher = x[..., :6] * 2, matrix[:, 2:]

    def every():
        yield from rl.linear_log_probs(x, matrix, target, entropy=True, **options)
        for beta, reduction, mask in (
            (0, "mean", None),
            (1, "none", target),
            (0.2, "mean", target),
        ):
            chosen = {"beta": beta, "reduction": reduction, "mask": mask}
            yield rl.linear_divergence(x, matrix, *teacher, **chosen, **options)
        yield rl.linear_divergence(x[:0], matrix, x[:0], matrix, reduction="sum")

    expected, describe = [*every()], NumpyAdapter.describe
    monkeypatch.setattr(NumpyAdapter, "describe", lambda *x: replace(describe(*x), kind=Kind.BARE))
    monkeypatch.setattr(tokens, "UNSORTED_ROWS", 4)
    monkeypatch.delattr(tokens, "Order")
    routine.forget_plans()
    found = [*every()]
    routine.forget_plans()
    for pair in zip(found, expected, strict=True):
        numpy.testing.assert_allclose(*pair, 1e-5, 1e-6)
