"""The whole jobs of benchmarks/jobs.py, at their tiny size."""

import json
import sys
from dataclasses import replace
from unittest.mock import patch

import jobs
import jobs_plot
import pytest
import torch
import training
from job_catalog import JOBS
from job_kinds import OURS, STOCK
from job_worker import Worker
from remote import Remote, RemoteError
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:kernelize swapped nothing")

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _own_environment():
    with patch.dict("os.environ"):  # Trainer sets variables for Accelerate
        yield


def started(job, contender, device="cpu"):
    worker = Worker(job.tiny(), contender, device)
    return worker, worker.start()


def faults_of(actual, expected):
    return [fault.partition(":")[0] for fault in jobs.faults(jobs.distances(actual, expected))]


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:precision='float8' changes no layer")  # at a tiny size
@pytest.mark.parametrize("name", JOBS)
def test_each_job_runs_and_ridgeline_agrees_with_stock(name, device):
    job = JOBS[name]
    _, stock = started(job, job.contenders[0], device)
    worker, ours = started(job, OURS, device)
    assert faults_of(ours["results"], stock["results"]) == []
    assert all(weight.grad is None for weight in worker.model.parameters())


@pytest.mark.long
@pytest.mark.parametrize("model", ["smollm3", "olmo3", "glm4", "bert", "vit"])
def test_a_job_takes_any_model_type(model):
    job = replace(JOBS["step"], source=model)
    worker, ours = started(job, OURS)
    assert worker.model.config.model_type == model
    assert worker.model.num_parameters() < 300_000
    assert faults_of(ours["results"], started(job, STOCK)[1]["results"]) == []


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("step", 1.236),
        ("decode8b", 8.030),
        ("step8b", 2.796),
        ("small", 0.596),
        ("gemma", 1.000),
        ("moe", 3.115),
        ("gptoss", 2.805),
    ],
)
def test_the_models_have_their_published_sizes(name, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(JOBS[name].config())
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=1e-3)


def test_padded_and_packed_rows_have_their_stated_lengths():
    model, _ = JOBS["step"].tiny().load(CPU)
    padded, packed = (JOBS[name].inputs(model, CPU) for name in ("padded", "packed"))
    assert padded["attention_mask"].sum(1).tolist() == [512, 1024, 1536, 2048]
    assert torch.equal(padded["labels"] != -100, padded["attention_mask"].bool())
    assert (packed["position_ids"][0] == 0).nonzero()[:, 0].tolist() == [*range(0, 8192, 1023)]
    assert torch.equal(packed["labels"] == -100, packed["position_ids"] == 0)


@pytest.mark.parametrize(("name", "trained"), [("amp", "weight"), ("lora1b", "lora_")])
def test_the_optimizer_changes_the_trained_weights_alone(name, trained):
    job = JOBS[name].tiny()
    model, inputs = job.load(CPU)
    before = {path: weight.clone() for path, weight in model.named_parameters()}
    job.step(model, inputs)()
    changed = {path for path, weight in model.named_parameters() if not weight.equal(before[path])}
    assert changed == {path for path in before if trained in path}


def test_wrong_gradients_are_found():
    job = JOBS["step"].tiny()
    model, inputs = job.load(CPU)
    expected = job.results(model, inputs)
    hook = model.model.norm.register_full_backward_hook(lambda _, dx, __: (-dx[0],))
    assert faults_of(job.results(model, inputs), expected) == ["gradients"]
    hook.remove()
    model.model.norm.weight.data[0] = torch.nan
    assert faults_of(job.results(model, inputs), expected) == [*expected]


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:, :-1], lambda text: torch.cat([text[:, :-1], text[:, :1]], 1)]
)
def test_a_decoder_that_stops_early_or_chooses_one_wrong_token_is_found(spoil):
    job = JOBS["decode1b32"].tiny()
    model, inputs = job.load(CPU)
    expected, generate = job.results(model, inputs), model.generate
    model.generate = lambda *args, **options: spoil(generate(*args, **options))
    assert faults_of(job.results(model, inputs), expected) == ["worst_choice"]


class InThisProcess:
    """Stands for `Remote`, which would import PyTorch anew for each contender."""

    def __init__(self, *_):
        self.close = lambda: None

    def call(self, method, **arguments):
        try:
            if method != "create":
                return getattr(self.worker, method)(**arguments)
            self.worker = Worker(**arguments)
        except Exception as error:
            raise RemoteError(f"{type(error).__name__}: {error}") from error


@pytest.fixture
def report_of(monkeypatch, tmp_path):
    """Runs the command on the tiny `step`. Gives its status, and the contenders' entries."""

    def run(*contenders, remote=InThisProcess):
        monkeypatch.setattr(jobs, "Remote", remote)
        monkeypatch.setattr(jobs, "CACHES", ())  # the tests' own cache has the kernels
        usual = ["step", "--tiny", "--device=cpu", "--rounds=2", "--calls=2"]
        status = jobs.main([*usual, f"--json={tmp_path / 'r.json'}", "--contenders", *contenders])
        report = json.loads((tmp_path / "r.json").read_text())
        assert (report["format"], report["kind"]) == (1, "jobs")
        return status, report["jobs"]["step"]["contenders"]

    return run


@pytest.mark.long
def test_the_command_times_each_contender_in_a_process_of_its_own(report_of, capsys):
    status, contenders = report_of(OURS, remote=Remote)
    assert (status, list(contenders)) == (0, [STOCK, OURS])
    ours = contenders[OURS]
    assert (len(ours["samples_ms"]), ours["took_turns_with"]) == (4, [STOCK])
    assert min(ours["ms"]["median"], ours["peak_gib"], ours["swapped"], ours["apply_s"]) > 0
    assert f"{ours['ms']['median']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(("culprit", "status"), [("torch.compile", 0), (OURS, 1)])
def test_a_wrong_contender_is_not_timed(report_of, monkeypatch, culprit, status):
    spoil = lambda model: model.model.norm.weight.data.neg_()  # noqa: E731
    monkeypatch.setitem(sys.modules["job_kinds"].CONTENDERS, culprit, spoil)
    found, contenders = report_of(culprit, "Liger")
    assert found == status
    statuses = {name: (entry["status"], "ms" in entry) for name, entry in contenders.items()}
    assert statuses == {STOCK: ("ok", True), culprit: ("wrong", False), "Liger": ("not run", False)}


def test_nothing_is_timed_if_stock_fails(report_of, monkeypatch):
    monkeypatch.setitem(sys.modules["job_kinds"].CONTENDERS, STOCK, lambda _: 1 / 0)
    status, contenders = report_of(OURS)
    assert (status, [entry["status"] for entry in contenders.values()]) == (1, ["fails", "not run"])


@pytest.mark.parametrize(("free", "company"), [(70, [STOCK]), (60, [])])
def test_contenders_take_turns_only_if_they_fit_together(report_of, monkeypatch, free, company):
    monkeypatch.setattr(Worker, "memory", lambda _: (16, 42, free))
    status, contenders = report_of(OURS)
    assert (status, contenders[OURS]["took_turns_with"]) == (0, company)
    assert "ms" in contenders[STOCK]


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [("import time; time.sleep(60)", 0.1, "took more than 0.1 s"), ("exit(3)", 60, "status 3")],
)
def test_a_process_that_hangs_or_dies_is_reported(tmp_path, code, timeout, message):
    (tmp_path / "script.py").write_text(code)
    with pytest.raises(RemoteError, match=message):
        Remote(tmp_path / "script.py", {}, timeout).call("create")


@pytest.mark.long
def test_the_readmes_comparison_writes_its_report_and_chart(monkeypatch, tmp_path):
    JOBS["step"].tiny().config().save_pretrained(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "Remote", InThisProcess)
    sizes = "--batch 2 --tokens 32 --rounds 1 --steps 1 --decode-rounds 1 --new-tokens 2"
    command = f"training.py --models tiny --contenders Ridgeline --device cpu {sizes}"
    monkeypatch.setattr(sys, "argv", f"{command} --json r.json --plot r.png".split())
    assert not training.main()
    report = json.loads((tmp_path / "r.json").read_text())
    ours = report["models"]["tiny"][OURS]
    assert min(ours[name] for name in ("step_ms", "peak_gib", "first_step_s", "decode_ms")) > 0
    assert report["warm_cache"][OURS]["first_step_s"] > 0
    assert report["trainer"][OURS]["float32_weights_peak_gib"] > 0
    assert (tmp_path / "r.png").stat().st_size


def test_a_varied_job_has_another_length_on_each_call():
    job, lengths = JOBS["small-varied"].tiny(), []
    model, inputs = job.load(CPU)
    model.lm_head.register_forward_hook(lambda _, __, y: lengths.append(y.shape[1]))
    step = job.step(model, inputs)
    for _ in range(3):
        step()
    assert lengths == [32, 31, 30]


def with_times(**measured):
    def entry(ms):
        return {"status": "ok", "ms": {"median": ms}} if ms else {"status": "wrong"}

    found = {job: {name: entry(ms) for name, ms in each.items()} for job, each in measured.items()}
    return {"machine": {"name": "a GPU"}, "jobs": {k: {"contenders": x} for k, x in found.items()}}


def test_a_plot_has_the_latest_speed_ups_of_those_that_passed(tmp_path, monkeypatch):
    reports = [
        with_times(step={STOCK: 6, OURS: 6}, lora={STOCK: 0, OURS: 1}, moe={STOCK: 1, OURS: 2}),
        with_times(step={STOCK: 6, "Liger": 0, "torch.compile": 4, OURS: 3}),
    ]
    expected = {"step": {"torch.compile": 1.5, OURS: 2}, "moe": {OURS: 0.5}}
    assert jobs_plot.speed_ups(reports) == expected
    (path := tmp_path / "report.json").write_text(json.dumps(reports[1]), "utf-8-sig")
    picture = tmp_path / "jobs.svg"
    monkeypatch.setattr(sys, "argv", ["jobs_plot.py", str(path), "--plot", str(picture)])
    jobs_plot.main()
    assert "1.50x" in picture.read_text() and "Liger" not in picture.read_text()
