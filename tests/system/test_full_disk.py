"""A limit on the size of files stands in for a full disk: writes fail half way, in tools too."""

import resource
from contextlib import contextmanager

import numpy
import pytest

import ridgeline as rl
from ridgeline.jit import cache
from tests.support.kernels import scale_kernel
from tests.support.loopback_hub import package, write
from tests.support.projects import snapshot


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.dont_write_bytecode", True)  # Python would keep half a .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("size", [10, 1500])
def test_a_compile_names_the_cause_and_leaves_nothing(target, size, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path))
    cause = "a temporary file cannot be written: File (too large|size limit).*TMPDIR"
    with room_for(size), pytest.raises(rl.errors.SetupError, match=cause):
        scale_kernel().compile(target)
    assert not list(tmp_path.iterdir())


def test_a_full_cache_does_not_stop_a_call(tmp_path, monkeypatch):
    def store_with_no_room(*arguments, store=cache.store):
        with room_for(500):
            return store(*arguments)

    scale_kernel()(x := numpy.ones(1, "float32"), 2.0)  # the launcher
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "store", store_with_no_room)
    with pytest.warns(rl.RidgelineWarning, match="cannot be written: File too large"):
        assert scale_kernel(constants={"FULL": 1})(x, 2.0) == 2
    assert not snapshot(tmp_path)


def test_an_init_that_failed_can_be_repeated(ridgeline, tmp_path):
    write(tmp_path, {"old/tests/mine.py": "kept"})
    for folder in (tmp_path / "new" / "project", tmp_path / "old"):
        before = sorted(tmp_path.rglob("*"))
        with room_for(600):
            assert "cannot be written: File too large" in ridgeline("init", folder, fails=True)
        assert sorted(tmp_path.rglob("*")) == before
        ridgeline("init", folder)


def test_a_mirror_and_a_lock_stay_as_they_were(ridgeline, hub, tmp_path):
    hub.publish("acme/k", package("N = 1" + " " * 9000))
    project = write(tmp_path / "p", {"pyproject.toml": '[tool.kernels.dependencies]\n"acme/k" = 1'})
    ridgeline("lock", project)
    ridgeline("download", project)
    before = snapshot(project)
    with room_for(5000):
        message = ridgeline("download", project, "--to", tmp_path / "mirror", fails=True)
    assert "cannot be written: File too large" in message
    assert not list(tmp_path.glob("mirror/*/snapshots/*/build/*"))
    with room_for(50):
        assert "kernels.lock" in ridgeline("lock", project, fails=True)
    assert snapshot(project) == before
