"""Each family against its stock twin, and what happens when transformers changes a layer."""

import copy
import io
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama

import ridgeline as rl
from ridgeline.blocks import mlp
from tests.support.twins import (
    SIZES,
    batch,
    check_alike,
    compare,
    distance,
    gradients,
    run,
    step,
    tiny,
    untouched,
)

BASE = {"LinearLoss": 1, "SoftmaxAttention": 2}
ROTARY = BASE | {"Attention": 2}
DECODER = ROTARY | {"Residual": 2, "SwiGLUMLP": 2, "RMSNorm": 5}
GEMMA = ROTARY | {"Residual": 2, "GeGLUMLP": 2}
FAMILIES = {
    "llama": ({"attention_bias": True}, DECODER),
    "mistral": ({"sliding_window": 8}, DECODER),
    "qwen2": ({"tie_word_embeddings": True}, DECODER),
    "qwen3": ({}, DECODER | {"RMSNorm": 9}),
    "gemma": ({}, GEMMA | {"RMSNorm": 5}),
    "gemma2": ({"attn_implementation": "eager"}, GEMMA | {"RMSNorm": 9}),
    "gemma3_text": ({}, GEMMA | {"RMSNorm": 13}),
    "phi3": ({"partial_rotary_factor": 0.5}, DECODER),
    "olmo2": ({}, ROTARY | {"SwiGLUMLP": 2, "RMSNorm": 9}),
    "gpt2": ({}, BASE | {"GeluMLP": 2, "Residual": 2, "LayerNorm": 5}),
    "bert": ({}, BASE | {"GeluMLP": 3, "Residual": 5, "LayerNorm": 6}),
}


def model_of(device, family):
    if family != "bert":
        return tiny(device, family, **FAMILIES[family][0])
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        **SIZES[device], **dropouts, num_hidden_layers=2, num_attention_heads=4
    )
    return transformers.BertForMaskedLM(config).to(device).train()


def swaps(model):
    checked = [e.reason.split(",")[0] for e in rl.kernel_report(model) if "checked" in e.reason]
    names = Counter(name for reason in checked for name in reason.split(" and "))
    del names["Padding"], names["AttentionMask"]  # which have tests of their own
    return names


@pytest.fixture
def fused_gemms(monkeypatch):
    """A CPU takes the GPU's route too, and this counts the products that do."""
    calls, real = [], mlp.pays_to_fuse

    def pays(x, weight, width):
        calls.append(real(x, weight, width) if x.is_cuda else x.shape[:-1].numel() < 64)
        return calls[-1]

    monkeypatch.setattr(mlp, "pays_to_fuse", pays)
    return calls


def without_noise(results):
    """A key's bias has no effect on the softmax, so its gradient is nothing but rounding."""
    return {name: x for name, x in results.items() if not name.endswith("key.bias")}


@pytest.mark.parametrize("family", FAMILIES)
def test_training_and_evaluation(device, family, fused_gemms):
    def scenario(model, kernelize):
        kernelize(model)
        assert swaps(model) == ({} if kernelize is untouched else FAMILIES[family][1])
        fused_gemms.clear()
        results = without_noise(step(model, device))
        with torch.no_grad():
            output = model.eval()(**batch(device))
        assert type(output.logits) is torch.Tensor
        return {**results, "logits": output.logits, "evaluated loss": output.loss}

    compare(scenario, model_of(device, family))
    is_tuned = device == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert Counter(fused_gemms)[is_tuned] >= 4


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2", "phi3", "gpt2", "bert"])
def test_autocast(device, family, fused_gemms):
    def scenario(model, kernelize, autocast=True):
        kernelize(model)
        with torch.autocast(device, torch.bfloat16) if autocast else nullcontext():
            output = model(**batch(device), output_hidden_states=True)
        output.loss.backward()
        cache = getattr(output, "past_key_values", None)
        keys = {"keys": cache.layers[0].keys} if cache else {}
        last = output.hidden_states[-1]
        return without_noise({"loss": output.loss, "last": last, **keys, **gradients(model)})

    model = model_of(device, family)
    exact = scenario(copy.deepcopy(model), untouched, autocast=False)
    check_alike(run(scenario, model, rl.kernelize), run(scenario, model, untouched), exact)


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7), "ignore_index": 3, "labels": "no mask"},
        {"shift_labels": torch.arange(24).view(2, 12)},
        {"logits_to_keep": 5, "labels": "last 5"},
        {"logits_to_keep": torch.tensor([1, 4, 6, 7, 9]), "labels": "last 5"},
        {"return_dict": False},
    ],
    ids="+".join,
)
def test_the_losss_arguments(options):
    given = batch()
    labels = {"no mask": given["input_ids"] % 5, "last 5": given["input_ids"][:, -5:].contiguous()}
    given |= options | {"labels": labels.get(options.get("labels"), given["labels"])}

    def scenario(model, kernelize):
        output = kernelize(model)(**given)
        output[0].backward()
        assert isinstance(output, tuple) == ("return_dict" in options)
        assert (type(output[1]) is torch.Tensor) == (kernelize is untouched)
        return {"loss": output[0], "logits": output[1], **gradients(model)}

    compare(scenario, tiny(family="gemma2"))


@pytest.mark.skipif(not hasattr(llama, "slice_logits_to_keep"), reason="needs transformers 5.21")
@pytest.mark.parametrize("is_mask", [False, True])
def test_each_row_keeps_its_own_logits(is_mask):
    tokens = batch()["input_ids"]
    keep = tokens % 3 > 0 if is_mask else torch.tensor([[1, 4, 6], [0, 9, 11]])
    labels = tokens[keep] if is_mask else tokens.gather(1, keep)

    def scenario(model, kernelize):
        output = kernelize(model)(tokens, labels=labels, logits_to_keep=keep)
        output.loss.backward()
        assert (type(output.logits) is torch.Tensor) == (kernelize is untouched)
        return {"loss": output.loss, "logits": output.logits, **gradients(model)}

    compare(scenario, tiny())


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_each_layer_takes_a_cache_by_its_old_name():
    def scenario(model, kernelize):
        cache, given = transformers.DynamicCache(config=model.config), batch()
        loss = kernelize(model)(**given, past_key_values=cache).loss
        block, x = model.model.layers[0], torch.randn(2, 1, model.config.hidden_size)
        tables = model.model.rotary_emb(x, torch.tensor([[12]]))
        named = {"position_embeddings": tables, "past_key_values": cache}
        results = {"block": block(x, **named), "attention": block.self_attn(x, **named)[0]}
        assert cache.get_seq_length() == 14
        return {"loss": loss, **results}

    compare(scenario, tiny())


def test_a_custom_loss_is_left_alone():
    def squares(logits, labels, **_):
        return logits.square().mean()

    model = rl.kernelize(tiny())
    model.loss_function = squares
    output = model(**batch())
    assert output.loss == squares(output.logits, None)
    rl.kernelize(model, use_fallback=False)
    assert rl.kernel_report(model)[0].reason.startswith("no LinearLoss")


@pytest.mark.parametrize("family", ["gemma3_text", "bert"])
def test_pickles_and_bystanders(family):
    model, bystander = model_of("cpu", family), model_of("cpu", family)
    before = step(bystander)
    torch.save(rl.kernelize(model), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert all(map(torch.equal, step(loaded).values(), step(model).values()))
    assert type(loaded(**batch()).logits) is not torch.Tensor
    assert all(map(torch.equal, step(bystander).values(), before.values()))


def test_tables_whose_halves_differ_or_need_a_gradient(device):
    def scenario(model, kernelize):
        kernelize(model)
        scales = torch.rand(model.config.head_dim, device=device).to(model.dtype)
        model.model.rotary_emb.register_forward_hook(
            lambda _, __, y: (y[0] * scales, y[1] + scales)
        )
        fixed = {name: x.clone() for name, x in step(model, device).items()}
        scales.requires_grad_()
        with nullcontext() if kernelize is untouched else pytest.warns(match="need a gradient"):
            step(model, device)
        return {**fixed, "scales": scales.grad}

    compare(scenario, tiny(device))


def after(function, change):
    """A release's new version of a function, which `inspect.unwrap` sees through."""

    def changed(*args, **named):
        return change(function, *args, **named)

    changed.__wrapped__ = function
    return changed


def with_a_new_branch(self, hidden_states, **named):
    x = (
        hidden_states
        + self.self_attn(hidden_states=self.input_layernorm(hidden_states), **named)[0]
    )
    return x + self.mlp(self.post_attention_layernorm(x)) * named.get("gain", 2)


def in_other_pairs(function, q, k, cos, sin):
    return function(q.roll(1, -1), k.roll(1, -1), cos, sin)


@pytest.mark.long
@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (llama, "apply_rotary_pos_emb", in_other_pairs),
        (llama, "rotate_half", lambda f, x: -f(x)),
        (llama.LlamaDecoderLayer, "forward", lambda f, *a, **k: f(*a, **k) * 1.05),
        (llama.LlamaDecoderLayer, "forward", None),
        (loss_utils, "fixed_cross_entropy", lambda f, x, *a, **k: f(x / 2, *a, **k)),
        (
            torch.nn.functional,
            "cross_entropy",
            lambda f, *a, **k: f(*a, **k | {"label_smoothing": 0.3}),
        ),
    ],
)
def test_code_that_was_patched_before_the_swap_is_followed(monkeypatch, owner, name, change):
    monkeypatch.setattr(
        owner, name, after(getattr(owner, name), change) if change else with_a_new_branch
    )
    ours = compare(lambda model, kernelize: step(kernelize(model)), tiny())
    monkeypatch.undo()
    assert max(distance(x, ours[name]) for name, x in step(tiny()).items()) > 1e-3


def test_a_subclass_of_the_model_keeps_what_it_adds():
    class Doubled(transformers.LlamaForCausalLM):
        def forward(self, **given):
            output = super().forward(**given)
            output.loss = 2 * output.loss
            return output

    compare(lambda model, kernelize: step(kernelize(model)), Doubled(tiny().config))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("is_swapped_first", [False, True])
def test_a_compiled_layer_may_get_a_subclass_as_under_fsdp2(is_swapped_first):
    def scenario(model, kernelize):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        (kernelize if is_swapped_first else untouched)(model)
        layer = model.model.layers[0]
        layer.__class__ = type("Sharded", (type(layer),), {})
        (untouched if is_swapped_first else kernelize)(model)
        assert swaps(model) == ({} if kernelize is untouched else DECODER)
        eager = step(model)["loss"]
        if kernelize is not untouched:  # beside `kernels`, the original would not compile whole
            layer.compile(backend="eager", fullgraph=True)
        return {"eager loss": eager, **step(model)}

    compare(scenario, tiny())


@pytest.mark.long
def test_it_compiles_while_another_thread_imports(compiled, request):
    model, given = rl.kernelize(tiny(num_hidden_layers=1)), batch()
    request.getfixturevalue("busy_importer")
    loss = compiled(model, backend="eager")(**given, use_cache=False).loss
    assert loss.item() == pytest.approx(model(**given).loss.item())


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (llama, "apply_rotary_pos_emb", in_other_pairs),
        (llama.LlamaAttention, "forward", lambda f, *a, **k: (2 * f(*a, **k)[0], None)),
        (llama.LlamaRMSNorm, "forward", lambda f, *a: f(*a) + 1),
        (
            torch.nn.functional,
            "cross_entropy",
            lambda f, *a, **k: f(*a, **k | {"label_smoothing": 0.3}),
        ),
        (torch.nn.Linear, "forward", lambda f, *a: f(*a) * 0.5),
    ],
)
def test_a_patch_after_the_swap_is_not_bypassed(monkeypatch, owner, name, change):
    stock = tiny()
    ours = rl.kernelize(copy.deepcopy(stock))
    # A member is called as it is, and so is a function that `kernels` has made a module of.
    is_quiet = owner is torch.nn.Linear or isinstance(getattr(owner, name), torch.nn.Module)
    monkeypatch.setattr(owner, name, after(getattr(owner, name), change))
    with nullcontext() if is_quiet else pytest.warns(match="since kernelize"):
        check_alike(step(ours), step(stock))


def test_a_backward_under_autocast_keeps_the_forwards_dtypes(fused_gemms):
    model = rl.kernelize(tiny(family="qwen3"))
    loss = model(**batch()).loss
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    found = {name: x.clone() for name, x in gradients(model).items()}
    expected = step(model)
    assert max(distance(x, expected[name]) for name, x in found.items()) < 0.02


@pytest.mark.gpu
def test_a_gpu_that_the_gemm_is_not_tuned_for_keeps_pytorchs(monkeypatch):
    from ridgeline.arrays.routine import forget_plans
    from ridgeline.ops.matmul.planning import launches

    monkeypatch.setenv("RIDGELINE_PORTABLE", "1")
    monkeypatch.setattr(launches, "_launch_gemm", lambda *_: pytest.fail("our GEMM ran"))
    forget_plans()
    compare(lambda model, kernelize: step(kernelize(model), "cuda"), tiny("cuda"))
    assert "products stay PyTorch's" in rl.kernel_report(rl.kernelize(tiny("cuda")))[0].reason
    forget_plans()


@pytest.mark.long
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_loss_is_fused_with_and_without_the_routers_own(family):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

    def scenario(model, kernelize):
        kernelize(model)
        found = {}
        for is_balanced in (False, True):
            output = model(**batch(), use_cache=False, output_router_logits=is_balanced)
            assert (type(output.logits) is torch.Tensor) == (kernelize is untouched)
            assert (output.aux_loss is not None) == is_balanced
            output.loss.backward()
            found[f"loss {is_balanced}"] = output.loss.detach()
        return found | gradients(model)

    compare(scenario, tiny("cpu", family, num_hidden_layers=1, **experts))


@pytest.mark.long
@pytest.mark.parametrize("task", ["CausalLM", "SequenceClassification"])
def test_the_swaps_outlast_those_of_kernels_on_a_change_of_mode(task):
    """Later releases of transformers use `kernels` by default, where that is installed."""
    pytest.importorskip("kernels")
    model = getattr(transformers, f"AutoModelFor{task}").from_config(tiny().config).eval()
    model.kernel_config = None
    if transformers.utils.is_kernels_available():
        model.set_use_kernels(True)
    report = rl.kernel_report(rl.kernelize(model))
    for twin in (model, copy.deepcopy(model)):
        assert rl.kernel_report(twin.train().eval().train()) == report
    hooks = pytest.importorskip("accelerate.hooks")
    hooked = hooks.add_hook_to_module(model.model.layers[0].input_layernorm, hooks.ModelHook())
    patch = hooked._old_forward
    model.eval().train()
    assert hooked._old_forward is patch
    del model.model.norm.forward
    assert "call kernelize again" in str(rl.kernel_report(model))
    assert "set_use_kernels" not in vars(rl.restore(model))
