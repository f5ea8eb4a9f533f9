import pytest

from tests.support.attending import calls  # noqa: F401
from tests.support.threads import one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def _lazy_logits(monkeypatch):
    """The models are tiny, and stand for those with many logits."""
    monkeypatch.setattr("ridgeline.recipes.loss._MOST_EAGER_BYTES", 0)
