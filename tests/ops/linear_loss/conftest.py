import pytest

from ridgeline.arrays.routine import forget_plans
from ridgeline.ops.linear_loss import heads, tokens

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable")]


@pytest.fixture(params=["cpu", "cpu as a GPU", *ON_GPU])
def place(request, monkeypatch):
    """A CPU also takes the GPU's route, with the GEMM's epilogues evaluated by PyTorch."""
    if request.param == "cpu as a GPU":
        monkeypatch.setattr(heads, "is_on_gpu", lambda _: True)
        monkeypatch.setattr(heads, "is_tuned_for", lambda _: True)
    if request.param == "portable":
        monkeypatch.setenv("RIDGELINE_PORTABLE", "1")
    monkeypatch.setattr(tokens, "GPU_ROWS", (256, 256))
    forget_plans()
    yield request.param.split()[0].replace("portable", "cuda")
    forget_plans()
