"""What a GPU would run for `rl.moe`, with none at hand."""

import pytest
import torch

import ridgeline as rl
from ridgeline.accuracy import experts as references
from ridgeline.arrays import routine
from ridgeline.arrays.plan import Call, Compute, Copy, Launch
from ridgeline.arrays.resizing import with_arrays
from ridgeline.jit import build
from ridgeline.system import Device, cuda
from tests.ops.matmul.test_plans import GPUS
from tests.support.experts import GPT_OSS, draw
from tests.support.keys import listed, needed

MODELS = {
    "qwen": {"tokens": 8192, "hidden": 2048, "inner": 768, "experts": 128, "k": 8},
    "gpt-oss": {"tokens": 4096, "hidden": 2880, "inner": 2880, "experts": 32, "k": 4}
    | {"bias": True, "transposed": True, **GPT_OSS},
}


def steps_on(capability, **options):
    """Of the forward and the backward, with those of the routines that they call."""
    calls = []

    def steps(called, described):
        for step in called.plan_on(None, described).steps:
            yield from steps(step.routine, step.described()) if type(step) is Call else [step]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "gpu", lambda ordinal: GPUS[capability])
        patch.setattr(routine, "OBSERVERS", [lambda *call: calls.append(call[:2])])
        references.results(rl.moe, *draw("meta", **options))
        on_gpu = {"device": Device("cuda", 0), "aligned": True}
        return [x for called, args in calls for x in steps(called, with_arrays(args, **on_gpu))]


def kernels(steps):
    return [(x.load.func.__self__, x.load.args[1]) for x in steps if isinstance(x, Launch)]


@pytest.mark.parametrize(("model", "count"), [("qwen", 14), ("gpt-oss", 20)])
def test_nothing_is_copied_or_left_to_the_framework(model, count):
    steps = steps_on(90, **MODELS[model])
    assert not [x for x in steps if isinstance(x, Copy | Compute)]
    names = [code.interface.name for code, _ in kernels(steps)]
    assert {*names} <= {"route", "gemm", "move_pairs", "gate_pairs", "reduce"}
    assert len(names) == count


@pytest.mark.parametrize(
    ("capability", "model"),
    [
        pytest.param(capability, model, marks=getattr(pytest.mark, mark))
        for capability in GPUS
        for model in MODELS
        for mark in ["long" if (capability, model) == (90, "qwen") else "slow"]
    ],
)
def test_its_kernels_neither_spill_nor_serialize(capability, model):
    for code, dtypes in kernels(steps_on(capability, **MODELS[model])):
        found = build.build(code.unit(GPUS[capability].architecture, dtypes)).resources
        assert "serialized" not in found
        allowed = 0 if capability == 90 else 16
        assert max(found["spill_bytes"], found["stack_bytes"]) <= allowed, code._constants


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"bias": True, "transposed": True, **GPT_OSS}], ids=["plain", "gpt-oss"]
)
def test_a_pack_holds_what_another_batch_needs(options, tmp_path):
    def run(tokens):
        routine.forget_plans()
        arguments, dy = draw(tokens=tokens, experts=8, hidden=256, **options)
        references.results(rl.moe, arguments, dy)
        for width, k in ((128, 8), (9001, 50)):
            rl.topk(torch.zeros(min(tokens, 5), width, requires_grad=True), k)[0].sum().backward()

    with listed(tmp_path / "one call", ["sm_90a"]) as held:
        run(16)
    with needed("H100 SXM") as wanted:
        for tokens in (1, 2, 7, 100, 700, 5000):
            run(tokens)
    assert wanted
    assert wanted <= held
