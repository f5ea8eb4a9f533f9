import pytest

from ridgeline.arrays.routine import forget_plans

PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in ("cuda", "portable")]


@pytest.fixture(params=["cpu", *PATHS])
def where(request, monkeypatch):
    """A device. A GPU comes twice, once with the portable kernels forced."""
    if request.param == "portable":
        monkeypatch.setenv("RIDGELINE_PORTABLE", "1")
    forget_plans()
    yield request.param.replace("portable", "cuda")
    forget_plans()
