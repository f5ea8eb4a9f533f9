from tests.support.processes import run_python

INTERRUPTED = """
import signal, threading, time
from ridgeline.system import ahead
from ridgeline.system.threads import Workers

signal.signal(signal.SIGINT, signal.default_int_handler)
events, is_leaving = [], threading.Event()

def running():
    is_leaving.wait()
    time.sleep(0.3)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.5)
    events.append("ended")
    ahead.note_miss()
    events.append("compiled")

try:
    with Workers(1) as workers:
        workers.start(running)
        workers.start(events.append, "queued")
        is_leaving.set()
except KeyboardInterrupt:
    events.append("interrupted")
time.sleep(1)
print(*events)
"""


def test_ctrl_c_ends_the_jobs_before_their_next_compile_and_leaves_none_running():
    """An exit aborts the process if a thread is still in PyTorch."""
    assert run_python(INTERRUPTED).split() == ["ended", "interrupted"]
