"""Projects in Rust. Those tests that need cargo are for `make test-builds`."""

import os
import shutil
import struct
import sys
from pathlib import Path

import numpy
import pytest
from elftools.elf.elffile import ELFFile

import ridgeline as rl
from tests.support.loopback_hub import write
from tests.support.projects import edit, run_bare, snapshot

SAMPLE = Path(__file__).with_name("samples") / "rust"
CPP = """
#include <tvm/ffi/function.h>
int seven() { return 7; }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(seven, seven);
"""
# Stands in for cuda-oxide: rustc compiles the host's code, and the PTX has the cfgs in a name.
OXIDE = f"""#!{sys.executable}
import os, re, sys
arguments = [word for word in sys.argv[1:] if not word.startswith("-Z")]
if "scale" in arguments:
    assert "-Zcodegen-backend=" + os.path.realpath(__file__) in sys.argv
    assert os.path.isfile(os.environ["CUDA_OXIDE_LIBDEVICE"])
    cfgs = "_".join(re.findall('cuda_arch="([89]0a?)"', " ".join(arguments)))
    with open(os.environ["CUDA_OXIDE_PTX_DIR"] + "/scale.ptx", "w") as ptx:
        print(".version 8.0\\n.target", os.environ["CUDA_OXIDE_TARGET"], file=ptx)
        print(".address_size 64\\n.visible .entry from_" + cfgs + "_on() {{ ret; }}", file=ptx)
os.execvp(arguments[0], arguments)
"""
OXIDE_HOST = """
extern "C" {
    static KERNEL_BUILDER_CUDA_FATBIN: u8;
    static KERNEL_BUILDER_CUDA_FATBIN_END: u8;
    fn __nv_expf(x: f32) -> f32;
}
#[used]
#[link_section = ".oxart"]
static EMBEDDED: [u8; 12] = *b"embedded PTX";

#[no_mangle]
pub unsafe extern "C" fn __tvm_ffi_host_copy(x: f32) -> f32 { __nv_expf(x) }

#[no_mangle]
pub unsafe extern "C" fn __tvm_ffi_save(_: *mut c_void, path: &Any, _: i32, _: &mut Any) -> i32 {
    let start = &raw const KERNEL_BUILDER_CUDA_FATBIN;
    let size = &raw const KERNEL_BUILDER_CUDA_FATBIN_END as usize - start as usize;
    std::fs::write(text_of(path), std::slice::from_raw_parts(start, size)).unwrap();
    0
}
"""


def with_cargo(test):
    return pytest.mark.slow(pytest.mark.builds(pytest.mark.usefixtures("cargo")(test)))


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "my $ crate"))


@pytest.fixture
def build(report):
    def run(folder, backend="cpu", *arguments):
        (variant,) = report("build", folder, "--backend", backend, *arguments)["variants"]
        return variant | {"library": Path(variant["path"], f"{variant['id']}.so")}

    return run


def ops_of(variant):
    import tvm_ffi

    return tvm_ffi.load_module(str(variant["library"]))


def scaled(variant):
    ops_of(variant).scale(x := numpy.arange(3, dtype="float32"))
    return x.tolist()


@with_cargo
def test_a_crate_runs_in_both_clients(folder, build, report, tmp_path):
    twin, sources = shutil.copytree(folder, tmp_path / "twin"), snapshot(folder)
    variant = build(folder)
    build(twin)
    assert snapshot(twin / "build") == snapshot(folder / "build")
    assert report("check", folder)["passed"]
    module = rl.get_local_kernel(folder, backend="cpu")
    assert module.scale(numpy.arange(5, dtype="float32")).tolist() == [0, 3, 6, 9, 12]
    with pytest.raises(TypeError, match="expected a tensor"):  # a panic that the crate catches
        module.scale(1)
    assert module.ops.run(str(tmp_path / "written")) == 5
    code = f"""
        import kernels, numpy, pathlib
        module = kernels.get_local_kernel(pathlib.Path({str(folder)!r}), backend="cpu")
        print(module.scale(numpy.ones(1, "float32")))
    """
    assert run_bare(code) == ["[3.]"]
    with variant["library"].open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
    assert exported == {"__tvm_ffi_scale", "__tvm_ffi_run"}
    outputs = (".ridgeline/", "build/")
    assert {p: data for p, data in snapshot(folder).items() if not p.startswith(outputs)} == sources


@with_cargo
def test_whatever_changes_the_code_changes_the_id(folder, build, monkeypatch):
    first = build(folder)
    assert (scaled(first), build(folder)["status"]) == ([0, 3, 6], "unchanged")
    constant = "pub const FACTOR: f32 = if cfg!(other) { 5.0 } else { 4.0 };"
    write(folder, {"factor/src/lib.rs": constant})
    os.utime(folder / "factor/src/lib.rs", (1, 1))  # as when an older copy is restored
    assert scaled(second := build(folder)) == [0, 4, 8]
    monkeypatch.setenv("RUSTFLAGS", "--cfg other")
    assert scaled(third := build(folder)) == [0, 5, 10]
    assert len({variant["id"] for variant in (first, second, third)}) == 3


@with_cargo
def test_a_module_may_have_the_name_of_an_output_folder(folder, build):
    write(folder, {"src/target/mod.rs": "pub const FACTOR: f32 = factor::FACTOR + 1.0;"})
    edit(folder / "src/lib.rs", "factor::FACTOR", "target::FACTOR")
    edit(folder / "src/lib.rs", "const INTEGER", "mod target;\nconst INTEGER")
    edit(folder / "build.toml", '"src/lib.rs"', '"src"')
    assert scaled(build(folder)) == [0, 4, 8]


@with_cargo
@pytest.mark.parametrize("source", ["RUSTFLAGS", "CARGO_ENCODED_RUSTFLAGS", "config"])
def test_the_authors_flags_apply_and_no_path_is_published(folder, build, monkeypatch, source):
    # Cargo names the files of a crate outside the workspace by their whole paths.
    edit(folder / "Cargo.toml", "[workspace]\n", "")
    (crate := folder / "crate").mkdir()
    for name in ("Cargo.toml", "Cargo.lock", "src"):
        (folder / name).rename(crate / name)
    edit(crate / "Cargo.toml", '"factor"', '"../factor"')
    edit(crate / "src/lib.rs", "factor::FACTOR", "factor::get()")
    edit(folder / "build.toml", '= "Cargo.toml"', '= "crate/Cargo.toml"')
    edit(folder / "build.toml", '"Cargo.toml", "Cargo.lock", "src/lib.rs"', '"crate"')
    checked = "assert!(std::hint::black_box(true)); if cfg!(other) { 5.0 } else { 4.0 }"
    write(folder, {"factor/src/lib.rs": f"pub fn get() -> f32 {{ {checked} }}"})
    if source == "config":
        table = "[target.'cfg(unix)']\nrustflags = ['--cfg=other']"
        write(folder, {".cargo/config.toml": table})
    else:
        monkeypatch.setenv(source, "--cfg=other")
    variant = build(folder)
    assert scaled(variant) == [0, 5, 10]
    assert folder.name.encode() not in variant["library"].read_bytes()


@with_cargo
def test_a_crate_beside_cpp(folder, build):
    write(folder, {"seven.cpp": CPP, "factor/for_build_rs.c": "#error only the crate reads this"})
    edit(folder / "build.toml", "[tvm-ffi]", '[tvm-ffi]\nsrc = ["seven.cpp"]')
    edit(folder / "build.toml", '"factor"', '"factor", "factor/for_build_rs.c"')
    variant = build(folder)
    assert (ops_of(variant).seven(), scaled(variant)) == (7, [0, 3, 6])


@with_cargo
@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("src/lib.rs", "factor::FACTOR", "factor::MISSING", "--> src/lib.rs:"),
        ("src/lib.rs", "TVMFFIErrorSet", "Nobody", "undefined reference to `Nobody"),
        ("Cargo.toml", '"0.1.0"', '"0.2.0"', "--locked"),
        ("build.toml", ', "factor"', "", "factor/Cargo.toml"),
        ("build.toml", '"Cargo.lock", ', "", "expected a Cargo.lock"),
        ("build.toml", "src/lib.rs", "src/lip.rs", 'Did you mean "src/lib.rs"'),
        ("build.toml", '= "Cargo.toml"', '= "cargo.toml"', "cargo-manifest: there is no file"),
    ],
)
def test_a_fault_is_named_and_the_last_build_stays(folder, build, ridgeline, file, old, new, cause):
    build(folder)
    before = snapshot(folder / "build")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    assert cause in ridgeline("build", folder, fails=True)
    assert snapshot(folder / "build") == before


@with_cargo
def test_a_crate_of_cutile_serves_any_gpu(nvcc, folder, build, report):
    edit(folder / "build.toml", '"rust-cpu"', '"rust-cutile"\ntileiras-minver = "13.2"')
    variant = build(folder, "cuda")
    assert f"-cu{nvcc.release.major}{nvcc.release.minor}-" in variant["variant"]
    assert (variant["archs"], scaled(variant)) == ([], [0, 3, 6])
    assert report("check", folder)["passed"]


@with_cargo
def test_the_ptx_of_cuda_oxide_becomes_a_fatbin(
    nvcc, folder, build, report, ridgeline, tmp_path, monkeypatch
):
    table = '"rust-cuda-oxide"\ncuda-capabilities = ["8.0+PTX", "9.0a"]'
    edit(folder / "build.toml", '"rust-cpu"', table)
    edit(folder / "src/lib.rs", "const INTEGER", f"{OXIDE_HOST}\nconst INTEGER")
    monkeypatch.delenv("CUDA_OXIDE_BACKEND", raising=False)
    assert "CUDA_OXIDE_BACKEND is not set" in ridgeline("build", folder, fails=True)
    (backend := write(tmp_path, {"back end": OXIDE}) / "back end").chmod(0o755)
    for name in ("CUDA_OXIDE_BACKEND", "RUSTC_WRAPPER"):
        monkeypatch.setenv(name, str(backend))

    def images(variant):
        """The kind (1 is PTX, 2 a cubin), the architecture and the content of each."""
        ops_of(variant).save(str(path := tmp_path / "a saved fatbin"))
        data, found = path.read_bytes(), {}
        magic, _, start, size = struct.unpack_from("<IHHQ", data)
        assert (magic, start + size) == (0xBA55ED50, len(data))
        while start < len(data):
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", data, start)
            found[kind, arch], start = data[start:][: header + size], start + header + size
        return found

    variant = build(folder, "cuda")
    assert variant["archs"] == ["8.0+PTX", "9.0a"]
    assert (found := images(variant)).keys() == {(1, 80), (2, 80), (2, 90)}
    assert b"from_80_on" in found[2, 80] and b"from_80_90_90a_on" in found[2, 90]
    assert b"embedded PTX" not in variant["library"].read_bytes()
    assert report("check", folder)["passed"]
    assert images(build(folder, "cuda", "--arch", "9.0")).keys() == {(2, 90)}
    edit(backend, "from_", "other_")
    assert b"other_80_on" in images(build(folder, "cuda"))[2, 80]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[tvm-ffi]", "[torch]", "Rust needs [tvm-ffi]"),
        ('cargo-manifest = "Cargo.toml"', "", 'Add cargo-manifest = "Cargo.toml"'),
        ('= "Cargo.toml"', '= "../Cargo.toml"', "expected a path inside the project"),
        (
            "[tvm-ffi]",
            '[tvm-ffi]\n[kernel.b]\nlanguage = "rust-cpu"\ncargo-manifest = "Cargo.toml"\nsrc = []',
            "a back end takes one crate",
        ),
    ],
)
def test_mistakes_in_a_rust_table(folder, ridgeline, old, new, cause):
    edit(folder / "build.toml", old, new)
    assert cause in ridgeline("build", folder, fails=True)


def test_a_missing_cargo_is_named(folder, ridgeline, report, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda n, **k: None if n == "cargo" else which(n, **k))
    (finding,) = (each for each in report("doctor")["findings"] if each["name"] == "cargo")
    assert not finding["ok"] and "rustup" in finding["detail"]
    assert "cpu cannot be built: no cargo" in ridgeline("build", folder, fails=True)
