import threading
from types import SimpleNamespace

import pytest

from ridgeline.replay import graphs, warmth
from ridgeline.replay.casts import CastFolder
from ridgeline.replay.segment import Segment
from tests.support.threads import one_thread  # noqa: F401


@pytest.fixture(params=["launched", pytest.param("graphed", marks=pytest.mark.long)])
def replays(request, monkeypatch):
    """Switches replays on from the next call, or off."""
    monkeypatch.setattr(Segment, "_patience", lambda *_: 0)
    monkeypatch.setattr(CastFolder, "serves", lambda *_: True)
    if request.param == "graphed":
        request.getfixturevalue("captures")
    else:
        monkeypatch.setattr(graphs.Lane, "is_idle", lambda _: False)

    def switch(is_on=True):
        monkeypatch.setattr(warmth, "CALLS_BEFORE_REPLAY", 0 if is_on else 10**9)

    switch()
    return switch


@pytest.fixture
def captures(request, monkeypatch):
    """Each trace is captured at its first call. It gives a list that counts each graph's launches.

    On a CPU, a graph runs the captured Python again.
    """
    launches, capture = [], graphs.Lane.capture
    is_real = request.node.get_closest_marker("gpu")

    def counted(lane, run):
        launch, at = capture(lane, run).replay if is_real else run, len(launches)
        launches.append(0)

        def replay():
            launches[at] += 1
            launch()

        return SimpleNamespace(replay=replay)

    # An earlier test may have left a pool of threads, as torch.compile does.
    earlier = {*threading.enumerate()}
    own = SimpleNamespace(
        **vars(threading) | {"enumerate": lambda: {*threading.enumerate()} - earlier}
    )
    monkeypatch.setattr(graphs, "threading", own)
    monkeypatch.setattr(graphs, "_IDLE_CALLS", 0)
    monkeypatch.setattr(graphs, "_FEWEST_LAUNCHES", 1)
    monkeypatch.setattr(graphs, "_MOST_BYTES_A_LAUNCH", 2**30)
    monkeypatch.setattr(graphs.Lane, "is_idle", lambda _: True)
    monkeypatch.setattr(graphs.Lane, "capture", counted)
    if not is_real:
        monkeypatch.setattr(graphs.Lane, "serves", lambda _: True)
        monkeypatch.setattr(graphs.Lane, "stream_on", lambda _: 0)
    return launches
