"""Which code is made for, and runs on, GPUs outside the usual list."""

import pytest

import ridgeline as rl
from ridgeline.builder import architectures
from ridgeline.hub import fitness
from ridgeline.jit import nvrtc
from ridgeline.system import targets


def test_a_jetson_shares_no_cubins():
    built = ["sm_80", "sm_86", "sm_87"]
    assert targets.usable(built, "sm_87") == ["sm_87"]
    assert targets.usable(built, "sm_89") == ["sm_86", "sm_80"]
    assert not fitness.runs_on("cuda", ["8.0", "8.6"], "8.7")
    assert not fitness.runs_on("cuda", ["8.7"], "8.9")
    assert all(fitness.runs_on("cuda", [arch], "8.7") for arch in ("8.7", "8.0+PTX"))


def test_a_later_minor_version_gets_the_nearest_cubins():
    assert architectures.cubin_target("10.7") == "sm_103"
    for capability in ("10.7a", "10.1", "9.1", "13.0"):
        with pytest.raises(ValueError, match="a capability among"):
            architectures.cubin_target(capability)


def test_what_needs_a_cubin_says_which_nvrtc_can_make(monkeypatch):
    older = nvrtc.library()._replace(capabilities=(80, 90, 100))
    monkeypatch.setattr(nvrtc, "library", lambda: older)
    kernel = rl.Kernel("f", [], [], cuda=rl.Cuda("__global__ void f() {}", grid=1, block=1))
    with pytest.raises(rl.RidgelineError, match=r"newer CUDA, or ask for sm_100, whose cubins"):
        kernel.compile("sm_103")
