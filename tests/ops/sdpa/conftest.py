import pytest

from ridgeline.arrays.routine import forget_plans
from ridgeline.kernel.code import Code
from ridgeline.ops.sdpa import api, launches
from ridgeline.ops.sdpa.arguments import Call
from ridgeline.system import cuda
from tests.support import emulator

# With so few SMs, small calls give each block several jobs.
EMULATED = {
    "emulated": cuda.Gpu("emulated", 90, 6, 2**25, 227 * 1024),
    "emulated portable": cuda.Gpu("emulated", 86, 6, 2**22, 99 * 1024),
}
PLACES = [
    "cpu",
    *(pytest.param(place, marks=pytest.mark.gpu) for place in ("cuda", "portable")),
    *(pytest.param(place, marks=pytest.mark.slow) for place in EMULATED),
]


@pytest.fixture
def emulate(monkeypatch):
    """Has tensors on the CPU take the kernels of the GPU that it is called with."""
    if not emulator.COMPILER:
        pytest.skip("no g++")

    def on(name):
        monkeypatch.setattr(cuda, "gpu", lambda ordinal: EMULATED[name])
        monkeypatch.setattr(
            Code, "_load", lambda code, _, dtypes, __: emulator.launcher(code, dtypes)
        )
        directions = (
            (api._forward, launches.record_forward),
            (api._backward, launches.record_backward),
        )
        for routine, record in directions:
            monkeypatch.setattr(routine, "record", lambda plan, *x, to=record: to(plan, Call(*x)))
        forget_plans()

    yield on
    forget_plans()


@pytest.fixture(params=PLACES)
def place(request):
    return request.param


@pytest.fixture
def where(place, request, monkeypatch):
    """The device for the tensors. Each main loop runs on a GPU, and also emulated."""
    if place in EMULATED:
        request.getfixturevalue("emulate")(place)
    if place == "portable":
        monkeypatch.setenv("RIDGELINE_PORTABLE", "1")
    forget_plans()
    yield "cuda" if place in ("cuda", "portable") else "cpu"
    forget_plans()
