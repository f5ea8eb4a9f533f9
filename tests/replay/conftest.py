import pytest
import torch

from ridgeline.replay import warmth
from ridgeline.replay.segment import Segment


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def replays(monkeypatch):
    """Switches replays on from the next call, or off."""
    monkeypatch.setattr(Segment, "_patience", lambda *_: 0)

    def switch(is_on=True):
        monkeypatch.setattr(warmth, "CALLS_BEFORE_REPLAY", 0 if is_on else 10**9)

    switch()
    return switch
