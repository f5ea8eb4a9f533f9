import re
import sys

import pytest

from ridgeline.jit import progress


@pytest.fixture
def frames(monkeypatch, capsys):
    def of(is_terminal, term="xterm"):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
        monkeypatch.setenv("TERM", term)
        with pytest.raises(KeyboardInterrupt), progress.compiling():
            with progress.compiling():
                pass
            raise KeyboardInterrupt
        return capsys.readouterr().err

    return of


def test_a_terminal_sees_the_count_and_is_left_clean(frames):
    texts = re.findall(r"\?7l(.*?)\x1b\[K", frames(True))
    assert [text[-3:] for text in texts] == ["0/1", "0/2", "1/2", ""]
    assert texts[2].count("#") == 10


def test_a_log_sees_nothing(frames):
    assert frames(False) == frames(True, "dumb") == ""
