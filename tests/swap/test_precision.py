"""`kernelize(model, precision="float8")`"""

import copy
import pickle
import re

import pytest
import torch
import transformers

import ridgeline as rl
from ridgeline.accuracy import relative_error
from ridgeline.blocks import float8
from ridgeline.system import cuda
from tests.ops.matmul.test_plans import GPUS
from tests.support.models import SIZES, reason, results, tokens

WIDE = SIZES | {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
MLP, ATTENTION = "model.layers.0.mlp", "model.layers.0.self_attn"
FORWARD_PRODUCTS = 2 * 6  # q, k, v, o, gate with up, and down


def wide(family="llama", **options):
    config = transformers.AutoConfig.for_model(family, **WIDE | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def in_float8(model, **options):
    return rl.kernelize(model, precision="float8", **{"check": False} | options)


@pytest.fixture
def products(monkeypatch):
    """Lets tiny layers gain, and lists the float8 products."""
    monkeypatch.setattr(float8, "FEWEST_TOKENS", 24)
    monkeypatch.setattr(float8, "NARROWEST", 64)
    found, real = [], float8._product
    monkeypatch.setattr(float8, "_product", lambda *args: found.append(args[2]) or real(*args))
    return found


def forward(model, products):
    """The logits, and how many products ran in float8."""
    products.clear()
    with torch.no_grad():
        return model(tokens(model)).logits, len(products)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_decoder_runs_in_float8_both_ways_and_keeps_its_weights(products, device):
    model = wide().to(device)
    stock, state = results(model), copy.deepcopy(model.state_dict())
    in_float8(model, check=True)
    products.clear()
    for ours, theirs in zip(results(model), stock, strict=True):
        assert 0.02 < relative_error(ours, theirs) < 0.2
    assert len(products) == FORWARD_PRODUCTS + 2 * 8
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    said = r"float8 in gate_proj, up_proj, down_proj .* error of (.*)% in outputs and (.*)% in grad"
    errors = [*map(float, re.search(said, reason(model, MLP)).groups())]
    assert errors == pytest.approx([3.8, 5.9], abs=0.3)
    assert "float8 in q_proj, k_proj, v_proj, o_proj" in reason(model, ATTENTION)


@pytest.mark.long
@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "olmo2"]
)
def test_other_families(products, family):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    model = wide(family, **sizes).eval()
    stock = results(model)
    for ours, theirs in zip(results(in_float8(model)), stock, strict=True):
        assert 0.01 < relative_error(ours, theirs) < 0.3
    assert forward(model, products)[1] in (2 * 4, FORWARD_PRODUCTS)


def test_copies_keep_the_choice_and_restore_or_another_kernelize_undoes_it(products):
    model = wide()
    stock, attributes = forward(model, products)[0], [{*vars(x)} for x in model.modules()]
    usual = forward(rl.kernelize(model, check=False), products)[0]
    ours = forward(in_float8(model), products)[0]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        logits, count = forward(twin, products)
        assert torch.equal(logits, ours) and count == FORWARD_PRODUCTS
    assert torch.equal(forward(rl.kernelize(twin, check=False), products)[0], usual)
    assert "float8" not in str(rl.kernel_report(twin))
    assert torch.equal(forward(rl.restore(model), products)[0], stock)
    assert [{*vars(x)} for x in model.modules()] == attributes


def test_a_weight_that_changes_behind_autograds_back_is_cast_anew(products):
    model = in_float8(wide())
    before = forward(model, products)[0]
    model.get_submodule(MLP).down_proj.weight.data.mul_(-8)
    after = forward(model, products)[0]
    assert not torch.equal(before, after)
    assert torch.equal(after, forward(in_float8(rl.restore(copy.deepcopy(model))), products)[0])


def test_checkpointing_changes_no_bit(products):
    model = in_float8(wide()).train()
    expected = results(model)[1]
    model.gradient_checkpointing_enable()
    assert torch.equal(results(model)[1], expected)


def test_excluded_and_hooked_layers_and_small_batches_stay_in_16_bits(products, monkeypatch):
    model = in_float8(wide(), exclude="model.layers.1")
    assert forward(model, products)[1] == FORWARD_PRODUCTS // 2
    model.get_submodule(ATTENTION).o_proj.register_forward_hook(lambda *_: None)
    assert forward(model, products)[1] == FORWARD_PRODUCTS // 2 - 1
    assert "no float8 in o_proj, since it is hooked" in reason(model, ATTENTION)
    monkeypatch.setattr(float8, "FEWEST_TOKENS", 25)
    assert forward(model, products)[1] == 0


def test_the_report_follows_what_turns_float8_off_later(products):
    model = in_float8(wide())
    model.get_submodule(MLP).act_fn.register_forward_hook(lambda *_: None)
    with pytest.warns(rl.RidgelineWarning, match="activation has hooks"):
        assert forward(model, products)[1] == FORWARD_PRODUCTS - 2
    assert "no float8 in gate_proj, up_proj, down_proj, since its act" in reason(model, MLP)
    assert "since they are float64" in reason(model.double(), ATTENTION)


def test_a_model_that_is_too_small_says_so_and_changes_no_bit():
    model = wide()
    expected = results(rl.kernelize(model, check=False))
    with pytest.warns(rl.RidgelineWarning, match="changes no layer, since they are too small"):
        in_float8(model)
    assert all(map(torch.equal, results(model), expected))
    with pytest.raises(rl.RidgelineError, match="too small to gain"):
        in_float8(model, use_fallback=False)


def test_a_width_of_no_whole_tiles_stays_in_16_bits(products):
    model = in_float8(wide(intermediate_size=200))
    assert forward(model, products)[1] == 2 * 4
    assert "since a width is no multiple of 128" in reason(model, MLP)


@pytest.mark.long
def test_layers_with_adapters_stay_in_16_bits(products):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(in_float8(wide()), peft.LoraConfig(target_modules=["down_proj"]))
    model(tokens(model), labels=tokens(model)).loss.backward()
    assert products and "no float8 in down_proj, since they have adapters" in str(
        rl.kernel_report(model)
    )


@pytest.mark.long
def test_generate_keeps_its_fast_loop(products):
    model = wide().eval()
    prompt, options = tokens(model)[:1], {"max_new_tokens": 6, "do_sample": False}
    expected = rl.kernelize(model, check=False).generate(prompt, **options)
    said = reason(model, "")
    assert torch.equal(in_float8(model).generate(prompt, **options), expected)
    assert reason(model, "") == said and not products


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_torch_compile(monkeypatch, device):
    monkeypatch.setattr(float8, "FEWEST_TOKENS", 24)
    monkeypatch.setattr(float8, "NARROWEST", 64)
    model = in_float8(wide(num_hidden_layers=1).to(device)).eval()
    expected = results(model)
    model.compile(backend="aot_eager", fullgraph=True)
    for ours, theirs in zip(results(model), expected, strict=True):
        assert relative_error(ours, theirs) < 0.01


@pytest.mark.parametrize("precision", ["fp8", "", 8, True, ["float8"], torch.float8_e4m3fn])
def test_a_bad_precision_is_refused(precision):
    with pytest.raises(ValueError, match="precision: expected None or 'float8', got"):
        rl.kernelize(torch.nn.Linear(1, 1), precision=precision)


def test_a_gpu_without_float8_is_refused_and_the_model_stays(monkeypatch):
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: GPUS[80])
    model, message = wide(), "needs sm_89 or later, and stand-in is sm_80"
    with pytest.raises(rl.RidgelineError, match=message):
        in_float8(model, device="cuda")
    assert not rl.kernel_report(model)
    with pytest.raises(rl.RidgelineError, match=message):  # as after `model.cuda()`
        float8._serves(torch.device("cuda"))


def test_a_layer_that_is_pruned_later_goes_back_to_16_bits(products):
    model = in_float8(wide(num_hidden_layers=1))
    mlp = model.get_submodule(MLP)
    for layer, axis in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
        layer.weight.data = layer.weight.data.narrow(axis, 0, 200).clone()
    assert forward(model, products)[1] == 4
