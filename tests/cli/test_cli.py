import json
import re
import tomllib
from functools import partial

import pytest
import torch

import ridgeline as rl
from ridgeline.bench import suites
from ridgeline.cli import bench_report, doctor
from tests.support.kernels import scale_kernel
from tests.support.ops import OPS
from tests.support.processes import ROOT, run_python


def test_import_and_help_load_nothing_heavy():
    code = """
        import sys, ridgeline, ridgeline.cli
        ridgeline.Kernel, ridgeline.spec, ridgeline.rms_norm
        try:
            ridgeline.cli.app(["--help"])
        except SystemExit:
            print({"torch", "numpy", "tvm_ffi", "cuda"} & set(sys.modules))
    """
    output = run_python(code)
    assert "speedup" in output
    assert output.endswith("set()\n")


def test_the_version_is_printed(ridgeline):
    assert ridgeline("--version") == f"{rl.__version__}\n"


def test_doctor_says_what_is_ready_and_what_to_install(ridgeline, monkeypatch):
    ready = json.loads(ridgeline("doctor", "--json"))["ready"]
    assert ready["cpu"]
    assert ready["cuda"] or not torch.cuda.is_available()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "apt install gcc" in ridgeline("doctor", fails=True)


def test_doctor_asks_for_the_releases_that_the_extras_do():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    others = {x for x in doctor.OPTIONAL_PACKAGES if not x.startswith("transformers")}
    assert others < {*extras["models"], *extras["jax"]}


@pytest.mark.parametrize(
    ("name", "version", "ok", "detail"),
    [
        ("transformers", "5.17.0.dev0", True, "5.17.0.dev0"),
        ("transformers", "4.57.0", False, "pip install 'transformers>=5'"),
        ("torch", "2.8.0+cu128", False, "2.8.0+cu128 is installed"),
        ("torch", "2.13.0+cpu", True, "cannot use a GPU"),
    ],
)
def test_doctor_judges_a_release(ridgeline, monkeypatch, tmp_path, name, version, ok, detail):
    (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    (found,) = (
        f for f in json.loads(ridgeline("doctor", "--json"))["findings"] if f["name"] == name
    )
    assert found["ok"] == ok
    assert detail in found["detail"]


def test_a_command_names_the_extra_that_it_lacks():
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "elftools", "tomlkit", "jinja2"]))
        from ridgeline.cli import main
        for command in "speedup .", "bench", "check", "publish":
            sys.argv[1:] = command.split()
            try:
                main()
            except SystemExit as ended:
                print(ended.code)
    """
    assert re.findall(r"the extra \[(\w+)]\n", run_python(code)) == ["models"] * 2 + ["builder"] * 2


def test_help_cuts_no_summary_short(ridgeline, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "..." not in ridgeline("--help").partition("Commands:")[2]


def test_cache_lists_shows_and_clears(ridgeline, monkeypatch, tmp_path):
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path))
    assert "0 entries" in ridgeline("cache")
    registers = scale_kernel().compile("sm_80")["registers"]
    (entry,) = json.loads(ridgeline("cache", "list", "--json"))["entries"]
    assert entry["key"][:12] in ridgeline("cache", "list")
    shown = ridgeline("cache", "show", entry["key"][:8])
    for fact in (f"registers     {registers}", "spill bytes   0", "y[i] = a * x[i];"):
        assert fact in shown
    assert "matches 0 entries" in ridgeline("cache", "show", "nothing", fails=True)
    assert "after `list`" in ridgeline("cache", "--json", "list", fails=True)
    (tmp_path / "v1" / "thesis.zip").touch()
    assert "removed 1 " in ridgeline("cache", "clear")
    assert [path.name for path in (tmp_path / "v1").iterdir()] == ["thesis.zip"]


def test_bench_times_gemms_and_refuses_bad_options(ridgeline, device, tmp_path):
    options = ("bench", "GEMM", "--shape", "24x40x64", "--device", device, "--rounds", "2")
    report = json.loads(ridgeline(*options, "--json", "--plot", tmp_path / "gemm.png"))
    assert [case["layout"] for case in report["cases"]] == ["nt", "nn", "tn"]
    for case in report["cases"]:
        assert [result["status"] for result in case["contenders"].values()] == ["ok", "ok"]
        assert case["bytes"] == 2 * (24 * 64 + 40 * 64 + 24 * 40)
    swept = ridgeline(*options, "--no-backward", "--sweep", fails=device == "cpu")
    assert ("rl.GemmConfig(tile_m=" if device == "cuda" else "expected a GPU") in swept
    for arguments, message in (
        (("gemm", "--shape", "8x8"), "MxNxK"),
        (("gemm", "--sweep"), "expected a --shape"),
        (("gemm", "softmax"), "gemm or some row ops"),
        (("softmax", "--sweep"), "only to gemm"),
    ):
        assert message in ridgeline("bench", *arguments, fails=True)


@pytest.mark.parametrize(("suite", "count"), [("gemm_types", 6), ("grouped_gemm", 4)])
def test_bench_times_other_types_and_grouped_gemms(ridgeline, device, suite, count):
    options = ("--shape", "96x48x64", "--device", device, "--rounds", "2", "--json")
    cases = json.loads(ridgeline("bench", suite, *options))["cases"]
    assert [case["contenders"]["ridgeline"]["status"] for case in cases] == ["ok"] * count


def test_bench_times_convolutions(ridgeline, device):
    shapes = ("--shape", "2x64x9x32x3x2", "--shape", "2x64x8x32x2x2")
    options = ("bench", "conv", "--device", device, "--rounds", "2")
    report = json.loads(ridgeline(*options, *shapes, "--json"))
    assert report["format"] == 1 and not torch.backends.cudnn.benchmark
    assert list(report["speed_ups"]) == ["forward", "dgrad", "wgrad", "bias_residual_relu"]
    first = report["cases"][0]
    assert first["shape"] == [2, 64, 9, 32, 3, 2]
    assert first["bytes"] == 2 * (2 * 64 * 9 * 9 + 32 * 64 * 3 * 3 + 2 * 32 * 5 * 5)
    ours = first["contenders"]["ridgeline"]
    assert ours["tflops"] * ours["us"]["median"] == pytest.approx(2 * 50 * 32 * 576 / 1e6)
    for op, found in report["speed_ups"].items():
        pairs = (case["contenders"].values() for case in report["cases"] if case["op"] == op)
        a, b = (eager["us"]["median"] / ours["us"]["median"] for ours, eager in pairs)
        expected = {"cases": 2, "geometric_mean": (a * b) ** 0.5, "worst": min(a, b)}
        assert found == pytest.approx(expected)
    assert "BATCHxCHANNELSxSIDE" in ridgeline(*options, "--shape", "8x8x8", fails=True)
    # Few channels, which leave a GPU only a handful of configs to compile.
    small = ("--shape", "2x8x9x8x3x1", "--no-backward", "--sweep")
    swept = ridgeline(*options, *small, fails=device == "cpu")
    assert ("rl.GemmConfig(" if device == "cuda" else "expected a GPU") in swept


def test_bench_times_a_convolution_in_groups(ridgeline, device):
    options = ("bench", "conv", "--device", device, "--rounds", "1", "--shape")
    first = json.loads(ridgeline(*options, "2x32x9x32x3x1x4", "--json"))["cases"][0]
    assert first["shape"] == [2, 32, 9, 32, 3, 1, 4]
    assert first["bytes"] == 2 * (2 * 2 * 32 * 9 * 9 + 32 * 8 * 3 * 3)
    assert "divide the channels" in ridgeline(*options, "2x32x9x32x3x1x5", fails=True)


@pytest.mark.parametrize("op", ["conv2d", "conv2d_dgrad", "conv2d_wgrad"])
def test_bench_conv_times_no_wrong_result(ridgeline, monkeypatch, op):
    options = ("bench", "conv", "--device", "cpu", "--rounds", "1")
    assert "geometric mean" in ridgeline(*options)
    monkeypatch.setattr(rl.ops, op, partial(getattr(rl.ops, op), flip=True))
    assert "elements are wrong" in ridgeline(*options, fails=True)
    assert not torch.backends.cudnn.benchmark


@pytest.mark.long
def test_bench_times_row_ops_beside_their_limit(ridgeline, device, tmp_path):
    options = ("--shape", "8X64", "--device", device, "--peers", "eager", "--rounds", "2")
    report = json.loads(ridgeline("bench", *options, "--json", "--plot", tmp_path / "a plot.PNG"))
    assert (tmp_path / "a plot.PNG").read_bytes().startswith(b"\x89PNG")
    assert report["format"] == 1
    moved = {(case["op"], case["backward"]): case["bytes"] / 1024 for case in report["cases"]}
    assert {op for op, _ in moved} == {*OPS, "topk"}
    for op, kilobytes in (("rms_norm", (2, 5)), ("cross_entropy", (1, 3)), ("swiglu", (3, 8))):
        assert (moved[op, False], moved[op, True]) == kilobytes
    for case in report["cases"]:
        assert list(case["contenders"]) == ["ridgeline", "eager"]
        for result in case["contenders"].values():
            assert result["share"] == pytest.approx(case["limit_us"] / result["us"]["median"])
    assert "rms_norm + backward" in ridgeline("bench", "RMS_norm", *options)


def test_bench_times_no_wrong_result(ridgeline, monkeypatch):
    arguments = ("bench", "swiglu", "--shape", "4x8", "--no-backward", "--peers", "eager")
    functions = suites.SUITES["swiglu"].functions
    monkeypatch.setitem(functions, "eager", lambda gate, up: gate * up)
    (case,) = json.loads(ridgeline(*arguments, "--json"))["cases"]
    assert case["contenders"]["eager"].keys() == {"status", "error"}
    assert "\neager, swiglu 4 x 8: " in ridgeline(*arguments)
    monkeypatch.setitem(functions, "ridgeline", functions["eager"])
    assert "elements are wrong" in ridgeline(*arguments, fails=True)


def test_bench_prints_the_host_times_and_the_sweep_of_a_gpu(capsys):
    def timed(us, **more):
        return {"status": "ok", "us": {"median": us}, "tflops": 1, "share": 4 / us, **more}

    ours = timed(5, host_us={"median": 9})
    case = {"shape": [8, 16], "limit_us": 4, "contenders": {"ridgeline": ours, "eager": timed(10)}}
    report = {"kind": "bench", "dtype": "bfloat16", "machine": {"name": "G", "device": "cuda"}}
    bench_report.print_row_ops(report | {"cases": [case | {"op": "softmax", "backward": True}]})
    case["contenders"] |= {"GemmConfig(slow)": timed(7), "GemmConfig(fast)": timed(6)}
    bench_report.print_products(report | {"cases": [case | {"op": "gemm", "layout": "nt"}]})
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [line for line in lines if line.startswith(("softmax", "gemm", "rl."))] == [
        "softmax + backward 8 x 16 4.0 5.0 (0.80) 10.0 (0.40)",
        "softmax + backward 8 x 16 9.0 -",
        "gemm nt 8 x 16 4.0 1 5.0 10.0 (2.000x)",
        "gemm nt 8 x 16 9.0 -",
        "rl.GemmConfig(fast) 6.0",
        "rl.GemmConfig(slow) 7.0",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "gemv"], "expected one of rms_norm"),
        (["bench", "--shape", "4096"], "expected ROWSxWIDTH"),
        (["bench", "--shape", "4x7"], "expects an even width"),
        (["bench", "--dtype", "int8"], "--dtype: expected"),
        (["bench", "--device", "tpu"], "--device: expected"),
        (["bench", "--peers", "triton"], "--peers: expected"),
        (["bench", "--plot", "no/folder/plot.png"], "a folder that exists"),
        (["bench", "--plot", "plot.docx"], "expected a name in .png"),
        (["bench", "--plot", "plot.pgf"], "expected a name in .png"),
        (["speedup", "./missing"], "neither a model folder nor a Hub id"),
        (["speedup", "/"], "holds no config.json"),
    ],
)
def test_bad_arguments_get_one_line(ridgeline, arguments, message):
    assert message in ridgeline(*arguments, fails=True)
