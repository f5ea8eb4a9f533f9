"""[ridgeline] projects, from `init` to a user's process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.builder.runtime import Standalone
from ridgeline.errors import ArgumentValueError
from ridgeline.hub import variants
from ridgeline.system import cpu, host
from tests.support.kernels import scale_kernel
from tests.support.loopback_hub import WRITER, write
from tests.support.processes import environment
from tests.support.projects import GENERAL, ON_FAKE_GPU, edit, run_bare, run_ridgeline, snapshot

PYTHON = "ridgeline-ext/my_kernel"
QUICK = ("--backend", "cpu", "--arch", cpu.baseline())


def variant_of(project, backend):
    (folder,) = project.glob(f"build/*-{backend}*")
    return folder


def metadata_of(project, backend="cpu"):
    return json.loads((variant_of(project, backend) / "metadata.json").read_text())


@pytest.mark.long
def test_the_starter_passes_its_own_check_test_and_benchmark(starter, report):
    checked = report("check", starter)
    assert checked["passed"]
    assert checked["manylinux"] == "manylinux_2_28"
    assert len(checked["variants"]) == 2
    assert metadata_of(starter, "cu1")["backend"] == {
        "type": "cuda",
        "archs": ["8.0", "8.6", "8.9", "9.0a", "10.0", "12.0"],
    }
    tests = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", starter]
    assert " passed" in subprocess.check_output(tests, text=True, cwd=starter)
    assert "verified" in run_ridgeline("bench", starter, "--rounds", 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["7up"], "--name"), (["json"], "--name"), (["ok", "--repo-id", "ok"], "owner/name")],
)
def test_init_refuses_before_it_writes(ridgeline, tmp_path, arguments, cause):
    assert cause in ridgeline("init", tmp_path / arguments[0], *arguments[1:], fails=True)
    assert not (tmp_path / arguments[0]).exists()


def test_init_overwrites_nothing(ridgeline, tmp_path):
    write(tmp_path, {"CARD.md": "mine"})
    assert "already holds CARD.md" in ridgeline("init", tmp_path, "--name", "ab", fails=True)
    assert snapshot(tmp_path) == {"CARD.md": b"mine"}


@pytest.mark.long
@pytest.mark.parametrize("client", ["0.16", "0.19"])
def test_their_client_loads_it_where_there_is_no_ridgeline(
    starter, ridgeline, old_kernels, monkeypatch, client
):
    monkeypatch.setenv("HF_TOKEN", WRITER)
    ridgeline("publish", starter, "--repo-id", "acme/relu")
    if client == "0.16":
        monkeypatch.syspath_prepend(old_kernels)
    lines = run_bare("""
        import kernels, torch
        class Host(torch.nn.Module):
            def forward(self, x): ...
        kernels.replace_kernel_forward_from_hub(Host, "Act")
        layer = kernels.LayerRepository("acme/relu", layer_name="SquaredReLU", version=1)
        kernels.register_kernel_mapping({"Act": {"cpu": layer}})
        model = kernels.kernelize(Host(), mode=kernels.Mode.TRAINING, device="cpu")
        x = torch.tensor([-1.0, 3.0], requires_grad=True)
        (y := model(x)).sum().backward()
        print(kernels.__version__[:4], y.tolist(), x.grad.tolist())
    """)
    assert lines == [f"{client} [0.0, 9.0] [0.0, 6.0]"]


def test_it_needs_no_pytorch(starter):
    code = f"""
        import kernels, numpy, pathlib
        kernel = kernels.get_local_kernel(pathlib.Path({str(starter)!r}), backend="cpu")
        print(kernel.squared_relu(numpy.array([[-1, 3]], "float16")).tolist(), kernel.__all__)
    """
    assert run_bare(code, ("ridgeline", "torch")) == ["[[0.0, 9.0]] ['squared_relu']"]


@pytest.mark.parametrize("version", [(2, 11), (2, 13), (2, 14), None])
def test_one_build_serves_every_pytorch(starter, version):
    here, names = host.detect(), os.listdir(starter / "build")  # noqa: PTH208
    major = variants.parse(variant_of(starter, "cu1").name).backend.version.major
    for backend in (host.Backend("cpu"), host.Backend("cuda", host.Release(major, 2))):
        system = host.Host(**vars(here) | {"backend": backend, "torch": version})
        best = variants.judge(names, system)[0]
        assert isinstance(best, rl.VariantAccepted)
        assert best.variant.backend.name == backend.name


@pytest.mark.long
@pytest.mark.parametrize(
    ("gpu", "cubin"), [((8, 0), 80), ((8, 7), None), ((9, 0), 90), ((10, 7), 100), ((11, 0), None)]
)
def test_the_cuda_variant_chooses_its_code_and_takes_cupys_stream(starter, driver, gpu, cubin):
    code = f"""
        import kernels, numpy, pathlib
        kernel = kernels.get_local_kernel(pathlib.Path({str(variant_of(starter, "cu1"))!r}))
        print(kernel.squared_relu(numpy.array([3.0], "float32")))
        try:
            for cupy.stream.ptr in (5, 7):
                y = kernel.squared_relu(cupy.empty((2, 3), "float32"))
                print(type(y).__module__, y.shape, seen("loaded_capability"), seen("launch_stream"))
        except RuntimeError as error:
            print(error)
    """
    fakes = {"LD_LIBRARY_PATH": driver, "FAKE_MAJOR": gpu[0], "FAKE_MINOR": gpu[1]}
    on_cpu, *lines = run_bare(code, prelude=ON_FAKE_GPU, **fakes)
    assert on_cpu == "[9.]"
    if cubin:
        assert lines == [f"tests.support.fake_cupy (2, 3) {cubin} {stream}" for stream in (5, 7)]
    else:
        assert lines[0].startswith(f"squared_relu for sm_{gpu[0]}{gpu[1]}, T=float32 is not in")


@pytest.mark.gpu
def test_it_runs_on_a_gpu_under_pytorch_and_cupy(starter):
    kernel = rl.get_local_kernel(starter)
    x = torch.randn(5, 1001, device="cuda")
    assert torch.equal(kernel.squared_relu(x), x.relu().square())
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        y = torch.randn(2**24)
        result = kernel.squared_relu(cupy.asarray(y.numpy())).get()
    assert torch.equal(torch.from_numpy(result), y.relu().square())


@pytest.mark.long
def test_two_builds_and_ridgeline_share_a_process(starter, copy, ridgeline, compiled):
    edit(copy / PYTHON / "squared_relu.c", "relu(value * ", "relu(10 * value * ")
    ridgeline("build", copy, *QUICK)
    scale, x = scale_kernel(), torch.tensor([-1.0, 3.0], requires_grad=True)
    scale(x.detach(), 2.0)
    first, second = (rl.get_local_kernel(folder, backend="cpu") for folder in (starter, copy))

    def both(x):
        return first.squared_relu(x) + second.squared_relu(x) + rl.swiglu(x * 0, x)

    y = compiled(both, backend="aot_eager")(x)
    assert (y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()) == ([0, 99], [0, 12])
    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(both)(jax.numpy.array([-1.0, 3.0])).tolist() == [0, 99]
    # Each launcher raises the errors of its own copy.
    arrays = numpy.ones(2, "float32"), numpy.ones(3, "float32")
    with pytest.raises(first._ridgeline.RidgelineError, match=r"out.shape\[0\]: expected 2"):
        first.functions._forward(*arrays)
    with pytest.raises(ArgumentValueError):
        scale(arrays[0], 2.0, arrays[1])


@pytest.mark.long
def test_a_rebuild_compiles_only_what_changed(copy, report):
    before = snapshot(copy / "build")
    assert [v["status"] for v in report("build", copy)["variants"]] == ["unchanged"] * 2
    assert snapshot(copy / "build") == before
    edit(copy / PYTHON / "layers.py", "own module", "module")
    rebuilt = report("build", copy)["variants"]
    assert [(v["status"], v["compiled"]) for v in rebuilt] == [("built", 0)] * 2
    assert not any(
        variant["id"].encode() in data for variant in rebuilt for data in before.values()
    )
    (variant_of(copy, "cpu") / "layers.py").write_text("damaged")
    assert [v["status"] for v in report("build", copy)["variants"]] == ["built", "unchanged"]


@pytest.mark.long
def test_another_folder_and_an_empty_cache_give_the_same_bytes(copy, tmp_path):
    edit(copy / PYTHON / "functions.py", ', "float16", "bfloat16"', "")
    shutil.rmtree(copy / "build")
    twin = shutil.copytree(copy, tmp_path / "elsewhere" / "twin")
    for folder in (copy, twin):
        arguments = ("build", folder, "--backend", "cuda", "--arch", f"9.0,{cpu.baseline()}")
        run_ridgeline(*arguments, RIDGELINE_CACHE=tmp_path / f"cache of {folder.name}")
    assert snapshot(copy / "build") == snapshot(twin / "build") != {}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("squared_relu.cu", "x < 0", "x <", "squared_relu.cu(1): error"),
        ("functions.py", "HERE = ", "HERE = 1 / 0 + ", "functions.py, line 6: ZeroDivisionError"),
        ("functions.py", "HERE = ", "HERE = = ", "functions.py, line 6: invalid syntax"),
        ("functions.py", "n = ", '(HERE / "../../CARD.md").read_text(); n = ', "line 8: it reads"),
        ("functions.py", "rl.Op(", "rl.kernelize(", "ridgeline.kernelize is not in the part"),
        ("functions.py", "import spec", "import *", "line 4: a package carries only a part"),
        ("functions.py", "rl.Op(", "rl.rms_norm(", "ridgeline.examples: the package uses"),
        ("functions.py", '.c")', '.c", include_dirs=[HERE.parent])', "only that folder is shipped"),
    ],
)
def test_a_failed_build_leaves_the_last_good_one(copy, ridgeline, name, old, new, cause):
    before = snapshot(copy / "build")
    edit(copy / PYTHON / name, old, new)
    assert cause in ridgeline("build", copy, fails=True)
    assert snapshot(copy / "build") == before


def test_a_file_of_the_package_is_not_lost_to_the_metadata(copy, ridgeline):
    write(copy / PYTHON, {"metadata.json": "{}"})
    assert "rename this one" in ridgeline("build", copy, fails=True)


@pytest.mark.long
def test_examples_run_as_a_script_and_their_data_counts(copy, ridgeline):
    script = """
import argparse, pathlib, sys
argparse.ArgumentParser().parse_args()
sys.exit(pathlib.Path(__file__).with_name("shapes.txt").read_text())
"""
    edit(copy / "build.toml", "[ridgeline]", '[ridgeline]\nexamples = "examples.py"')
    write(copy, {"examples.py": script, "shapes.txt": ""})
    ridgeline("build", copy, "--backend", "cpu")
    write(copy, {"shapes.txt": "read again"})
    assert "read again" in ridgeline("build", copy, "--backend", "cpu", fails=True)


@pytest.mark.long
def test_a_killed_build_leaves_the_last_good_one(copy, tmp_path, report):
    before, waiting = snapshot(copy / "build"), tmp_path / "waiting"
    slow = write(
        tmp_path, {"cc": f'[ "$1" = --version ] && exec cc "$1"; touch {waiting}; sleep 99'}
    )
    command = [sys.executable, "-m", "ridgeline", "build", copy]
    variables = environment(CC=f"sh {slow / 'cc'}")
    with subprocess.Popen(command, env=variables, start_new_session=True) as process:
        while not waiting.exists():
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert before.items() < snapshot(copy / "build").items()
    assert report("check", copy)["passed"]
    # As a kill leaves things where the file system needs two steps to swap folders.
    folder = variant_of(copy, "cu1")
    folder.rename(copy / "build/.drafts" / f"{folder.name}.last")
    assert report("build", copy, "--backend", "cpu")["kept"] == [str(folder)]
    assert snapshot(copy / "build") == before


def test_provenance_follows_git_and_leaves_the_id_alone(copy, report):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", copy, *identity, *arguments], text=True)

    plain = metadata_of(copy)
    assert "kernel" not in plain["provenance"]
    assert plain["provenance"]["kernel-builder"]["version"] == f"ridgeline-{rl.__version__}"
    (copy / ".gitignore").unlink()
    git("init", "-q"), git("add", ".", ":!build"), git("commit", "-qm", "First")
    for is_dirty in (False, True):
        report("build", copy)
        facts = metadata_of(copy)
        state = {"commit": git("rev-parse", "HEAD").strip(), "dirty": is_dirty}
        assert facts["provenance"]["kernel"] == state
        assert (facts["id"], facts["digest"]) == (plain["id"], plain["digest"])
        edit(copy / "CARD.md", "Functions", "Its Functions")


def test_threads_maths_and_lazy_modules_work_at_manylinux_2_28(tmp_path, ridgeline, report):
    kernel = """
from ridgeline import Kernel, spec
SOURCE = '''
#include <math.h>
#include <pthread.h>
static void* run(void* y) { *(double*)y = pow(exp(log(*(double*)y)), 1.5); return 0; }
void power(double* y) { pthread_t t; pthread_create(&t, 0, run, y); pthread_join(t, 0); }
'''
power = Kernel("power", [spec.Tensor("y", [1], "float64", access="update")], cpu=SOURCE)
"""
    lazily = "def power(y):\n    from .deep.kernel import power\n    power(y)"
    toml = GENERAL.replace('"cpu"', '"cpu", "rocm"') + "[ridgeline]"
    files = {f"{PYTHON}/__init__.py": lazily, f"{PYTHON}/deep/kernel.py": kernel}
    write(tmp_path, {"build.toml": toml, **files})
    assert "skipped   rocm: an rl.Kernel has" in ridgeline("build", tmp_path)
    assert report("check", tmp_path)["passed"]
    rl.get_local_kernel(tmp_path, backend="cpu").power(y := numpy.array([4.0]))
    assert y.item() == pytest.approx(8)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import ridgeline as rl", "from .. import _ridgeline as rl"),
        ("import os, ridgeline", "import os; from .. import _ridgeline as ridgeline"),
        ("import ridgeline.spec", "from .. import _ridgeline as ridgeline"),
        ("import ridgeline.spec as s  # é", "from .._ridgeline import spec as s  # é"),
        ("from ridgeline import (\r\n  Op,\r\n)\r\nx", "from .._ridgeline import Op\r\n\n\nx"),
        ("é = 1; from ridgeline.spec import Var", "é = 1; from .._ridgeline.spec import Var"),
        ("'import ridgeline'\nimport ridgeline_x", "'import ridgeline'\nimport ridgeline_x"),
    ],
)
def test_imports_of_ridgeline_reach_the_copy(before, after, tmp_path):
    assert Standalone({"a/b.py": before.encode()}, tmp_path).files["a/b.py"].decode() == after
