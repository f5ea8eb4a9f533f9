"""`ridgeline info`, `variants`, `cache ls` and `bench` on packages."""

import argparse
import json
import re
import sys

import pytest
import typer

import ridgeline as rl
from ridgeline import cli
from ridgeline.bench import package as package_bench
from tests.support.loopback_hub import ANYWHERE, build, depending_on, package, variant, write

pytestmark = pytest.mark.usefixtures("hub")

FACTS = {
    "upstream": "https://example.com/upstream.git",
    "source": "https://example.com/source.git",
    "license": "Apache-2.0 \x1b[2J",
    "version": 2,
    "python_depends": ["einops"],
    "kernel_depends": [{"repo-id": "acme/base", "revision": "main"}],
    "provenance": {
        "kernel-builder": {"version": "0.9"},
        "kernel": {"commit": "a" * 40, "dirty": True},
    },
}


def test_info_on_a_repository_and_a_path(hub, ridgeline, tmp_path):
    files = build(
        {name: variant("raise SystemExit", **FACTS) for name in ("torch-tpu", "sdk-neuron")}
    )
    hub.publish("upstart/k", package())
    commit = hub.publish("upstart/k", files, "v2")
    report = json.loads(ridgeline("info", "upstart/k", "--json"))
    assert (
        report
        | {
            **{
                key: FACTS[key]
                for key in ("upstream", "source", "license", "version", "python_depends")
            },
            "format": 1,
            "name": "my-kernel",
            "commit": commit,
            "kernel_depends": ["acme/base@main"],
            "backends": ["neuron", "tpu"],
            "fits": False,
        }
        == report
    )
    text = ridgeline("info", write(tmp_path / "my kernel", files))
    assert f"built from           {'a' * 40} (dirty)" in text
    assert r"Apache-2.0 \x1b[2J" in text
    for older in (
        ["upstart/k@v1"],
        ["upstart/k", "--version", "1"],
        ["upstart/k", "--revision", "v1"],
    ):
        assert "version              1\n" in ridgeline("info", *older)


def test_the_tree_of_dependencies(hub, ridgeline, tmp_path):
    hub.publish("upstart/base", build({"torch-tpu": variant(python_depends=["einops"])}))
    for side in ("left", "right"):
        hub.publish(f"acme/{side}", depending_on("upstart/base", code="raise SystemExit"))
    hub.publish("acme/k", files := depending_on("acme/left", "acme/right"))
    for subject in ("acme/k@v1", write(tmp_path / "k", files)):
        assert ridgeline("info", subject, "--dep-tree").splitlines()[-5:] == [
            str(subject),
            "|-- acme/left@v1",
            "|   `-- upstart/base@v1 (Python: einops)",
            "`-- acme/right@v1",
            "    `-- upstart/base@v1 (Python: einops)",
        ]
    tree = json.loads(ridgeline("info", "acme/k", "--dep-tree", "--json"))["dependency_tree"]
    assert tree == {"acme/left": {"upstart/base": {}}, "acme/right": {"upstart/base": {}}}
    assert not any("__init__" in request for request in hub.requests)
    hub.publish("upstart/base", depending_on("acme/left"))
    assert "form a cycle" in ridgeline("info", "acme/k", "--dep-tree", fails=True)


def test_a_vast_tree_is_refused(hub, ridgeline, monkeypatch):
    monkeypatch.setattr("ridgeline.hub.survey._MOST_NODES", 6)
    for level in range(3):
        for side in "ab":
            below = [f"acme/{other}{level - 1}" for other in "ab" if level]
            hub.publish(f"acme/{side}{level}", depending_on(*below))
    assert "over 6 entries" in ridgeline("info", "acme/a2", "--dep-tree", fails=True)


def holds(ours, theirs):
    if isinstance(theirs, dict):
        return all(key in ours and holds(ours[key], value) for key, value in theirs.items())
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(holds, ours, theirs))
    return ours == theirs


@pytest.mark.parametrize(
    "command",
    [
        "info acme/k",
        "info acme/k --revision v1",
        "variants acme/k --only-compatible",
        "variants acme/k --all-versions --only-compatible",
        "cache ls --no-truncate --show-warnings",
    ],
)
def test_json_reports_hold_those_of_kernels(hub, ridgeline, monkeypatch, capsys, command):
    def without_what_moves(text):  # reading a file may change its time of access
        text = re.sub(r'(?<="last_accessed": )[\d.]+', "0", text)
        return json.loads(text.replace("refs/heads/", ""))

    kernels_cli = pytest.importorskip("kernels._internals.cli")
    for version in (1, 2):
        variants = {name: variant(version=version) for name in (ANYWHERE, "torch-tpu")}
        hub.publish("acme/k", build(variants), f"v{version}")
        rl.install_kernel("acme/k", version=version)
    ours = without_what_moves(ridgeline(*command.split(), "--json"))
    monkeypatch.setattr(sys, "argv", ["kernels", *command.split(), "--json"])
    kernels_cli.main()
    theirs = without_what_moves(capsys.readouterr().out)
    assert "acme/k" in str(theirs)
    assert holds(ours, theirs), (ours, theirs)


def test_cache_ls_can_name_what_is_damaged(hub, cache, capsys):
    write(cache, {"kernels--acme--k/refs/v1": "a" * 40})
    for options in ([], ["--show-warnings"]):
        cli.app(["cache", "ls", *options], standalone_mode=False)
        assert ("kernels--acme--k" in capsys.readouterr().err) == bool(options)


def test_cache_ls_names_the_variants_that_are_whole(hub, ridgeline, project, tmp_path):
    def listed(*options):
        found = json.loads(ridgeline("cache", "ls", "--json", *options))["packages"]
        return {each["commit"]: (each["versions"], each["variants"]) for each in found}

    assert listed() == {}
    old = hub.publish("acme/k", package())
    new = hub.publish("acme/k", build({ANYWHERE: variant("#" * 9000), "sdk": variant()}))
    model = hub.publish("acme/old", package(), repo_type="model")
    rl.install_kernel("acme/k", revision=old)
    rl.install_kernel("acme/old", version=1, repo_type="model")
    ridgeline("variants", "acme/k", "--version", "latest")
    assert listed() == {old: ([], [ANYWHERE]), new: ([1], []), model: ([1], [ANYWHERE])}
    ridgeline("lock", locked := project({"acme/k": 1}))
    ridgeline("download", locked, "--all-variants", "--to", tmp_path / "mirror")
    assert listed("--cache-dir", tmp_path / "mirror") == {new: ([1], ["sdk", ANYWHERE])}
    row = ridgeline("cache", "ls", "--cache-dir", tmp_path / "mirror").splitlines()[-2].split()
    assert row[:4] == ["acme/k", "v1", new[:10], "sdk"] and 9000 < int(row[4]) < 10000


def test_variants_lists_the_builds_of_each_version(hub, ridgeline, tmp_path):
    files = build({name: variant() for name in ("sdk", ANYWHERE, "torch-tpu", "notes")})
    hub.publish("acme/k", build({"torch-tpu": variant()}))
    hub.publish("acme/k", files, "v2")
    for subject in ("acme/k", write(tmp_path / "k", files)):
        lines = [" ".join(line.split()) for line in ridgeline("variants", subject).splitlines()]
        assert lines[3:5] == [f"{ANYWHERE} fits, and is preferred", "sdk fits"]
        assert lines[5].startswith("torch-tpu it is for tpu")
        assert lines[6:] == ["notes its name is not that of a variant"]
    report = json.loads(
        ridgeline("variants", "acme/k", "--all-versions", "--only-compatible", "--json")
    )
    counts = {package["package"]: len(package["variants"]) for package in report["packages"]}
    assert (report["format"], counts) == (1, {"acme/k@v1": 0, "acme/k@v2": 2})
    assert ridgeline("versions", "acme/k") == ridgeline("variants", "acme/k", "--all-versions")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["info", "acme/typo"], "no kernel repository acme/typo"),
        (["info", "acme/model"], "--repo-type model"),
        (["info", "./nowhere"], "there is no folder"),
        (["info", "."], "is not a kernel package"),
        (["info", ".", "--version", "1"], "apply to owner/name"),
        (["variants", "acme/k@v1", "--version", "1"], "got both"),
        (["variants", "acme/k@v1", "--all-versions"], "--all-versions takes"),
        (["cache", "ls", "--cache-dir", "nowhere"], "expected a folder"),
        (["benchmark", "acme/k", "--rasterized"], "only with --visual"),
        (["benchmark", "acme/k", "--output", "no/where.json"], "in a folder that exists"),
        (["bench", "acme/k", "--plot", "chart.txt"], "--plot: expected a name"),
        (["lock", "nowhere"], "expected the folder of a pyproject.toml"),
        (["lock"], "there is no file"),
        (["bench", "acme/k"], "has no folder benchmarks"),
        (["bench", "upstart/k"], "--trust upstart/k"),
        (["bench", "acme/broken"], "does not import: ZeroDivisionError"),
        (["bench", "acme/k", "--no-backward"], "--backward/--no-backward applies only to ops"),
        (["bench", "acme/k", "swiglu"], "one package or some ops"),
        (["bench", "swiglu", "--version", "1"], "--version applies only to a package"),
    ],
)
def test_one_message_for_bad_input(hub, ridgeline, monkeypatch, tmp_path, arguments, message):
    for repo_id in ("acme/k", "upstart/k"):
        hub.publish(repo_id, package())
    hub.publish("acme/model", package(), repo_type="model")
    hub.publish("acme/broken", package("1 / 0") | {"benchmarks/benchmark.py": ""})
    monkeypatch.chdir(tmp_path)
    assert message in ridgeline(*arguments, fails=True)


KERNEL = """
import torch
from torch.nn import functional as F

def softmax(x): return x.double().softmax(-1).to(x.dtype)
def gated(activation):
    return lambda out, x: out.copy_(activation(x.float().chunk(2, -1)[0]) * x.chunk(2, -1)[1])
silu_and_mul, gelu_and_mul = gated(F.silu), gated(F.gelu)

def dropout_add_ln_fwd(*, input, gamma, epsilon, is_rms_norm, **unused):
    norm = F.rms_norm if is_rms_norm else F.layer_norm
    return [norm(input.float(), gamma.shape, gamma.float(), eps=epsilon).half(), None]

def flash_attn_func(q, k, v, causal):
    heads = (x.transpose(-3, -2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(-3, -2), None

def flash_attn_varlen_func(q, k, v, starts, *rest):
    parts = (x.split(starts.diff().tolist()) for x in (q, k, v))
    return torch.cat([flash_attn_func(*part, False)[0] for part in zip(*parts)])
"""
SCRIPT = """
import torch
from kernels.benchmark import Benchmark

print("chatter")

class Softmax(Benchmark):
    seed = 1

    def setup(self):
        self.x = torch.randn(8, 1000, device=self.device).bfloat16()
        self.out = torch.empty_like(self.x)

    def benchmark_base(self):
        {}

    def verify_base(self):
        return self.x.softmax(-1)

    def setup_in_place(self):
        self.out = torch.full((4,), 3.0, device=self.device)

    def benchmark_in_place(self):
        self.out.neg_()

    def verify_in_place(self):
        return torch.full((4,), -3.0, device=self.device)

    def benchmark_unverified(self):
        self.kernel.softmax(self.x)
"""
RIGHT = "self.out = self.kernel.softmax(self.x)"


@pytest.fixture(autouse=True)
def _few_instances(monkeypatch):
    monkeypatch.setattr(package_bench, "_MOST_INSTANCES", 2)


def with_script(script):
    return package(KERNEL) | {"benchmarks/benchmark.py": script}


def test_bench_runs_a_script_written_for_kernels(hub, ridgeline, device, tmp_path):
    files = with_script(SCRIPT.format(RIGHT).replace("\n", "\r\n"))
    commit = hub.publish("acme/k", files)
    peer = sys.modules.get("kernels")
    report = json.loads(ridgeline("bench", "acme/k", "--device", device, "--rounds", 2, "--json"))
    assert (report["format"], report["commit"], sys.modules.get("kernels")) == (1, commit, peer)
    assert [(w["name"], w["status"], "reference_us" in w) for w in report["workloads"]] == [
        ("Softmax.base", "verified", True),
        ("Softmax.in_place", "verified", True),
        ("Softmax.unverified", "not verified", False),
    ]
    assert all(0 < w["us"]["low"] <= w["us"]["high"] for w in report["workloads"])
    folder = write(tmp_path / "my kernel", files)
    for path in (folder, folder / "build" / ANYWHERE):
        assert "Softmax.base" in ridgeline("bench", path, "--device", device, "--rounds", 1)


def test_a_chart_has_each_time_and_marks_what_is_wrong(ridgeline, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    folder = write(tmp_path / "$k^$", with_script(SCRIPT.format("self.out.zero_()")))
    monkeypatch.chdir(tmp_path)
    options = ("--iterations", 3, "--output", "report.json", "--visual", "k", "--rasterized")
    assert "were not timed" in ridgeline("benchmark", folder, *options, fails=True)
    charts = {path.name: path.read_bytes() for path in (tmp_path / "media").iterdir()}
    assert set(charts) == {"k_light.svg", "k_dark.svg", "k_light.png", "k_dark.png"}
    assert charts["k_dark.png"].startswith(b"\x89PNG") and len(set(charts.values())) == 4
    text = charts["k_light.svg"].decode()
    _, timed, _ = json.loads((tmp_path / "report.json").read_text())["workloads"]
    ours, theirs = timed["us"]["median"], timed["reference_us"]["median"]
    for words in (f"{ours:.1f} µs", f"{theirs / ours:.2f}x", "wrong", "not verified"):
        assert f"<!-- {words} -->" in text
    ridgeline("bench", folder, "--rounds", 1, "--no-check", "--plot", "chart.svg")
    assert "Softmax.base" in (tmp_path / "chart.svg").read_text()


def test_warmup_adds_calls(ridgeline, tmp_path, monkeypatch):
    script = """
import kernels, pathlib
class Counting(kernels.Benchmark):
    def benchmark_it(self):
        with open("calls", "a") as file:
            file.write("x")
"""
    monkeypatch.chdir(write(tmp_path, with_script(script)))
    monkeypatch.setattr(package_bench, "_clocks", lambda *_: ("none", {}))
    counts = []
    for warmup in (0, 7):
        (tmp_path / "calls").write_text("")
        ridgeline("benchmark", ".", "--warmup", warmup)
        counts.append(len((tmp_path / "calls").read_text()))
    assert counts[1] == counts[0] + 7


def test_every_command_and_option_of_kernels_is_offered(monkeypatch):
    theirs = pytest.importorskip("kernels._internals.cli")

    def lacking(parser, command):
        ours = {name for option in command.params for name in option.opts}
        for action in parser._actions[1:]:
            yield from set(action.option_strings) - ours
            for name, inner in action.choices.items() if action.choices else ():
                yield from lacking(inner, command.commands[name])

    found = []

    def compare(parser):
        found.append(set(lacking(parser, typer.main.get_command(cli.app))))
        return argparse.Namespace(func=lambda _: None)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", compare)
    theirs.main()
    assert found == [set()]


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("self.out.zero_()", "elements are wrong; at [0, 0]"),  # within 0.01 of the reference
        (f"{RIGHT}; self.out[3, 5] = 0", "1 of 8000 elements are wrong"),
        ("self.out[1:] = self.kernel.softmax(self.x[1:])", "got nan"),
        (f"{RIGHT}[0]", "expected shape [8, 1000]"),
        ("self.out = None", "self.out holds 0 tensor(s)"),
        ("self.kernel.sofmax()", "AttributeError"),
    ],
)
def test_bench_times_no_wrong_result(ridgeline, tmp_path, workload, message):
    folder = write(tmp_path, with_script(SCRIPT.format(workload)))
    error = ridgeline("bench", folder, "--rounds", 1, fails=True)
    assert "1 workload(s) were not timed:\n  Softmax.base: " in error
    assert message in error
    if "zero_" in workload:
        report = json.loads(ridgeline("bench", folder, "--rounds", 1, "--no-check", "--json"))
        assert {w["status"] for w in report["workloads"]} == {"not verified"}


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "SiluAndMul",
        "GeluAndMul",
        "RMSNorm",
        "LayerNorm",
        "FlashAttentionCausal",
        "FlashAttentionVarlen",
    ],
)
def test_ready_made_benchmarks(ridgeline, tmp_path, device, name):
    script = f"from kernels.benchmarks import {name}Benchmark as Base\nclass Ours(Base): pass"
    options = ("--rounds", 1, "--device", device)
    report = json.loads(
        ridgeline("bench", write(tmp_path / "a", with_script(script)), *options, "--json")
    )
    assert [workload["status"] for workload in report["workloads"]] == ["verified"] * 3
    mistakes = KERNEL.replace("F.silu), gated(F.gelu", "F.gelu), gated(F.silu")
    mistakes = mistakes.replace("eps=epsilon", "eps=1e-6").replace("is_causal=causal", "scale=0.2")
    wrong = write(tmp_path / "b", package(mistakes) | {"benchmarks/benchmark_x.py": script})
    assert "3 workload(s) were not timed" in ridgeline("bench", wrong, *options, fails=True)


@pytest.mark.parametrize(
    ("script", "message"), [("import nothing", "does not run"), ("", "has a Benchmark with")]
)
def test_a_script_with_no_workloads(ridgeline, tmp_path, script, message):
    assert message in ridgeline("bench", write(tmp_path, with_script(script)), fails=True)
