"""The kinds of project that kernel-builder builds."""

import ctypes
import json
import os
import shutil
from pathlib import Path

import numpy
import pytest
import torch

import ridgeline as rl
from ridgeline.builder.native import ninja
from ridgeline.hub import variants
from tests.support.loopback_hub import package, write
from tests.support.projects import GENERAL, edit, noarch, run_bare, snapshot

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def sample(tmp_path):
    return lambda name: Path(shutil.copytree(SAMPLES / name, tmp_path / f"my $ {name}"))


def built(report, folder, *arguments):
    (variant,) = report("build", folder, *(arguments or ("--backend", "cpu")))["variants"]
    return variant


def test_one_edit_recompiles_one_source(sample, report, tmp_path, ridgeline):
    folder = sample("tvm-ffi")
    first = built(report, folder)
    assert first["compiled"] == 3
    assert rl.get_local_kernel(folder, backend="cpu").affine(numpy.ones(1, "float32")) == [2 + 5]
    edit(folder / "cpu/off set.c", "5", "6")
    second = built(report, folder)
    files = snapshot(folder / "build")
    assert (second["compiled"], second["id"] == first["id"]) == (1, False)
    assert (built(report, folder)["compiled"], snapshot(folder / "build")) == (0, files)
    assert rl.get_local_kernel(folder, backend="cpu").affine(numpy.ones(1, "float32")) == [2 + 6]
    assert report("check", folder)["passed"]
    code = f"""
        import kernels, numpy, pathlib
        kernel = kernels.get_local_kernel(pathlib.Path({str(folder)!r}), backend="cpu")
        print(kernel.affine(numpy.ones(1, "float32")))
    """
    assert run_bare(code, ("ridgeline", "torch")) == ["[8.]"]

    twin = shutil.copytree(folder, tmp_path / "twin", ignore=shutil.ignore_patterns("build", ".*"))
    assert (built(report, twin)["compiled"], snapshot(twin / "build")) == (3, files)

    edit(folder / "include/terms.h", "float offset", "/* a header counts */ float offset")
    assert built(report, folder)["compiled"] == 2
    files = snapshot(folder / "build")
    edit(folder / "build.toml", ', "cpu/off set.c"', "")
    assert "undefined reference to `offset'" in ridgeline("build", folder, fails=True)
    edit(folder / "cpu/scale.cpp", "return", "retrun")
    assert "cpu/scale.cpp:3:" in ridgeline("build", folder, fails=True)
    assert snapshot(folder / "build") == files


@pytest.fixture
def plain(tmp_path):
    """A project that includes no framework, and so compiles at once."""
    table = '[tvm-ffi]\nsrc = ["a.cpp"]\ncxx-flags = ["-I", "../beside"]\n'
    source = '#include <Words>\nextern "C" const char* words() { return "<" WORDS ">"; }\n'
    files = {"build.toml": GENERAL + table, "a.cpp": source}
    write(tmp_path, {"beside/Words": '#include "more.txt"', "beside/more.txt": '#define WORDS "a"'})
    return write(tmp_path / "p", {**files, "tvm-ffi-ext/my_kernel/__init__.py": ""})


def library_of(variant):
    return Path(variant["path"], f"{variant['id']}.so").read_bytes()


@pytest.mark.parametrize("line", ["#include <Words>", "#define W <Words>\n/**/ # /**/ include W"])
def test_a_build_goes_by_what_any_header_holds_and_not_by_its_time(plain, report, line):
    edit(plain / "a.cpp", "#include <Words>", line)
    assert b"<a>" in library_of(built(report, plain))
    edit(header := plain.with_name("beside") / "more.txt", '"a"', '"b"')
    os.utime(header, (1e9, 1e9))  # as from a backup or an archive
    assert b"<b>" in library_of(built(report, plain))


NEWER_SYMBOLS = """
#include <dlfcn.h>
#include <cmath>
#include <exception>
#include <mutex>

static int alive;
struct Counted {
  Counted() { ++alive; }
  ~Counted() { --alive; }
};

extern "C" int digits(int exponent) {
  std::exception_ptr first, second;
  try { throw Counted(); } catch (...) { first = std::current_exception(); }
  second = first;
  first = nullptr;
  int while_held = alive;
  try { std::rethrow_exception(second); } catch (Counted&) { second = nullptr; }
  static std::once_flag once;
  std::call_once(once, [&] { exponent += dlsym(RTLD_DEFAULT, "malloc") != nullptr; });
  return std::pow(2.0, exponent) * 100 + while_held * 10 + alive;
}
"""


def test_what_newer_systems_have_versioned_again_still_fits_manylinux(plain, report):
    write(plain, {"a.cpp": NEWER_SYMBOLS})
    variant = built(report, plain)
    assert report("check", plain)["passed"]
    assert ctypes.CDLL(f"{variant['path']}/{variant['id']}.so").digits(2) == 810


def test_a_source_with_an_ending_in_capitals_is_compiled(plain, report):
    (plain / "a.cpp").rename(plain / "a.CPP")
    edit(plain / "build.toml", "a.cpp", "a.CPP")
    assert b"<a>" in library_of(built(report, plain))


def test_an_edit_during_a_build_is_not_given_the_old_id(plain, ridgeline, monkeypatch):
    run = ninja.run
    monkeypatch.setattr(ninja, "run", lambda *a: (edit(plain / "a.cpp", '"<"', '"["'), run(*a))[1])
    assert "changed during the build" in ridgeline("build", plain, fails=True)
    assert not list(plain.glob("build/*"))


@pytest.mark.long
def test_torch_builds_have_their_own_namespaces(sample, report, old_kernels, monkeypatch):
    folder = sample("torch-stable")
    first = built(report, folder)
    assert first["variant"].startswith("torch-stable-abi210-cpu-")
    assert report("check", folder)["passed"]
    older = shutil.copytree(folder / "build", folder.with_name("older"))
    edit(folder / "cpu.cpp", "FACTOR *", "10 * FACTOR *")
    assert built(report, folder)["compiled"] == 1
    monkeypatch.syspath_prepend(old_kernels)
    code = f"""
        import kernels, pathlib, torch
        for path in {[str(older), str(folder)]}:
            kernel = kernels.get_local_kernel(pathlib.Path(path), backend="cpu")
            print(kernel.scale(torch.ones(1)).item())
    """
    assert run_bare(code) == ["3.0", "30.0"]


@pytest.mark.long
def test_the_full_torch_abi_and_a_name_that_is_compiled_in(sample, report):
    folder = sample("torch")
    outcome = report("build", folder)
    (variant,) = outcome["variants"]
    major, minor, *_ = torch.__version__.split(".")
    assert variant["variant"].startswith(f"torch{major}{minor}-cxx11-cpu-")
    assert [skipped["backend"] for skipped in outcome["skipped"]] == ["rocm", "xpu", "metal"]
    assert sorted(snapshot(Path(variant["path"]))) == sorted(
        [f"{variant['id']}.so", f"{variant['id']}.zip", "metadata.json", "symbols.json"]
    )
    assert rl.get_local_kernel(folder, backend="cpu").ops.own_name() == variant["id"]


@pytest.mark.long
@needs_nvcc
def test_cuda_sources_build_with_no_gpu(sample, report, tmp_path):
    folder = sample("torch-stable")
    twin = shutil.copytree(folder, tmp_path / "twin")
    variant = built(report, folder, "--backend", "cuda")
    assert variants.parse(variant["variant"]).backend.name == "cuda"
    assert variant["archs"] == ["8.0", "9.0a"]  # no nvcc knows the third
    library = Path(variant["path"], f"{variant['id']}.so").read_bytes()
    assert all(name in library for name in (b"sm_80", b"sm_90a"))
    assert report("check", folder)["passed"]
    built(report, twin, "--backend", "cuda")
    assert snapshot(twin / "build") == snapshot(folder / "build")


@needs_nvcc
@pytest.mark.gpu
def test_cuda_sources_run(sample, report):
    built(report, folder := sample("torch-stable"), "--backend", "cuda")
    assert rl.get_local_kernel(folder).scale(torch.ones(999, device="cuda")).tolist() == [3] * 999


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("[torch]", '[torch]\nminver = "9.0"', "torch.minver is 9.0, and PyTorch is 2."),
        ("[torch]", '[torch]\nmaxver = "2.0"', "torch.maxver is 2.0"),
        ('cpu = "2.10"', 'cpu = "9.0"', "torch.stable-abi is 9.0"),
        ('"cpp-cpu"\ndepends = ["torch"]', '"cpp-cpu"\ndepends = ["cutlass_3_6"]', "CUTLASS_PATH"),
    ],
)
def test_a_back_end_that_cannot_be_built_is_named(sample, ridgeline, monkeypatch, old, new, reason):
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    edit((folder := sample("torch-stable")) / "build.toml", old, new)
    message = ridgeline("build", folder, "--backend", "cpu", fails=True)
    assert "cpu cannot be built: " in message
    assert reason in message
    assert not (folder / "build").exists()


OP = """
import torch, kernels
from ._ops import add_op_namespace_prefix, ops
FACTOR = kernels.get_kernel_dep("acme/base").FACTOR

@torch.library.custom_op(add_op_namespace_prefix("scale"), mutates_args=())
def _scale(x: torch.Tensor) -> torch.Tensor:
    return x * FACTOR
"""


@pytest.mark.long
@pytest.mark.parametrize(("layout", "client"), [("files", "0.17.0"), ("zip", "0.19.1")])
def test_python_alone_builds_for_any_back_end(tmp_path, hub, report, layout, client):
    hub.publish("acme/base", package("FACTOR = 4"))
    general = GENERAL.replace('"cpu"', '"cpu", "cuda", "rocm", "tpu"') + (
        f'build-layout = "{layout}"\nkernel-depends = [{{repo-id = "acme/base", version = 1}}]\n'
        '[general.cuda]\npython-depends = ["nvidia-cutlass-dsl"]\n'
    )
    folder = noarch(tmp_path / "p", OP, general)
    edit(folder / "build.toml", "noarch]", 'noarch]\ncuda_capabilities = ["9.0"]')
    outcome = report("build", folder)
    assert len({variant["id"] for variant in outcome["variants"]}) == 4
    facts = {
        path.parent.name: json.loads(path.read_text()) for path in folder.glob("build/*/*.json")
    }
    assert sorted(facts) == ["torch-cpu", "torch-cuda", "torch-rocm", "torch-tpu"]
    assert facts["torch-cuda"]["backend"] == {"type": "cuda", "archs": ["9.0"]}
    assert facts["torch-cuda"]["python-depends"] == ["nvidia-cutlass-dsl"]
    assert (facts["torch-tpu"]["python-depends"], facts["torch-tpu"]["kernels-minver"]) == (
        [],
        client,
    )
    assert report("check", folder)["passed"]
    code = f"""
        import kernels, pathlib, torch
        kernel = kernels.get_local_kernel(pathlib.Path({str(folder)!r}), backend="cpu")
        print(kernel.ops.scale(torch.ones(1)).item())
    """
    assert run_bare(code) == ["4.0"]
