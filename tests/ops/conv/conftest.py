import pytest

from ridgeline.arrays.routine import forget_plans
from ridgeline.kernel.code import Code
from ridgeline.ops.conv import convolution
from ridgeline.ops.conv.planning import Planner, record_epilogue
from ridgeline.system import cuda
from tests.ops.matmul.test_plans import GPUS
from tests.support import emulator


def repack(layout, source, target, _):
    view = source.as_strided(tuple(layout)[:4], tuple(layout)[4:]).flatten(0, 2)
    target.zero_()[:, : view.shape[1]] = view


def reduce(parts, result, length, inner, _, divisor):
    result.view(-1).copy_(parts.view(-1, length, inner).sum(1).view(-1) / divisor)


def load(code, _, dtypes, __):
    """The emulator takes no blocks of two axes, so PyTorch stands in for those kernels."""
    if not (stand_in := {"repack": repack, "reduce": reduce}.get(code.interface.name)):
        return emulator.launcher(code, dtypes)
    return lambda *args: None if len(args) > len(code.interface.params) else stand_in(*args) or 1


@pytest.fixture
def emulated(monkeypatch):
    """Has tensors on the CPU take a GPU's kernels."""
    if not emulator.COMPILER:
        pytest.skip("no g++")
    owners, describe = [], convolution.Convolution.request

    def record(plan, request, product=None):
        if product is None:
            return record_epilogue(plan, request)
        return Planner(plan, request, product.args[1], owners[-1].options).record()

    monkeypatch.setattr(
        convolution.Convolution, "request", lambda *x: owners.append(x[0]) or describe(*x)
    )
    monkeypatch.setattr(convolution, "record_on_cpu", record)
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: GPUS[90])
    monkeypatch.setattr(Code, "_load", load)
    forget_plans()
    yield "cpu"
    forget_plans()


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.long),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def place(request):
    """A device on which the kernels run."""
    return request.getfixturevalue("emulated") if request.param == "emulated" else "cuda"
