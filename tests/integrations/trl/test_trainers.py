"""TRL's own trainers, with and without `kernelize`."""

import copy
import math
import sys
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch

import ridgeline as rl
from ridgeline.integrations import imports
from ridgeline.integrations import trl as ours
from tests.support.models import reason, swapped, tiny, tokens
from tests.support.processes import run_python
from tests.support.trainers import logs, saved_model, trainer

pytestmark = pytest.mark.long

LORA = {"peft_config": peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}
CAPPED = {"family": "gemma2", "final_logit_softcapping": 3.0}
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)  # noqa: E731


def head_of(model):
    return rl.kernel_report(ours.model_in(model))[0]


@pytest.mark.parametrize(
    ("kind", "family", "given", "options"),
    [
        ("SFT", {}, LORA, {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
        ("DPO", CAPPED, {}, {"use_weighting": True}),
        ("GRPO", {}, LORA, {"beta": 0.1, "temperature": 0.8, "entropy_coef": 0.5}),
        ("Distillation", CAPPED, {}, {"beta": 0.3, "temperature": 1.5}),
        slow("SFT", {"family": "granite", "logits_scaling": 2.0}, {}, {"loss_type": "dft"}),
        slow("DPO", {}, LORA, {"precompute_ref_log_probs": False, "ld_alpha": 0.5}),
        slow("GRPO", {}, {}, {"beta": 0.1, "cast_lm_head_to_fp32": True}),
        slow("Distillation", {}, LORA, {"beta": 1.0}),
    ],
)
def test_metrics_and_weights_are_those_of_stock(tmp_path, device, kind, family, given, options):
    found = []
    for prepare in (lambda model: model, rl.kernelize):
        model = prepare(saved_model(tmp_path / "model", device=device, **family))
        model.generate = partial(type(model).generate, model)  # so that both draw the same samples
        more = copy.deepcopy(given)
        if kind == "Distillation":
            more["teacher_model"] = saved_model(tmp_path / "teacher", device=device, seed=1)
        made = trainer(kind, model, tmp_path, more, **options)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        found.append((logs(made), torch.nn.utils.parameters_to_vector(model.parameters()) - before))
    (expected, stock_change), (steps, change) = found
    assert len(steps) == 2
    assert "entropy" in steps[0]
    assert steps == [pytest.approx(step, rel=1e-3, abs=1e-4) for step in expected]
    assert (change - stock_change).norm() < 2e-3 * stock_change.norm()
    name = "linear_divergence" if kind == "Distillation" else "linear_log_probs"
    assert head_of(made.model)[2:] == (True, f"LinearLoss, as {name} under TRL")
    assert "Loss: 1" in str(rl.kernel_report(made.model))
    assert vars(model).get(ours.TRAINS_ENTROPY, False) == ("entropy_coef" in options)


@pytest.mark.parametrize(
    ("when", "given", "options"),
    [
        ("before", {}, {}),
        slow("after", {}, {"bf16": True}),
        slow("before", LORA, {"bf16": True}),
        slow("before", {}, {"precompute_ref_log_probs": True}),
        slow("after", LORA, {}),
        slow("after", {}, {"precompute_ref_log_probs": True}),
        slow("after", LORA, {"precompute_ref_log_probs": True}),
    ],
)
def test_the_first_loss_of_dpo_is_ln_2(tmp_path, device, when, given, options):
    model = saved_model(tmp_path / "model", dtype=torch.bfloat16, device=device)
    model = rl.kernelize(model) if when == "before" else model
    made = trainer("DPO", model, tmp_path, copy.deepcopy(given), max_steps=1, **options)
    if when == "after":
        rl.kernelize(made.model)
    [step] = logs(made)
    assert step["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert step["rewards/chosen"] == step["rewards/rejected"] == 0
    assert head_of(made.model).reason == "LinearLoss, as linear_log_probs under TRL"


@pytest.mark.slow
def test_precomputed_references_are_shared_only_by_equal_kernels(tmp_path):
    model = saved_model(tmp_path / "model", dtype=torch.bfloat16)
    rows = trainer("DPO", model, tmp_path).train_dataset  # TRL names its files after these
    for prepare in (rl.kernelize, rl.restore):
        model = prepare(saved_model(tmp_path / "model", dtype=torch.bfloat16))
        made = trainer("DPO", model, tmp_path, precompute_ref_log_probs=True)
        assert made.evaluate(rows)["eval_rewards/chosen"] == 0


@pytest.mark.slow
def test_references_are_not_precomputed_again_from_other_weights(tmp_path):
    made = trainer("DPO", saved_model(tmp_path / "model"), tmp_path, precompute_ref_log_probs=True)
    made.model.lm_head.weight.data *= 2
    rl.kernelize(made.model)
    assert abs(logs(made)[0]["rewards/chosen"]) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("given", [{}, LORA], ids=["full", "lora"])
def test_a_reference_with_layer_norms_rounds_as_its_policy_does(tmp_path, given):
    options = {"dtype": torch.bfloat16, "device": "cuda", "use_qkv_bias": True}
    model = rl.kernelize(saved_model(tmp_path / "model", "stablelm", **options))
    [step] = logs(trainer("DPO", model, tmp_path, copy.deepcopy(given), max_steps=1))
    assert step["rewards/chosen"] == step["rewards/rejected"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, LORA])
def test_the_first_kl_of_grpo_is_0(tmp_path, device, given):
    model = rl.kernelize(saved_model(tmp_path / "model", dtype=torch.bfloat16, device=device))
    made = trainer("GRPO", model, tmp_path, copy.deepcopy(given), max_steps=1, beta=0.1, bf16=True)
    assert logs(made)[0]["kl"] == 0


def test_the_reference_follows_its_policy_unless_its_owner_has_chosen(tmp_path):
    model = rl.kernelize(saved_model(tmp_path / "model"), exclude="model.layers.0")
    made = trainer("DPO", model, tmp_path)
    assert swapped(made.ref_model) == swapped(model)
    assert head_of(model).reason.endswith("has not called it yet")
    rl.restore(model)
    assert swapped(made.ref_model) == []
    rl.kernelize(model)
    assert swapped(made.ref_model) == swapped(model) != []
    chosen = swapped(rl.kernelize(made.ref_model, exclude="RMSNorm"))
    assert swapped(made.ref_model) == chosen != swapped(model)


@pytest.mark.slow
def test_a_reference_that_is_used_again_follows_its_new_policy(tmp_path):
    model, stock, reference = (saved_model(tmp_path / "model") for _ in range(3))
    for policy in (rl.kernelize(model), stock, model):
        made = trainer("DPO", policy, tmp_path, {"ref_model": reference})
        assert swapped(made.ref_model) == swapped(policy)


def scored(model, **more):
    import trl.trainer.utils

    if not ours.has_its_forward(model):
        trl.trainer.utils.add_fused_lm_head(model, outputs=more.pop("outputs", ("log_probs",)))
    return model(tokens(model), labels=tokens(model), fused_lm_head=True, **more).log_probs


def makers(x):
    """The names of the nodes of its graph."""
    nodes = [x.grad_fn]
    for node in nodes:
        nodes += [y for y, _ in node.next_functions if y and y not in nodes]
    return {node.name() for node in nodes}


def is_trls(x):
    return "ChunkedLogProbFunctionBackward" in makers(x)


def test_only_a_kernelized_model_is_served():
    model = rl.kernelize(tiny())
    assert not is_trls(scored(copy.deepcopy(model)))
    assert not is_trls(scored(model))
    assert is_trls(scored(tiny()))
    assert is_trls(scored(rl.restore(model)))
    for pattern in ("LinearLoss", "lm_head"):
        assert is_trls(scored(rl.kernelize(tiny(), exclude=pattern)))


def test_it_steps_aside_for_an_option_that_it_lacks():
    model = rl.kernelize(tiny())
    support = torch.stack([tokens(model), tokens(model) // 2 + 1], -1)
    assert is_trls(scored(model, support_ids=support))
    assert head_of(model)[2:] == (
        False,
        "no LinearLoss: TRL's own code ran, since the call has support_ids or score_ids",
    )
    scored(model)
    assert head_of(model).swapped
    assert "TRL's own code ran where the call has support_ids" in reason(model, "")


@pytest.mark.slow
def test_a_head_that_is_padded_past_its_vocabulary():
    stock = tiny(unpadded_vocab_size=126)
    found = [scored(model) for model in (rl.kernelize(copy.deepcopy(stock)), stock)]
    assert [*map(is_trls, found)] == [False, True]
    torch.testing.assert_close(*found)


@pytest.fixture
def unhooked(monkeypatch):
    import trl.kernels
    import trl.trainer.utils

    monkeypatch.setattr(
        trl.trainer.utils, "_ChunkedLogProbFunction", trl.kernels.ChunkedLogProbFunction
    )
    return trl


def test_it_steps_aside_for_an_unknown_version(unhooked, monkeypatch):
    monkeypatch.setattr(unhooked, "__version__", "1.99.0")
    model = rl.kernelize(tiny())
    assert is_trls(scored(model))
    assert not head_of(model).swapped
    assert "TRL 1.99.0 keeps its own" in reason(model, "")


def test_it_steps_aside_for_what_another_library_has_put_there(unhooked, monkeypatch):
    class Theirs(unhooked.kernels.ChunkedLogProbFunction):
        pass

    monkeypatch.setattr(unhooked.trainer.utils, "_ChunkedLogProbFunction", Theirs)
    model = rl.kernelize(tiny())
    assert "TheirsBackward" in makers(scored(model))
    assert not head_of(model).swapped
    assert "something else has replaced TRL's _ChunkedLogProbFunction" in reason(model, "")


def test_it_steps_aside_for_a_new_argument(unhooked, monkeypatch):
    def forward(ctx, hidden, weight, novelty):
        pass

    monkeypatch.setattr(unhooked.kernels.ChunkedLogProbFunction, "forward", forward)
    assert "takes other arguments" in reason(rl.kernelize(tiny()), "")
    assert unhooked.trainer.utils._ChunkedLogProbFunction is unhooked.kernels.ChunkedLogProbFunction


def test_an_action_waits_for_its_module(tmp_path, monkeypatch):
    (tmp_path / "awaited.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = SimpleNamespace(values=[])
    imports.when_imported("awaited", lambda module: seen.values.append(module.value))
    assert "awaited" not in sys.modules
    import awaited

    imports.when_imported("awaited", lambda module: seen.values.append(module.value + 1))
    del sys.modules["awaited"]
    assert seen.values == [1, 2]
    assert type(awaited.__loader__) is type(awaited.__spec__.loader) is type(copy.__loader__)


@pytest.mark.slow
def test_trl_may_be_imported_after_kernelize(tmp_path):
    code = f"""
import sys, pathlib, torch, ridgeline as rl
from tests.support.trainers import logs, saved_model, trainer
folder = pathlib.Path({str(tmp_path)!r})
model = rl.kernelize(saved_model(folder / "model", dtype=torch.bfloat16))
assert "trl" not in sys.modules
assert logs(trainer("DPO", model, folder, max_steps=1))[0]["rewards/chosen"] == 0
assert "as linear_log_probs under TRL" in str(rl.kernel_report(model))
"""
    run_python(code)
