"""Kernels that will be needed are compiled beside the first one that is missing."""

import os
import threading
from concurrent.futures import Future
from functools import partial

import pytest
import torch

from ridgeline.arrays import foresight
from ridgeline.arrays.plan import Array, Call, dense_strides
from ridgeline.errors import CompileError, RidgelineWarning
from ridgeline.jit import build, cc, loading, packs
from ridgeline.ops.linear_loss import op as loss
from ridgeline.ops.linear_loss.terms import Request
from ridgeline.ops.sdpa import api as sdpa
from ridgeline.system import Device, ahead, cuda
from ridgeline.system.threads import side_by_side
from tests.support.processes import run_python

H100 = next(Device("cuda", at) for at, model in cuda.MODELS.items() if model.name == "H100 SXM")
SOURCE = loading.launcher_source("#include <stdint.h>\nint32_t one(void) { return 1; }")
PATIENCE = 60


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "ridgeline-ahead":
            thread.join()


@pytest.fixture
def cores(monkeypatch):
    join_workers()
    yield lambda count: monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count))
    join_workers()


@pytest.mark.parametrize("fails", [False, True])
def test_a_build_under_way_is_shared_but_its_error_is_not(monkeypatch, fails):
    compiles, has_begun, is_awaited = [], threading.Event(), threading.Event()

    class Watched(Future):
        def result(self):
            is_awaited.set()
            return super().result()

    def compile_unit(unit):
        compiles.append(unit)
        has_begun.set()
        assert is_awaited.wait(PATIENCE)
        if fails and len(compiles) == 1:
            raise CompileError("killed")
        return cc.compile_unit(unit)

    def first():
        try:
            return build.build(unit)
        except CompileError:
            return None

    monkeypatch.setattr(build, "Future", Watched)
    monkeypatch.setattr(build, "_build", compile_unit)  # with no cache to share through
    unit = build.unit_of(SOURCE)
    theirs, ours = side_by_side(first, lambda: has_begun.wait(PATIENCE) and build.build(unit))
    assert ours.image
    assert (len(compiles), theirs) == ((2, None) if fails else (1, ours))


def test_two_cores_run_one_job_at_a_time_and_long_ones_first(cores):
    cores(2)
    ran, gate = [], threading.Event()

    def job(name):
        gate.wait(PATIENCE)
        ran.append((name, threading.current_thread()))

    for name in ("first", "short", "long", "short"):
        ahead.start(name, partial(job, name), name == "short")
    gate.set()
    join_workers()
    assert [name for name, _ in ran] == ["first", "long", "short"]
    assert len({thread for _, thread in ran}) == 1


@pytest.mark.filterwarnings("error")
def test_a_failure_is_silent_and_drops_what_waits(cores):
    cores(2)
    ran, gate = [], threading.Event()
    ahead.start("fails", lambda: gate.wait(PATIENCE) / 0, False)
    ahead.start("dropped", partial(ran.append, "dropped"), False)
    gate.set()
    join_workers()
    ahead.start("later", partial(ran.append, "later"), False)
    join_workers()
    assert ran == ["later"]


def test_what_a_pack_holds_is_not_compiled(cores, monkeypatch):
    cores(2)
    monkeypatch.setattr(build, "build", (built := []).append)
    for is_packed in (True, False):
        monkeypatch.setattr(packs, "find", lambda _, found=is_packed: found)
        build.build_ahead(SOURCE)
        join_workers()
        assert len(built) == (not is_packed)


def test_neither_a_forked_child_nor_an_exit_waits_for_the_queue():
    output = run_python("""
        import os, signal, threading
        from ridgeline.jit import build, loading
        os.sched_getaffinity = lambda _: range(2)
        has_begun, source = threading.Event(), loading.launcher_source("first")

        def until_exit(unit):
            has_begun.set()
            threading.main_thread().join()
            print("finished", *unit.source.files.values())

        build._build = until_exit
        build.build_ahead(source)
        build.build_ahead(loading.launcher_source("second"))
        has_begun.wait()
        if not os.fork():
            signal.alarm(60)
            has_run = threading.Event()
            build._build = lambda unit: print("child", *unit.source.files.values()) or has_run.set()
            build.build_ahead(source)
            has_run.wait()
        else:
            os.wait()
    """)
    assert output.splitlines() == ["child first", "finished first"]


@pytest.fixture
def started(monkeypatch):
    """Gives the keys of the sources that a look ahead would build."""

    def keys_of(look, *args):
        keys = set()
        monkeypatch.setattr(build, "build_ahead", lambda source: keys.add(source.key))
        look(*args, set())
        return keys

    return keys_of


def array(*shape, dtype="bfloat16"):
    return Array(0, shape, dense_strides(shape), dtype, H100)


def past(started, call, is_tracked):
    plan = call.routine.plan_on(None, call.described())
    return started(
        foresight.look_past, call.routine, plan, [torch.ones(1, requires_grad=is_tracked)]
    )


def loss_call(tokens, width, classes):
    arrays = array(tokens, width), array(classes, width), None, None, array(tokens, dtype="int64")
    request = Request(*arrays, -100, "mean", *[None] * 5, wanted=(True, True, False))
    return Call(loss._routine, request, ())


def test_a_probe_of_the_loss_foresees_the_gemms_of_real_batches(started):
    probed = loss_call(32, 32, 256)
    own, likely = (past(started, probed, is_tracked) for is_tracked in (False, True))
    calls = [loss_call(tokens, 2048, 128256) for tokens in (2800, 5200, 8192, 32768)]
    assert set() < own < likely == own | started(foresight.start_builds, calls)


@pytest.mark.parametrize("tokens", [512, 2048])
def test_attention_foresees_its_backward_only_in_training(started, tokens):
    q, k = array(4, tokens, 32, 64), array(4, tokens, 8, 64)
    call = sdpa.Call(q, k, k, *[None] * 5, True, None, None, None, False, False)
    lse = array(4, tokens, 32, dtype="float32")
    backward = Call(sdpa._backward, call._replace(out=q, lse=lse, dout=q, repeats=False), ())
    forward = Call(sdpa._forward, call, ())
    assert past(started, forward, True) == started(foresight.start_builds, [backward]) != set()
    assert not past(started, forward, False)


def test_a_miss_starts_the_builds_of_the_calls_that_its_plan_makes_later(tmp_path):
    code = """
        import numpy
        from ridgeline.arrays.plan import Layout
        from ridgeline.arrays.routine import Routine
        from ridgeline.jit import build
        from ridgeline.ops.rows import softmax

        def record(plan, x):
            plan.call(softmax._log, x, -1, None)
            plan.call(softmax._log, plan.compute(widened, [x], Layout(x.shape, "float32"))[0], -1)

        def show(what, source):
            if source.kind == "cpu":
                print(what, source.key)

        widened, real = lambda x: [x.astype("float32")], build.build
        build.build_ahead = lambda source: show("ahead", source)
        build.build = lambda unit: show("build", unit.source) or real(unit)
        Routine("both", ["x"], lambda x: {}, record, results=())(numpy.ones((2, 8), "float16"))
    """
    words = run_python(code, RIDGELINE_CACHE=tmp_path).split()
    assert words[::2] == ["ahead", "ahead", "build", "build"]
    assert words[1:4:2] == words[5::2]
    assert run_python(code, RIDGELINE_CACHE=tmp_path) == ""


KERNELIZE = """
import os, torch, ridgeline as rl
from ridgeline.jit import build
from ridgeline.swap import probe, rehearsal
from tests.support.models import swapped

model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.LayerNorm(64))
started, late, rehearsals, state = set(), [], [], torch.get_rng_state()
real_build, real_rehearse = build.build, probe._rehearse
build.build_ahead = lambda source: started.add(source.key)
build.build = lambda x: late.append(x.source.key not in started) or real_build(x)
probe._rehearse = lambda *args: rehearsals.append(real_rehearse(*args))
if os.getenv("BREAKS"):
    rehearsal._Rehearsal.call_routine = None
rl.kernelize(model)
assert swapped(model) == ["0", "1"] and state.equal(torch.get_rng_state())
assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
print(len(rehearsals), bool(late), any(late))
"""


@pytest.mark.long
def test_probes_start_every_build_before_they_wait_and_rehearse_only_on_a_miss(tmp_path):
    assert run_python(KERNELIZE, RIDGELINE_CACHE=tmp_path).split() == ["2", "True", "False"]
    assert run_python(KERNELIZE, RIDGELINE_CACHE=tmp_path).split() == ["0", "False", "False"]


@pytest.mark.long
def test_a_rehearsal_that_fails_changes_no_verdict(tmp_path):
    assert run_python(KERNELIZE, RIDGELINE_CACHE=tmp_path, BREAKS=1).split() == [
        "2",
        "True",
        "True",
    ]


def test_what_the_cache_cannot_take_is_compiled_once(cores, monkeypatch, tmp_path):
    cores(2)
    (tmp_path / "file").touch()
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path / "file" / "cache"))
    compiles, compile_unit = [], cc.compile_unit
    monkeypatch.setattr(cc, "compile_unit", lambda x: compiles.append(x) or compile_unit(x))
    source = loading.launcher_source("int unstored(void) { return 1; }")
    with pytest.warns(RidgelineWarning, match="cannot be written"):
        build.build_ahead(source)
        join_workers()
        assert build.build(build.unit_of(source)).image
    assert len(compiles) == 1
