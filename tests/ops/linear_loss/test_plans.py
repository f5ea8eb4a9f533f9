"""What the fused loss would launch on a GPU, with none at hand."""

from dataclasses import replace

import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.arrays.numpy_adapter import NumpyAdapter
from ridgeline.arrays.plan import Array, Call, Kind, Launch, dense_strides
from ridgeline.arrays.routine import Routine, forget_plans
from ridgeline.jit import build
from ridgeline.ops.linear_loss import chunks, op
from ridgeline.ops.linear_loss.terms import Request
from ridgeline.system import Device, cuda
from tests.support.keys import listed

H100 = next(Device("cuda", at) for at, model in cuda.MODELS.items() if model.name == "H100 SXM")


def launches(tokens, classes=1001, width=2048, wanted=(True, True, False), **options):
    def array(slot, dtype, *shape):
        return Array(slot, shape, dense_strides(shape), dtype, H100)

    def walk(routine, args):
        for step in routine.plan_on(H100, args).steps:
            yield from walk(step.routine, step.described()) if isinstance(step, Call) else [step]

    x, weight = array(0, "bfloat16", tokens, width), array(1, "bfloat16", classes, width)
    target = array(4, "int64", tokens)
    request = Request(x, weight, None, None, target, -100, "mean", *[None] * 5, wanted=wanted)
    steps = walk(op._routine, request._replace(**options))
    return [step for step in steps if isinstance(step, Launch)]


def test_a_chunk_makes_no_pass_over_its_logits():
    names = [step.load.func.__self__.interface.name for step in launches(8192, 128256)]
    sums = ["gemm", "reduce", "reduce"]
    assert names == [*sums, *sums, "gemm", "gemm", "add_to_target_rows"] * 2


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 2.0, "inverse_softcap": 0.5}, {"z_loss": 0.1}], ids="+".join
)
def test_it_neither_spills_nor_serializes(options):
    for step in launches(2048, 256, 64, **options):
        found = build.build(step.load.func.__self__.unit("sm_90a", step.load.args[1])).resources
        assert "serialized" not in found
        # In an epilogue, after a whole vocabulary of K.
        assert max(found["spill_bytes"], found["stack_bytes"]) <= 16


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.1}], ids="+".join)
def test_a_pack_of_one_call_holds_the_kernels_of_any_token_count(tmp_path, options):
    x, weight = (torch.empty(rows, 2048, device="meta").bfloat16() for rows in (5, 1001))
    with listed(tmp_path / "pack", ["sm_90a"]) as held:
        target = torch.empty(5, dtype=torch.long, device="meta")
        rl.linear_cross_entropy(x.requires_grad_(), weight.requires_grad_(), target, **options)
    for tokens in (1, 300, 700, 1025, 2500, 5000, 8192, 9000):
        for step in launches(tokens, **options):
            assert step.load.func.__self__.source("sm_90a", step.load.args[1]).key in held


def test_a_new_token_count_reuses_the_chunks_plans(monkeypatch):
    def call(tokens):
        x, target = torch.ones(tokens, 8, requires_grad=True), torch.zeros(tokens).long()
        rl.linear_cross_entropy(x, torch.ones(5, 8), target)

    call(250)
    planned, plan = [], Routine.plan
    monkeypatch.setattr(Routine, "plan", lambda *args: planned.append(args[0]) or plan(*args))
    call(251)
    assert planned == [op._routine]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_arrays_with_no_framework_are_not_sorted(reduction, dtype, monkeypatch):
    describe = NumpyAdapter.describe
    monkeypatch.setattr(NumpyAdapter, "describe", lambda *x: replace(describe(*x), kind=Kind.BARE))
    monkeypatch.setattr("ridgeline.ops.linear_loss.tokens.UNSORTED_ROWS", 4)
    monkeypatch.delattr(chunks, "_sort")
    forget_plans()
    random = numpy.random.default_rng(0)
    x, matrix, bias = (random.standard_normal(s, "float32") for s in ((2, 4, 8), (5, 8), 5))
    x, target = x.astype(dtype)[:, 1:], numpy.array([[0, -100, 4], [2, 2, 1]])
    options = {"weight": abs(bias), "reduction": reduction, "z_loss": 0.1}
    logits = numpy.float32(x) @ numpy.float32(matrix.astype(dtype)).T + bias
    loss = rl.linear_cross_entropy(x, matrix, target, bias=bias, **options)
    numpy.testing.assert_allclose(loss, rl.cross_entropy(logits, target, **options), 1e-5)
    forget_plans()
