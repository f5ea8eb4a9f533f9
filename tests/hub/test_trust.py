"""No code runs before trust and digests pass."""

import importlib.util
import json
import os
import py_compile
import time
from unittest.mock import Mock

import pytest
from huggingface_hub import snapshot_download

import ridgeline as rl
from ridgeline.hub import hashing
from tests.support.loopback_hub import ANYWHERE, build, depending_on, package, variant, write

MUST_NOT_RUN = "raise SystemExit('it ran')"


@pytest.mark.parametrize("owner", ["upstart", "a-person"])
def test_other_publishers_need_the_callers_word(hub, cache, owner):
    hub.publish(repo_id := f"{owner}/k", package("N = 1"))
    for function in (rl.get_kernel, rl.has_kernel, rl.install_kernel):
        for trust in (False, [], [f"{repo_id}2", owner]):
            with pytest.raises(ValueError, match=f"{repo_id} is not from a trusted publisher"):
                function(repo_id, version=1, trust_remote_code=trust)
    assert not list(cache.glob("kernels--*"))
    for trust in (True, [repo_id], (repo_id.upper(),)):
        assert rl.get_kernel(repo_id, version=1, trust_remote_code=trust).N == 1


def test_trust_covers_dependencies(hub, tmp_path):
    hub.publish("upstart/base", package())
    files = depending_on("upstart/base", code="N = 1")
    hub.publish("acme/k", files)
    message = "upstart/base, which .* depends on, is not from a trusted publisher"
    with pytest.raises(ValueError, match=message):
        rl.get_kernel("acme/k", version=1, trust_remote_code=["acme/k"])
    with pytest.raises(ValueError, match=message):
        rl.get_local_kernel(write(tmp_path / "k", files))
    assert not rl.get_loaded_kernels()
    assert rl.get_kernel("acme/k", version=1, trust_remote_code=["upstart/base"]).N == 1


def test_trust_holds_when_warm_offline_and_with_a_dead_hub(hub, go_offline):
    commit = hub.publish("upstart/k", package())
    rl.get_kernel("upstart/k", version=1, trust_remote_code=True)
    for change in (lambda: None, hub.stop, go_offline):
        change()
        for options in ({"version": 1}, {"revision": commit}):
            with pytest.raises(ValueError, match="trusted publisher"):
                rl.get_kernel("upstart/k", **options)
    assert rl.get_kernel("upstart/k", version=1, trust_remote_code=True)


def test_being_in_the_cache_is_no_sign_of_trust(hub, go_offline):
    """`hf download` puts anyone's code there, as for reading it."""
    hub.publish("upstart/k", package("N = 1"))
    snapshot_download("upstart/k", repo_type="kernel", revision="v1")
    go_offline()
    with pytest.raises(ValueError, match="trusted publisher"):
        rl.get_kernel("upstart/k", version=1)
    assert rl.get_kernel("upstart/k", version=1, trust_remote_code=True).N == 1


def test_trust_that_is_withdrawn_stays_withdrawn(hub, go_offline):
    commit = hub.publish("acme/k", package())
    rl.get_kernel("acme/k", version=1)
    hub.organisations["acme"] = False
    with pytest.raises(ValueError, match="not from a trusted publisher"):
        rl.get_kernel("acme/k", version=1)
    go_offline()
    with pytest.raises(ValueError, match="trusted publisher"):
        rl.get_kernel("acme/k", revision=commit)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"part.py": "N = 2"}, "part.py has changed"),
        ({"inner/more.py": ""}, "inner/more.py does not belong"),
        ({"part.py": None}, "part.py is missing"),
    ],
)
def test_files_must_match_the_digest(hub, tmp_path, change, fault):
    files = variant(MUST_NOT_RUN, {"part.py": "N = 1"}) | change
    files = {name: content for name, content in files.items() if content is not None}
    hub.publish("acme/base", package(MUST_NOT_RUN))
    hub.publish("acme/bad", build({ANYWHERE: files, "sdk": variant(MUST_NOT_RUN)}))
    hub.publish("acme/k", depending_on("acme/base", "acme/bad"))
    with pytest.raises(RuntimeError, match=fault):
        rl.get_kernel("acme/k", version=1)
    with pytest.raises(RuntimeError, match=fault):
        rl.get_local_kernel(write(tmp_path / "k", files))


@pytest.mark.parametrize("digest", ["sha256", None])
@pytest.mark.parametrize("name", ["__init__.py", "metadata.json", "ops.bin"])
def test_a_file_changed_in_the_cache_is_noticed(hub, go_offline, name, digest):
    commit = hub.publish("acme/k", package("N = 1", {"ops.bin": "1"}, digest=digest))
    path = rl.install_kernel("acme/k", version=1) / name
    time.sleep(0.03)  # so that the next load writes receipts
    rl.get_kernel("acme/k", revision=commit)
    before = path.stat()
    path.write_text(path.read_text().replace("1", "2"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for change in (lambda: None, hub.stop, go_offline):
        change()
        with pytest.raises(RuntimeError, match=f"{name} has changed.* Delete .*kernels--acme--k"):
            rl.get_kernel("acme/k", version=1)


def test_a_receipt_spares_the_rehash(hub, monkeypatch):
    commit = hub.publish("acme/k", package("N = 1", {"ops.bin": "1"}))
    monkeypatch.setattr(hashing, "_has_settled", lambda _: True)
    rl.get_kernel("acme/k", revision=commit)
    monkeypatch.setattr(hashing, "hash_of", spy := Mock(wraps=hashing.hash_of))
    assert rl.get_kernel("acme/k", revision=commit).N == 1
    assert [type(call.args[0]) for call in spy.mock_calls] == [bytes]  # the metadata, as it is read


def test_a_file_that_was_just_written_gets_no_receipt():
    assert not hashing._has_settled(time.time_ns() + 10**9 + 1)
    assert not hashing._has_settled(time.time_ns() // 10**9 * 10**9)
    assert hashing._has_settled(time.time_ns() - 3 * 10**9)


@pytest.mark.parametrize("name", ["__init__.py", "inner/part.py"])
def test_bytecode_cannot_stand_in_for_verified_source(tmp_path, name):
    folder = write(tmp_path / "k", variant("from .inner.part import N", {"inner/part.py": "N = 1"}))
    other = write(tmp_path, {"other.py": "N = 2"}) / "other.py"
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    for target in (importlib.util.cache_from_source(folder / name), folder / "inner/__init__.pyc"):
        py_compile.compile(other, target, invalidation_mode=unchecked)
    module = rl.get_local_kernel(folder)
    assert (module.N, hasattr(module.inner, "N")) == (1, False)


def test_a_linked_folder_cannot_hide_files(tmp_path):
    folder = write(tmp_path / "k", variant(MUST_NOT_RUN))
    (folder / "more").symlink_to(write(tmp_path / "outside", {"a.py": ""}))
    with pytest.raises(RuntimeError, match="more does not belong"):
        rl.get_local_kernel(folder)


@pytest.mark.parametrize("path", ["../up.py", "/abs.py", "a/../../up.py", "..\\up.py", "C:up.py"])
def test_no_path_leads_outside(hub, tmp_path, path):
    for keys in (
        {"digest": {"algorithm": "sha256", "files": {path: ""}}},
        {"id": path, "build_layout": "zip"},
        {"name": path},
        {"kernel_depends": [{"repo-id": path, "version": 1}]},
        {"kernel_depends": [{"repo-id": "acme/k", "revision": path}]},
        {"zipped": {"__init__.py": MUST_NOT_RUN, path: ""}},
    ):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        with pytest.raises(ValueError, match=r"expected|leads outside"):
            rl.get_local_kernel(write(folder, variant(MUST_NOT_RUN, **keys)))
    assert hub.requests == []


def test_no_path_in_a_listing_leads_outside(hub):
    hub.publish("acme/k", package(MUST_NOT_RUN, {"../../../up.py": ""}, digest=None))
    with pytest.raises(ValueError, match="leads outside"):
        rl.get_kernel("acme/k", version=1)
    assert not any("/resolve/" in request for request in hub.requests)


def test_huge_metadata_is_refused_before_it_is_downloaded(hub):
    hub.publish("acme/k", package(padding=json.dumps("x" * 2**22)))
    with pytest.raises(ValueError, match="over the limit of 4 MiB"):
        rl.get_kernel("acme/k", version=1)
    assert not any("/resolve/" in request for request in hub.requests)
