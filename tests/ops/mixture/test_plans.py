"""What a GPU would run for `rl.moe`, with none at hand."""

import pytest

import ridgeline as rl
from ridgeline.accuracy import experts as references
from ridgeline.arrays import routine
from ridgeline.arrays.plan import Call, Compute, Copy, Launch
from ridgeline.arrays.resizing import with_arrays
from ridgeline.jit import build
from ridgeline.system import Device, cuda
from tests.ops.matmul.test_plans import GPUS
from tests.support.experts import GPT_OSS, draw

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
    assert {*names} == {"route", "gemm", "move_pairs", "reduce"}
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
        assert max(found["spill_bytes"], found["stack_bytes"]) == 0, code._constants
