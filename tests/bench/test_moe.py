import json

import pytest
import torch

from ridgeline.bench.moe_cases import Mixture, mixture_cases
from ridgeline.errors import AccuracyError


def test_bench_times_experts_beside_transformers(ridgeline, device, monkeypatch):
    monkeypatch.setenv("LIGER_FUSED_MOE_AUTOTUNE", "0")  # or Liger tunes for minutes
    options = ("bench", "moe", "--device", device, "--rounds", "1", "--shape")
    report = json.loads(ridgeline(*options, "96x64x32x4x2", "--json"))
    assert list(report["speed_ups"]) == ["moe", "moe + backward"]
    ours, theirs = (report["cases"][1]["contenders"][x] for x in ("ridgeline", "grouped_mm"))
    assert theirs["status"] == "ok"
    assert ours["tflops"] * ours["us"]["median"] == pytest.approx(18 * 96 * 2 * 32 * 64 / 1e6)
    assert "at most EXPERTS" in ridgeline(*options, "96x64x32x4x5", fails=True)


def test_each_contender_computes_gpt_oss_and_a_wrong_one_is_caught():
    mixture = Mixture(64, 32, 16, 4, 2, "uneven", is_gpt_oss=True)
    case = mixture_cases([mixture], True, torch.bfloat16, torch.device("cpu"))[1]
    for name, function in case.contenders.items():
        case.verify(function, rounds_between=name != "ridgeline")
    with pytest.raises(AccuracyError):
        case.verify(lambda arguments, dy: function(arguments | {"gate_scale": 1.0}, dy))


def test_bench_times_topk(ridgeline):
    options = ("--shape", "4x2000", "--peers", "eager", "--rounds", "1", "--device", "cpu")
    (case,) = json.loads(ridgeline("bench", "topk", *options, "--json"))["cases"]
    assert [x["status"] for x in case["contenders"].values()] == ["ok", "ok"]
