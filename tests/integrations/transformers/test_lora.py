import copy
from collections import Counter
from pathlib import Path

import peft
import pytest
import torch
import transformers

import ridgeline as rl
from ridgeline import blocks
from ridgeline.blocks import adapters, mlp, products
from ridgeline.blocks.padding import Packing
from tests.support.twins import (
    BATCHES,
    batch,
    check_alike,
    compare,
    distance,
    gradients,
    step,
    tiny,
)

ADAPTERS = {
    "attention": {"target_modules": ["q_proj", "v_proj"]},
    "output projections": {"target_modules": ["o_proj", "down_proj"]},
    "half of the MLP": {"target_modules": ["up_proj"]},
    "every Linear": {"target_modules": "all-linear"},
    "lm_head": {"target_modules": ["lm_head"]},
    "ranks and scales": {
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 3, "up_proj": 256},
        "alpha_pattern": {"v_proj": 20},
        "use_rslora": True,
    },
    "DoRA": {"target_modules": ["q_proj", "up_proj"], "use_dora": True},
    "modules_to_save": {
        "target_modules": ["gate_proj"],
        "modules_to_save": ["lm_head", "post_attention_layernorm", "model.norm"],
    },
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def with_lora(model, kernelize, when, **options):
    if when == "after kernelize":
        step(kernelize(model), model.device.type)  # whatever a first call remembers is now stale
    # Both factors are random, so that skipping an adapter shows.
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.5 * weight.data.roll(1, -1)
    return kernelize(model) if when == "before kernelize" else model


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """A CPU runs the fused MLP too."""
    pays = products.pays_to_fuse
    for module in (mlp, products):
        monkeypatch.setattr(module, "pays_to_fuse", lambda x, *rest: x.is_cpu or pays(x, *rest))


def nodes_of(loss):
    """How often each kind of node is in its graph."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [x for x, _ in node.next_functions]
    return Counter(type(node).__name__.removesuffix("Backward") for node in seen)


def check_fused(model, device):
    """No projection is left to PyTorch's or a library's own products."""
    nodes = nodes_of(model(**batch(device), use_cache=False).loss)
    if device == "cpu" or blocks.is_tuned(torch.device(device)):
        assert nodes["_GatedMlp"] == 2
    assert nodes["_Heads"] > 0
    assert nodes["_Loss"] == 1
    assert nodes["MmBackward0"] <= 1  # which reduces the input of an adapter on the head
    assert not {"AddmmBackward0", "MatMul4Bit"} & {*nodes}


@pytest.fixture(params=["before kernelize", "after kernelize"])
def when(request):
    return request.param


@pytest.mark.long
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_adapters_are_trained(device, when, adapter):
    def scenario(model, kernelize):
        model = with_lora(model, kernelize, when, **ADAPTERS[adapter])
        results = step(model, device)
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        assert results.keys() == {"loss", *trained}
        return results

    compare(scenario, tiny(device))


def test_adapters_with_checkpointing(device, when):
    def scenario(model, kernelize):
        model.gradient_checkpointing_enable({"use_reentrant": True})
        return step(with_lora(model, kernelize, when, target_modules="all-linear"), device)

    compare(scenario, tiny(device))


def test_disabling_and_merging(device, when):
    def scenario(model, kernelize):
        model = with_lora(model, kernelize, when, target_modules=["k_proj", "up_proj", "lm_head"])
        with torch.no_grad():
            results = {"adapted": model(**batch(device)).logits}
            with model.disable_adapter():
                results["disabled"] = model(**batch(device)).logits
            merged = model.merge_and_unload()
            results["merged"] = merged(**batch(device)).logits
        return results | step(merged.requires_grad_(), device)

    ours = compare(scenario, tiny(device))
    assert distance(ours["merged"], ours["adapted"]) < 0.05
    assert distance(ours["disabled"], ours["adapted"]) > 0.2


def test_every_block_stays_fused(device, when):
    model = with_lora(
        tiny(device).bfloat16(), rl.kernelize, when, target_modules=".*(proj|lm_head)"
    )
    check_fused(model, device)
    assert "LoRA fused in gate_proj, up_proj, down_proj" in str(rl.kernel_report(model))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(target_modules=["v_proj"], use_dora=True), "DoraLinearVariant"),
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "peft.tuners.ia3"),
    ],
    ids=["DoRA", "IA3"],
)
def test_the_report_names_what_runs_pefts_code(config, cause):
    report = rl.kernel_report(peft.get_peft_model(rl.kernelize(tiny()), config))
    reason = next(x.reason for x in report if x.path.endswith("self_attn"))
    assert "PEFT's own code runs v_proj" in reason
    assert cause in reason


@pytest.mark.long
@pytest.mark.parametrize("family", [slow("qwen2"), "qwen3", "phi3", "gpt2"])
def test_other_families_with_biases_and_dropout(family):
    """A CPU draws PyTorch's masks, and in stock's order."""
    options = {"target_modules": "all-linear", "bias": "all", "fan_in_fan_out": family == "gpt2"}
    options |= {"lora_bias": family == "gpt2", "lora_dropout": 0.2 * (family == "qwen3")}

    def scenario(model, kernelize):
        model = with_lora(model, kernelize, "before kernelize", **options).train()
        torch.manual_seed(2)
        return step(model)

    compare(scenario, tiny(family=family))


@pytest.mark.long
@pytest.mark.parametrize("when", ["after kernelize", slow("before kernelize")])
def test_each_call_follows_the_adapters_as_they_are(device, when):
    def scenario(model, kernelize):
        model = with_lora(model, kernelize, when, target_modules="all-linear")
        tuner, results = model.base_model, {}
        other = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        layer, doubled = tuner.model.model.layers[1].mlp.up_proj, lambda _, __, y: 2 * y
        changes = {
            "added": lambda: model.add_adapter("other", other),
            "switched": lambda: model.set_adapter("other"),
            "both": lambda: tuner.set_adapter(["default", "other"]),
            "rescaled": lambda: layer.scale_layer(3.0),
            "merged": tuner.merge_adapter,
            "disabled while merged": tuner.disable_adapter_layers,
            "enabled": tuner.enable_adapter_layers,
            "hooked": lambda: layer.lora_B["other"].register_forward_hook(doubled),
        }
        for name, change in changes.items():
            change()
            results[name] = model(**batch(device)).logits.detach()
        results |= step(model, device)
        inputs, names = batch(device)["input_ids"][:2], ["other", "__base__"]
        return results | {"mixed": model.eval()(inputs, adapter_names=names).logits.detach()}

    ours = compare(scenario, tiny(device))
    for first, second in (("added", "switched"), ("both", "rescaled"), ("enabled", "hooked")):
        assert distance(ours[first], ours[second]) > 0.05


@pytest.mark.long
@pytest.mark.parametrize("autocasts", [False, slow(True)])
def test_float32_adapters_on_bfloat16_weights(device, autocasts):
    def scenario(model, kernelize):
        model = with_lora(model, kernelize, "before kernelize", target_modules="all-linear")
        with torch.autocast(device, torch.bfloat16, autocasts and model.dtype != torch.float32):
            return step(model, device)

    compare(scenario, tiny(device), torch.bfloat16)


@pytest.mark.long
@pytest.mark.parametrize("reenters", [False, slow(True)])
def test_a_checkpoint_draws_the_same_masks_again(device, monkeypatch, reenters):
    monkeypatch.setattr(adapters, "drops_in_kernels", lambda _: True)
    model, options = tiny(device).bfloat16(), {"target_modules": "all-linear", "lora_dropout": 0.5}
    model.enable_input_require_grads()
    model = with_lora(model, rl.kernelize, "before kernelize", **options).train()
    check_fused(model, device)
    runs = []
    for seed, is_checkpointed in ((1, False), (2, False), (1, True)):
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reenters})
        torch.manual_seed(seed)
        runs.append(torch.cat([x.flatten() for x in step(model, device).values()]))
    assert distance(runs[2], runs[0]) < 0.02 < 0.2 < distance(runs[1], runs[0])


def padded_step(model, device):
    tokens = torch.randint(1, 131, (4, 256), generator=torch.Generator().manual_seed(0)).to(device)
    is_real = torch.arange(256, device=device) < tokens.new_tensor([[256], [40], [9], [77]])
    labels = tokens.where(is_real, -100)
    loss = model(tokens, attention_mask=is_real.long(), labels=labels, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


@pytest.mark.long
@pytest.mark.parametrize("dropout", [slow(0.0), 1e-9])
def test_padding_is_still_skipped(device, monkeypatch, dropout):
    packed, unpack = [], Packing.unpack
    monkeypatch.setattr(Packing, "unpack", lambda *args: packed.append(1) or unpack(*args))
    options = {
        "target_modules": ["q_proj", "o_proj", "up_proj", "lm_head"],
        "lora_dropout": dropout,
    }

    def scenario(model, kernelize):
        return padded_step(
            with_lora(model, kernelize, "after kernelize", **options).train(), device
        )

    compare(scenario, tiny(device))
    assert packed


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_compiled_on_top(device, compiled, monkeypatch, dropout):
    monkeypatch.setattr(adapters, "drops_in_kernels", lambda _: True)

    def scenario(model, kernelize):
        options = {"target_modules": "all-linear", "lora_dropout": dropout}
        model = with_lora(model, kernelize, "before kernelize", **options).train()
        if kernelize is rl.kernelize:
            model.forward = compiled(model.forward, backend="aot_eager")
        return step(model, device)

    compare(scenario, tiny(device))


def in_four_bits(device, folder, dtype, **options):
    """As users load it."""
    pytest.importorskip("bitsandbytes")
    tiny(device, attention_bias=True).save_pretrained(folder)
    options = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype} | options
    named = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **named)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map=device
    ).train()


@pytest.mark.long
@pytest.mark.parametrize(
    ("when", "options"),
    [
        ("after kernelize", {}),
        (
            "before kernelize",
            {"quant_type": "fp4", "use_double_quant": False, "quant_storage": torch.float32},
        ),
    ],
    ids=["nf4", "fp4"],
)
def test_qlora(device, when, tmp_path, options):
    model, runs = in_four_bits(device, tmp_path, torch.float32, **options), []
    for kernelize in (lambda model: model, rl.kernelize):
        torch.manual_seed(1)
        twin = copy.deepcopy(model).requires_grad_(False)
        twin.enable_input_require_grads()
        twin = with_lora(twin, kernelize, when, target_modules=["q_proj", "up_proj", "down_proj"])
        runs.append(step(twin, device))
    check_alike(runs[1], runs[0])
    assert "MatMul4Bit" not in nodes_of(twin(**batch(device)).loss)
    assert "LoRA and 4-bit weights fused in up_proj" in str(rl.kernel_report(twin))


@pytest.mark.long
@pytest.mark.parametrize("is_prepared", [False, True])
def test_qlora_in_bfloat16(device, tmp_path, is_prepared):
    """PEFT's preparation leaves float32 hidden states, for autocast to lower."""
    model, runs = in_four_bits(device, tmp_path, torch.bfloat16), []
    for kernelize in (lambda model: model, rl.kernelize):
        torch.manual_seed(1)
        twin = copy.deepcopy(model)
        if is_prepared:
            twin = peft.prepare_model_for_kbit_training(twin, use_gradient_checkpointing=False)
        twin = with_lora(twin, kernelize, "before kernelize", target_modules="all-linear")
        with torch.autocast(device, torch.bfloat16, is_prepared):
            hidden = twin(**batch(device), output_hidden_states=True).hidden_states[1]
            runs.append(step(twin, device) | {"hidden": hidden})
            if kernelize is rl.kernelize:
                check_fused(twin, device)
    for name, theirs in runs[0].items():
        assert runs[1][name].dtype == theirs.dtype
        assert distance(runs[1][name], theirs) < 0.08, name


@pytest.mark.long
@pytest.mark.parametrize("name", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_another_compute_dtype_is_left_to_bitsandbytes(tmp_path, name):
    model = rl.kernelize(
        in_four_bits("cpu", tmp_path, torch.bfloat16, compute_dtype=getattr(torch, name))
    )
    assert nodes_of(model(**batch(), use_cache=False).loss)["MatMul4Bit"] == 14
    assert f"but only for {name} products" in str(rl.kernel_report(model))


@pytest.mark.slow
def test_qlora_compiled(device, compiled, tmp_path):
    model = in_four_bits(device, tmp_path, torch.bfloat16)
    model = with_lora(model, rl.kernelize, "before kernelize", target_modules="all-linear")
    expected = step(model, device)
    model.forward = compiled(model.forward)
    for name, found in step(model, device).items():
        assert distance(found, expected[name]) < 0.05, name


def test_excluded_adapters_run_pefts_code():
    model = with_lora(tiny(), None, None, target_modules="all-linear")
    nodes = nodes_of(rl.kernelize(model, exclude="*.lora_A")(**batch(), use_cache=False).loss)
    assert not {"_GatedMlp", "_Heads", "_Projected"} & {*nodes}
    assert nodes["_Loss"] == 1


@pytest.mark.parametrize(
    ("device", "rows"),
    [("cpu", 0), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (0, 3, 9, 20))],
)
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]], ids=["all", "qv"])
def test_a_new_adapter_changes_no_bit(device, rows, targets):
    """DPO and GRPO take the model with its adapter disabled for their reference."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128} if rows else {}
    model = rl.kernelize(tiny(device, attention_bias=True, **sizes).bfloat16())
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
    tokens = torch.randint(100, (rows, 901), device=device) if rows else batch(device)["input_ids"]
    with torch.no_grad(), model.disable_adapter():
        reference = model(tokens).logits
    assert torch.equal(model(tokens).logits, reference)


@pytest.mark.slow
def test_the_loss_curve_is_stocks_and_the_adapter_loads_alone(device, tmp_path):
    pages = sorted((Path(__file__).parents[3] / "docs").glob("*.md"))
    text = torch.tensor([*b"".join(page.read_bytes() for page in pages)], device=device) % 128
    (rows, length), base, curves = BATCHES[device], tiny(device).bfloat16(), []
    for kernelize in (lambda model: model, rl.kernelize):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=16, target_modules="all-linear")
        model, losses = kernelize(peft.get_peft_model(copy.deepcopy(base), config)), []
        optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3)
        for starts in torch.randint(len(text) - length, (300, rows, 1)):
            tokens = text[starts + torch.arange(length)]
            (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        curves.append(torch.stack(losses).view(10, 30).mean(1))
    print(*curves, sep="\n")
    assert curves[0][-1] < curves[0][0] - 0.3
    torch.testing.assert_close(*curves, rtol=0.01, atol=0)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert distance(loaded(tokens).logits, model(tokens).logits) < 0.03


@pytest.mark.slow
def test_a_disabled_adapter_compiled(device, compiled):
    model = rl.kernelize(tiny(device, num_hidden_layers=1))
    tokens = batch(device)["input_ids"]
    expected = model(tokens, use_cache=False).logits
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    with model.disable_adapter():
        found = compiled(model.get_base_model(), backend="aot_eager")(tokens, use_cache=False)
    torch.testing.assert_close(found.logits, expected, rtol=1e-4, atol=1e-4)
