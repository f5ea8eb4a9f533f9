import json
from contextlib import contextmanager

import pytest
import transformers

from ridgeline.bench import timing
from ridgeline.cli.speedup import verdict
from tests.support.models import tiny

QUICK = ("--rounds", "2", "--batch", "2", "--tokens", "16")


@pytest.fixture
def config_folder(tmp_path):
    tiny().config.save_pretrained(tmp_path / "my model")
    return tmp_path / "my model"


@pytest.mark.parametrize("train", [[], ["--train"]], ids=["forward", "train"])
def test_speedup_on_a_config(ridgeline, device, config_folder, train):
    arguments = ("speedup", config_folder, "--random-weights", "--device", device, *QUICK, *train)
    report = json.loads(ridgeline(*arguments, "--dtype", "bf16", "--json"))
    assert sum(layer["swapped"] for layer in report["layers"]) == 13
    assert list(report["error"]) == ["logits", "gradient"][: 1 + len(train)]
    assert all(1e-4 < error < 0.05 for error in report["error"]["logits"].values())
    assert list(report["time"]) == ["model", "swapped_layers"]
    assert min(report["peak_bytes"].values()) > 2 * tiny().num_parameters()
    assert f"13 of {len(report['layers'])} layers swapped" in ridgeline(*arguments)


@pytest.mark.long
def test_speedup_of_generate(ridgeline, device, config_folder):
    arguments = ("speedup", config_folder, "--random-weights", "--device", device, "--generate")
    printed = ridgeline(*arguments, "--rounds", "1", "--tokens", "8", "--dtype", "bf16")
    for part in ("128 new tokens on 1 x 8", "the fast loop", "logits error", "for each token"):
        assert part in printed
    assert "pass one of them" in ridgeline(*arguments, "--train", fails=True)


def test_speedup_says_what_a_folder_lacks(ridgeline, config_folder):
    assert "--random-weights" in ridgeline("speedup", config_folder, fails=True)
    (config_folder / "config.json").write_text("{")
    assert "not a valid JSON" in ridgeline("speedup", config_folder, "--random-weights", fails=True)


@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-8-sig", "byte-order mark"), ("utf-16", "not UTF-8")]
)
def test_a_config_in_another_encoding_is_named(ridgeline, config_folder, encoding, cause):
    path = config_folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding)
    message = ridgeline("speedup", config_folder, "--random-weights", fails=True)
    assert str(path) in message and cause in message


def test_speedup_refuses_a_model_that_computes_something_else(
    ridgeline, config_folder, monkeypatch
):
    def spoil(model, **_):
        model.lm_head.weight.data.neg_()
        return model

    @contextmanager
    def unspoiled(model):
        yield spoil(model)
        spoil(model)

    monkeypatch.setattr("ridgeline.bench.speedup.kernelize", spoil)
    monkeypatch.setattr("ridgeline.bench.speedup.suspended", unspoiled)
    message = ridgeline("speedup", config_folder, "--random-weights", *QUICK, fails=True)
    assert "the kernelized model's logits" in message


@pytest.mark.long
@pytest.mark.hub
def test_speedup_on_a_real_model(ridgeline):
    from huggingface_hub import snapshot_download

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"the Hub is out of reach: {error}")
    report = json.loads(ridgeline("speedup", model, "--train", *QUICK, "--device", "cpu", "--json"))
    assert sum(layer["swapped"] for layer in report["layers"]) == 153
    assert 0 < report["error"]["logits"]["kernelized"] < 1e-4


def test_intervals_and_verdicts():
    assert timing.estimate(range(1, 12)) == (6, 2, 10)
    assert timing.estimate([3.0]) == (3, 3, 3)
    words = [
        verdict({"median": low + 0.05, "low": low, "high": low + 0.1}).partition(":")[0]
        for low in (0.8, 0.95, 1.01)
    ]
    assert words == ["slower", "no measurable change", "faster"]


SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:kernelize swapped nothing")
@pytest.mark.parametrize(
    ("model_type", "fields", "batch"),
    [
        ("bert", {"vocab_size": 99, "max_position_embeddings": 32}, [2, 32]),
        ("roberta", {"vocab_size": 99, "max_position_embeddings": 34}, [2, 32]),
        ("vit", {"image_size": 32}, [2, 3, 32, 32]),
    ],
)
def test_speedup_takes_encoders_and_image_classifiers(
    ridgeline, device, tmp_path, model_type, fields, batch
):
    transformers.AutoConfig.for_model(model_type, **SIZES, **fields).save_pretrained(tmp_path)
    arguments = ("speedup", tmp_path, "--random-weights", "--device", device, "--train")
    report = json.loads(ridgeline(*arguments, *QUICK[:4], "--dtype", "bf16", "--json"))
    assert report["batch"] == batch
    assert all(1e-4 < x < 0.05 for error in report["error"].values() for x in error.values())
    assert list(report["error"]) == ["logits", "gradient"]
    refusal = "reads images" if model_type == "vit" else "expected at most 32"
    assert refusal in ridgeline(*arguments, "--tokens", 33, fails=True)
