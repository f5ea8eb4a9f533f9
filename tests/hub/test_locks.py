"""`ridgeline lock` and `download`, the loads that follow a lock, and mirrors."""

import json
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

import ridgeline as rl
from ridgeline.errors import TrustError
from tests.support.loopback_hub import ANYWHERE, build, depending_on, package, variant, write
from tests.support.processes import run_python

USES_BASE = "import kernels\nbase = kernels.get_kernel_dep('acme/base')"


@pytest.fixture
def locked(hub, project, ridgeline):
    """acme/k needs acme/base everywhere, and acme/tpu on a TPU."""
    needs = {name: [{"repo-id": f"acme/{name}", "version": 1}] for name in ("base", "tpu")}
    hub.publish("acme/base", package("N = 1", {"ops.bin": "large"}))
    hub.publish("acme/tpu", build({"torch-tpu": variant()}))
    variants = {
        ANYWHERE: variant(USES_BASE, kernel_depends=needs["base"]),
        "sdk": variant(USES_BASE, kernel_depends=needs["base"]),
        "torch-tpu": variant(kernel_depends=needs["tpu"]),
    }
    hub.publish("acme/k", build(variants))
    folder = project({"acme/k": 1})
    assert "locked 3 package(s)" in ridgeline("lock", folder)
    return folder / "kernels.lock"


def test_kernels_writes_the_same_lock_and_reads_ours(locked):
    kernels = pytest.importorskip("kernels")
    from kernels._internals.cli.lock import lock_kernels

    ours = locked.read_text()
    assert kernels.install_kernel("acme/base", version=1)
    lock_kernels(SimpleNamespace(project_dir=locked.parent))
    assert json.loads(locked.read_text()) == json.loads(ours)
    assert rl.get_locked_kernel("acme/k", lockfile=locked).base.N == 1


@pytest.fixture
def left_by_kernels(hub, project):
    """A lock and a cache, as `kernels lock` and `kernels download` leave them."""
    pytest.importorskip("kernels")
    from kernels._internals.cli import download_kernels, lock_kernels

    hub.publish("acme/base", package("N = 1"))
    hub.publish("acme/k", depending_on("acme/base", code=USES_BASE))
    options = SimpleNamespace(project_dir=project({"acme/k": 1}), all_variants=False)
    lock_kernels(options)
    download_kernels(options)
    return options.project_dir


def test_a_lock_of_kernels_carries_the_hubs_trust(hub, left_by_kernels, go_offline):
    hub.requests.clear()
    assert rl.load_kernel("acme/k", lockfile=left_by_kernels).base.N == 1
    go_offline()
    assert rl.get_locked_kernel("acme/k", lockfile=left_by_kernels).base.N == 1
    assert hub.requests == []
    with pytest.raises(ValueError, match=r"not known to be .* One load with the Hub in reach"):
        rl.get_kernel("acme/k", version=1)


@pytest.mark.parametrize("is_trusted", [True, False])
@pytest.mark.parametrize("question", ["info", "load"])
def test_a_later_answer_outweighs_the_lock(hub, left_by_kernels, ridgeline, is_trusted, question):
    def loads(function):
        try:
            return function("acme/k", lockfile=left_by_kernels).base.N == 1
        except TrustError:
            return False

    hub.organisations["acme"] = is_trusted
    if question == "info":
        ridgeline("info", "acme/k")
    else:
        assert loads(rl.get_locked_kernel) == is_trusted
    assert loads(rl.load_kernel) == is_trusted


@pytest.mark.parametrize("writer", ["ridgeline", "ridgeline, less its hashes", "kernels 0.16"])
def test_locks_that_take_any_publisher_carry_no_trust(hub, cache, project, ridgeline, writer):
    kernels = pytest.importorskip("kernels")
    commit = hub.publish("upstart/k", package("raise SystemExit('it ran')"))
    folder = project({"upstart/k": 1})
    if writer.startswith("ridgeline"):
        ridgeline("lock", folder, "--trust-remote-code")
        shutil.rmtree(cache)
        if writer.endswith("hashes"):
            (folder / "kernels.lock.hashes").unlink()
    else:
        item = {"repo_id": "upstart/k", "sha": commit, "variants": {}}
        write(folder, {"kernels.lock": json.dumps([item])})
    kernels.install_kernel("upstart/k", version=1, trust_remote_code=True)
    with pytest.raises(TrustError):
        rl.load_kernel("upstart/k", lockfile=folder)


def test_a_lock_holds_when_branches_move(hub, locked, monkeypatch, tmp_path):
    for name in ("base", "k"):
        hub.publish(f"acme/{name}", package("N = 2"))
    monkeypatch.setenv("LOCAL_KERNELS", f"acme/base={write(tmp_path / 'b', package('N = 3'))}")
    with pytest.raises(FileNotFoundError, match="not in the cache"):
        rl.load_kernel("acme/k", lockfile=locked)
    assert rl.get_locked_kernel("acme/k", lockfile=locked).base.N == 1
    hub.requests.clear()
    assert rl.get_locked_kernel("ACME/k", lockfile=str(locked.parent)).base.N == 1
    assert rl.load_kernel("acme/k", lockfile=locked).base.N == 1
    assert hub.requests == []
    with pytest.raises(ValueError, match="acme/other is not locked in"):
        rl.load_kernel("acme/other", lockfile=locked)


def test_content_is_pinned_and_not_only_the_commit(hub, locked, cache, ridgeline):
    commit = hub.branches["kernels", "acme/base"]["v1"]
    hub.commits[commit] = hub.commits[hub.publish("acme/evil", package("raise SystemExit"))]
    shutil.rmtree(cache)
    with pytest.raises(RuntimeError, match="acme/base is not what was locked"):
        rl.get_locked_kernel("acme/k", lockfile=locked)
    assert "not what was locked" in ridgeline("download", locked.parent, fails=True)


def test_hashes_that_are_stale_or_of_a_later_format_are_refused(hub, locked):
    old = hub.branches["kernels", "acme/base"]["v1"]
    locked.write_text(locked.read_text().replace(old, hub.publish("acme/base", package("N = 2"))))
    with pytest.raises(ValueError, match="has no hashes for acme/base"):
        rl.get_locked_kernel("acme/k", lockfile=locked)
    hashes = locked.with_name("kernels.lock.hashes")
    hashes.write_text(hashes.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match="format: expected 1, got 2"):
        rl.get_locked_kernel("acme/k", lockfile=locked)
    hashes.unlink()
    assert rl.get_locked_kernel("acme/k", lockfile=locked).base.N == 2


def test_the_lock_of_kernels_0_16(hub, project, old_kernels, ridgeline, tmp_path, monkeypatch):
    hub.publish("acme/k", package("N = 1", {"ops.bin": "large", "inner/a.py": ""}))
    hub.publish("acme/k", {"README.md": ""}, "main")
    folder = project({"acme/k": 1})
    run_python(f"""
        import sys
        sys.modules["torch"], sys.argv = None, ["kernels", "lock", {str(folder)!r}]
        sys.path.insert(0, {str(old_kernels)!r})
        from kernels.cli import main
        main()
    """)
    lock = folder / "kernels.lock"
    (item,) = json.loads(lock.read_text())
    assert rl.get_locked_kernel("acme/k", lockfile=lock).N == 1
    ridgeline("download", folder, "--to", tmp_path / "mirror")
    monkeypatch.setenv("RIDGELINE_MIRROR", str(tmp_path / "mirror"))
    assert rl.get_kernel("acme/k", version=1).N == 1
    lock.write_text(lock.read_text().replace(item["variants"][ANYWHERE]["hash"], "sha256-00"))
    with pytest.raises(RuntimeError, match="not what was locked"):
        rl.load_kernel("acme/k", lockfile=lock)


def test_the_project_gets_its_own_version_and_a_dependency_another(hub, project, ridgeline):
    for version in (1, 2):
        hub.publish("acme/base", package(f"N = {version}"), f"v{version}")
    hub.publish("acme/k", depending_on("acme/base", code=USES_BASE))
    ridgeline("lock", folder := project({"acme/k": 1, "acme/base": 2}))
    assert rl.get_locked_kernel("acme/base", lockfile=folder).N == 2
    assert rl.get_locked_kernel("acme/k", lockfile=folder).base.N == 1
    (folder / "kernels.lock.hashes").unlink()
    with pytest.raises(ValueError, match="holds v1 and v2 of acme/base"):
        rl.get_locked_kernel("acme/base", lockfile=folder)


def test_trust_applies_to_lock_download_and_load(hub, project, ridgeline):
    hub.publish("upstart/base", package())
    hub.publish("acme/k", depending_on("upstart/base", code="N = 1"))
    folder = project({"acme/k": 1})
    assert "--trust upstart/base" in ridgeline("lock", folder, fails=True)
    assert [path.name for path in folder.iterdir()] == ["pyproject.toml"]
    ridgeline("lock", folder, "--trust", "upstart/base")
    assert "--trust upstart/base" in ridgeline("download", folder, fails=True)
    ridgeline("download", folder, "--trust-remote-code")
    with pytest.raises(ValueError, match=r"upstart/base.* trusted publisher"):
        rl.load_kernel("acme/k", lockfile=folder)
    assert rl.load_kernel("acme/k", lockfile=folder, trust_remote_code=["upstart/base"]).N == 1


def test_locking_takes_the_same_requests_for_each_package(hub, project, ridgeline):
    counts = []
    for size in (2, 8):
        names = [f"acme/k{size}-{n}" for n in range(size)]
        for name in names:
            hub.publish(name, package())
        hub.requests.clear()
        report = json.loads(ridgeline("lock", project(dict.fromkeys(names, 1)), "--json"))
        assert (report["format"], len(report["packages"])) == (1, size)
        counts.append(len(hub.requests))
    assert counts == [1 + 2 * 4, 1 + 8 * 4]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"base": [ANYWHERE], "k": [ANYWHERE]}),
        (
            ["--all-variants"],
            {"base": [ANYWHERE], "k": ["sdk", "torch-tpu", ANYWHERE], "tpu": ["torch-tpu"]},
        ),
        (["--variant", "*TPU"], {"k": ["torch-tpu"], "tpu": ["torch-tpu"]}),
    ],
)
def test_download_picks_variants(locked, ridgeline, cache, options, expected):
    report = json.loads(ridgeline("download", locked.parent, "--json", *options))
    assert {p["repo_id"][5:]: list(p["variants"]) for p in report["packages"]} == expected
    assert len(list(cache.glob("*/snapshots/*/build/*/__init__.py"))) == sum(
        map(len, expected.values())
    )


def test_a_mirror_is_plain_files_and_stands_alone(
    hub, locked, ridgeline, cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("RIDGELINE_MIRROR", str(mirror := tmp_path / "cluster disk"))
    with pytest.raises(RuntimeError, match="RIDGELINE_MIRROR: expected a folder"):
        rl.get_kernel("acme/k", version=1)
    for _ in range(2):
        ridgeline("download", locked.parent, "--to", tmp_path / "filled")
    assert not any(path.is_symlink() for path in (tmp_path / "filled").rglob("*"))
    (tmp_path / "filled").rename(mirror)
    shutil.rmtree(cache)
    hub.requests.clear()
    contents = sorted(mirror.rglob("*"))

    assert rl.get_kernel("acme/k", version=1).base.N == 1
    assert rl.load_kernel("acme/k", lockfile=locked).__file__.startswith(str(mirror))
    assert len(rl.get_kernel_variants("acme/k", version=1)) == 3
    assert "acme/base@v1" in ridgeline("info", "acme/k")
    with pytest.raises(FileNotFoundError, match="acme/k@v2 is not in the mirror"):
        rl.get_kernel("acme/k", version=2)
    assert (hub.requests, sorted(mirror.rglob("*")), cache.exists()) == ([], contents, False)

    next(mirror.rglob("ops.bin")).write_text("other")
    with pytest.raises(RuntimeError, match=r"ops\.bin has changed"):
        rl.get_kernel("acme/k", version=1)
    intact = next(mirror.glob("*--k/snapshots/*/build/*/__init__.py"))
    inode = intact.stat().st_ino
    ridgeline("download", locked.parent, "--to", mirror)
    assert (rl.get_kernel("acme/k", version=1).base.N, intact.stat().st_ino) == (1, inode)


def test_a_variant_with_no_metadata_does_not_block_the_others(hub, project, ridgeline):
    stale = {"build/torch-cpu/__init__.py": "raise SystemExit"}
    hub.publish("acme/k", package("N = 1") | stale)
    ridgeline("lock", folder := project({"acme/k": 1}))
    ridgeline("download", folder, "--all-variants")
    assert rl.load_kernel("acme/k", lockfile=folder, backend="cpu").N == 1
    hub.publish("acme/k", stale)
    assert "has no build/torch-cpu/metadata.json" in ridgeline("lock", folder, fails=True)


def test_a_mirror_holds_the_build_that_another_gpu_needs(
    hub, project, ridgeline, pretend_gpu, tmp_path, monkeypatch
):
    hopper = variant("N = 1", backend={"type": "cuda", "archs": ["9.0a"]})
    hub.publish("upstart/k", build({"torch-cuda": hopper, "sdk": variant("N = 2")}))
    pretend_gpu((9, 0))
    ridgeline("lock", folder := project({"upstart/k": 1}), "--trust-remote-code")
    ridgeline("download", folder, "--to", tmp_path / "mirror", "--trust-remote-code")
    monkeypatch.setenv("RIDGELINE_MIRROR", str(tmp_path / "mirror"))
    pretend_gpu((10, 0))
    with pytest.raises(ValueError, match="trusted publisher"):
        rl.get_kernel("upstart/k", version=1)
    assert rl.get_kernel("upstart/k", version=1, trust_remote_code=True).N == 2


def test_download_refuses_before_it_writes(hub, locked, project, ridgeline, tmp_path):
    def message(*options):
        return ridgeline("download", locked.parent, "--to", tmp_path / "m", *options, fails=True)

    assert "matches none" in message("--variant", "*rocm*")
    assert "--to: expected a folder" in message("--to", locked)
    project({"acme/k": 2})
    assert "acme/k@v2 is not locked" in message()
    ridgeline("lock", project({"acme/tpu": 1}))
    assert "pass --variant or --all-variants" in message()
    locked.unlink()
    assert "Run `ridgeline lock`" in message()
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff[project]\r\nname = "é"\r\n\r\n[tool.kernels.dependencies]\r\n"acme/k" = 1\r\n',
        "[tool.kernels]\ndependencies = { 'acme/k' = 1 }  # pinned",
        'tool.kernels.dependencies."acme/k"=1',
    ],
)
def test_project_files_as_people_save_them(hub, tmp_path, ridgeline, monkeypatch, text):
    commit = hub.publish("acme/k", package("N = 1"))
    monkeypatch.chdir(write(tmp_path / "p", {"pyproject.toml": text}))
    ridgeline("lock")
    for path in tmp_path.glob("p/kernels.lock*"):
        saved = path.read_text().replace("\n", "\r\n").replace(commit, commit.upper())
        path.write_bytes(saved.encode("utf-8-sig"))
    ridgeline("download", "pyproject.toml")
    assert rl.load_kernel("acme/k", lockfile="kernels.lock").N == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[project]", "has no [tool.kernels.dependencies] table"),
        ("[tool.kernels.dependencies]\nacme/k = 1", "not valid TOML: Expected '='"),
        ('[tool.kernels.dependencies]\n"acme/k" = ">=1.0"', "integer, such as 1, got '>=1.0'"),
        ('[tool.kernels.dependencies]\n"k" = 1', 'expected "owner/name"'),
        ('[tool.kernels]\ndependencies = ["acme/k"]', 'lines like "owner/name" = 1'),
        ('[tool.kernels.dependencies]\n"acme/k" = 1\n"acme/base" = 9', "no version 9"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("a = " + "1" * 5000, "not valid TOML"),
    ],
    ids=range(8),
)
def test_a_project_that_cannot_be_locked_keeps_its_lock(locked, ridgeline, text, message):
    before = locked.read_bytes()
    write(locked.parent, {"pyproject.toml": text})
    assert message in ridgeline("lock", locked.parent, fails=True)
    assert locked.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD\n[]", "Invalid JSON.* line 1"),
        ("{}", "expected a valid array"),
        ('[{"dependency": {"repo-id": "acme/k", "version": 1}}]', "0.lock: this key is required"),
        ('[{"dependency": {"repo-id": "acme/k"}, "lock": {}}]', "either a version"),
        ('[{"repo_id": "acme/k", "sha": "abc123", "variants": {}}]', "sha: expected 40 or 64"),
        (f'[{{"repo_id": "../k", "sha": "{"a" * 40}", "variants": {{}}}}]', "owner/name"),
    ],
)
def test_a_broken_lock_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"kernels.lock: .*{message}"):
        rl.load_kernel("acme/k", lockfile=write(tmp_path, {"kernels.lock": text}))


@pytest.mark.long
def test_with_no_lockfile_the_callers_own_is_used(locked, tmp_path):
    source = "import ridgeline as rl\nkernel = rl.get_locked_kernel('acme/k', lockfile=None)"
    settings = '[project]\nname = "app"\nversion = "1"\n[tool.setuptools]\npackages = ["app"]\n'
    write(locked.parent, {"app/__init__.py": source, "pyproject.toml": settings})
    make = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", make], cwd=locked.parent, check=True, capture_output=True)
    zipfile.ZipFile(next(locked.parent.glob("dist/*.whl"))).extractall(site := tmp_path / "site")
    assert len(list(site.glob("*.dist-info/kernels.lock*"))) == 2
    for home in (locked.parent, site):
        code = f"""
            import sys
            sys.modules["torch"] = None
            sys.path.insert(0, {str(home)!r})
            print(__import__("app").kernel.base.N)
        """
        assert run_python(code) == "1\n"
    with pytest.raises(FileNotFoundError, match="lockfile=None: neither"):
        rl.load_kernel("acme/k", lockfile=None)
