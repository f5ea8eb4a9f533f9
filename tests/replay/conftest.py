import pytest

from ridgeline.replay import warmth
from ridgeline.replay.segment import Segment
from tests.support.threads import one_thread  # noqa: F401


@pytest.fixture
def replays(monkeypatch):
    """Switches replays on from the next call, or off."""
    monkeypatch.setattr(Segment, "_patience", lambda *_: 0)

    def switch(is_on=True):
        monkeypatch.setattr(warmth, "CALLS_BEFORE_REPLAY", 0 if is_on else 10**9)

    switch()
    return switch
