import math
import struct

import pytest
import torch

from ridgeline.generation import fusing, text
from ridgeline.generation.kernels import attention, launching, products
from ridgeline.system import cuda
from tests.support import emulator

# With so few SMs, small layers give each block several jobs.
EMULATED = cuda.Gpu("emulated", 90, 6, 2**25, 227 * 1024)
# The oldest that the kernels serve, with the least shared memory.
PORTABLE = cuda.Gpu("portable", 86, 28, 2**22, 99 * 1024)


def emulated_run(variant, device, blocks, words):
    given = [struct.pack(f"{len(words)}q", *words)]
    emulator.run(
        launching.kernel(variant).code, {}, given, blocks, dict(variant.constants)["THREADS"]
    )


@pytest.fixture
def pretend(monkeypatch):
    """Has all tensors take the kernels and the configs of the GPU that it is called with."""

    def on(gpu):
        for module in (launching, products, attention, fusing, text):
            monkeypatch.setattr(module, "gpu_of", lambda x: gpu)

    return on


@pytest.fixture
def emulate(monkeypatch, pretend):
    if not emulator.COMPILER:
        pytest.skip("no g++")
    pretend(EMULATED)
    monkeypatch.setattr(launching, "run", emulated_run)
    monkeypatch.setattr(launching, "side_by_side", lambda *jobs: [job() for job in jobs])


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.slow),
        *(pytest.param(place, marks=pytest.mark.gpu) for place in ("cuda", "portable")),
    ]
)
def kernels(request, pretend):
    """The device for tensors that are to take the kernels."""
    if request.param == "emulated":
        request.getfixturevalue("emulate")
        return "cpu"
    if request.param == "portable":
        pretend(PORTABLE)
    return "cuda"


@pytest.fixture
def poisoned(monkeypatch):
    """Fills what the steps allocate with NaN."""
    new_empty = torch.Tensor.new_empty

    def spoilt(*args, **options):
        x = new_empty(*args, **options)
        return x.fill_(math.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", spoilt)
